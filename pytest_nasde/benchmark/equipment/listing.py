"""How much a request to a model says of each skill, whichever agent wrote it."""

import html
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, reduce
from operator import or_
from typing import Literal

from pytest_nasde.benchmark.equipment.skills import Skill

Seen = Literal["described", "cut_short", "name_only", "not_offered"]

_BEST_FIRST: tuple[Seen, ...] = ("described", "cut_short", "name_only")
# Fewer letters than this could agree by chance.
_TELLING_LETTERS = 12
_CODE_POINT = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U(00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}))")
_NO_LETTER = re.compile(r"\\[nrt]|[\W_]")
_BEFORE_A_DESCRIPTION = ("", "description", "namedescription", "skillmd")
_NEXT_ENTRY = re.compile(r"\s*\n\s*[-*] ")
_ENTRIES = [
    (re.compile(before, re.IGNORECASE), re.compile(after))
    for before, after in (
        (r"^\s*([-*]|\d+\.)\s+[`*]*$", r"[`*]*(:?\s*$|: | \(| - )"),
        (r"(<name>\s*|<skill name=\")$", r"\s*</name>|\""),
        (r"\bskills\b[^:]{0,30}:\s*([\w:'\"`-]+, *)*['\"`]?$", r"['\"`]?(,|\W*$)"),
    )
]


class SkillEntries:
    """The skills' entries in a text. CLIs fold, escape and shorten descriptions, so only letters and digits count."""

    def __init__(self, text: str) -> None:
        self._text = text

    def holds(self, other: "SkillEntries") -> bool:
        """Most of it is enough, as CLIs drop comments and fill in imports."""
        lines = [line for line in map(str.strip, other._text.splitlines()) if line]
        return 2 * sum(line in self._text for line in lines) > len(lines)

    def entries(self, skill: Skill, names: Collection[str]) -> Counter[str]:
        """How often it is `described`, `cut_short` or `name_only`, and how often its description stands `anywhere`."""
        wanted = _letters(skill.description)
        found = Counter(self._entry(start, end, skill, wanted) for name in names for start, end in self._places(name))
        found["anywhere"] = self._letters.count(wanted) if len(wanted) >= _TELLING_LETTERS else 0
        return found

    @cached_property
    def _letters(self) -> str:
        return _letters(self._text)

    def _places(self, name: str) -> Iterator[tuple[int, int]]:
        for found in re.finditer(rf"{re.escape(name)}(?![\w-]|:\w)", self._text):
            if not re.match(r"[\w:-]", self._text[found.start() - 1 : found.start()]):
                yield found.span()

    def _entry(self, start: int, end: int, skill: Skill, wanted: str) -> str:
        # Escapes and indentation make a description longer.
        after = self._text[end : end + 6 * len(skill.description) + 100]
        if wanted and not _NEXT_ENTRY.match(after):
            letters = _letters(after)
            shown = max(_shared(letters.removeprefix(label), wanted) for label in _BEFORE_A_DESCRIPTION)
            if shown >= min(len(wanted), _TELLING_LETTERS):
                return "described" if shown == len(wanted) else "cut_short"
        before, rest = self._text[self._text.rfind("\n", 0, start) + 1 : start], after.partition("\n")[0]
        return "name_only" if any(left.search(before) and right.match(rest) for left, right in _ENTRIES) else "mention"


def how_seen(
    skills: Sequence[Skill], request: str, written: Sequence[Sequence[str]], *, prefixed: bool
) -> dict[str, Seen]:
    """By full name. `prefixed` is whether the agent puts a plugin's name before its skills'.

    What the user has `written`, such as instructions, is no offer of a skill. One text of each group is sent, at most.
    """
    whole = SkillEntries(request)
    sent = [[own for own in map(SkillEntries, group) if whole.holds(own)] for group in written] if skills else []
    seen: dict[str, Seen] = {}
    for skill in skills:
        names = {skill.name, skill.declared_name, re.sub(r'[:\\/<>*?"|]', "-", skill.declared_name)}
        names = {f"{skill.plugin}:{name}" for name in names} if skill.plugin and prefixed else names
        found = whole.entries(skill, names)
        for group in sent:
            found -= reduce(or_, (own.entries(skill, names) for own in group), Counter[str]())
        is_unique = found["anywhere"] and sum(skill.description in other.description for other in skills) == 1
        levels = (level for level in _BEST_FIRST if found[level])
        seen[skill.full_name] = next(levels, "described" if is_unique else "not_offered")
    return seen


def _shared(one: str, other: str) -> int:
    """The length of the start that they have in common."""
    differences = (at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differences, min(len(one), len(other)))


def _letters(text: str) -> str:
    decoded = _CODE_POINT.sub(lambda code: chr(int(code[1] or code[2] or code[3], 16)), html.unescape(text))
    return _NO_LETTER.sub("", decoded).casefold()

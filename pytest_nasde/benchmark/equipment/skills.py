"""Skills, checked so that no CLI will silently drop one."""

import codecs
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath

from pytest_nasde.benchmark.files import LITTER, File
from pytest_nasde.errors import ConfigError, Findings

SKILL_FILE = "SKILL.md"
NOT_PART_OF_A_SKILL = LITTER | {"node_modules", ".venv", ".env"}

USER_ONLY = "disable-model-invocation: true"
NAMED_ONLY = "allow_implicit_invocation: false"
FOR_PATHS = "paths"

_QUOTED = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^']|'')*')\s+#.*""")
_BLOCK_MARK = re.compile(r"\A[|>][+-]?\d?\s")
_NO_VALUE = re.compile(r"(~|null)?\s*(#.*\s*)?")


@dataclass(frozen=True)
class Skill:
    name: str
    """Its folder's name."""
    declared_name: str
    description: str
    files: Sequence[File] = field(repr=False)
    plugin: str | None = None

    @property
    def full_name(self) -> str:
        return f"{self.plugin}:{self.name}" if self.plugin else self.name

    @cached_property
    def switches(self) -> frozenset[str]:
        """Its settings by which some CLIs keep it off the list that the model gets."""
        frontmatter = re.split(r"(?m)^---\s*$", self.files[0].content.decode())[1]
        policy = b"".join(file.content for file in self.files if file.path == "agents/openai.yaml")
        found = {
            USER_ONLY: re.match(r"(true|yes|on|1)\b", _value(frontmatter, "disable-model-invocation").lower()),
            NAMED_ONLY: re.search(rb"(?m)^[^#\n]*allow_implicit_invocation\s*:\s*false", policy),
            FOR_PATHS: _value(frontmatter, "paths"),
        }
        return frozenset(switch for switch, is_set in found.items() if is_set)

    def is_named_in(self, text: str) -> bool:
        """As a skill, and not as an ordinary word."""
        name = "|".join(map(re.escape, (self.name, self.declared_name)))
        return bool(
            re.search(
                rf"(?i)(?:(?<!\w)[/$`'\"]|skill:? )(?:[\w-]+:)?(?:{name})(?![\w-])|(?<![\w-])(?:{name}) skill", text
            )
        )


def skills_in(files: Iterable[File], where: str) -> list[Skill]:
    """The skills in a folder of skills. One inside a grouping folder counts too, though most CLIs would not find it."""
    listed, findings = list(files), Findings()
    homes = sorted({PurePosixPath(file.path).parent for file in listed if PurePosixPath(file.path).name == SKILL_FILE})
    homes = [home for home in homes if not any(outer in home.parents for outer in homes)]
    if PurePosixPath() in homes:
        raise ConfigError(f"{where}/{SKILL_FILE}: has to be inside a folder named after the skill")
    skills = []
    for home in homes:
        if (first := next(other for other in homes if other.name == home.name)) != home:
            findings.problems.append(
                f"{where}/{home}: has the same name as {first}, and only one would load; rename one"
            )
        own = [replace(f, path=f.path.removeprefix(f"{home}/")) for f in listed if f.path.startswith(f"{home}/")]
        with findings.gathering():
            skills.append(make_skill(home.name, own, f"{where}/{home}"))
    for top in sorted({file.path.partition("/")[0] for file in listed} - {home.parts[0] for home in homes}):
        is_note = top.lower().startswith(("readme", "license", ".", "_"))
        if not is_note and (top.endswith(".md") or any(file.path.startswith(f"{top}/") for file in listed)):
            findings.problems.append(
                f"{where}/{top}: is not a skill; a skill is a folder with a {SKILL_FILE}, so spelt"
            )
    findings.raise_problems()
    return skills


def make_skill(name: str, files: Sequence[File], where: str) -> Skill:
    source = next((file for file in files if file.path == SKILL_FILE), None)
    if source is None:
        raise ConfigError(f"{where}: has no {SKILL_FILE}, so spelt")
    if source.is_link:
        source = next((file for file in files if file.path.encode() == source.content), source)
    where = f"{where}/{SKILL_FILE}"
    try:
        text = source.content.removeprefix(codecs.BOM_UTF8).decode().replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{where}: line {line} is not UTF-8; save the file as UTF-8") from None
    lines = text.split("\n")
    fences = [number for number, line in enumerate(lines) if line.rstrip() == "---"]
    if not fences or fences[0] > 0:
        raise ConfigError(f"{where}: line 1 is {lines[0][:40]!r}, but the file has to start with its --- frontmatter")
    if len(fences) == 1:
        raise ConfigError(f"{where}: the frontmatter that opens on line 1 is never closed with ---")
    frontmatter = "\n".join(lines[1 : fences[1]])
    description, declared = _value(frontmatter, "description"), _value(frontmatter, "name")
    if not description:
        raise ConfigError(f"{where}: the frontmatter that ends on line {fences[1] + 1} has no description; add one")
    # Claude Code takes a skill without a name, and the others would drop it.
    fields = [line for line in lines[1 : fences[1]] if declared or not re.match(r"name[ \t]*:", line)]
    lines = ["---", *([] if declared else [f"name: {name}"]), *fields, "---", *lines[fences[1] + 1 :]]
    clean = File(SKILL_FILE, "\n".join(lines).encode())
    return Skill(name, declared or name, description, [clean, *(file for file in files if file.path != SKILL_FILE)])


def _value(frontmatter: str, key: str) -> str:
    """Not a YAML parser: the CLIs accept descriptions that one would refuse, such as with a colon inside."""
    found = re.search(rf"^{key}[ \t]*:[ \t]*(.*(?:\n(?:[ \t].*)?)*)", frontmatter + "\n", re.MULTILINE)
    if not found or _NO_VALUE.fullmatch(found[1]):
        return ""
    value = " ".join(_BLOCK_MARK.sub("", found[1]).split())
    return (commented[1] if (commented := _QUOTED.fullmatch(value)) else value).strip("\"' ")

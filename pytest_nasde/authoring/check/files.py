"""The checks of a task that only read files."""

import re

from pytest_nasde.authoring.check.subject import Subject
from pytest_nasde.authoring.validation import leaked_lines
from pytest_nasde.benchmark.files import File
from pytest_nasde.benchmark.rubric import CRITERIA, Dimension
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.host.text import counted, one_line, some

PATCH_SUFFIXES = (".patch", ".diff")

_HASH = re.compile(r"[0-9a-fA-F]{7,64}")
_LINES_SHOWN = 5


def check_rubric(subject: Subject) -> None:
    rubric = subject.task.rubric
    if subject.task.config.nasde.nop_passes and not (rubric.for_model or rubric.checked):
        subject.fault("task.toml", f"nasde.nop_passes: nothing tells work from no work; add {CRITERIA} or a check")
    unchecked = [dimension for dimension in rubric.dimensions if dimension.name not in rubric.checked]
    if unchecked and not rubric.criteria:
        names = some([dimension.name for dimension in unchecked])
        subject.fault(CRITERIA, f"is missing, so nothing scores {names}; write a section for each")
    elif len(rubric.dimensions) > 1:
        for dimension in (dimension for dimension in unchecked if not _has_section(rubric.criteria, dimension)):
            remedy = "the reviewer would make up its own scale; add a heading with its name, and what earns the points"
            subject.fault(CRITERIA, f"has no section for the dimension {dimension.name}, so {remedy}")


def _has_section(criteria: str, dimension: Dimension) -> bool:
    """A heading that names it, or a paragraph, list item or table row that starts with its name."""
    names = [words for name in (dimension.name, dimension.title) if (words := _words(name))]
    for line in criteria.splitlines():
        words, is_heading = _words(line), line.lstrip().startswith(("#", "**"))
        start = re.sub(r"^(dimension )?(\d+ )*", "", words)
        if any(f" {name}" in f" {words}" if is_heading else start.startswith(name) for name in names):
            return True
    return False


def _words(text: str) -> str:
    return "".join(f"{word} " for word in re.findall(r"[^\W_]+", text.casefold()) if word != "and")


def check_refs(subject: Subject) -> None:
    task, source = subject.task, subject.source
    written, plugin = task.config.nasde.source, task.config.nasde.plugin
    if source and written.git and not (_HASH.fullmatch(written.ref) and source.content.startswith(written.ref.lower())):
        remedy = f'write ref = "{source.commit}"' if source.commit else "name a commit, or use path instead of git"
        subject.fault("task.toml", f"nasde.source.ref: {written.ref!r} is not pinned, so the task can change; {remedy}")
    if plugin and plugin.ref and not _HASH.fullmatch(plugin.ref):
        subject.fault("task.toml", f"nasde.plugin.ref: {plugin.ref!r} is not pinned; write a commit's hash")
    image = task.config.environment.docker_image or ("" if task.dockerfile else task.base_image)
    if image and image.rpartition("/")[2].partition(":")[2] in {"", "latest"}:
        subject.warn("task.toml", f"the image {image} differs from one machine to the next; name a version or digest")


def moving_refs(variant: Variant) -> list[str]:
    """Warnings, since a variant may be meant to follow a branch."""
    refs = [("skill", own.ref) for own in variant.config.skill] + [("plugin", own.ref) for own in variant.config.plugin]
    return [
        f"{variant.where}: {key}.ref: {ref!r} is not pinned; write a commit's hash, unless it is meant to move"
        for key, ref in refs
        if ref and not _HASH.fullmatch(ref)
    ]


def check_instruction(subject: Subject) -> None:
    task = subject.task
    patch = subject.solved.patch if subject.solved else "\n".join(map(_as_patch, task.solution))
    leaked = [line for line in leaked_lines(task.instruction, patch) if not subject.starts_with(line)]
    if not leaked:
        return
    quoted = "".join(f"\n{one_line(line)}" for line in leaked[:_LINES_SHOWN])
    text = f"gives away {counted(len(leaked), 'line')} of the solution; describe the behaviour instead"
    where = "steps/*/instruction.md" if task.config.steps else "instruction.md"
    if subject.solved or task.has_source or not (task.dockerfile or task.config.environment.docker_image):
        subject.fault(where, text + quoted)
    else:
        subject.warn(where, f"{text}, unless the image starts with them{quoted}")


def _as_patch(file: File) -> str:
    """Without a trial, each line of the solution's files may be one that it adds."""
    text = file.content.decode(errors="replace")
    if file.path.endswith(PATCH_SUFFIXES) or re.search(r"^\+\+\+ \S.*\n@@ ", text, re.MULTILINE):
        return text
    return "\n".join([f"+++ b/{file.path}", *(f"+{line}" for line in text.splitlines())])

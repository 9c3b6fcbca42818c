"""Everything that a variant and a task give the agent apart from the prompt, and variants that lack a part of it."""

import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pytest_nasde.benchmark.documents import read_document, shown
from pytest_nasde.benchmark.equipment.mcp import McpServer, servers_in
from pytest_nasde.benchmark.equipment.plugins import Plugin, load_plugin
from pytest_nasde.benchmark.equipment.referenced import referenced_files
from pytest_nasde.benchmark.equipment.skills import NOT_PART_OF_A_SKILL, SKILL_FILE, Skill, make_skill, skills_in
from pytest_nasde.benchmark.files import File, read_file
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.variables import REFERENCE, expand
from pytest_nasde.benchmark.variant import INSTRUCTION_FILES, Omission, Variant
from pytest_nasde.errors import ConfigError, Findings

SKILL_FOLDERS = {"skills": "claude", "agents_skills": "codex", "gemini_skills": "gemini"}
SANDBOX_VARIABLES = ("HOME", "PATH", "PWD", "CLAUDE_PROJECT_DIR", "NASDE_WORKDIR", "NASDE_LOGS")
"""A server's references to these mean the sandbox's values, never the host's."""

_SKILLS_HOME = re.compile(r"(~/)?\.(claude|agents|codex|gemini|cursor)/skills/")
_ALWAYS_READ = re.compile(r"(~/)?(\.(claude|codex|gemini)/)?((CLAUDE|CLAUDE\.local|AGENTS|GEMINI)\.md|rules/.*\.md)")
# Staged as plain files, these would go unread by most CLIs, and their servers unproved.
_SERVER_FILES = ("~/.claude.json", "~/.claude/.claude.json", ".mcp.json")
_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class Equipment:
    files: Sequence[File] = ()
    """Instruction files too. A path is relative to the working directory, starts with `~/`, or is absolute."""
    skills: Sequence[Skill] = ()
    """The plugins' too."""
    servers: dict[str, McpServer] = field(default_factory=dict, repr=False)
    """The plugins' too. `${VAR}` references are not filled in."""
    plugins: Sequence[Plugin] = ()
    claude_config: dict[str, Any] = field(default_factory=dict, repr=False)
    host_servers: frozenset[str] = frozenset()
    """The servers whose `localhost` is the user's machine, not the sandbox."""
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    """The host's values for the servers' references."""
    own_plugins: frozenset[str] = frozenset()
    """The names of those that come from the variant, not from the task."""

    @property
    def instruction_files(self) -> list[str]:
        return [file.path for file in self.files if file.path in INSTRUCTION_FILES]

    @property
    def read_up_front(self) -> list[File]:
        """By one CLI or another."""
        return [file for file in self.files if _ALWAYS_READ.fullmatch(file.path)]

    def context_tokens(self, unread: Iterable[str] = ()) -> int:
        """An estimate of what is in the model's context before it does anything."""
        read = [file for file in self.read_up_front if file.path not in unread]
        listing = sum(len(skill.full_name) + len(skill.description) for skill in self.skills)
        return -(-(sum(len(file.content) for file in read) + listing) // _CHARACTERS_PER_TOKEN)

    def plugin_of(self, server: str) -> str | None:
        return next((plugin.name for plugin in self.plugins if server in plugin.servers), None)


def equip(task: Task, variant: Variant) -> Equipment:
    findings, config, frozen = Findings(), variant.config, variant.project.frozen
    files = {name: File(name, text.encode()) for name, text in variant.instructions.items()}
    workdir = task.config.environment.workdir or "/app"
    for target, written in config.files.items():
        with findings.gathering():
            copied = frozen(_copied, target, variant.host_path(written), workdir, f"{variant.where}: files: {target}")
            files |= {file.path: file for file in copied}
    files |= {file.path: file for file in variant.given_files}
    skills = _own_skills(variant, files, findings)

    own_servers: dict[str, McpServer] = {}
    claude_config: dict[str, Any] = {}
    with findings.gathering():
        if variant.folder and frozen(Path.exists, path := variant.folder / "claude_config.json"):
            claude_config = dict(frozen(read_document, path))
            own_servers |= servers_in(claude_config, shown(path))
    for staged in [files.pop(name) for name in _SERVER_FILES if name in files]:
        with findings.gathering():
            document = _parsed(staged, variant)
            own_servers |= servers_in(document, f"{variant.where}: files: {staged.path}")
            claude_config |= document if staged.path != ".mcp.json" else {}
    own_servers |= config.mcp_servers
    servers = {server.name: server for server in task.config.environment.mcp_servers} | own_servers

    plugins, own_plugins = _plugins(task, variant, frozenset(servers), findings)
    if variant.omission:
        _, kind, name = variant.omission
        files = {path: file for path, file in files.items() if kind != "instructions" or path not in INSTRUCTION_FILES}
        skills = [skill for skill in skills if ("skill", skill.name) != (kind, name)]
        servers = {key: server for key, server in servers.items() if ("mcp_server", key) != (kind, name)}
        plugins = [plugin for plugin in plugins if ("plugin", plugin.name) != (kind, name)]
    skills += [skill for skill in task.image_skills if skill.name not in {own.name for own in skills}]
    for plugin in plugins:
        clashes = servers.keys() & plugin.servers
        findings.problems += [f"{variant.where}: two plugins have an MCP server named {name!r}" for name in clashes]
        servers |= plugin.servers
        skills += plugin.skills

    variables: dict[str, str] = {}
    with findings.gathering():
        variables = _host_values(servers, variant)
    findings.raise_problems()
    claude_config = {key: value for key, value in claude_config.items() if key != "mcpServers"}
    return Equipment(
        list(files.values()), skills, servers, plugins, claude_config, frozenset(own_servers), variables, own_plugins
    )


def _plugins(
    task: Task, variant: Variant, servers: frozenset[str], findings: Findings
) -> tuple[list[Plugin], frozenset[str]]:
    """Also the names of the variant's own. Its version of the task's plugin takes that one's place."""
    own, of_task, where, frozen = [], [], f"{variant.where}: plugin", variant.project.frozen
    for reference in variant.config.plugin:
        with findings.gathering():
            own.append(load_plugin(reference, variant.host_path("."), servers, where, frozen))
    if variant.config.plugins and task.config.nasde.plugin:
        with findings.gathering():
            of_task.append(
                load_plugin(task.config.nasde.plugin, task.folder, servers, f"{task.where}: nasde.plugin", frozen)
            )
    plugins = list({plugin.name: plugin for plugin in (*of_task, *own)}.values())
    findings.problems += [f"{where}: two are named {name!r}; remove one" for name in _repeated(p.name for p in own)]
    findings.problems += [
        f"{where}: two would be installed in {root}; change an install_root"
        for root in _repeated(p.root for p in plugins)
    ]
    return plugins, frozenset(plugin.name for plugin in own)


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _copied(target: str, source: Path, workdir: str, where: str) -> list[File]:
    path = posixpath.normpath(target + source.name if target.endswith("/") and source.is_file() else target)
    for start, meaning in ((workdir, "."), ("/root", "~"), ("$HOME", "~")):
        if f"{path}/".startswith(f"{start}/"):
            path = posixpath.normpath(meaning + path.removeprefix(start))
    if {"..", ".git"} & set(path.split("/")) or "\n" in path:
        raise ConfigError(f"{where}: should be a path in the working directory, under ~/, or absolute")
    if source.is_file():
        if path in {".", "~", "/"}:
            raise ConfigError(f"{where}: is a folder; end it with / or add the file's name")
        return [read_file(source, path)]
    if not source.is_dir():
        raise ConfigError(f"{where}: {shown(source)} does not exist; the path starts at the variant's folder")
    inside = referenced_files(source, "", NOT_PART_OF_A_SKILL, where)
    return inside if path == "." else [file.under(path) for file in inside]


def _own_skills(variant: Variant, files: dict[str, File], findings: Findings) -> list[Skill]:
    """Later sources win a name. Skills among `files` are taken out of it, to be checked and proved like the rest."""
    skills, frozen = list[Skill](), variant.project.frozen
    for reference in variant.config.skill:
        folder = variant.host_path(reference.path)
        with findings.gathering():
            found = frozen(referenced_files, folder, reference.ref, NOT_PART_OF_A_SKILL, f"{variant.where}: skill")
            is_single = any(file.path.lower() == SKILL_FILE.lower() for file in found) or not found
            skills += [make_skill(folder.name, found, shown(folder))] if is_single else skills_in(found, shown(folder))
    findings.problems += [
        f"{variant.where}: skill: two are named {name!r}, and only one would load; rename or remove one"
        for name in _repeated(skill.name for skill in skills)
    ]
    for name in sorted(SKILL_FOLDERS, key=lambda name: SKILL_FOLDERS[name] == variant.config.agent):
        if variant.folder and frozen(Path.is_dir, folder := variant.folder / name):
            with findings.gathering():
                found = frozen(referenced_files, folder, "", NOT_PART_OF_A_SKILL, variant.where)
                skills += skills_in(found, shown(folder))
    with findings.gathering():
        skills += skills_in(list(_take_skill_files(files)), f"{variant.where}: files: skills")
    by_name = {skill.name: skill for skill in skills}
    for name, given in variant.given_skills.items():
        merged = {file.path: file for file in (*(by_name[name].files if name in by_name else ()), *given)}
        with findings.gathering():
            by_name[name] = make_skill(name, list(merged.values()), f"{variant.where}: skills: {name}")
    return list(by_name.values())


def _take_skill_files(files: dict[str, File]) -> Iterator[File]:
    for path in list(files):
        if home := _SKILLS_HOME.match(path):
            yield replace(files.pop(path), path=path[home.end() :])


def _parsed(file: File, variant: Variant) -> Any:
    try:
        return json.loads(file.content.decode("utf-8-sig"))
    except ValueError as error:
        raise ConfigError(f"{variant.where}: files: {file.path} is not valid JSON: {error}") from None


def _host_values(servers: dict[str, McpServer], variant: Variant) -> dict[str, str]:
    found = (
        reference for server in servers.values() for text in server.texts() for reference in REFERENCE.finditer(text)
    )
    wanted = {reference[0]: reference["name"] for reference in found if reference["name"] not in SANDBOX_VARIABLES}
    environ = variant.project.environ | variant.variables().values
    # Raises for each reference that has neither a value nor a default.
    expand({written: written for written in wanted}, environ, f"{variant.where}: an MCP server")
    return {name: environ[name] for name in wanted.values() if name in environ}


def ablations(variant: Variant, tasks: Iterable[Task]) -> list[Variant]:
    """Variants that each lack one part, to show what it adds. Each runs only the tasks that have that part."""
    scopes = defaultdict(list)
    for task in filter(variant.covers, tasks):
        for part in _parts(equip(task, variant)):
            scopes[part].append(task.name)
    return [
        replace(
            variant,
            name="-".join(filter(None, (variant.name, "no", kind.removesuffix("_server"), name))),
            config=variant.config.model_copy(update={"tasks": scope}),
            omission=Omission(variant.name, kind, name),
        )
        for (kind, name), scope in scopes.items()
    ]


def _parts(equipment: Equipment) -> Iterator[tuple[str, str]]:
    """A plugin is left out whole, with its skills and servers."""
    yield from [("instructions", "")] if equipment.instruction_files else []
    yield from (("skill", skill.name) for skill in equipment.skills if not skill.plugin)
    yield from (("mcp_server", name) for name in equipment.servers if not equipment.plugin_of(name))
    yield from (("plugin", plugin.name) for plugin in equipment.plugins)

"""Claude Code plugins, which other agents get the skills and MCP servers of."""

import json
import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from shlex import quote
from typing import Any

from pytest_nasde.benchmark.documents import shown
from pytest_nasde.benchmark.equipment.mcp import McpServer, mcp_json, servers_in
from pytest_nasde.benchmark.equipment.referenced import referenced_files
from pytest_nasde.benchmark.equipment.skills import SKILL_FILE, Skill, make_skill, skills_in
from pytest_nasde.benchmark.files import LITTER, File, files_digest
from pytest_nasde.benchmark.task_file import PluginReference
from pytest_nasde.errors import ConfigError
from pytest_nasde.host.cache import digest
from pytest_nasde.host.frozen import Frozen

MANIFEST = ".claude-plugin/plugin.json"
LEFTOVER = "_nasde-plugin"
ROOT_VARIABLE = "${CLAUDE_PLUGIN_ROOT}"
_EXTRAS = (
    ("hooks", "hooks", "hooks"),
    ("commands", "commands", "commands"),
    ("subagents", "agents", "agents"),
    ("output styles", "outputStyles", "output-styles"),
    ("language servers", "lspServers", ".lsp.json"),
    ("settings", "settings", "settings.json"),
    ("programs on PATH", "bin", "bin"),
)


@dataclass(frozen=True)
class Plugin:
    name: str
    root: str
    """Where it is in the sandbox."""
    build: str
    files: Sequence[File] = field(repr=False)
    skills: Sequence[Skill] = field(repr=False)
    """With the plugin's variables filled in, for agents that take them on their own."""
    servers: dict[str, McpServer] = field(repr=False)

    @property
    def build_script(self) -> str:
        variables = f"CLAUDE_PLUGIN_ROOT={quote(self.root)} CLAUDE_PLUGIN_DATA={quote(self.root)}-data"
        return f"cd {quote(self.root)} || exit; export {variables}; {self.build or 'true'}"

    @cached_property
    def extras(self) -> list[str]:
        """What it has that only Claude Code takes."""
        manifest = json.loads(next(file.content for file in self.files if file.path == MANIFEST))
        tops = {file.path.partition("/")[0] for file in self.files}
        return [noun for noun, key, path in _EXTRAS if manifest.get(key) or path in tops]

    @cached_property
    def key(self) -> str:
        return digest(self.root, self.build, files_digest(self.files))


def load_plugin(
    reference: PluginReference, home: Path, overridden: Collection[str], where: str, frozen: Frozen
) -> Plugin:
    """`overridden` names the servers that the task or the variant declares itself."""
    folder = (home / Path(reference.path).expanduser()).resolve()
    # What the build would install again need not be carried.
    skip = LITTER | {".env", ".venv"} | ({"node_modules"} if reference.build else set())
    files = {file.path: file for file in frozen(referenced_files, folder, reference.ref, skip, where)}
    label = shown(folder)
    if MANIFEST not in files:
        raise ConfigError(f"{where}: {label} has no {MANIFEST}")
    manifest = _json(files, MANIFEST, label)
    name = manifest.get("name")
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise ConfigError(f'{label}/{MANIFEST}: name: should be one word, such as "my-plugin"')
    root = reference.install_root or f"/opt/{name}"

    def expand(text: str) -> str:
        return text.replace(ROOT_VARIABLE, root).replace("${CLAUDE_PLUGIN_DATA}", f"{root}-data")

    defaults = {
        "CLAUDE_PLUGIN_ROOT": root,
        "CLAUDE_PLUGIN_DATA": f"{root}-data",
        "CLAUDE_PROJECT_DIR": "${NASDE_WORKDIR}",
    }
    servers = {
        key: server.model_copy(update={"env": defaults | server.env | reference.env}).rewritten(expand)
        for key, server in _servers(files, manifest, label).items()
        if key not in overridden
    }
    # Claude Code reads the servers from the plugin itself, so they are written back with the user's `env`.
    manifest.pop("mcpServers", None)
    files[MANIFEST] = File(MANIFEST, json.dumps(manifest, indent=2).encode())
    files[".mcp.json"] = File(".mcp.json", mcp_json(servers).encode())

    skills = []
    for skill in _skills(files, manifest, label):
        own_file, *others = skill.files
        filled = File(SKILL_FILE, expand(own_file.content.decode()).encode())
        skills.append(replace(skill, plugin=name, description=expand(skill.description), files=[filled, *others]))
    return Plugin(name, root, reference.build, list(files.values()), skills, servers)


def _json(files: dict[str, File], path: str, label: str) -> dict[str, Any]:
    try:
        document = json.loads(files[path].content.decode("utf-8-sig"))
    except (KeyError, ValueError) as error:
        raise ConfigError(f"{label}/{path}: is missing or is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ConfigError(f"{label}/{path}: should hold a JSON object")
    return document


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _servers(files: dict[str, File], manifest: dict[str, Any], label: str) -> dict[str, McpServer]:
    servers: dict[str, McpServer] = {}
    for source in [*files.keys() & {".mcp.json"}, *_listed(manifest.get("mcpServers"))]:
        path = posixpath.normpath(source) if isinstance(source, str) else MANIFEST
        document = _json(files, path, label) if isinstance(source, str) else source
        servers |= servers_in(document, f"{label}/{path}", bare=True)
    return servers


def _skills(files: dict[str, File], manifest: dict[str, Any], label: str) -> list[Skill]:
    skills: dict[str, Skill] = {}
    for folder in dict.fromkeys(posixpath.normpath(str(path)) for path in ["skills", *_listed(manifest.get("skills"))]):
        inside = [
            replace(f, path=path.removeprefix(f"{folder}/"))
            for path, f in files.items()
            if path.startswith(f"{folder}/")
        ]
        if f"{folder}/{SKILL_FILE}" in files and folder != "skills":
            found = [make_skill(posixpath.basename(folder), inside, f"{label}/{folder}")]
        else:
            # A plugin's skills may share helpers in a folder beside them.
            tops = {f.path.partition("/")[0] for f in inside if f.path.lower().partition("/")[2] == SKILL_FILE.lower()}
            found = skills_in([file for file in inside if file.path.partition("/")[0] in tops], f"{label}/{folder}")
        skills |= {skill.name: skill for skill in found}
    return list(skills.values())

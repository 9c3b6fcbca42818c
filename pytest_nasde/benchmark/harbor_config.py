"""harbor_config.json, which nasde-toolkit writes into a variant and users then add to."""

import re
from pathlib import Path
from typing import Any

from pydantic import Field

from pytest_nasde.benchmark.documents import Positive, Table, Texts, Variables, Word, load, shown
from pytest_nasde.benchmark.equipment.mcp import NamedMcpServer
from pytest_nasde.errors import ConfigError, Findings

FILE_NAME = "harbor_config.json"

_BY_NAME = {"claude-code": "claude", "gemini-cli": "gemini", "cursor-cli": "cursor", "copilot-cli": "copilot"}
_BY_NAME |= {name: name for name in ("claude", "codex", "gemini", "aider", "cursor", "opencode", "pi", "oracle", "nop")}
_OUR_MODULES = re.compile(r"(?:nasde_toolkit\.agents\.configurable_|harbor\.agents\.(?:installed\.)?)(\w+):\w+")
_GENERATED = re.compile(
    r"([A-Za-z]:)?(/.*)?/variants/(?P<home>[^/]+)/"
    r"((CLAUDE|AGENTS|GEMINI)\.md|claude_config\.json|(agents_|gemini_)?skills/.*)"
)
# Harbor keeps Claude Code's own folder here.
_CLAUDE_HOME = re.compile(r"\A/logs/agent/sessions/")


class _Options(Table):
    sandbox_files: dict[str, Word] = Field(default_factory=dict)
    reasoning_effort: Word | None = None
    max_turns: Any = None
    version: Word | None = None


class _Entry(Table):
    name: str | None = None
    import_path: Word | None = None
    model_name: Word | None = None
    override_timeout_sec: Positive | None = None
    kwargs: _Options = Field(default_factory=_Options)
    skills: Texts = Field(default_factory=list)
    env: Variables = Field(default_factory=dict)
    mcp_servers: list[NamedMcpServer] = Field(default_factory=list)
    derived_keys: list[str] = Field(default_factory=list, alias="_nasde_derived_keys")
    derived_skills: list[str] = Field(default_factory=list, alias="_nasde_derived_skills")


class _File(Table):
    agents: list[_Entry] = Field(max_length=1)


def apply_harbor_config(settings: dict[str, Any], folder: Path, root: Path, findings: Findings) -> dict[str, Any]:
    """`settings` are variant.toml's. As in nasde-toolkit, what harbor_config.json says wins."""
    path = folder / FILE_NAME
    entries = load(path, _File, findings).agents if path.exists() else []
    if not entries:
        return settings
    entry, options = entries[0], entries[0].kwargs
    # nasde-toolkit rewrites the generated parts on every run, so variant.toml is the newer word on these.
    stated = {"agent": _agent(entry, settings, shown(path)), "reasoning_effort": options.reasoning_effort}
    stated |= {"max_turns": options.max_turns, "agent_version": options.version}
    ruling = {"model": entry.model_name, "timeout_sec": entry.override_timeout_sec}
    merged: dict[str, Any] = {key: value for key, value in stated.items() if value} | settings
    merged |= {key: value for key, value in ruling.items() if value}

    # A copied variant still names the folder that the file was generated in.
    homes = {folder.name, entry.name or folder.name}
    files = {
        _CLAUDE_HOME.sub("~/.claude/", target): str(root / source)
        for target, source in options.sandbox_files.items()
        if target not in entry.derived_keys and not _is_generated(source, homes)
    }
    skills = [
        s for s in entry.skills if s not in entry.derived_skills and not _is_generated(f"{s.rstrip('/')}/", homes)
    ]
    servers = {s.name: s.model_dump(exclude={"name"}, exclude_none=True) for s in entry.mcp_servers}
    for key, table in (("files", files), ("env", entry.env), ("mcp_servers", servers)):
        if table and isinstance(merged.setdefault(key, {}), dict):
            merged[key] = merged[key] | table
    if skills and isinstance(merged.setdefault("skill", []), list):
        merged["skill"] = [*merged["skill"], *({"path": str(root / skill)} for skill in skills)]
    return merged


def _agent(entry: _Entry, settings: dict[str, Any], where: str) -> str | None:
    if entry.import_path is None:
        if entry.name in _BY_NAME or "agent" in settings:
            return _BY_NAME.get(entry.name or "")
        raise ConfigError(
            f"{where}: name: the Harbor agent {entry.name!r} is not supported; use one of {', '.join(_BY_NAME)}"
        )
    found = _OUR_MODULES.fullmatch(entry.import_path)
    if agent := found and _BY_NAME.get(found[1].replace("_", "-")):
        return agent
    raise ConfigError(
        f"{where}: import_path: {entry.import_path!r} is a Harbor agent, which cannot run here; "
        'port it and name it as agent = "module:Class" in variant.toml, without this key'
    )


def _is_generated(source: str, homes: set[str]) -> bool:
    """Generated entries name the variant's own files by absolute paths, often another machine's."""
    found = _GENERATED.fullmatch(source.replace("\\", "/"))
    return bool(found and found["home"] in homes)

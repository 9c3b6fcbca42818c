"""The files through which a repository configures coding agents."""

import re

_AGENT_FILE = re.compile(
    r"(^|/)((CLAUDE|CLAUDE\.local|AGENTS|AGENTS\.override|GEMINI)\.md$|\.mcp\.json$|\.cursorrules$|\.aider\.conf\.yml$"
    r"|\.(claude|codex|agents|gemini|cursor)(/|$))"
)


def is_agent_file(path: str) -> bool:
    return bool(_AGENT_FILE.search(path))

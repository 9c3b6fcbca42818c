"""Gitignore patterns, matched by git itself."""

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from pytest_nasde.host.programs import NEUTRAL_GIT, empty_repository, git, join_paths, split_paths


def ignored(paths: Iterable[str], rules: Mapping[str, bytes]) -> set[str]:
    """Which of the relative `paths` the `rules` ignore. Each rule file is keyed by its own relative path."""
    # Git would read a leading colon as pathspec magic.
    asked = [f"./{path}" for path in paths]
    if not asked or not rules:
        return set()
    with tempfile.TemporaryDirectory(prefix="nasde-") as scratch:
        for path, content in rules.items():
            rule_file = Path(scratch, path)
            rule_file.parent.mkdir(parents=True, exist_ok=True)
            rule_file.write_bytes(content)
        env = {**NEUTRAL_GIT, "GIT_DIR": str(empty_repository()), "GIT_WORK_TREE": scratch, "GIT_FLUSH": "0"}
        command = ("-c", "core.ignoreCase=false", "check-ignore", "--no-index", "--stdin", "-z")
        answer = git(Path(scratch), *command, env=env, stdin=join_paths(asked), accept=(0, 1))
    return {path.removeprefix("./") for path in split_paths(answer)}


def matching(paths: Iterable[str], patterns: Iterable[str]) -> set[str]:
    lines = "\n".join(patterns)
    return ignored(paths, {".gitignore": lines.encode()}) if lines else set()

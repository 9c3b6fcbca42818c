"""YAML, and Markdown with YAML frontmatter."""

import re
from pathlib import Path
from typing import Any

import yaml

from pytest_nasde.benchmark.documents import read_text, shown
from pytest_nasde.errors import ConfigError

_FRONTMATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)


class _TextLoader(yaml.SafeLoader):
    """Leaves numbers and booleans as text for the model to read: the commit 0123456 is no octal number."""

    yaml_implicit_resolvers = {  # noqa: RUF012 - the base class declares it
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items() if value is not None}


def read_yaml(path: Path) -> dict[str, Any]:
    return _parse(read_text(path), path)


def read_markdown(path: Path) -> tuple[dict[str, Any], str]:
    """The frontmatter and the body."""
    text = read_text(path)
    if found := _FRONTMATTER.match(text):
        return _parse("\n" * text.count("\n", 0, found.start(1)) + found[1], path), found[2].strip()
    if text.lstrip().startswith("---"):
        raise ConfigError(f"{shown(path)}: the frontmatter is never closed with ---")
    return {}, text.strip()


def _parse(text: str, path: Path) -> dict[str, Any]:
    try:
        data = yaml.load(text, _TextLoader) or {}
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ConfigError(f"{shown(path)}: is not valid YAML: {line}{error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{shown(path)}: is not valid YAML: {error}") from None
    if not isinstance(data, dict):
        raise ConfigError(f"{shown(path)}: should hold keys and values")
    return data

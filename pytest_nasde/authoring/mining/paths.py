"""What a path says about a file: test, source, build file or something else."""

import posixpath
import re
from functools import cache
from typing import Literal

Role = Literal["test", "source", "build", "other"]

LANGUAGES = {
    "python": ".py .pyi .pyx",
    "javascript": ".js .jsx .mjs .cjs .vue .svelte",
    "typescript": ".ts .tsx .mts .cts",
    "go": ".go",
    "rust": ".rs",
    "java": ".java",
    "kotlin": ".kt",
    "scala": ".scala",
    "csharp": ".cs",
    "fsharp": ".fs",
    "c": ".c .h",
    "cpp": ".cc .cpp .cxx .hpp",
    "ruby": ".rb",
    "php": ".php",
    "swift": ".swift",
    "elixir": ".ex .exs",
    "lua": ".lua",
    "shell": ".sh .bash .bats",
}
_BY_SUFFIX = {suffix: language for language, suffixes in LANGUAGES.items() for suffix in suffixes.split()}

TEST_FOLDER = re.compile(r"(?:^|/)(?:[Tt]ests?|spec|__tests__|__snapshots__|testdata|[^/]+\.\w*Tests?)/")
_TEST_NAME = re.compile(
    r"(^|/)(test[_-][^/]*\.(py|[cm]?[jt]s|rb|sh|c)|tests?\.(py|[cm]?[jt]s|rs)|conftest\.py)$"
    r"|[_.](test|spec|test-d)\.\w+$|Tests?\.(java|kt|cs|php)$"
)
_BUILD = re.compile(
    r"(^|/)(pyproject\.toml|setup\.(py|cfg)|(tox|pytest)\.ini|[^/]*requirements[^/]*\.txt|[^/]+\.lock|Makefile"
    r"|package(-lock)?\.json|pnpm-lock\.yaml|tsconfig[^/]*\.json|[^/]+\.config\.[cm]?[jt]s|go\.(mod|sum)|Cargo\.toml"
    r"|pom\.xml|[^/]+\.gradle(\.kts)?|[^/]+\.([cf]sproj|slnx?|props))$"
)
_BESIDE_THE_PRODUCT = re.compile(r"(docs?|examples?|bench(es|marks?)?|\.[^/]+)/")


def language_of(path: str) -> str | None:
    return _BY_SUFFIX.get(posixpath.splitext(path)[1])


@cache
def role_of(path: str) -> Role:
    if TEST_FOLDER.search(path) or _TEST_NAME.search(path):
        return "test"
    if _BUILD.search(path):
        return "build"
    return "source" if language_of(path) and not _BESIDE_THE_PRODUCT.match(path) else "other"

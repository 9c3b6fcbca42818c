"""The commands that are read off a repository's files. None of them is run here."""

import json

import pytest

from pytest_nasde.authoring.mining.toolchains import Tree, detect

PYPROJECT = (
    '[project]\nname = "my-app"\ndependencies = ["attrs>=1"]\noptional-dependencies.test = ["my_app[x]", "mock"]'
)


def package(script):
    return {"package.json": json.dumps({"scripts": {"test": script}, "devDependencies": {"some": "1"}})}


@pytest.mark.parametrize(
    ("language", "files", "test", "command", "install"),
    [
        ("python", {"pyproject.toml": PYPROJECT}, "tests/test_a.py", "pytest tests/test_a.py", "'attrs>=1' mock"),
        ("typescript", package("eslint . && vitest"), "a.test.ts", "vitest run a.test.ts", "npm install"),
        ("javascript", package("mocha -r env test/"), "test/a.js", "mocha -r env test/a.js", "npm install"),
        ("javascript", {**package("make check"), "yarn.lock": ""}, "test/a.js", "npm test", "yarn@1 install"),
        ("go", {"go.mod": "", "p/a_test.go": ""}, "p/testdata/x/in.txt", "-count=1 ./p", "go mod download"),
        ("rust", {"Cargo.toml": "", "c/Cargo.toml": ""}, "c/tests/a.rs", "c/Cargo.toml --test a", "cargo fetch"),
        ("java", {"pom.xml": ""}, "src/test/java/ATest.java", "-Dtest=ATest", "go-offline"),
        (
            "java",
            {"settings.gradle": "", "m/build.gradle": ""},
            "m/src/test/ATest.java",
            ":m:test --tests ATest",
            "gradle",
        ),
        ("csharp", {"A.Tests/A.csproj": ""}, "A.Tests/x/B.cs", "dotnet test A.Tests/A.csproj", "dotnet restore"),
    ],
)
def test_the_commits_own_tests_are_chosen(language, files, test, command, install):
    toolchain = detect(language, Tree(frozenset({*files, test}), [test], lambda path: files.get(path, "")))
    assert command in toolchain.test
    assert install in toolchain.dependencies[0] and "my_app" not in toolchain.dependencies[0]

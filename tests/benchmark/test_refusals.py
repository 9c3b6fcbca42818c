from pathlib import Path

import pytest

from pytest_nasde.benchmark.documents import parse_document, validate
from pytest_nasde.benchmark.rubric import DimensionsFile
from pytest_nasde.errors import ConfigError, Findings


@pytest.mark.parametrize("depth", [60, 100_000])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", lambda n: "[" * n + "]" * n),
        ("a.toml", lambda n: "a = " + "[" * n + "]" * n),
        ("a.toml", lambda n: "a." * n + "a = 1"),
        ("a.toml", lambda n: "[" + '"a".' * n + "a]"),
    ],
)
def test_deep_nesting_is_refused(name, text, depth):
    with pytest.raises(ConfigError, match="nested more than 50 levels"):
        parse_document(text(depth), Path(name))


def test_dots_in_text_and_numbers_are_no_nesting():
    dots = "a." * 99
    text = f'# {dots}\na = "\\"{dots}"\nb = \'\'\'\n{dots}\'\'\'\nc = """\n{dots}"""\nd = [{"1.5," * 99}]'
    assert parse_document(text, Path("a.toml")) == {"a": f'"{dots}', "b": dots, "c": dots, "d": [1.5] * 99}


def test_no_dimension_is_named_total():
    with pytest.raises(ConfigError, match="named 'Total'"):
        validate({"dimensions": [{"name": "Total", "max_score": 5}]}, DimensionsFile, "file", Findings())


@pytest.mark.parametrize(
    ("text", "said"),
    [("", "is empty"), ("// note\n{}", "remove the comment"), ('{"a": 1,}', "comma"), ('{"a": 1, "a": 2}', "twice")],
)
def test_broken_json_is_explained(text, said):
    with pytest.raises(ConfigError, match=said):
        parse_document(text, Path("a.json"))


def test_nan_is_not_taken_for_a_repeated_key():
    assert list(parse_document('{"a": NaN}', Path("a.json"))) == ["a"]

import xml.etree.ElementTree as ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_nasde.host.text import compact, dollars, duration, one_line, percent


@given(st.text(st.characters(exclude_categories=[]) | st.sampled_from("\x1b[]0;m\x07\r\n\ud800\uffff<&")))
def test_any_text_survives_xml_on_one_line(text):
    line = one_line(text)
    assert ElementTree.fromstring(ElementTree.tostring(ElementTree.Element("a", b=line))).get("b") == line
    assert not set(line) & set("\x1b\r\n")


@pytest.mark.parametrize(
    ("show", "value", "expected"),
    [
        (percent, 0.999, "99%"),
        (percent, 0.001, "1%"),
        (duration, 59.96, "1 min 0 s"),
        (compact, 999_999, "1.0M"),
        (dollars, 0.0042, "$0.0042"),
    ],
)
def test_rounding_does_not_mislead(show, value, expected):
    assert show(value) == expected

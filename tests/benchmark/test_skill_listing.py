"""The forms in which a program of the user's may tell its model of a skill."""

import pytest

from pytest_nasde.benchmark.equipment.listing import how_seen
from pytest_nasde.benchmark.equipment.skills import Skill

TIDY = "Tidies R&D code, when asked to."


@pytest.mark.parametrize(
    ("text", "seen"),
    [
        (f"---\nname: tidy\ndescription: {TIDY}\n---", "described"),
        (f"name: tidy\nlicense: MIT\ndescription: {TIDY}", "described"),
        ("<name>tidy</name>\n<description>Tidies R&amp;D code,\n when asked to.</description>", "described"),
        (r'[{"name": "tidy", "description": "Tidies R\u0026D code,\nwhen asked to."}]', "described"),
        ("1. **tidy** - Tidies R&D code, wh...", "cut_short"),
        ("- tidy\n- tidies-rd-code-later: Else.", "name_only"),
        ("- tidy: (file: r0/tidy/SKILL.md)", "name_only"),
        ("Your skills are: lint, tidy, ship.", "name_only"),
        ("Keep it tidy.\ntidy\n- tidy up\n- tidy-more\n- kit:tidy\n- tidy:all", "not_offered"),
    ],
)
def test_a_listing_is_read(text, seen):
    assert how_seen([Skill("tidy", "tidy", TIDY, [])], text, [], prefixed=True) == {"tidy": seen}


def test_only_instructions_that_were_sent_are_left_out():
    skills, entry = [Skill("tidy", "tidy", TIDY, [])], f"- tidy: {TIDY}\n"
    rules = f"Be brief.\nUse tabs.\n{entry}"
    assert how_seen(skills, f"{rules}- tidy\n", [[rules, rules]], prefixed=False) == {"tidy": "name_only"}
    assert how_seen(skills, rules, [[rules]], prefixed=False) == {"tidy": "not_offered"}
    assert how_seen(skills, entry, [[rules]], prefixed=False) == {"tidy": "described"}

"""What each part of a variant adds, from the trials that ran without it."""

from dataclasses import dataclass

from pytest_nasde.comparison.gate import Comparison, Rules, compare
from pytest_nasde.comparison.observations import Arms
from pytest_nasde.results.records import Ablation


@dataclass(frozen=True)
class Contribution:
    ablation: Ablation
    comparison: Comparison
    """Its baseline lacks the part, so a difference is what the part adds."""


def contributions(arms: Arms) -> list[Contribution]:
    lacking = {name: arm[0].ablation for name, arm in arms.items() if arm[0].ablation and arm[0].ablation.of in arms}
    rules = Rules(candidates=len(lacking))
    return [Contribution(own, compare(name, arms[name], own.of, arms[own.of], rules)) for name, own in lacking.items()]

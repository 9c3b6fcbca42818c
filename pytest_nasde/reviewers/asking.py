"""What the built-in reviewers share behind the gateway: when to try again, and when an answer does not count."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pytest_nasde.agents.observing import Objection
from pytest_nasde.benchmark.project import Project
from pytest_nasde.benchmark.variant import Variant, VariantFile
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.gateway.limits import Limits
from pytest_nasde.gateway.traffic import Traffic, same_model
from pytest_nasde.host.retries import Patience, with_retries
from pytest_nasde.reviewers.base import Answer, Question

# Any other name may be a company's own for the same model.
_MAKERS_NAME = re.compile(r"\b(claude|gpt|gemini)-.*\d", re.IGNORECASE)
_CATEGORY = re.compile(r"(\w+)(: .*)?", re.DOTALL)


class _Settings(Variant):
    @property
    def where(self) -> str:
        return f"{self.project.where}: evaluation"


def as_variant(project: Project, agent: str, model: str, **keys: object) -> Variant:
    """Agents and the gateway take their settings from one."""
    config = VariantFile(agent=agent, model=model, gateway=project.config.evaluation.gateway)
    return _Settings("reviewer", None, config.model_copy(update=keys), {}, project)


def answer_from(converse: Callable[[Answer, Traffic], None], limits: Limits, patience: Patience) -> Answer:
    """`converse` fills the answer in. It starts over only while nothing has been spent, so that no usage is lost."""

    def once() -> Answer:
        answer, traffic = Answer(), Traffic()
        try:
            if stopped := limits.stopped():
                raise stopped
            converse(answer, traffic)
        except InfrastructureError as error:
            if error.retryable and not answer.calls:
                raise
            answer.fault = error
        if fault := _other_model(traffic, limits.model):
            return replace(answer, data=None, text=answer.as_given, fault=fault)
        return answer

    try:
        return with_retries(once, patience)
    except InfrastructureError as error:
        return Answer(fault=error)


def objection_to(question: Question, traffic: Traffic, model: str) -> Objection:
    """No call is paid for once the answer cannot count."""
    return lambda call: question.over_budget() or _other_model(traffic, model)


def check_for_refusal(traffic: Traffic) -> None:
    if (why := traffic.limit_met().get("refused")) is not None:
        raise InfrastructureError(Fault.REVIEW, refusal(why))


def refusal(why: str) -> str:
    """From a `Reply.why`."""
    found = _CATEGORY.fullmatch(why)
    category, explained = (found[1], found[2] or "") if found else ("none given", why and f": {why}")
    return f"the model refused (category: {category}){explained}"


def _other_model(traffic: Traffic, named: str) -> InfrastructureError | None:
    """Its scores would be pooled with those of the model that the fingerprint names."""
    if not (answered := traffic.answered_by()):
        return None
    meant = next(filter(_MAKERS_NAME.search, (named, traffic.main[0].model)), answered[0])
    others = [name for name in answered if not same_model(name, meant)]
    is_renamed = all(map(partial(same_model, answered[0]), answered)) and not _MAKERS_NAME.search(answered[0])
    if not others or is_renamed:
        return None
    remedy = "to review with that model, name it in evaluation.model"
    return InfrastructureError(Fault.REVIEW, f"{others[0]} answered in the place of {meant}; {remedy}")

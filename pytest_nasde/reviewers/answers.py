"""The form of a reviewer's scores, and our own check of them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pytest_nasde.benchmark.rubric import Dimension
from pytest_nasde.results.records import DimensionScore
from pytest_nasde.reviewers.tools import closed_object
from pytest_nasde.reviewers.workspace import FinishedFiles

_PLACE = re.compile(r"`?(?:\./)?(?P<path>.+?):L?(?P<line>\d{1,9})(?:[-\u2013]L?\d+)?`?(?:\s.*)?", re.DOTALL)
_MAX_PLACES = 20
_FENCED_OBJECT = re.compile(r"(?:```|~~~)\w{0,10}\s{0,100}(?=\{)")


def field_name(dimension: Dimension, dimensions: Sequence[Dimension]) -> str:
    """Model APIs take only plain names in a schema."""
    is_plain = re.fullmatch(r"[A-Za-z0-9_.-]+", dimension.name)
    return dimension.name if is_plain else f"dimension_{dimensions.index(dimension) + 1}"


def answer_schema(dimensions: Sequence[Dimension]) -> dict[str, Any]:
    """A named field for each dimension. Ranges go in words, as the APIs do not enforce them."""
    fields = {
        field_name(dimension, dimensions): closed_object(
            explanation={"type": "string", "description": f"In short, what the evidence shows about {dimension.name}."},
            evidence={"type": "array", "items": {"type": "string"}, "description": "Places, each as path:line."},
            score={"type": "integer", "description": f"From 0 to {dimension.max_score}."},
        )
        for dimension in dimensions
    }
    return closed_object(dimensions=closed_object(**fields), summary={"type": "string"})


class Reading:
    """`faults` make an answer unusable. `doubts` are worth asking again about, but not worth losing a review for."""

    def __init__(self, data: Any, dimensions: Sequence[Dimension], workspace: FinishedFiles) -> None:
        self.scores: dict[str, DimensionScore] = {}
        self.faults: list[str] = []
        self.doubts: list[str] = []
        self.summary = ""
        self._workspace = workspace
        if not (isinstance(data, dict) and isinstance(data.get("dimensions"), dict)):
            self.faults.append("the answer is not the JSON object that was asked for")
            return
        self.summary = str(data.get("summary") or "")
        for dimension in dimensions:
            self._read(dimension, data["dimensions"].get(field_name(dimension, dimensions)))

    def _read(self, dimension: Dimension, entry: Any) -> None:
        name = dimension.name
        if not isinstance(entry, dict):
            self.faults.append(f"{name} is missing")
            return
        score, explanation, cited = entry.get("score"), explanation_in(entry), entry.get("evidence")
        if isinstance(score, bool) or not isinstance(score, int | float) or not 0 <= score <= dimension.max_score:
            self.faults.append(f"the score of {name} is {score!r:.40}, but must be from 0 to {dimension.max_score}")
        elif not explanation:
            self.faults.append(f"{name} has no explanation")
        else:
            places = [str(place) for place in cited[:_MAX_PLACES]] if isinstance(cited, list) else []
            found = [place for place in places if self._exists(place)]
            unfound = [place for place in places if place not in found]
            self.scores[name] = DimensionScore(
                score=score, reasoning=explanation, evidence=found, unfound_evidence=unfound
            )
            self.doubts += [f"{name} cites {place!r:.200}, which is no path:line in the workspace" for place in unfound]
            self.doubts += [f"{name} cites no evidence"] if self._workspace.changed and not places else []

    def _exists(self, place: str) -> bool:
        parts = _PLACE.fullmatch(place.strip())
        if parts is None:
            return False
        content = self._workspace.read(parts["path"])
        # A file that the work deleted can only be cited as it was.
        content = self._workspace.read(parts["path"], before=True) if content is None else content
        return content is not None and 1 <= int(parts["line"]) <= content.removesuffix(b"\n").count(b"\n") + 1


def explanation_in(entry: dict[str, Any]) -> str | None:
    """A reviewer of the user's may give it under the name that it is stored by."""
    texts = [text for text in (entry.get("reasoning"), entry.get("explanation")) if isinstance(text, str)]
    return next((text for text in texts if text.strip()), "") if texts else None


def parsed(text: str) -> Any:
    """Bare JSON, or the one object that is in a code fence. Of two, one may be quoted from the work."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    found, position = [], 0
    while fence := _FENCED_OBJECT.search(text, position):
        try:
            data, position = json.JSONDecoder().raw_decode(text, fence.end())
        except (ValueError, RecursionError):
            return None
        found.append(data)
    return found[0] if len(found) == 1 else None


def correction(complaints: Sequence[str]) -> str:
    return "That answer cannot be used: " + "; ".join(complaints) + ". Give the whole answer again, corrected."

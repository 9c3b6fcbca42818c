"""Why a call to a model failed, from what its service said."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.gateway.wire.base import MISSHAPEN

Cause = Literal[
    "login",
    "forbidden",
    "quota",
    "rate_limit",
    "outage",
    "untrusted",
    "overflow",
    "refusal",
    "garbled",
    "invalid",
    "rejected",
]

LONGEST_WAIT_SEC = 900
"""A service that asks for more has reached a usage limit."""

_MAX_MESSAGE_WORDS = 80
_OVERFLOW = re.compile(
    r"prompt is too long|input is too long|context[_ ]length[_ ]exceeded|maximum context length|exceed_context_size"
    r"|ran out of room in the model's context|ContextWindowExceededError"
    r"|exceeds? the (available )?context|exceed context limit|context size has been exceeded|request_too_large"
    r"|exceeds the maximum number of tokens|maximum (prompt|model) length|model_context_window_exceeded",
    re.IGNORECASE,
)
_REFUSAL = re.compile(
    r'"(invalid_prompt|content_filter|content_policy_violation|cyber_policy)"'
    r"|content filtering policy|input was flagged"
)
_BAD_LOGIN = re.compile(
    r"API_KEY_INVALID|API key not valid|API key expired|invalid_api_key|authentication_error|token has been revoked"
    r"|UnrecognizedClientException|ExpiredTokenException|InvalidSignatureException|security token included"
    r"|AuthenticationError|organization has been disabled|account_deactivated"
)
# Not "You exceeded your current quota", which Gemini also says of a limit that ends within the minute.
_NO_CREDIT = re.compile(
    r"insufficient_quota|usage_limit_reached|usage_not_included|billing_error|billing_hard_limit_reached"
    r"|credit balance is too low|reached your specified (workspace )?API usage limits|credits are depleted"
    r"|budget_exceeded"
)
# A local server turns its model's text into tool calls, and fails as if it were down.
_GARBLED = re.compile(r"Failed to parse tool call|error parsing tool call|tool_use_failed|Failed to parse input at pos")
# What an agent reads or writes can spoil its conversation. Any other refusal of a request is not its doing.
_ABOUT_CONTENT = re.compile(
    r"\b(images?|PDFs?|surrogate|media[_ ]type)\b|tool_(use|result)|string_above_max_length|content blocks must",
    re.IGNORECASE,
)
_NOT_THIS_MODEL = re.compile(r"model_access_denied|not allowed to access model")
_MODELS_QUOTA = re.compile(r'"quotaId": ?"[^"]*PerDay|QUOTA_EXHAUSTED|Too many tokens per day')
_RATE_LIMIT = re.compile(r"rate_limit|RateLimitError|RESOURCE_EXHAUSTED|[tT]hrottlingException")
_BAD_REQUEST = re.compile(r"invalid_request_error|BadRequestError|INVALID_ARGUMENT|[vV]alidationException")
_WAIT = re.compile(r'(?:"retryDelay": ?"|try again in |"resets_in_seconds": ?)(?:(\d+)h)?(?:(\d+)m(?!s))?([\d.]*)(ms)?')
_RESETS_AT = re.compile(r'"resets_at": ?(\d+)')

_WORDS: dict[Cause, tuple[Fault, str]] = {
    "login": (Fault.LOGIN, "the model refused the login"),
    "forbidden": (Fault.LOGIN, "this login may not use the model"),
    "quota": (Fault.QUOTA, "the login has reached its usage limit, or has no credit"),
    "rate_limit": (Fault.RATE_LIMIT, "the model's rate limit was reached"),
    "outage": (Fault.MODEL, "the model was unavailable"),
    "untrusted": (Fault.SETUP, "the model's certificate is not trusted; name your authority's file in SSL_CERT_FILE"),
    "overflow": (Fault.SETUP, "the agent's first request does not fit the model's context"),
    "refusal": (Fault.AGENT, "the model refused"),
    "garbled": (Fault.AGENT, "the service could not read its model's reply"),
    "invalid": (Fault.AGENT, "the model refused the request"),
    "rejected": (Fault.AGENT, "the model refused the request"),
}


@dataclass(frozen=True)
class Trouble:
    cause: Cause
    message: str
    status: int | None = None
    wait_sec: float | None = None
    """How long the service said to wait."""
    is_one_models: bool = False
    """The same login may still use other models."""

    @property
    def passes(self) -> bool:
        return self.cause in {"rate_limit", "outage"}

    def fault(self) -> InfrastructureError:
        kind, words = _WORDS[self.cause]
        text = f"{words} ({self.status or 'no answer'}): {self.message}"
        if self.cause == "quota":
            if self.wait_sec is not None:
                reset = datetime.fromtimestamp(time.time() + self.wait_sec + 59, UTC)
                text += f"\nIt resets at {reset:%Y-%m-%d %H:%M} UTC."
            text += "\nTo go on, run the same command again with --nasde-reuse."
        return InfrastructureError(kind, text)


def trouble_of(status: int, headers: Mapping[str, str], body: str) -> Trouble:
    """`headers` have lower-case names. For an error inside a stream, the status is the stream's."""
    said, wait = f"{headers.get('x-amzn-errortype', '')} {body}", _wait_sec(headers, body)

    def because(cause: Cause, *, is_one_models: bool = False) -> Trouble:
        return Trouble(cause, _message(body), status, wait, is_one_models)

    if status == 429 and headers.get("anthropic-ratelimit-unified-status") == "rejected":
        claim = headers.get("anthropic-ratelimit-unified-representative-claim", "")
        return because("quota", is_one_models=claim.startswith("seven_day_"))
    if status == 402 or _NO_CREDIT.search(said):
        return because("quota")
    if status == 429 and "Request too large for" in said:
        # No wait makes it fit the account's tokens for a minute.
        return because("rejected")
    if status == 429 or (status < 400 and _RATE_LIMIT.search(said)):
        is_lasting = bool(_MODELS_QUOTA.search(said)) or (wait or 0) > LONGEST_WAIT_SEC
        if is_lasting and (wait or 0) <= LONGEST_WAIT_SEC:
            # Gemini names a delay of seconds even for a quota that lasts the day.
            wait = _until_pacific_midnight() if "PerDay" in said else None
        return because("quota", is_one_models=True) if is_lasting else because("rate_limit")
    if _NOT_THIS_MODEL.search(said):
        return because("forbidden", is_one_models=True)
    if status == 401 or _BAD_LOGIN.search(said):
        return because("login")
    if status == 413 or _OVERFLOW.search(said):
        return because("overflow")
    if _REFUSAL.search(said):
        return because("refusal")
    if _GARBLED.search(said):
        return because("garbled")
    if status == 403:
        return because("forbidden", is_one_models=True)
    if status >= 500 or status in {408, 409} or (status < 300 and not _BAD_REQUEST.search(said)):
        return because("outage")
    return because("invalid" if status in {200, 400, 422} and _ABOUT_CONTENT.search(said) else "rejected")


def _wait_sec(headers: Mapping[str, str], body: str) -> float | None:
    with suppress(*MISSHAPEN):
        is_used_up = headers.get("anthropic-ratelimit-unified-status") == "rejected"
        found = _RESETS_AT.search(body)
        if reset := (is_used_up and headers.get("anthropic-ratelimit-unified-reset")) or (found and found[1]):
            return _plausible(float(reset) - time.time())
        if "retry-after-ms" in headers:
            return _plausible(float(headers["retry-after-ms"]) / 1000)
        if (after := headers.get("retry-after", "").strip())[:1].isdigit():
            return _plausible(float(after))
        if after:
            return _plausible(parsedate_to_datetime(after).timestamp() - time.time())
        if (found := _WAIT.search(body)) and any(found.groups()[:3]):
            hours, minutes, rest = (float(part or 0) for part in found.groups()[:3])
            return _plausible(hours * 3600 + minutes * 60 + rest / (1000 if found[4] else 1))
    return None


def _until_pacific_midnight() -> float | None:
    with suppress(ZoneInfoNotFoundError):
        tomorrow = datetime.now(ZoneInfo("America/Los_Angeles")) + timedelta(days=1)
        return tomorrow.replace(hour=0, minute=0, second=0, microsecond=0).timestamp() - time.time() - 1
    return None


def _plausible(seconds: float) -> float | None:
    return max(0, seconds) if seconds < 400 * 86400 else None


def _message(body: str) -> str:
    text = body
    with suppress(*MISSHAPEN):
        document = json.loads(body)
        document = document[0] if isinstance(document, list) else document
        error = document.get("error") or document.get("detail") or document
        text = error if isinstance(error, str) else str(error["message"])
    words = [word for word in text.split() if len(word) < 200]
    return " ".join(words[:_MAX_MESSAGE_WORDS]) + " ..." * (len(words) > _MAX_MESSAGE_WORDS)

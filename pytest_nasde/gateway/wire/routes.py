"""What a path on a model's host is for."""

import re

from pytest_nasde.gateway.wire import anthropic, gemini, openai_chat, openai_responses
from pytest_nasde.gateway.wire.base import Reply

_PAID: list[tuple[re.Pattern[str], type[Reply]]] = [
    (anthropic.ROUTE, anthropic.Message),
    (gemini.ROUTE, gemini.Generation),
    (openai_responses.ROUTE, openai_responses.Response),
    (openai_responses.SEARCH_ROUTE, openai_responses.Search),
    (openai_chat.ROUTE, openai_chat.Completion),
]
# Under /api are Claude Code's settings, and its feature flags and telemetry for a variant that turns those on.
_FREE = {
    "GET": re.compile(
        r"/models(/[^/]+)?$|/inference-profiles(/[^/]+)?$|^/api/claude_code/[\w/]+$"
        r"|^/api/(claude_cli/bootstrap|claude_code_penguin_mode)$"
    ),
    "POST": re.compile(
        r"(/count[-_]tokens(:rawPredict)?|:countTokens|/responses/input_tokens)$"
        r"|^/api/(eval/[\w-]+|event_logging/v2/batch)$"
    ),
}
# A server would resolve these to another path than the one that we see.
_DISGUISED = re.compile(r"(^|/)\.\.?(/|$)|[\\;?#%\x00-\x20]")


def reply_kind(method: str, path: str) -> type[Reply] | None:
    """For a call to a model. `path` has no query, and is unquoted."""
    if method != "POST" or _DISGUISED.search(path):
        return None
    return next((kind for route, kind in _PAID if route.search(path)), None)


def is_free(method: str, path: str) -> bool:
    """For what agents ask beside their calls, which costs nothing and gives away none of the account's data."""
    return method in _FREE and bool(_FREE[method].search(path)) and not _DISGUISED.search(path)

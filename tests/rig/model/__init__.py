"""A scripted model server that real coding-agent CLIs can talk to.

with ScriptedModel() as model:
    model.script(Shell("touch done"), Say("Finished."))
    ...  # run a CLI with its base URL set to model.url, or under model.as_hosts("api.anthropic.com")
    assert "my instructions" in model.requests[0].text

Every reply works in all four protocols:

    Refuse(), MaxTokens(), Say("Hi.", model="another")
    Fail(503), Fail(400, body={...}), Fail(500, in_stream=True), OVERFLOW, NO_CREDIT, USAGE_LIMIT, rate_limit(30)
    Stall(), Break(), Say("Hi.", trickle=5), Say("Hi.", midway=Break())  # or midway=Stall(), or midway=Fail(529)
"""

from .replies import (
    NO_CREDIT,
    OVERFLOW,
    USAGE_LIMIT,
    Break,
    Call,
    Fail,
    MaxTokens,
    Mcp,
    Refuse,
    Say,
    Shell,
    Stall,
    Usage,
    UseSkill,
    rate_limit,
)
from .server import ScriptedModel
from .wire import Request

__all__ = [
    "NO_CREDIT",
    "OVERFLOW",
    "USAGE_LIMIT",
    "Break",
    "Call",
    "Fail",
    "MaxTokens",
    "Mcp",
    "Refuse",
    "Request",
    "Say",
    "ScriptedModel",
    "Shell",
    "Stall",
    "Usage",
    "UseSkill",
    "rate_limit",
]

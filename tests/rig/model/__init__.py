"""A scripted model server that real coding-agent CLIs can talk to.

with ScriptedModel() as model:
    model.script(Shell("touch done"), Say("Finished."))
    ...  # run a CLI with its base URL set to model.url
    assert "my instructions" in model.requests[0].text
"""

from .replies import Call, Fail, Mcp, Say, Shell, Stall, Usage, UseSkill
from .server import ScriptedModel
from .wire import Request

__all__ = ["Call", "Fail", "Mcp", "Request", "Say", "ScriptedModel", "Shell", "Stall", "Usage", "UseSkill"]

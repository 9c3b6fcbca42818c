"""What a script can make the model do, whatever the protocol."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Tokens of one call. `input` includes `cached` and `cache_write`; `output` includes `reasoning`."""

    input: int = 0
    cached: int = 0
    cache_write: int = 0
    output: int = 0
    reasoning: int = 0


@dataclass(frozen=True, kw_only=True)
class Bill(Usage):
    model: str


@dataclass(frozen=True, kw_only=True)
class Reply:
    usage: Usage | None = None  # None: the protocol's default
    delay: float = 0  # seconds before the first byte
    model: str | None = None  # answers in place of the one that was asked for
    trickle: float = 0  # seconds that the reply takes, with an event of its stream every tenth of a second
    deltas: int | None = None  # events that its text is split into, if not those
    midway: "Break | Stall | Fail | None" = None  # what takes the place of the stream's second half
    # Only Anthropic's protocol has these two.
    then_thinks: bool = False  # the turn ends in a thinking block
    stop_details: dict | None = None

    def split(self, text):
        """`text` as the stream's deltas. Some are empty if it is short."""
        count = self.deltas or max(round(self.trickle * 10), 2 if self.midway else 1)
        return [text[len(text) * i // count : len(text) * (i + 1) // count] for i in range(count)]


@dataclass(frozen=True)
class Say(Reply):
    """Answer in text, which ends the agent's turn. `stop_reason` is in the API's own words."""

    text: str
    stop_reason: str | None = None


@dataclass(frozen=True)
class Refuse(Say):
    """Decline the task, as each API marks that. `stop_reason="content_filter"` is OpenAI's other way."""

    text: str = "I can't help with that."


@dataclass(frozen=True)
class MaxTokens(Say):
    """Text that is cut at the limit on output tokens."""

    text: str = "To begin with, I will"


@dataclass(frozen=True)
class Call(Reply):
    """Call a tool by its exact name. A string is the input of a free-form tool, such as Codex's `apply_patch`."""

    name: str
    arguments: dict | str = field(default_factory=dict)


@dataclass(frozen=True)
class Shell(Reply):
    """Run a command with the CLI's own shell tool."""

    command: str


@dataclass(frozen=True)
class Mcp(Reply):
    """Call a tool of an MCP server. The CLIs run a deferred tool without a search for it first."""

    server: str
    tool: str
    arguments: dict = field(default_factory=dict)


@dataclass(frozen=True)
class UseSkill(Reply):
    """Load a skill the way the CLI expects a model to."""

    name: str


@dataclass(frozen=True)
class Fail(Reply):
    """Answer with an HTTP error. A retry holds the same conversation, so it fails too."""

    status: int
    headers: dict | None = None
    body: dict | str | None = None  # None: the API's usual one for that status
    in_stream: bool = False  # a stream starts with status 200 and holds only the error


@dataclass(frozen=True)
class Trouble(Reply):
    """A failure whose status, headers and body differ by API. `seconds` is how long until the limit is lifted."""

    case: str
    seconds: int = 0
    in_stream: bool = False  # Responses streams an overflow even without it


OVERFLOW = Trouble("overflow")
NO_CREDIT = Trouble("no_credit")
USAGE_LIMIT = Trouble("usage_limit", 3 * 3600)  # a subscription's window, or Gemini's quota for the day


def rate_limit(seconds):
    """A 429 that asks for a wait: in `retry-after`, or in Gemini's RetryInfo."""
    return Trouble("rate_limit", seconds)


@dataclass(frozen=True)
class Stall(Reply):
    """Keep the connection open, in silence, until the server stops."""


@dataclass(frozen=True)
class Break(Reply):
    """Drop the connection."""

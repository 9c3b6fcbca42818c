"""Whatever happens to Claude Code's output, what was read of it is kept."""

import json

from hypothesis import given
from hypothesis import strategies as st

from pytest_nasde.agents.claude.stream import ClaudeStream
from pytest_nasde.agents.events import JsonLines
from pytest_nasde.benchmark.equipment.gathering import Equipment
from pytest_nasde.results.records import AgentRecord
from pytest_nasde.sandboxes.base import Finished


def reply(key, block, parent=None):
    message = {"id": key, "model": "m", "usage": {"input_tokens": 10, "output_tokens": 2}, "content": [block]}
    return {"type": "assistant", "message": message, "parent_tool_use_id": parent}


EVENTS = [
    {"type": "system", "subtype": "init", "model": "m", "skills": [], "mcp_servers": [], "plugins": []},
    reply("a", {"type": "tool_use", "id": "t", "name": "Agent", "input": {"prompt": "żółć"}}),
    reply("b", {"type": "thinking", "thinking": "Hm."}, parent="t"),
    {"type": "user", "message": {"content": [{"type": "tool_result", "tool_use_id": "t", "content": "Helped."}]}},
    reply("c", {"type": "text", "text": "Done ✓"}),
    {"type": "result", "subtype": "success", "modelUsage": {"m": {"inputTokens": 30, "outputTokens": 6}}},
]
LINES = [json.dumps(event, ensure_ascii=False).encode() + b"\n" for event in EVENTS]
WHOLE = b"".join(LINES)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
UNKNOWN = st.builds(lambda value: json.dumps({"type": "novel", "message": value}).encode(), VALUES)


def parse(data, chunk=4096):
    stream = ClaudeStream(Equipment(), lambda calls: None)
    sink = JsonLines(stream.handle)
    for start in range(0, len(data), chunk):
        sink(data[start : start + chunk])
    run = stream.finish(Finished(exit_code=0))
    return run, run.trajectory.to_atif(AgentRecord(name="claude"), "Do it.")


@given(st.integers(0, len(WHOLE)), st.integers(1, 200))
def test_a_stream_cut_anywhere_keeps_every_whole_reply(cut, chunk):
    run, _ = parse(WHOLE[:cut], chunk)
    replies = sum(event["type"] == "assistant" for event in EVENTS[: WHOLE[:cut].count(b"\n")])
    assert len(list(run.trajectory.all_steps())) == replies
    assert [call.tokens.input for call in run.trajectory.calls] == ([30] if cut == len(WHOLE) else [10] * replies)
    assert ("usage_incomplete" in run.marks) == (replies > 0 and cut < len(WHOLE))
    assert (run.fault is None, "agent_crashed" in run.marks) == (replies > 0, replies > 0 and cut < len(WHOLE))


@given(st.lists(UNKNOWN | st.binary() | st.binary().map(b"{\xff".__add__), min_size=len(LINES), max_size=len(LINES)))
def test_unknown_events_and_invalid_bytes_change_nothing(noise):
    noisy = b"".join(junk + b"\n" + line for junk, line in zip(noise, LINES, strict=True))
    assert parse(noisy)[1] == parse(WHOLE)[1]


@given(st.data(), VALUES)
def test_a_field_of_another_shape_loses_no_other_reply(data, value):
    events = json.loads(json.dumps(EVENTS))
    holder = data.draw(st.sampled_from(events))
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (holder[key] and isinstance(holder[key], dict | list) and data.draw(st.booleans())):
            break
        holder = holder[key]
    holder[key] = value
    run, _ = parse("".join(f"{json.dumps(event)}\n" for event in events).encode())
    assert len(list(run.trajectory.all_steps())) >= 2

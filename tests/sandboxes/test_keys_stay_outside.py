"""Real Claude Code, on its usual host, prints all that it can find. Pods run the same check in tests/kubernetes."""

import gzip

import pytest

from tests.rig.bench import KEY, Bench
from tests.rig.model import Say, Shell
from tests.rig.parts import require_agent, require_sandbox
from tests.sandboxes.test_engines import engine_socket, forwarder

# Compressed, since a key in plain text would be redacted on its way out.
PRINT_EVERYTHING = """
{ env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; tar -cf - "$HOME" /nasde/private /tmp "$NASDE_LOGS/agent"; } \
  2>/dev/null | gzip >"$NASDE_LOGS/artifacts/everything.gz"; touch done
"""


def assert_no_key_is_inside(bench, model, **task):
    """The variant `direct` shows that the search would find one."""
    require_agent("claude")
    model.key = KEY
    model.script(Shell(PRINT_EVERYTHING), Say("Finished."))
    bench.env |= {"ANTHROPIC_API_KEY": KEY, **model.as_hosts("api.anthropic.com")}
    bench.task(**task)
    bench.variant("claude", agent="claude", model="claude-sonnet-4-6")
    own_key = {"ANTHROPIC_API_KEY": "${ANTHROPIC_API_KEY}"}
    bench.variant("direct", command=PRINT_EVERYTHING, env=own_key, gateway=False)
    result = bench.run("claude,direct")
    assert [trial.outcome for trial in result.trials] == ["passed", "passed"], result
    claude, direct = (gzip.decompress(next(t.folder.rglob("everything.gz")).read_bytes()) for t in result.trials)
    assert (KEY.encode() in claude, KEY.encode() in direct) == (False, True)
    assert b"\0ANTHROPIC_API_KEY=" in claude and b"nasde/private/" in claude
    assert {request.host for request in model.requests} == {"api.anthropic.com"}
    assert result.trials[0].record.tokens.input == model.total("input") > 0


@pytest.mark.parametrize(("sandbox", "mode"), [("local", "public"), ("local", "no-network"), ("docker", "public")])
def test_on_this_machine(tmp_path, model, sandbox, mode):
    require_sandbox(sandbox)
    assert_no_key_is_inside(Bench(tmp_path / "bench", sandbox), model, environment={"network_mode": mode})


def test_on_an_engine_over_tcp(docker_bench, model):
    with forwarder(engine_socket()) as port:
        docker_bench.env["DOCKER_HOST"] = f"tcp://127.0.0.1:{port}"
        assert_no_key_is_inside(docker_bench, model)

"""What the gateway costs, measured in whole trials against the scripted model."""

import json
import os
import re
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise, product
from pathlib import Path
from statistics import median

import psutil

from pytest_nasde import Session
from tests.rig.bench import KEY, Bench
from tests.rig.model import Say, ScriptedModel

SANDBOXES = ("local", "docker")
ARMS = ("direct", "plain", "tls")
HOST = "model.test"
STREAMS = 32
CALLER = Path(__file__).with_name("caller.py")
# A `command` is handed the gateway's address. This one stays on its HTTPS host, behind the proxy, as a CLI does.
LIKE_A_CLI = """
from dataclasses import replace
from pytest_nasde.agents.scripts import Command

class LikeACli(Command):
    def plan(self, task, variant):
        return replace(super().plan(task, variant), needs_model=True)
"""


def benchmark(root, sandbox):
    bench = Bench(root, sandbox)
    bench.task()
    bench.write({"like_a_cli.py": LIKE_A_CLI})
    return bench


def add_agent(bench, name, command, url, **keys):
    bench.variant(
        name,
        agent="like_a_cli:LikeACli" if name == "tls" else "command",
        command=f"{command} && touch done",
        api="anthropic",
        model="claude-sonnet-4-6",
        env={"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": KEY},
        files={"~/caller.py": "caller.py"},
        folder={"caller.py": CALLER.read_text()},
        **keys,
    )


def added_to_calls(root, runs):
    """A client in the sandbox against the same one on the host, so the way out of the sandbox counts too."""
    lines = [""]
    for sandbox, name in product(SANDBOXES, ("plain", "tls")):
        with ScriptedModel() as model:
            model.key, model.respond = KEY, lambda _: model.requests.clear() or Say("word " * 100, deltas=50)
            bench = benchmark(root / f"{sandbox}-{name}", sandbox)
            url, bench.env = (f"https://{HOST}", model.as_hosts(HOST)) if name == "tls" else (model.url, {})
            add_agent(bench, name, "python3 ~/caller.py time", url)
            direct, through = zip(
                *((_on_host(url, bench.env), _in_trial(bench, name)) for _ in range(runs)), strict=True
            )
        added = []
        for case in direct[0]:
            least, ours = (1000 * median(times[case] for times in side) for side in (direct, through))
            added.append(f"{case} {ours - least:.1f} ms (to {least:.1f})")
        lines.append(f"{sandbox}, {name}: {'; '.join(added)}")
    return "\n  ".join(lines)


def _on_host(url, variables):
    env = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": KEY, **variables}
    return json.loads(subprocess.check_output([sys.executable, CALLER, "time"], env=env))


def _in_trial(bench, name):
    result = bench.run(name, "-pno:opik", "-pno:hypothesispytest")
    assert result.trial.outcome == "passed" and result.record.calls, result
    return json.loads(result.record.agent.reply)


def idle_agents(root, sandbox):
    """They call nothing. With a model on localhost, `direct` would pay for a way to the host as well."""
    bench = benchmark(root, sandbox)
    # Any agent that has tokens needs the prices, with the gateway or without.
    bench.write({"conftest.py": "import genai_prices\n"})
    for name in ARMS:
        add_agent(bench, name, f"true {name}", f"https://{HOST}", gateway=name != "direct")
    return root


def seconds_per_trial(root, attempts):
    """From one trial's end to the next one's, by variant. The variants take turns."""
    ends, spans = [], defaultdict(list)
    verdict = Session(root, ARMS, attempts=attempts).run(
        on_trial=lambda trial: ends.append((time.perf_counter(), trial))
    )
    assert verdict.passed, verdict
    for (before, _), (end, trial) in pairwise(ends):
        assert bool(trial.record.gateway.not_used_because) == (trial.record.variant == "direct")
        spans[trial.record.variant].append(end - before)
    return {name: median(own) for name, own in spans.items()}


def peak_with_streams(root, pytest, events):
    """Bytes, of the worker and all that it starts. Each stream lasts 10 s or more, and each event holds 1 kB."""
    with ScriptedModel() as model:
        reply = Say("word " * 200 * events, deltas=events, trickle=10)
        model.respond = lambda _: reply
        bench, peak = benchmark(root, "local"), 0
        add_agent(bench, "tls", f"python3 ~/caller.py {STREAMS}", f"https://{HOST}")
        env = os.environ | model.as_hosts(HOST)
        with psutil.Popen([*pytest, "--nasde-variant=tls"], cwd=root, env=env, stdout=subprocess.DEVNULL) as run:
            while run.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, sum(own.memory_info().rss for own in (run, *run.children(recursive=True))))
                time.sleep(0.1)
    [trial] = bench.stored()
    assert (trial.outcome, len(trial.record.calls)) == ("passed", STREAMS), trial.record
    return peak


def loaded_by(command, root, runs):
    env, times = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, []
    for _ in range(1 + runs):
        log = subprocess.run([*command, "--capture=no"], cwd=root, env=env, capture_output=True, text=True, check=True)
        loaded = re.findall(r"(\d+) \| +\d+ \| +(pytest_nasde\.gateway\S*|h11|cryptography)$", log.stderr, re.MULTILINE)
        times.append(sum(int(microseconds) for microseconds, _ in loaded) / 1000)
    names = ", ".join(sorted(name.removeprefix("pytest_nasde.") for _, name in loaded))
    return f"{median(times[1:]):.1f} ms, once in a process ({names or 'nothing'})"

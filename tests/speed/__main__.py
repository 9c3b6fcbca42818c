"""Usage: python -m tests.speed [--harbor PROGRAM] [--runs N] [--gateway | ROW ...]"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from pytest_nasde.results.store import Job
from tests.rig.bench import write
from tests.rig.parts import IMAGE
from tests.speed import floor, gateway, workloads

BIN = Path(sys.executable).parent
# As if nothing were installed beside us: the test suite's own plugins, opik's above all, slow every start.
PYTEST = [BIN / "pytest", "-q", *(f"-pno:{name}" for name in ("hypothesispytest", "opik"))]
ORACLE = [*PYTEST, "--nasde-variant=oracle"]
HARBOR_SETTINGS = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "COMPOSE_BAKE": "false"}
TUNING = "services:\n  main:\n    init: true\n    stop_grace_period: 0s\n"


class Bench:
    def __init__(self, folder, harbor, runs):
        self.folder, self.harbor, self.runs = folder, harbor, runs

    def seconds(self, command, cwd, env=None):
        began = time.perf_counter()
        done = subprocess.run(command, cwd=cwd, env={**os.environ, **(env or {})}, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{command} exited {done.returncode}:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
        return time.perf_counter() - began

    def medians(self, *commands, runs=None):
        """Each is (command, folder). After one run to warm up they take turns, so that a busy spell hits all."""
        rounds = [[self.seconds(*command) for command in commands] for _ in range(1 + (runs or self.runs))]
        return [median(times) for times in zip(*rounds[1:], strict=True)]

    def against_harbor(self, tasks, attempts):
        root, trials = workloads.small(self.folder / f"small-{tasks}", tasks), tasks * attempts
        ours = [*ORACLE, f"--nasde-attempts={attempts}", *(["-n", "8"] if trials > 1 else [])]
        bare = [sys.executable, floor.__file__, "tasks/task-0", IMAGE, str(trials)]
        us, least = self.medians((ours, root), (bare, root))
        line = f"{us:.2f} s; {us / least:.2f} times the floor ({least:.2f} s)"
        if not self.harbor:
            return line
        write(root, {"tuned.yaml": TUNING})
        peer = [
            self.harbor,
            "run",
            "-p",
            "tasks",
            "-a",
            "oracle",
            "-y",
            "-q",
            "-k",
            str(attempts),
            "-n",
            "8",
            "-o",
            "peer",
        ]
        tuned = [*peer, "--extra-docker-compose", root / "tuned.yaml"]
        env = {**HARBOR_SETTINGS, "DOCKER_BUILDKIT": os.environ.get("DOCKER_BUILDKIT", "0")}
        (quick,) = self.medians((tuned, root, env))
        slow = median(self.seconds(peer, root, env) for _ in range(self.runs))
        rewards = [json.loads(path.read_text())["verifier_result"] for path in root.glob("peer/*/*/result.json")]
        assert [own and own["rewards"] for own in rewards] == [{"reward": 1}] * trials * (1 + 2 * self.runs)
        line += f"; {slow / us:.1f} times as fast as Harbor as shipped ({slow:.1f} s)"
        return f"{line}; {quick / us:.1f} times as fast as Harbor tuned ({quick:.1f} s)"

    def one(self):
        """1 warm oracle trial, whole process"""
        return self.against_harbor(1, 1)

    def many(self):
        """24 trials, -n 8"""
        return self.against_harbor(8, 3)

    def large(self):
        """1 trial in a workspace of 50,000 files and 500 MB"""
        roots = [workloads.with_workspace(self.folder / f"files-{files}", files) for files in (0, 50_000)]
        small, large = self.medians(*((ORACLE, root) for root in roots))
        stored = sum(path.stat().st_size for path in max(roots[1].glob("jobs/2*")).rglob("*") if path.is_file())
        return f"{large:.2f} s; {large / small:.2f} times the small one ({small:.2f} s); the job takes {stored:,} bytes"

    def local(self):
        """One more trial on the local sandbox"""
        root, command = workloads.with_workspace(self.folder / "local", 0), [*ORACLE, "--nasde-sandbox=local"]
        few, many = self.medians((command, root), ([*command, "--nasde-attempts=41"], root))
        return f"{(many - few) / 40:.3f} s"

    def uneven(self):
        """16 uneven trials, -n 8"""
        lengths = [3] * 13 + [10, 20, 20]
        root = workloads.uneven(self.folder / "uneven", lengths)
        spans = []
        for _ in range(2):
            self.seconds([*ORACLE, "--nasde-sandbox=local", "-n", "8"], root)
            records = [trial.record for trial in Job(max(root.glob("jobs/2*"))).trials()]
            ends = [record.started_at.timestamp() + record.duration_sec for record in records]
            spans.append(max(ends) - min(record.started_at.timestamp() for record in records))
        return (
            f"{spans[1] / max(lengths):.2f} times the best schedule; {spans[0] / max(lengths):.2f} with no earlier job"
        )

    def collect(self):
        """Collecting 1,000 tasks with 10 variants"""
        command = [*PYTEST, "--nasde-all-variants", "--co"]
        roots = [workloads.wide(self.folder / f"wide-{tasks}", tasks, 10) for tasks in (1000, 10_000)]
        (usual,) = self.medians((command, roots[0]))
        return f"{usual:.2f} s; ten times the tasks take {self.seconds(command, roots[1]) / usual:.1f} times as long"

    def idle(self):
        """A pytest run with no benchmark, and nasde --help"""
        root = write(self.folder / "plain", {"test_one.py": "def test_one():\n    assert True\n"})
        commands = [(PYTEST, root), ([*PYTEST, "-pno:nasde"], root), ([BIN / "nasde", "--help"], root)]
        with_us, without, helping = self.medians(*commands, runs=10 * self.runs)
        return f"{1000 * (with_us - without):.0f} ms added to {1000 * without:.0f} ms; {helping:.2f} s"

    def memory(self):
        """Memory of a worker"""
        root, peak = workloads.small(self.folder / "memory", 8), 0
        with psutil.Popen([*ORACLE, "--nasde-attempts=3", "-n", "2"], cwd=root, stdout=subprocess.DEVNULL) as run:
            while run.poll() is None:
                with suppress(psutil.Error):
                    peak = max([peak, *(worker.memory_info().rss for worker in run.children())])
                time.sleep(0.05)
        assert run.returncode == 0
        return f"{peak / 1e6:.0f} MB"

    def waiting(self):
        """Memory of one process that holds 100 waiting trials"""
        root, peak, most = workloads.small(self.folder / "waiting", 10), 0, 0
        write(root, {"variants/slow/variant.toml": {"agent": "command", "command": "sleep 90; echo solved > answer"}})
        script = (
            "from pytest_nasde import Session; exit(not Session('.', ['slow'], attempts=10).run(workers=100).passed)"
        )
        with psutil.Popen([sys.executable, "-c", script], cwd=root) as run:
            while run.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, sum(own.memory_info().rss for own in (run, *run.children(recursive=True))))
                    most = max(
                        most, sum(own.info["cmdline"] == ["sleep", "90"] for own in psutil.process_iter(["cmdline"]))
                    )
                time.sleep(1)
        assert (run.returncode, most) == (0, 100)
        return f"{peak / 1e6:.0f} MB"

    def script(self):
        """24 trials from a Session with 8 threads"""
        root = workloads.small(self.folder / "script", 8)
        ours = "from pytest_nasde import Session; exit(not Session('.', ['oracle'], attempts=3).run(workers=8).passed)"
        bare = [sys.executable, floor.__file__, "tasks/task-0", IMAGE, "24"]
        us, least = self.medians(([sys.executable, "-c", ours], root), (bare, root))
        return f"{us:.2f} s; {us / least:.2f} times the floor ({least:.2f} s)"

    def call(self):
        """Added to a call by the gateway"""
        return gateway.added_to_calls(self.folder / "call", self.runs)

    def trial(self):
        """Added to a trial by the gateway"""
        lines = [""]
        for sandbox in gateway.SANDBOXES:
            root = gateway.idle_agents(self.folder / f"trial-{sandbox}", sandbox)
            commands = [([*PYTEST, f"--nasde-variant={name}"], root) for name in gateway.ARMS]
            first = dict(zip(gateway.ARMS, self.medians(*commands), strict=True))
            for which, times in (
                ("each", gateway.seconds_per_trial(root, 5 * self.runs)),
                ("a process's first", first),
            ):
                added = (f"{name} {1000 * (times[name] - times['direct']):.0f} ms" for name in ("plain", "tls"))
                lines.append(f"{sandbox}, {which}: {', '.join(added)}, to {1000 * times['direct']:.0f} ms")
        return "\n  ".join(lines)

    def streams(self):
        """Memory with 32 streams at once through the gateway"""
        short, long = (gateway.peak_with_streams(self.folder / f"streams-{size}", PYTEST, size) for size in (500, 5000))
        return f"{short / 1e6:.0f} MB for 16 MB of replies, {long / 1e6:.0f} MB for 160 MB; {long / short:.2f} times"

    def unused(self):
        """What an oracle trial loads of the gateway"""
        root = workloads.with_workspace(self.folder / "unused", 0)
        return gateway.loaded_by([*ORACLE, "--nasde-sandbox=local"], root, self.runs)


GATEWAY_ROWS = ("call", "trial", "streams", "unused")
ROWS = ("one", "many", "script", "large", "local", "uneven", "collect", "idle", "memory", "waiting", *GATEWAY_ROWS)

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("rows", nargs="*", default=ROWS)
parser.add_argument("--gateway", action="store_true", help="only the rows that time the gateway")
parser.add_argument("--harbor", type=lambda path: Path(path).absolute())
parser.add_argument("--runs", type=int, default=3)
arguments = parser.parse_args()
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
with tempfile.TemporaryDirectory() as scratch:
    os.environ["NASDE_CACHE_DIR"] = f"{scratch}/cache"
    bench = Bench(Path(scratch), arguments.harbor, arguments.runs)
    for row in (getattr(bench, name) for name in (GATEWAY_ROWS if arguments.gateway else arguments.rows)):
        print(f"{row.__doc__}: {row()}", flush=True)

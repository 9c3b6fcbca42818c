"""Prints the figures in docs/kubernetes.md. Run it with `.ci/with-cluster python -m tests.kubernetes.measure`."""

import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from tests.kubernetes.cluster import STATE, ClusterBench, sleepers, until

WORKERS = 8
WAIT_SEC = 20


def time_trials(bench):
    bench.task()
    # The first builds and pushes the image.
    first, *rest = bench.run("oracle", "--nasde-attempts=11").trials
    assert all(trial.passed for trial in (first, *rest))
    seconds = sorted(trial.record.duration_sec for trial in rest)
    starting = statistics.median(trial.record.phases_sec["sandbox"] for trial in rest)
    print(f"a trial: median {statistics.median(seconds):.1f} s ({seconds[0]:.1f} to {seconds[-1]:.1f})")
    print(f"of which starting the pod: {starting:.1f} s; load average {os.getloadavg()[0]:.0f}")


def weigh_workers(bench):
    bench.task(solve="sleep 4321\n")
    with bench.start("--nasde-variant=oracle", f"--nasde-attempts={WORKERS}", "-n", WORKERS) as run:
        try:
            until(lambda: len(sleepers()) == WORKERS)
            workers = psutil.Process(run.pid).children()
            before = sum(sum(worker.cpu_times()[:2]) for worker in workers)
            time.sleep(WAIT_SEC)
            busy = (sum(sum(worker.cpu_times()[:2]) for worker in workers) - before) / WAIT_SEC / WORKERS
            memory = [worker.memory_full_info() for worker in workers]
            sizes = {kind: max(getattr(own, kind) for own in memory) // 10**6 for kind in ("rss", "uss")}
            print(f"a waiting worker: {sizes} MB, {busy:.2%} of a core")
            print(f"the controller: {psutil.Process(run.pid).memory_info().rss // 10**6} MB")
        finally:
            run.send_signal(signal.SIGINT)
            run.communicate()


if __name__ == "__main__":
    assert STATE, __doc__
    with tempfile.TemporaryDirectory() as folder:
        bench = ClusterBench(Path(folder, "bench"))
        bench.env = {"NASDE_CACHE_DIR": f"{folder}/cache"}
        time_trials(bench)
        weigh_workers(bench)

"""The cluster that .ci/with-cluster starts. These tests never touch any other."""

import json
import os
import subprocess
import time
from pathlib import Path

from tests.rig.bench import Bench, merged
from tests.rig.parts import IMAGE

STATE = Path(folder) if (folder := os.environ.get("NASDE_CLUSTER")) else None
NODE_ADDRESS = "10.77.0.1"
SETTINGS = {"registry": "localhost:5000/nasde", "context": "user", "default_cpus": 0.1, "default_memory_mb": 64}


class ClusterBench(Bench):
    def __init__(self, root):
        super().__init__(root, "kubernetes")

    def configure(self, image=IMAGE, **settings):
        super().configure(docker={"base_image": image}, kubernetes=merged(SETTINGS, settings))


def kubectl(*arguments, stdin=None):
    command = ["kubectl", f"--kubeconfig={STATE}/kubeconfig", "--namespace=trials", *arguments]
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=True, timeout=90).stdout


def pods():
    return json.loads(kubectl("get", "pods", "--output=json"))["items"]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.3)
    return found


def sleepers():
    """Agents that are at work. The node's processes are in our own process namespace."""
    return subprocess.run(["pgrep", "-f", "^sleep 4321$"], capture_output=True, text=True).stdout.split()

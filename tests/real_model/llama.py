"""llama-server, and its own count of the work that it did."""

import re
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import requests

from tests.real_model.fetch import MODEL, SERVER
from tests.rig.bench import KEY

NAME = "smollm2"
CONTEXT = 4096


@dataclass
class Llama:
    url: str
    log: Path

    def count(self):
        """Since it started. These come from its counters and its log, not from the replies that the gateway reads."""
        metrics = requests.get(f"{self.url}/metrics", headers={"authorization": f"Bearer {KEY}"}, timeout=60).text
        counters = dict(re.findall(r"^llamacpp:(\w+_total) (\d+)$", metrics, re.MULTILINE))
        computed, output = int(counters["prompt_tokens_total"]), int(counters["tokens_predicted_total"])
        # What a call left in the context: all of it but the last token, which was never read back.
        held = re.findall(r"stop processing: n_tokens = (\d+)", self.log.read_text())
        given = sum(int(tokens) + 1 for tokens in held) - output
        return {"calls": len(held), "input": given, "cached": given - computed, "output": output}


@contextmanager
def serving(log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [SERVER, "--model", MODEL, "--alias", NAME, "--jinja", "--ctx-size", CONTEXT, "--port", port]
    # Greedy, so that a run can be repeated. One thread, as it is meant to share a small machine.
    command += ["--temp", 0, "--n-predict", 80, "--threads", 1, "--parallel", 1, "--metrics", "--api-key", KEY]
    with (
        log.open("w") as output,
        subprocess.Popen(["nice", *map(str, command)], stdout=output, stderr=output) as server,
    ):
        try:
            llama, deadline = Llama(f"http://127.0.0.1:{port}", log), time.monotonic() + 120
            while not _is_ready(llama.url):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield llama
        finally:
            server.kill()


def _is_ready(url):
    with suppress(requests.ConnectionError):
        return requests.get(f"{url}/health", timeout=60).ok
    return False

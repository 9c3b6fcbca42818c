"""An agent without a model does not pay for the gateway."""

from tests.rig.bench import KEY

SERVING = {"h11", "cryptography", "zstandard", "urllib3", "certifi", "genai_prices"} | {
    f"pytest_nasde.gateway.{name}" for name in ("authority", "forwarding", "passage", "server", "upstream")
}
WATCH = """
import sys

def pytest_runtest_logfinish(nodeid):
    with open("modules.txt", "a") as log:
        print(*sys.modules, file=log)
"""


def test_an_oracle_trial_imports_no_server_and_no_tls_library(bench):
    bench.task()
    env = {"OPENAI_BASE_URL": "https://model.test/v1", "OPENAI_API_KEY": KEY}
    bench.variant("with-model", command="touch done", api="openai", env=env)
    bench.write({"conftest.py": WATCH})
    result = bench.run("oracle,with-model")
    assert result.code == 0, result
    after_oracle, after_both = (set(line.split()) for line in (bench.root / "modules.txt").read_text().splitlines())
    assert SERVING & after_oracle == set()
    assert {"h11", "pytest_nasde.gateway.server"} <= after_both

import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from tests.rig.bench import REPOSITORY, Bench
from tests.rig.fetch_agents import CACHE
from tests.rig.model import ScriptedModel
from tests.rig.parts import require_sandbox
from tests.slow import is_slow

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")

# `make test-real-model` runs these, by naming the folder.
collect_ignore = ["real_model"]

KEPT_VARIABLES = ("PATH", "LANG", "TMPDIR", "DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if is_slow(item.nodeid):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="session")
def clean_environment(tmp_path_factory):
    """No key, login or setting of whoever runs the tests can reach a trial."""
    # A run started in the background ignores Ctrl-C, and so would every pytest that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    docker_config = os.environ.get("DOCKER_CONFIG") or str(Path.home() / ".docker")
    with pytest.MonkeyPatch.context() as patch:
        for name in set(os.environ) - {*KEPT_VARIABLES, "PYTEST_CURRENT_TEST"}:
            patch.delenv(name)
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("DOCKER_CONFIG", docker_config)
        patch.setenv("NASDE_CACHE_DIR", str(CACHE))
        patch.setenv("PYTHONPATH", str(REPOSITORY))
        patch.setenv("COLUMNS", "160")
        # Halves the start of each pytest that a test runs.
        patch.setenv(
            "PYTEST_ADDOPTS", "-p no:hypothesispytest -p no:anyio -p no:opik -p no:rerunfailures -p no:timeout"
        )
        yield


@pytest.fixture
def bench(tmp_path):
    """A benchmark on the local sandbox."""
    require_sandbox("local")
    return Bench(tmp_path / "bench")


@pytest.fixture
def docker_bench(tmp_path):
    require_sandbox("docker")
    return Bench(tmp_path / "bench", "docker")


@pytest.fixture(params=["docker", "local"])
def any_bench(request, tmp_path):
    """A benchmark on each sandbox in turn."""
    require_sandbox(request.param)
    return Bench(tmp_path / "bench", request.param)


@pytest.fixture
def model():
    with ScriptedModel() as server:
        yield server

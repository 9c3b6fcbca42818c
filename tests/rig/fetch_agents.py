"""Downloads the agent CLIs that the tests run, with the product's own installer."""

import os
import sys
from pathlib import Path

from platformdirs import user_cache_path

from pytest_nasde.agents.registry import AGENTS
from pytest_nasde.errors import InfrastructureError
from pytest_nasde.sandboxes.base import Platform
from pytest_nasde.sandboxes.local.sandbox import host_platform

CACHE = Path(os.environ.get("NASDE_TEST_CACHE") or user_cache_path("pytest-nasde-tests"))


def is_fetched(agent):
    return any(not path.name.endswith(".unfinished") for path in CACHE.glob(f"agents/{agent}-*"))


def main(names):
    os.environ["NASDE_CACHE_DIR"] = str(CACHE)
    for name in names:
        agent = AGENTS.load(name, "agent")()
        for platform in {host_platform(), Platform("linux", host_platform().arch)}:
            try:
                agent.download(agent.default_version, platform)
            except InfrastructureError as error:
                print(f"The tests of {name} will be skipped: {error}", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:] or ["claude", "codex", "gemini", "aider", "opencode", "pi", "copilot"])

from pytest_nasde.benchmark.project import Project
from pytest_nasde.errors import ConfigError
from pytest_nasde.reviewers.base import Reviewer


def cli_reviewer(backend: str, project: Project) -> Reviewer:
    raise ConfigError(f"the {backend} reviewer is not supported yet; set ANTHROPIC_API_KEY to use the anthropic one")

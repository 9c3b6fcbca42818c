"""The connection to the Docker engine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.sandboxes.endpoint import engine_address

if TYPE_CHECKING:
    from docker import APIClient

RUN_LABEL = "pytest-nasde.run"


@contextmanager
def engine() -> Iterator["APIClient"]:
    """The engine that the docker CLI would use. Its failures come out as ours."""
    from docker.errors import APIError, DockerException
    from requests import RequestException

    try:
        yield _client(os.environ.get("DOCKER_HOST"))
    except (DockerException, RequestException, ConnectionError) as error:
        said = str(error.explanation if isinstance(error, APIError) else error)
        kind = Fault.DISK if "no space left" in said.lower() else Fault.ENGINE
        verb = "refused" if isinstance(error, APIError) else "does not answer"
        raise InfrastructureError(kind, f"the Docker engine {verb}: {said}") from None


def engine_problem() -> str | None:
    try:
        with engine() as api:
            api.ping()
    except InfrastructureError as error:
        return str(error)
    return None


def is_local() -> bool:
    with engine():
        return engine_address().is_local


def find_image(name: str) -> dict[str, Any] | None:
    from docker.errors import NotFound

    with engine() as api, suppress(NotFound):
        return dict(api.inspect_image(name))
    return None


def remove_container(container: str) -> None:
    from docker.errors import APIError

    with engine() as api:
        try:
            api.remove_container(container, force=True, v=True)
        except APIError as error:
            # Gone already, or being removed by the engine because it has ended.
            if error.status_code not in {404, 409}:
                raise


def containers_of(run_id: str, *, size: bool = False) -> list[dict[str, Any]]:
    with engine() as api:
        return list(api.containers(all=True, size=size, filters={"label": f"{RUN_LABEL}={run_id}"}))


def remove_containers_of(run_id: str) -> None:
    for container in containers_of(run_id):
        remove_container(container["Id"])


@contextmanager
def idle_container(image: str, run_id: str, volumes: list[dict[str, Any]] | None = None) -> Iterator[str]:
    """A container that is never started, through which files are read or written."""
    with engine() as api:
        settings = {"Image": image, "Entrypoint": ["none"], "Labels": {RUN_LABEL: run_id}}
        container = api.create_container_from_config({**settings, "HostConfig": {"Mounts": volumes}})["Id"]
    try:
        yield container
    finally:
        remove_container(container)


def has_file(container: str, path: str) -> bool:
    from docker.errors import NotFound

    with engine() as api, suppress(NotFound):
        for _ in api.get_archive(container, path)[0]:
            pass
        return True
    return False


@cache
def _client(host: str | None) -> "APIClient":
    import docker

    return docker.APIClient(engine_address().plain_url(), timeout=300)

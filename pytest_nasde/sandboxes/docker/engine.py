"""The connection to the Docker engine.

The SDK's own SSH and TLS connections cannot be read and written at the same time, which a shell needs. So for those the
docker command carries the bytes, as it would its own, with the user's SSH settings and certificates.
"""

import atexit
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.programs import run_program
from pytest_nasde.host.run_state import Key
from pytest_nasde.sandboxes.shell import Channel

if TYPE_CHECKING:
    from docker import APIClient

ENGINE_USED = Key[bool]("engine used")

RUN_LABEL = "pytest-nasde.run"
TRIAL_LABEL = "pytest-nasde.trial"
_DEFAULT_URL = "unix:///var/run/docker.sock"


@dataclass(frozen=True)
class Address:
    url: str
    uses_tls: bool

    @property
    def is_local(self) -> bool:
        return "unix://" in self.url

    def plain_url(self) -> str:
        if not (self.uses_tls or self.url.startswith("ssh://") or self._is_proxied()):
            return self.url
        # Says what is wrong with a key or a certificate, which a dropped connection would not.
        run_program(["docker", "version", "--format={{.Server.Version}}"], fault=Fault.ENGINE, timeout=60)
        return _bridge()

    def _is_proxied(self) -> bool:
        """The SDK would send its requests to HTTP_PROXY, through which no shell can be attached."""
        from requests.utils import get_environ_proxies, select_proxy

        url = self.url.replace("tcp://", "http://")
        return not self.is_local and bool(select_proxy(url, get_environ_proxies(url)))


def engine_address() -> Address:
    """DOCKER_HOST, or else the current docker context."""
    from docker import ContextAPI
    from docker.utils import kwargs_from_env

    found = kwargs_from_env()
    found = found if "base_url" in found else ContextAPI.kwargs_from_context()
    return Address(found.get("base_url") or _DEFAULT_URL, bool(found.get("tls")))


def _bridge() -> str:
    folder = tempfile.mkdtemp(prefix="nasde-engine-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"{folder}/socket")
    listener.listen()

    def carry(connection: socket.socket) -> None:
        # In a session of its own, so that Ctrl-C leaves it working for the tidying up.
        with connection, suppress(OSError):
            command, both_ways = ["docker", "system", "dial-stdio"], connection.fileno()
            subprocess.run(
                command, stdin=both_ways, stdout=both_ways, stderr=subprocess.DEVNULL, start_new_session=True
            )

    def serve() -> None:
        while True:
            threading.Thread(target=carry, args=(listener.accept()[0],), daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()
    return f"unix://{folder}/socket"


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


def client_proxies() -> dict[str, str]:
    """The variables that the docker command gives containers, from `proxies` in its config.json."""
    from docker.utils.config import load_general_config

    if not (proxies := load_general_config().get("proxies")):
        return {}
    with engine():
        own = proxies.get(engine_address().url.replace("http+unix://", "unix://")) or proxies.get("default") or {}
    return {f"{kind}_proxy": own[f"{kind}Proxy"] for kind in ("http", "https", "no") if own.get(f"{kind}Proxy")}


def is_podman() -> bool:
    with engine() as api:
        return any("podman" in part["Name"].lower() for part in api.version().get("Components") or ())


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


def remove_labelled(label: str, value: str) -> None:
    """Containers, and then the networks and volumes that they used."""
    filters: dict[str, Any] = {"label": f"{label}={value}"}
    with engine() as api:
        for container in api.containers(all=True, filters=filters):
            remove_container(container["Id"])
        for network in api.networks(filters=filters):
            _remove_when_free(partial(api.remove_network, network["Id"]))
        for volume in api.volumes(filters=filters)["Volumes"] or ():
            _remove_when_free(partial(api.remove_volume, volume["Name"]))


def _remove_when_free(remove: Callable[[], object]) -> None:
    """A container that the engine is removing by itself holds on to its networks and volumes for a moment."""
    from docker.errors import APIError, NotFound

    with suppress(NotFound):
        for _ in range(100):
            try:
                remove()
                return
            except APIError as error:
                if error.status_code not in {403, 409}:
                    raise
            time.sleep(0.1)
        remove()


def attachments(container: str) -> dict[str, dict[str, Any]]:
    """By network."""
    with engine() as api:
        return dict(api.inspect_container(container)["NetworkSettings"]["Networks"])


def channel(stream: Any) -> Channel:
    from docker.utils.socket import frames_iter

    connection = getattr(stream, "_sock", stream)
    connection.settimeout(None)

    def close() -> None:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        stream._response.close()
        connection.close()

    return Channel(connection.sendall, [frames_iter(stream, tty=False)], close)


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

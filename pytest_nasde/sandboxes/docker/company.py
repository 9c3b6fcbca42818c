"""The user's own proxy, which containers and builds are to go through."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from pytest_nasde.benchmark.project import Project
from pytest_nasde.sandboxes.base import SandboxRequest
from pytest_nasde.sandboxes.docker.egress import ProxyContainer
from pytest_nasde.sandboxes.docker.engine import RUN_LABEL, client_proxies
from pytest_nasde.sandboxes.proxy.addresses import company_route, route_of, route_variables
from pytest_nasde.sandboxes.proxy.program import Route, address_of, is_loopback, split_proxy


def containers_route(project: Project) -> Route:
    """Docker's own `proxies` setting was written for containers, so it comes before the host's variables."""
    configured = route_of(client_proxies(), of_host=True)
    return configured if configured.proxies else company_route(project)


def company_problems(project: Project) -> list[str]:
    """The value is not shown, as it may hold a password."""
    route = company_route(project)
    return [
        f"{name}: should look like http://[USER:PASSWORD@]HOST:PORT, with the password percent-encoded"
        for name, url in (("HTTP_PROXY", route.http_proxy), ("HTTPS_PROXY", route.https_proxy))
        if url and not _is_proxy_url(url)
    ]


def _is_proxy_url(url: str) -> bool:
    try:
        parts = split_proxy(url)
        return bool(address_of(parts)[0]) and url.count("@") == parts.netloc.count("@")
    except ValueError:
        return False


def needs_front(route: Route) -> bool:
    """Whether containers have to be given a proxy of ours instead: they could not reach it, or would see a password."""
    return any("@" in url or is_loopback(split_proxy(url).hostname or "") for url in route.proxies)


@contextmanager
def build_variables(request: SandboxRequest, proxy_image: Callable[[], str]) -> Iterator[dict[str, str]]:
    """For a build's arguments. The docker command passes on its own setting by itself."""
    route = company_route(request.task.project)
    if not route.proxies or route_of(client_proxies()).proxies:
        yield {}
    elif not needs_front(route):
        yield route_variables(route)
    else:
        with closing(ProxyContainer(proxy_image(), {RUN_LABEL: request.run.id})) as front:
            # A build's containers have no address that could be known ahead, so they show a password instead.
            address, password = front.join(["bridge"])["bridge"], secrets.token_hex(16)
            front.admit({address: {}})
            front.apply(public=True)
            port = front.serve(route._replace(password=password))
            yield route_variables(route, f"http://nasde:{password}@{address}:{port}")

"""URLs that name the host's loopback, and the variables that point programs at a proxy."""

import os
from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import urlsplit, urlunsplit

from pytest_nasde.benchmark.project import Project
from pytest_nasde.sandboxes.proxy.program import Route, is_exempt, is_loopback

PROXY_NAMES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
NODE_HEEDS_PROXIES = {"NODE_USE_ENV_PROXY": "1"}
# Without ::1, which some clients cannot parse in no_proxy.
_OWN_LOOPBACK = ("localhost", "127.0.0.1")


def loopback_address(url: str) -> tuple[str, int] | None:
    host = urlsplit(url).hostname or ""
    return (host, port_of(url)) if is_loopback(host) else None


def port_of(url: str) -> int:
    parts = urlsplit(url)
    return parts.port or (443 if parts.scheme == "https" else 80)


def origin_of(url: str) -> str:
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2].lower()
    return f"{parts.scheme}://{host.removesuffix(':443' if parts.scheme == 'https' else ':80')}"


def redirected(url: str, host: str, port: int) -> str:
    parts = urlsplit(url)
    login, at, _ = parts.netloc.rpartition("@")
    return urlunsplit(parts._replace(netloc=f"{login}{at}{host}:{port}"))


def proxy_settings(*layers: Mapping[str, str]) -> dict[str, str]:
    """The proxy variables that are set, in lower case. A later layer wins, and within one, lower case does."""
    return {
        name: layer[spelling]
        for layer in layers
        for name in PROXY_NAMES
        for spelling in (name.upper(), name)
        if spelling in layer and (layer[spelling] or not layer.get(name.upper()))
    }


def route_of(settings: Mapping[str, str], *, of_host: bool = False) -> Route:
    """Through the proxies of these `proxy_settings`."""
    http, https = (settings.get(name) or settings.get("all_proxy", "") for name in ("http_proxy", "https_proxy"))
    route = Route(http_proxy=http, https_proxy=https, no_proxy=settings.get("no_proxy", ""))
    return route._replace(of_host=route.proxies) if of_host else route


def company_route(project: Project) -> Route:
    """Through the proxies that are set on the host or in .env."""
    settings = proxy_settings(project.dotenv, os.environ)
    return route_of({**settings, "all_proxy": ""}, of_host=True)


def route_variables(route: Route, front: str = "", direct: Iterable[str] = ()) -> dict[str, str]:
    """Point programs at the route's proxies, or at the `front` that serves it, except for the `direct` hosts."""
    own = {"http_proxy": route.http_proxy, "https_proxy": route.https_proxy}
    settings = {name: front or url for name, url in own.items() if url}
    return in_both_cases(settings | {"no_proxy": exempting(route.no_proxy, *_OWN_LOOPBACK, *direct)})


def exempting(no_proxy: str, *hosts: str) -> str:
    """Clients understand `*` only by itself."""
    entries = dict.fromkeys([*no_proxy.replace(",", " ").split(), *hosts])
    return "*" if "*" in entries else ",".join(entries)


def in_both_cases(settings: Mapping[str, str]) -> dict[str, str]:
    return {spelling: value for name, value in settings.items() for spelling in (name, name.upper())}


def overlaid(ours: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    """Both sets of variables. Where `own` decides on a proxy, none of ours is left under another spelling."""
    decided = proxy_settings(own) if ours else {}
    if everything := decided.get("all_proxy"):
        decided = {"http_proxy": everything, "https_proxy": everything, **decided}
    return {**ours, **in_both_cases(decided), **own}


def proxy_variables(url: str, route: Route, direct: Iterable[str] = (), *, only_way: bool = False) -> dict[str, str]:
    """Point programs at `url`, where `route` is served, except for their own loopback and the `direct` hosts.

    Unless the proxy is their `only_way` out, plain HTTP that needs no proxy keeps clear of it, as does `no_proxy`.
    """
    entries = [*_OWN_LOOPBACK, *direct, *(() if only_way else exempting(route.no_proxy).split(","))]
    settings = {"https_proxy": url, "no_proxy": ",".join(_sparing(route.endpoints, entries))}
    settings |= {"http_proxy": url} if only_way or route.http_proxy else {}
    return in_both_cases(settings) | (NODE_HEEDS_PROXIES if only_way else {})


def _sparing(endpoints: Sequence[tuple[str, int]], entries: Sequence[str]) -> list[str]:
    """Without those that would take a client past the gateway. Some clients match the bare end of a name."""
    return [
        entry
        for entry in dict.fromkeys(entries)
        if entry and not any(is_exempt(host, port, entry) or host.endswith(entry) for host, port in endpoints)
    ]

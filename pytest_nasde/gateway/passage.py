"""Opens a gateway for one run of an agent, and leads the sandbox to it."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from shlex import quote
from urllib.parse import urlsplit

import certifi

from pytest_nasde.errors import InfrastructureError
from pytest_nasde.gateway.authority import certified
from pytest_nasde.gateway.forwarding import Forwarder
from pytest_nasde.gateway.server import GatewayServer
from pytest_nasde.sandboxes.base import ROOT, Diverts, OwnScript, Sandbox, administer
from pytest_nasde.sandboxes.proxy.addresses import loopback_address, origin_of, redirected
from pytest_nasde.sandboxes.proxy.program import address_of

_BUNDLE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_EXTRA_VARIABLE = "NODE_EXTRA_CA_CERTS"
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/ca-bundle.pem /etc/ssl/cert.pem"
)
# A bundle takes the place of the system's authorities, so it has to hold them too.
_TRUST = f"""
umask 022; rm -rf trust; mkdir trust && cd trust && cat >ours.pem || exit
{{ cat ours.pem; cat "${_EXTRA_VARIABLE}"; }} >extra.pem 2>/dev/null
for store in "$SSL_CERT_FILE" {_SYSTEM_BUNDLES} ""; do [ -s "$store" ] && break; done
[ "$REQUESTS_CA_BUNDLE" = "$store" ] && REQUESTS_CA_BUNDLE=
for file in ours.pem "$store" "$REQUESTS_CA_BUNDLE"; do cat "$file"; echo; done >bundle.pem 2>/dev/null
printf %s "$store"
"""


@contextmanager
def passage(
    sandbox: Sandbox, forwarder: Forwarder, urls: Sequence[str], *, by_address: bool
) -> Iterator[tuple[dict[str, str], dict[str, str]]]:
    """Gives the agent's variables, with placeholders and the way to the gateway: from the sandbox, and from the host.

    With `by_address` every variable that holds one of `urls` points at the gateway. Otherwise only those do that no
    proxy can serve, as another address would change what a CLI sends.
    """
    assert isinstance(sandbox, Diverts)
    server, env = GatewayServer(forwarder.handle), dict(forwarder.placeholders.env)
    on_host = dict(env)
    proxied = [url for url in urls if url.startswith("https:") and not loopback_address(url)]
    with ExitStack() as closing:
        for step in (forwarder.upstream.close, server.close, forwarder.closed.set):
            closing.callback(step)
        threading.Thread(target=_warm_up, args=(forwarder, urls), daemon=True).start()
        for url in [url for url in urls if url in env.values() and (by_address or url not in proxied)]:
            own = redirected(f"http:{url.partition(':')[2]}", "127.0.0.1", server.serve_origin(origin_of(url)))
            names = [name for name, value in env.items() if value == url]
            on_host |= dict.fromkeys(names, own)
            env |= dict.fromkeys(names, sandbox.reach(own))
        if proxied:
            endpoints = [address_of(urlsplit(url)) for url in proxied]
            authority, context = certified(forwarder.limits.run, [host for host, _ in endpoints])
            port = server.serve_proxy(set(map(origin_of, proxied)), context)
            env |= _trusting(sandbox, authority, forwarder.upstream.authorities, env) | sandbox.divert(
                endpoints, port, env
            )
        yield env, on_host


def _trusting(sandbox: Sandbox, authority: str, users_files: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """The files outlast the agent, as a server that it leaves running keeps these variables."""
    ours = b"\n".join([authority.encode(), *(Path(path).read_bytes() for path in users_files), b""])
    given = {name: env[name] for name in (*_BUNDLE_VARIABLES, _EXTRA_VARIABLE) if name in env}
    folder = f"{sandbox.layout.private}/trust"
    if not sandbox.exec(OwnScript(_TRUST), user=ROOT, cwd=sandbox.layout.private, env=given, stdin=ours).stdout:
        # Without a store in the image, pip and its like had authorities of their own, which the bundle now replaces.
        administer(sandbox, f"cat >>{quote(folder)}/bundle.pem", stdin=Path(certifi.where()).read_bytes())
    return dict.fromkeys(_BUNDLE_VARIABLES, f"{folder}/bundle.pem") | {_EXTRA_VARIABLE: f"{folder}/extra.pem"}


def _warm_up(forwarder: Forwarder, urls: Sequence[str]) -> None:
    """While the agent starts. What fails here fails again at its first call."""
    with suppress(InfrastructureError, ValueError):
        for url in urls:
            forwarder.upstream.prepare(origin_of(url))

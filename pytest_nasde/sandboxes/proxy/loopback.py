"""The proxy program where it shares a sandbox's loopback, as in a pod or a local sandbox."""

from pytest_nasde.errors import InfrastructureError
from pytest_nasde.sandboxes.proxy.addresses import loopback_address, redirected
from pytest_nasde.sandboxes.proxy.driver import DrivenProxy
from pytest_nasde.sandboxes.proxy.program import Route
from pytest_nasde.sandboxes.shell import Channel

LOOPBACK = "127.0.0.1"


class LoopbackProxy(DrivenProxy):
    """For a `proxy_command` that listens on `LOOPBACK`."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._ports: dict[tuple[str, int], int] = {}
        self._is_open = False

    def url_for(self, route: Route) -> str:
        """Of an HTTP proxy that no policy but the route's restricts."""
        if not self._is_open:
            # Only once, as it cuts connections.
            self.apply(public=True)
            self._is_open = True
        return f"http://{LOOPBACK}:{self.serve(route)}"

    def reach(self, url: str) -> str:
        """A port keeps its number where that is free, as a server may check the address that it is called by."""
        target = loopback_address(url)
        assert target
        if target not in self._ports:
            try:
                self._ports[target] = self.forward(*target, at=target[1])
            except InfrastructureError as error:
                if error.retryable:
                    raise
                self._ports[target] = self.forward(*target)
        place = ("localhost" if target[0] == "localhost" else LOOPBACK, self._ports[target])
        return url if place == target else redirected(url, *place)

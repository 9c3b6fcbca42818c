"""A confined sandbox's own network namespace, and the user-mode network program that connects it to the outside."""

import fcntl
import os
import re
import shutil
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.programs import last_lines

RESOLVER_SETTINGS = Path("/etc/resolv.conf")
UPLINKS = ("slirp4netns", "pasta")

# Reserved for documentation. The programs' own choices would hide a real network, or the host's address on it.
_SUBNET = "198.51.100"
_NS_GET_USERNS = 0xB701
_START_SEC = 60
# The program ends when its input closes, as that does if pytest is killed.
_WHILE_INPUT_LASTS = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) 2>&- & exec "$@" 3>"$0"'


class Namespace:
    """What runs in it through `entrance` shares only the network, so the agent can neither see nor end it."""

    def __init__(self, member: int) -> None:
        self.path = f"/proc/{member}/ns/net"
        try:
            with Path(self.path).open("rb") as network:
                # Not the member's own user namespace: for anyone but root, bubblewrap makes a second inside this one.
                self._owner = fcntl.ioctl(network, _NS_GET_USERNS)
        except OSError as error:
            raise InfrastructureError(Fault.ENGINE, f"the sandbox's network cannot be entered: {error}") from None
        self.owner = f"/proc/{os.getpid()}/fd/{self._owner}"

    @property
    def as_owner(self) -> list[str]:
        return [shutil.which("nsenter") or "nsenter", "--preserve-credentials", f"--user={self.owner}"]

    @property
    def entrance(self) -> list[str]:
        return [*self.as_owner, f"--net={self.path}"]

    def close(self) -> None:
        os.close(self._owner)


class Uplink:
    """Carries TCP and UDP to whatever the host reaches, except the host's loopback."""

    def __init__(self, program: str, namespace: Namespace, folder: Path) -> None:
        self.program = program
        self._ready, self._log = folder / f"{program}.ready", folder / f"{program}.log"
        self._ready.touch()
        command = ["/bin/sh", "-c", _WHILE_INPUT_LASTS, str(self._ready), *self._command(namespace)]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, cwd="/", start_new_session=True
            )

    def wait(self) -> None:
        deadline = time.monotonic() + _START_SEC
        while not self._ready.stat().st_size:
            self.check()
            if time.monotonic() > deadline:
                raise InfrastructureError(Fault.ENGINE, f"{self.program} did not start in {_START_SEC} s")
            time.sleep(0.001)

    def check(self) -> None:
        if self._process.poll() is not None:
            said = last_lines(self._log.read_bytes(), 3)
            raise InfrastructureError(Fault.ENGINE, f"{self.program}, the sandbox's network, has ended: {said}")

    def close(self) -> None:
        # The kernel takes 20 ms to remove the interface, which no trial needs to wait for.
        threading.Thread(target=self._process.communicate, daemon=True).start()

    def _command(self, namespace: Namespace) -> list[str]:
        if self.program == "slirp4netns":
            return [
                *("slirp4netns", "--configure", "--mtu=65520", f"--cidr={_SUBNET}.0/24", "--disable-host-loopback"),
                *("--ready-fd=3", "--netns-type=path", f"--userns-path={namespace.owner}", namespace.path, "tap0"),
            ]
        return [
            *(*namespace.as_owner, "pasta", "--foreground", "--quiet", "--config-net", "--ipv4-only", "--no-map-gw"),
            *(f"--address={_SUBNET}.100", "--netmask=24", f"--gateway={_SUBNET}.2", f"--dns-forward={_SUBNET}.3"),
            *("--tcp-ports=none", "--udp-ports=none", "--tcp-ns=none", "--udp-ns=none", "--no-netns-quit"),
            *(f"--pid={self._ready}", "--netns-only", f"--netns={namespace.path}"),
        ]


def forwarded_resolver_settings() -> str | None:
    """The host's, with the uplink's forwarder in place of a name server on its loopback. None if there is none."""
    with suppress(OSError):
        settings = RESOLVER_SETTINGS.read_text(errors="replace")
        forwarder = f"nameserver {_SUBNET}.3"
        changed = re.sub(r"^nameserver\s+(127\.\S+|::1\b|0\.0\.0\.0)", forwarder, settings, flags=re.MULTILINE)
        if not re.search(r"^nameserver\s", changed, re.MULTILINE):
            changed += f"\n{forwarder}\n"
        return changed if changed != settings else None
    return None

"""Steps down from root to an account, as `docker exec --user` would."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pytest_nasde.errors import Fault, InfrastructureError

SURVEY = """
cat /etc/passwd; printf '\\0'; cat /etc/group; printf '\\0'
if setpriv --help 2>&1 | grep -q -e --reuid; then echo setpriv
elif chroot --help 2>&1 | grep -q -e --userspec; then echo chroot
elif command -v su >/dev/null; then echo su; fi
"""


@dataclass(frozen=True)
class Accounts:
    users: list[list[str]]
    groups: list[list[str]]
    tool: str

    @classmethod
    def parse(cls, survey: bytes) -> Self:
        users, groups, tool = survey.decode(errors="replace").split("\0")
        return cls(_rows(users, 7), _rows(groups, 4), tool.strip())

    def home(self, user: str) -> str:
        return self._entry(user)[5]

    def command(self, user: str, argv: Sequence[str]) -> list[str]:
        """`user` is a name or a number, with an optional `:group`."""
        name, _, uid, gid, *_ = self._entry(user)
        memberships = [row[2] for row in self.groups if name and name in row[3].split(",")]
        if group := user.partition(":")[2]:
            chosen = next((row[2] for row in self.groups if row[0] == group), group)
            if not chosen.isdigit():
                raise InfrastructureError(Fault.SETUP, f"the image has no group {group!r}")
            name, gid, memberships = name if chosen == gid else "", chosen, []
        groups = ",".join(dict.fromkeys([gid, *memberships]))
        if uid == gid == "0":
            return list(argv)
        if self.tool == "setpriv":
            return ["setpriv", f"--reuid={uid}", f"--regid={gid}", f"--groups={groups}", *argv]
        if self.tool == "chroot":
            return ["chroot", f"--userspec=+{uid}:+{gid}", f"--groups={groups}", "/", *argv]
        if self.tool == "su" and name:
            return ["su", "-m", "-s", "/bin/sh", name, "-c", f"exec {shlex.join(argv)}"]
        raise InfrastructureError(Fault.SETUP, f"to run as {user!r} in a pod, the image needs setpriv; add util-linux")

    def _entry(self, user: str) -> list[str]:
        account = user.partition(":")[0]
        if found := next((row for row in self.users if account in {row[0], row[2]}), None):
            return found
        if not account.isdigit():
            raise InfrastructureError(Fault.SETUP, f"the image has no account {account!r}")
        return ["", "", account, "0", "", "/", ""]


def _rows(table: str, width: int) -> list[list[str]]:
    return [row for line in table.splitlines() if len(row := line.split(":")) == width]

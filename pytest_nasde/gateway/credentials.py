"""Placeholders for the sandbox, and the keys that they stand for."""

import re
import secrets
from collections.abc import Mapping, Sequence
from urllib.parse import quote

from pytest_nasde.sandboxes.proxy.addresses import origin_of

MARK = "nasde-placeholder-"

# Some programs look at how a key starts.
_KIND = re.compile(r"sk-ant-[a-z]+\d\d-|sk-(proj|svcacct|or)-|sk-|AIza|xai-|")
_FOR_CREDENTIALS = re.compile("auth|key|token", re.IGNORECASE)
_SHORTEST_SECRET = 8


class Placeholders:
    """Made for one run of one agent, and known to its gateway alone."""

    def __init__(
        self, env: Mapping[str, str], names: Sequence[str], only_for: Mapping[str, Sequence[str]] | None = None
    ) -> None:
        """`only_for` has addresses by variable, where the agent has several services."""
        self._placeholders: dict[str, str] = {}
        self._own_headers: set[str] = set()
        swapped = {name: self._swapped(name, env[name]) for name in names if env.get(name)}
        self._origins: dict[str, set[str]] = {}
        for name, urls in (only_for or {}).items():
            self._origins.setdefault(swapped.get(name, ""), set()).update(map(origin_of, urls))
        copies = {env[name]: swapped[name] for name in swapped if len(env[name]) >= _SHORTEST_SECRET}
        copies |= {key: own for key, own in self._placeholders.items() if len(key) >= _SHORTEST_SECRET}
        self.env = {name: copies.get(value.strip(), value) for name, value in env.items()} | swapped

    def __bool__(self) -> bool:
        return bool(self._placeholders)

    def are_in(self, text: str) -> bool:
        return any(placeholder in text for placeholder in self._placeholders.values())

    def may_go(self, text: str, origin: str) -> bool:
        """Whether every placeholder in the text is ours, and for that service."""
        fitting = (own for own in self._placeholders.values() if origin in self._origins.get(own, [origin]))
        return text.count(MARK) == sum(map(text.count, fitting))

    def reveal(self, field: str, value: str) -> str:
        """`field` names a header or a query's parameter. In one that is not for credentials, a key might be echoed."""
        if _FOR_CREDENTIALS.search(field) or field.lower() in self._own_headers:
            for key, placeholder in self._placeholders.items():
                value = value.replace(placeholder, key)
        return value

    def reveal_in_target(self, target: str) -> str:
        def revealed(found: re.Match[str]) -> str:
            return f"{found[1]}={quote(self.reveal(found[1], found[2]), safe='')}"

        return re.sub(rf"(?<=[?&])([\w-]+)=([\w-]*{MARK}\w+)(?=&|$)", revealed, target)

    def hide(self, data: bytes) -> bytes:
        """Some services repeat a key in their error messages."""
        for key, placeholder in self._placeholders.items():
            if len(key) >= _SHORTEST_SECRET:
                for form in (key, quote(key, safe="")):
                    data = data.replace(form.encode(errors="replace"), placeholder.encode())
        return data

    def _swapped(self, name: str, value: str) -> str:
        if not name.endswith("_HEADERS"):
            return self._for(value.strip())
        lines = [line.partition(":") for line in value.splitlines()]
        self._own_headers |= {header.strip().lower() for header, _, _ in lines}
        return "\n".join(f"{header}: {self._for(own.strip())}" for header, _, own in lines if own.strip())

    def _for(self, key: str) -> str:
        kind = _KIND.match(key)
        return self._placeholders.setdefault(key, f"{kind[0] if kind else ''}{MARK}{secrets.token_hex(16)}")

"""Which service a credential of the host's is for. What a variant names in its own `[env]` goes where it says."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from pytest_nasde.benchmark.documents import read_document
from pytest_nasde.benchmark.files import File
from pytest_nasde.errors import ConfigError

ACCOUNT = "GOOGLE_APPLICATION_CREDENTIALS"
GOOGLE_LOGIN_FILE = "google-credentials.json"


@dataclass(frozen=True)
class Maker:
    """Everywhere here, a blank address is the maker's own."""

    name: str
    domain: str
    key_starts: tuple[str, ...] = ()

    def issued(self, key: str) -> bool:
        return key.startswith(self.key_starts)

    def serves(self, address: str) -> bool:
        return not address or f".{_host_and_port(address).partition(':')[0]}".endswith(f".{self.domain}")

    def same_service(self, one: str, other: str) -> bool:
        """Paths do not count, as one router has a path for each API."""
        return (self.serves(one) and self.serves(other)) or _host_and_port(one) == _host_and_port(other)

    def may_send(self, key: str, *, meant_for: str, to: str) -> bool:
        """`meant_for` is the address that the host names beside the key. With none, the key's form decides."""
        if self.issued(key) and self.serves(to):
            return True
        return self.same_service(meant_for, to) if meant_for else not self.issued(key)

    def misdirected(self, where: str, variable: str, *, meant_for: str, to: str) -> ConfigError:
        own, other = (_host_and_port(address) or self.name for address in (meant_for, to))
        return ConfigError(
            f"{where}: {variable} is for {own}, so it is not sent to {other}; set a key for {other}, "
            f'or allow this one with {variable} = "${{{variable}}}" in a variant\'s [env]'
        )

    def check(self, where: str, variable: str, key: str, *, meant_for: str, to: str) -> None:
        if not self.may_send(key, meant_for=meant_for, to=to):
            raise self.misdirected(where, variable, meant_for=meant_for, to=to)

    def check_own(self, where: str, variable: str, *, meant_for: str, to: str) -> None:
        """For a credential that only this maker issues, whatever it looks like."""
        if not (self.serves(to) or self.same_service(meant_for, to)):
            raise self.misdirected(where, variable, meant_for=meant_for, to=to)


ANTHROPIC = Maker("Anthropic", "anthropic.com", ("sk-ant-",))
AWS = Maker("AWS", "amazonaws.com")
GOOGLE = Maker("Google", "googleapis.com", ("AIza",))
OPENAI = Maker("OpenAI", "openai.com", ("sk-proj-", "sk-svcacct-"))


def filled(variables: Mapping[str, str]) -> dict[str, str]:
    """CI exports a missing secret as a blank."""
    return {name: value.strip() for name, value in variables.items() if value.strip()}


def first_set(variables: Mapping[str, str], *names: str) -> str:
    return next((value for name in names if (value := variables.get(name, "").strip())), "")


def google_service_account(given: Mapping[str, str], where: str) -> tuple[File, set[str]]:
    """With which both Claude Code and Gemini CLI reach Vertex."""
    path = given.get(ACCOUNT)
    account = read_document(Path(path).expanduser()) if path else None
    if not isinstance(account, dict) or not isinstance(account.get("private_key"), str):
        raise ConfigError(
            f"{where}: Vertex needs GOOGLE_APPLICATION_CREDENTIALS to name a service account's key file; "
            "a personal login is a refresh token, which never enters a sandbox"
        )
    key_lines = {line for line in account["private_key"].splitlines() if not line.startswith("-----")}
    return File(GOOGLE_LOGIN_FILE, json.dumps(account).encode()), key_lines


def _host_and_port(address: str) -> str:
    """Never the user name or password, as messages show it."""
    try:
        parts = urlsplit(address if "//" in address else f"//{address}")
    except ValueError:
        return address.rpartition("@")[2]
    usual_port = {"http": ":80", "https": ":443"}.get(parts.scheme, "")
    return parts.netloc.rpartition("@")[2].lower().removesuffix(usual_port)

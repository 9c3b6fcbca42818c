"""Which network modes a task uses."""

import ipaddress
import re
from collections.abc import Iterator

from pydantic import BaseModel

from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.task_file import Networked
from pytest_nasde.sandboxes.base import NetworkPolicy


def baseline(task: Task) -> NetworkPolicy:
    environment = task.config.environment
    return NetworkPolicy(environment.network, tuple(environment.allowed_hosts or ()))


def network_modes(task: Task) -> set[str]:
    """Those of the baseline and of every phase."""
    return {task.config.environment.network, *filter(None, (table.network_mode for table in networked(task.config)))}


def is_restricted(task: Task) -> bool:
    return network_modes(task) != {"public"}


def host_list_problems(task: Task) -> Iterator[str]:
    for table in networked(task.config):
        if table.allowed_hosts and table.network_mode != "allowlist":
            yield f'{task.where}: allowed_hosts: needs network_mode = "allowlist" in the same table'
        for host in table.allowed_hosts or ():
            try:
                if not re.fullmatch(r"(\*\.)?[\w-]+(\.[\w-]+)*\.?", host, re.ASCII):
                    ipaddress.ip_network(host, strict=False)
            except ValueError:
                kinds = "a host, *.suffix, address or CIDR range, with no scheme or port"
                yield f"{task.where}: allowed_hosts: {host!r} should be {kinds}"


def networked(part: object) -> Iterator[Networked]:
    """Every table, however deep, that can set a mode."""
    if isinstance(part, Networked):
        yield part
    for inner in vars(part).values() if isinstance(part, BaseModel) else part if isinstance(part, list) else ():
        yield from networked(inner)

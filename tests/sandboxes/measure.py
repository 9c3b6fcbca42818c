"""Prints what the way to the gateway adds to a Docker trial, and to a connection."""

import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from pytest_nasde.sandboxes.docker.sandbox import Docker
from pytest_nasde.testing import starter
from tests.rig.bench import Bench
from tests.sandboxes.servers import echo, read_head, serving
from tests.sandboxes.test_ways_out import MODEL, engine_at

CLIENT = rb"""
import socket, statistics, sys, threading, time
times = []
for _ in range(100):
    began = time.perf_counter()
    connection = socket.create_connection(sys.argv[1].split("/")[2].split(":"))
    for message in (b"CONNECT model.test:443 HTTP/1.1\r\n\r\n", b"x"):
        connection.sendall(message)
        connection.recv(999)
    times.append(time.perf_counter() - began)
began = time.perf_counter()
threading.Thread(target=connection.sendall, args=(bytes(10**8),)).start()
size = len(connection.makefile("rb").read(10**8))
print(f"{statistics.median(times) * 1e3:.1f} ms a connection, {size / 1e6 / (time.perf_counter() - began):.0f} MB/s")
"""


def gateway(connection):
    read_head(connection)
    connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
    echo(connection)


def measure(task, port):
    times = []
    with starter(Docker(), task) as start:
        for _ in range(9):
            with closing(start()) as sandbox:
                began = time.perf_counter()
                sandbox.divert(MODEL, port, {})
                sandbox._networks.close_proxies()
                times.append(time.perf_counter() - began)
        with closing(start()) as sandbox:
            url = sandbox.divert(MODEL, port, {})["https_proxy"]
            speed = sandbox.exec(f"python3 - {url}", stdin=CLIENT).stdout.decode().strip()
    return f"{statistics.median(times) * 1e3:.0f} ms a trial, {speed}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, serving(gateway) as port, pytest.MonkeyPatch.context() as patch:
        task = Bench(Path(folder)).task()
        for place in ("local", "remote"):
            with engine_at(place, patch):
                print(f"{place}: {measure(task, port)}")

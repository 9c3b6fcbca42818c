"""A client of the Messages API, for a sandbox or the host. Its argument is `time`, or how many streams to read."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, HTTPSConnection
from statistics import median
from urllib.parse import urlsplit

CALLS = 30
URL = urlsplit(os.environ["ANTHROPIC_BASE_URL"])


def connect():
    if URL.scheme == "http":
        return HTTPConnection(URL.netloc)
    connection = HTTPSConnection(urlsplit(os.environ["HTTPS_PROXY"]).netloc)
    connection.set_tunnel(URL.hostname, 443)
    return connection


def conversation(turns):
    """Each turn is a tool's use and its result, and takes 2 kB."""
    messages = [{"role": "user", "content": "Do it."}]
    for number in range(turns):
        use = {"type": "tool_use", "id": f"use-{number}", "name": "Bash", "input": {"command": "cat file"}}
        result = {"type": "tool_result", "tool_use_id": use["id"], "content": "a line of a file\n" * 100}
        messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    body = {"model": "claude-sonnet-4-6", "stream": True, "tools": [{"name": "Bash"}], "messages": messages}
    return json.dumps(body).encode()


def seconds(connection, body):
    began = time.perf_counter()
    connection.request("POST", f"{URL.path}/v1/messages", body, {"x-api-key": os.environ["ANTHROPIC_API_KEY"]})
    reply = connection.getresponse()
    assert reply.status == 200, reply.read()
    while reply.read(65_536):
        pass
    return time.perf_counter() - began


def timings():
    connection, small, large = connect(), conversation(1), conversation(500)
    times = {"the first two": seconds(connection, small) + seconds(connection, small)}
    for name, body in (("2 kB", small), ("1 MB", large)):
        times[name] = median(seconds(connection, body) for _ in range(CALLS))
    return times


if sys.argv[1] == "time":
    print(json.dumps(timings()))
else:
    with ThreadPoolExecutor(count := int(sys.argv[1])) as threads:
        list(threads.map(lambda _: seconds(connect(), conversation(1)), range(count)))

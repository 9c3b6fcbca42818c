"""What a CLI reviewer holds and reaches. Every address here is one of the test's own servers."""

import os
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.reviewers.rubric import add_rubric
from tests.reviewers.test_clis import NO_BUBBLEWRAP, assert_counts_what_was_billed, everything, scores
from tests.rig import mcp_server
from tests.rig.bench import KEY, write
from tests.rig.model import Mcp, Shell
from tests.rig.parts import require_agent, require_sandbox

FETCH = """
import sys, urllib.request
for url in sys.argv[1:]:
    try:
        print(urllib.request.urlopen(url, timeout=10).read().decode(), file=sys.stderr)
    except OSError as error:
        sys.exit(f"cannot fetch: {error}")
"""


class Site(mcp_server.Handler):
    """As the user's HTTP proxy it stands for every host, so no name is needed outside."""

    def do_GET(self):
        if self.path.endswith("/mcp"):
            super().do_GET()
            return
        self.server.visits.append(self.path)
        self.send_response(200)
        self.end_headers()


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.visits, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def review(bench, model, site, tmp_path):
    """Reviews one stored trial, with the model on its maker's host."""
    bench.task()
    add_rubric(bench)
    bench.write({"app/fetch.py": FETCH})
    job = bench.play("touch done", "--nasde-without-eval").trial.folder.parent
    variables = model.as_hosts("api.anthropic.com", "api.openai.com") | {"HTTP_PROXY": site.url}
    variables |= {"ANTHROPIC_API_KEY": KEY, "OPENAI_API_KEY": KEY}
    bench.write({".env": "".join(f"{name}={value}\n" for name, value in variables.items())})
    model.key = KEY

    def run(backend, servers, place="bubblewrap", **evaluation):
        require_agent(backend)
        if place == "docker":
            require_sandbox("docker")
            folder = write(tmp_path / "site", {"sitecustomize.py": NO_BUBBLEWRAP})
            bench.env["PYTHONPATH"] = f"{folder}:{os.environ['PYTHONPATH']}"
        bench.write({"mcp.json": {"mcpServers": servers}})
        bench.configure(evaluation={"backend": backend, "mcp_config": "mcp.json", **evaluation})
        return bench.nasde("eval", job, "--eval-repetitions=1")

    return run


@pytest.mark.parametrize(
    ("backend", "place", "has_remote"),
    [("claude", "bubblewrap", True), ("codex", "bubblewrap", False), ("codex", "docker", True)],
)
def test_a_shell_has_no_key_and_reaches_only_the_servers(review, bench, model, site, backend, place, has_remote):
    with mcp_server.http_server() as near:
        urls = {"near": near} | ({"far": "http://tools.test/mcp"} if has_remote else {})
        shown = "cat /proc/[0-9]*/environ | tr '\\0' '\\n' | sort -u | grep -a -e KEY -e dummy; grep -rs dummy-key ~/.."
        # With the proxy that the CLI itself has, which Codex keeps from its shell.
        proxy = "export $(cat /proc/[0-9]*/environ | tr '\\0' '\\n' | grep -a -m1 ^http_proxy=) >/dev/null"
        targets = (f"{site.url}/host", "http://other.test/page", "http://tools.test:81/port")
        fetches = "; ".join(f"python3 fetch.py {url}" for url in targets)
        calls = [Mcp(name, "shout", {"word": name}) for name in urls]
        model.script(Shell(shown), Shell(f"{proxy}; {fetches}"), *calls, scores(backend))
        servers = {name: {"url": url, "headers": {"X-Signature": "it"}} for name, url in urls.items()}
        result = review(backend, servers, place, allowed_tools=["Read", "Bash"])
    assert (result.code, bench.stored()[0].score) == (0, 0.5), result
    assert "nasde-placeholder-" in everything(model)
    assert KEY not in everything(model)
    assert model.requests[-1].text.count("cannot fetch: ") == len(targets)
    assert site.visits == []
    assert all(f"{name.upper()} from it" in everything(model) for name in urls)
    assert_counts_what_was_billed(bench.stored(), model)


def test_a_server_that_needs_the_network_has_it_unless_a_shell_would_too(review, bench, model, site):
    bench.write({"server.py": Path(mcp_server.__file__).read_text()})
    start = 'python3 fetch.py http://registry.test/package && exec python3 "$0"'
    servers = {"fetched": {"command": "sh", "args": ["-c", start, "server.py"]}}
    model.script(scores("claude"))
    assert review("claude", servers).code == 0
    assert site.visits == ["http://registry.test/package"]

    model.script(scores("codex"))
    assert "set evaluation.network_mode" in review("codex", servers).output
    assert len(site.visits) == 1
    result = review("codex", servers, network_mode="allowlist", allowed_hosts=["registry.test"])
    assert (result.code, len(site.visits)) == (0, 2), result


@pytest.mark.parametrize("place", ["bubblewrap", "docker"])
def test_without_the_gateway_it_reaches_its_model_and_no_more(review, bench, model, site, place):
    # The company's authority is known only to the gateway, so this model is plain HTTP behind the proxy.
    bench.write({".env": f"ANTHROPIC_API_KEY={KEY}\nANTHROPIC_BASE_URL=http://model.test\nHTTP_PROXY={model.url}\n"})
    model.script(Shell("env | grep -c nasde-placeholder; python3 fetch.py http://other.test/page"), scores("claude"))
    with mcp_server.http_server() as near:
        result = review("claude", {"near": {"url": near}}, place, gateway=False, allowed_tools=["Bash"])
    assert (result.code, bench.stored()[0].score) == (0, 0.5), result
    assert "the reviewer: no gateway" in result.output
    assert "0\ncannot fetch: HTTP Error 403" in everything(model)
    assert_counts_what_was_billed(bench.stored(), model)

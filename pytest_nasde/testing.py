"""What every sandbox must do, as tests. Subclass `SandboxContract` and set its `factory`."""

import os
import random
import secrets
import shlex
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import ClassVar
from urllib.parse import urlsplit

import pytest

from pytest_nasde.benchmark.files import File, write_folder
from pytest_nasde.benchmark.project import load_project
from pytest_nasde.benchmark.sources.starting_tree import pin_source
from pytest_nasde.benchmark.task_loading import load_task
from pytest_nasde.errors import Findings
from pytest_nasde.host.run_state import RunState
from pytest_nasde.sandboxes.base import Diverts, Sandbox, SandboxFactory, SandboxRequest, Stop, TellsTouched, administer
from pytest_nasde.sandboxes.cleanup import sweep

Start = Callable[[], Sandbox]

STARTING_FILES = dict.fromkeys(["same", "deleted", "mode", "stealthy", "old/file"], "A")
NOISE = random.Random(0).randbytes(3_000_000)
ODD_NAMES = ["a b", "-rf", "é", "line\nbreak", "back\\nslash", "st*r", "'$(x)\"", "long" * 50, os.fsdecode(b"\xff")]
_CONVERSE = """
import socket, sys
connection = socket.create_connection((sys.argv[1], int(sys.argv[2])))
for message in sys.argv[3:]:
    connection.sendall(message.encode())
    sys.stdout.buffer.write(connection.recv(65536))
sys.stdout.buffer.write(connection.makefile("rb").read())
"""


@contextmanager
def starter(factory: SandboxFactory, folder: Path) -> Iterator[Start]:
    """Gives a function that starts a sandbox for the task in `folder`."""
    findings, run = Findings(), RunState.begin()
    task = load_task(folder, load_project(folder.parents[1], findings), findings)
    try:
        yield lambda: factory.start(
            SandboxRequest(task, pin_source(task, run), run, lifetime_sec=600, reaches_host=True)
        )
    finally:
        sweep(run)


def is_running(sandbox: Sandbox, pid_file: str) -> bool:
    pid = int(sandbox.exec(f"cat {pid_file}").stdout)
    return sandbox.exec(f"grep -q '^State:.[^ZX]' /proc/{pid}/status").exit_code == 0


@contextmanager
def answering(*answers: bytes) -> Iterator[tuple[int, Future[list[bytes]]]]:
    """A port of the host's loopback that takes one connection, and the messages that it has given these answers to."""

    def serve() -> list[bytes]:
        heard = []
        with listener.accept()[0] as connection:
            connection.settimeout(30)
            for answer in answers:
                heard.append(connection.recv(65536))
                connection.sendall(answer)
        return heard

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        listener.settimeout(30)
        yield listener.getsockname()[1], thread.submit(serve)


def converse(sandbox: Sandbox, url: str, *messages: str) -> bytes:
    """All that the address answers, when each message waits for an answer to the one before."""
    parts = urlsplit(url)
    arguments = shlex.join([_CONVERSE, parts.hostname or "", str(parts.port), *messages])
    return sandbox.exec(f"python3 -c {arguments}", timeout=60).stdout


class SandboxContract:
    factory: ClassVar[SandboxFactory]
    image: ClassVar[str] = "python:3.12"

    @pytest.fixture(scope="class")
    @classmethod
    def start(cls, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Start]:
        """Starts a new sandbox whose working directory holds `STARTING_FILES`."""
        folder = tmp_path_factory.mktemp("benchmark") / "tasks/contract"
        settings = f'[nasde.source]\npath = "start"\n[nasde.local]\n[nasde.docker]\nbase_image = "{cls.image}"\n'
        texts = {"task.toml": settings, "instruction.md": "Nothing.", "tests/test.sh": "true"}
        texts |= {f"start/{path}": text for path, text in STARTING_FILES.items()}
        write_folder((File(path, text.encode()) for path, text in texts.items()), folder)
        with starter(cls.factory, folder) as start:
            yield start

    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, start: Start) -> Iterator[Sandbox]:
        with closing(start()) as sandbox:
            yield sandbox

    @pytest.fixture
    def folder(self, sandbox: Sandbox) -> str:
        path = f"{sandbox.layout.workdir}/{secrets.token_hex(4)}"
        administer(sandbox, f"mkdir {path}")
        return path

    @pytest.mark.parametrize(
        ("command", "code"), [("true", 0), ("exit 255", 255), ("no-such-program", 127), ("if", 2), ("kill -9 $$", 137)]
    )
    def test_gives_the_exit_code(self, sandbox: Sandbox, command: str, code: int) -> None:
        for timeout in (None, 60):
            done = sandbox.exec(command, timeout=timeout)
            assert (done.exit_code, done.timed_out, list(done.left_running)) == (code, False, [])

    def test_keeps_the_two_outputs_apart(self, sandbox: Sandbox) -> None:
        for _ in range(20):
            done = sandbox.exec("printf 'out\\036'; printf err >&2")
            assert (done.stdout, done.stderr) == (b"out\x1e", b"err")

    def test_carries_large_binary_data_both_ways(self, sandbox: Sandbox) -> None:
        assert sandbox.exec("cat", stdin=NOISE).stdout == NOISE
        assert sandbox.exec("cat >&2", stdin=NOISE).stderr == NOISE

    def test_unread_input_is_never_run(self, sandbox: Sandbox, folder: str) -> None:
        assert sandbox.exec("true", stdin=f"touch {folder}/ran\n".encode() * 20_000).exit_code == 0
        assert sandbox.exec(f"cat; ls {folder}").stdout == b""

    def test_variables_and_folder_hold_for_one_command(self, sandbox: Sandbox, folder: str) -> None:
        value, show = "it's $HOME\n`é`", 'printf "%s|%s" "$ONCE" "$PWD"'
        assert sandbox.exec(show, env={"ONCE": value}, cwd=folder).stdout.decode() == f"{value}|{folder}"
        assert sandbox.exec(show).stdout.decode() == f"|{sandbox.layout.workdir}"

    def test_a_missing_folder_runs_nothing(self, sandbox: Sandbox, folder: str) -> None:
        done = sandbox.exec("echo ran", cwd=f"{folder}/missing")
        assert done.exit_code != 0 and done.stdout == b""

    def test_says_where_things_are(self, sandbox: Sandbox) -> None:
        for name, path in sandbox.layout.variables.items():
            assert sandbox.exec(f'printf %s "${name}"').stdout.decode() == path

    def test_a_timeout_kills_every_descendant_and_spares_earlier_services(self, sandbox: Sandbox, folder: str) -> None:
        sandbox.exec("sleep 300 >/dev/null 2>&1 & echo $! >service", cwd=folder)
        command = """
            trap '' TERM HUP
            sleep 300 & echo $! >child
            (setsid sh -c 'echo $$ >daemon; exec sleep 300' >/dev/null 2>&1 &)
            echo so far; wait
        """
        done = sandbox.exec(command, cwd=folder, timeout=1.5)
        assert done.timed_out and done.exit_code != 0 and done.stdout == b"so far\n"
        assert [name for name in ("service", "child", "daemon") if is_running(sandbox, f"{folder}/{name}")] == [
            "service"
        ]

    @pytest.mark.parametrize("timeout", [0, 0.0001])
    def test_no_time_at_all_is_a_timeout(self, sandbox: Sandbox, timeout: float | None) -> None:
        assert sandbox.exec("sleep 5", timeout=timeout).timed_out

    def test_a_server_that_keeps_writing_survives_and_stays_out_of_later_output(
        self, sandbox: Sandbox, folder: str
    ) -> None:
        server = "while [ ! -e stop ]; do head -c 99999 /dev/zero || exit; echo e >&2; echo >>beats; sleep 0.05; done"
        assert sandbox.exec(f"({server}) &", cwd=folder, timeout=30).left_running
        wait = ': >beats; until [ "$(wc -l <beats)" -ge 8 ]; do sleep 0.05; done; touch stop; sleep 0.3; echo mine'
        done = sandbox.exec(wait, cwd=folder, timeout=30)
        assert (done.stdout, done.stderr, list(done.left_running)) == (b"mine\n", b"", [])

    @pytest.mark.parametrize("timeout", [None, 60])
    def test_a_sink_can_stop_its_command(self, sandbox: Sandbox, folder: str, timeout: float | None) -> None:
        def enough(data: bytes) -> None:
            raise Stop

        done = sandbox.exec("echo $$ >pid; echo go; exec sleep 300", cwd=folder, stdout=enough, timeout=timeout)
        assert done.exit_code != 0 and not done.timed_out
        assert not is_running(sandbox, f"{folder}/pid")

    def test_outlives_an_agent_that_kills_every_shell(self, start: Start) -> None:
        # Only processes that carry this sandbox's own variable, since there may be no namespace around them.
        command = """
            for p in $(grep -la "NASDE_LOGS=$NASDE_LOGS" /proc/[0-9]*/environ 2>/dev/null | cut -d/ -f3); do
                [ $p = 1 ] || [ $p = $$ ] || all="$all $p"
            done
            kill -9 $all $$
        """
        with closing(start()) as sandbox:
            for _ in range(2):
                done = sandbox.exec(command, timeout=30)
                assert (done.exit_code, done.timed_out) == (137, False)
                assert sandbox.exec("echo alive").stdout == b"alive\n"

    def test_files_come_back_as_they_went_in(self, sandbox: Sandbox, folder: str) -> None:
        files = [File(f"odd/{name}", os.fsencode(name)) for name in ODD_NAMES]
        files += [File("noise", NOISE), File("empty", b""), File("deep/er/run", b"#!/bin/sh\n", executable=True)]
        files += [File("link", b"/etc/passwd", is_link=True), File("dangling", b"../nowhere", is_link=True)]
        sandbox.upload(file.under(folder) for file in files)
        assert sandbox.changes(folder).written == {file.path: len(file.content) for file in files}
        assert set(sandbox.download(folder, [file.path for file in files], limit=10**7)) == set(files)

    def test_an_upload_replaces_a_link_instead_of_writing_through_it(self, sandbox: Sandbox, folder: str) -> None:
        administer(sandbox, "echo old >target; ln -s target link", cwd=folder)
        sandbox.upload([File(f"{folder}/link", b"new\n")])
        assert sandbox.exec("cat target link", cwd=folder).stdout == b"old\nnew\n"

    def test_downloads_only_files_and_links(self, sandbox: Sandbox, folder: str) -> None:
        administer(sandbox, "mkfifo pipe; mkdir dir; echo x >dir/inner; echo same >one; ln one two", cwd=folder)
        files = sandbox.download(folder, ["pipe", "missing", "dir", "one", "two"], limit=1000)
        assert set(files) == {File("one", b"same\n"), File("two", b"same\n")}

    def test_a_download_keeps_to_its_limit_and_cuts_no_file(self, sandbox: Sandbox, folder: str) -> None:
        administer(sandbox, "echo 12345 >a; echo 12345 >b; head -c 5000000 /dev/zero >big", cwd=folder)
        assert list(sandbox.download(folder, ["a", "b", "big"], limit=11)) == [File("a", b"12345\n")]
        assert len(list(sandbox.download(folder, ["a", "b"], limit=12))) == 2

    def test_finds_every_kind_of_change(self, start: Start) -> None:
        with closing(start()) as sandbox:
            root = sandbox.layout.workdir
            before = sandbox.changes(root)
            assert before.written.keys() == STARTING_FILES.keys()
            script = """
                set -e
                echo new >added; ln -s same link; rm deleted; chmod +x mode; mv old new; mkdir -p .git; touch .git/x
                cp -p stealthy "$NASDE_LOGS/times"; printf B >stealthy; touch -r "$NASDE_LOGS/times" stealthy
            """
            administer(sandbox, script, cwd=root)
            changes = sandbox.changes(root, before.listing)
        assert changes.added == {"added", "link", "new/file"}
        assert list(changes.deleted) == ["deleted", "old/file"]
        assert "mode" in changes.altered and "stealthy" in changes.written and "same" not in changes.altered

    def test_tells_what_was_touched_anywhere_or_that_it_cannot(self, start: Start) -> None:
        with closing(start()) as sandbox:
            if not isinstance(sandbox, TellsTouched):
                pytest.skip("this sandbox has no `touched`")
            root, home = sandbox.layout.workdir, sandbox.exec('printf %s "$HOME"').stdout.decode()
            script = """
                set -e; sleep 0.05
                mkdir -p ~/empty; touch -t 200101010000 ~/backdated; ln -s same 'a link'; chmod +x mode; rm old/file
            """
            administer(sandbox, script, user=None, cwd=root)
            has_gnu_find, touched = sandbox.exec("find /dev/null -printf ''").exit_code == 0, sandbox.touched()
        if touched is None:
            assert not has_gnu_find
            return
        expected = {home: "d", f"{home}/empty": "e", f"{home}/backdated": "f"}
        expected |= {root: "d", f"{root}/a link": "f", f"{root}/mode": "f", f"{root}/old": "e"}
        assert expected.items() <= touched.items()
        assert not {f"{root}/same", "/bin/sh", "/proc"} & touched.keys()

    def test_a_missing_folder_has_no_files(self, sandbox: Sandbox, folder: str) -> None:
        assert sandbox.changes(f"{folder}/missing").written == {}

    def test_sandboxes_share_nothing_and_close_twice(self, start: Start, sandbox: Sandbox, folder: str) -> None:
        with closing(start()) as other:
            assert other.start_key == sandbox.start_key
            assert other.exec(f"test -e {folder.rpartition('/')[2]}").exit_code == 1
            other.close()
        assert sandbox.exec(f"test -d {folder}").exit_code == 0

    @pytest.fixture
    def diverting(self, sandbox: Sandbox) -> Diverts:
        if not isinstance(sandbox, Diverts):
            pytest.skip("the sandbox has no `divert`")
        if sandbox.exec("command -v python3").exit_code:
            pytest.skip("the image has no python3")
        return sandbox

    @pytest.mark.usefixtures("diverting")
    def test_reaches_the_hosts_loopback(self, sandbox: Sandbox) -> None:
        with answering(b"pong") as (port, heard):
            url = sandbox.reach(f"http://127.0.0.1:{port}/v1?a=b")
            assert url.endswith("/v1?a=b")
            assert (converse(sandbox, url, "ping"), heard.result()) == (b"pong", [b"ping"])

    def test_diverts_its_endpoints_to_the_gateway(self, sandbox: Sandbox, diverting: Diverts) -> None:
        with answering(b"HTTP/1.1 200 OK\r\n\r\n", b"pong") as (port, heard):
            variables = diverting.divert([("model.test", 443)], port, {"NO_PROXY": "model.test"})
            assert variables["https_proxy"] == variables["HTTPS_PROXY"]
            assert "model.test" not in variables["no_proxy"] + variables["NO_PROXY"]
            answer = converse(sandbox, variables["https_proxy"], "CONNECT model.test:443 HTTP/1.1\r\n\r\n", "ping")
            assert answer.startswith(b"HTTP/1.1 200") and answer.endswith(b"pong")
            assert heard.result()[0].startswith(b"CONNECT model.test:443 ")

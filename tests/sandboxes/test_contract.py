import os
import socket
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from pytest_nasde.sandboxes.base import administer
from pytest_nasde.sandboxes.docker.engine import engine
from pytest_nasde.sandboxes.docker.sandbox import Docker
from pytest_nasde.sandboxes.listing import read_touched, touched_script
from pytest_nasde.sandboxes.local import bubblewrap
from pytest_nasde.sandboxes.local.sandbox import Local
from pytest_nasde.testing import STARTING_FILES, SandboxContract, starter
from tests.rig.bench import Bench, write
from tests.rig.parts import BARE_IMAGE, IMAGE, require_sandbox


def task_folder(tmp_path_factory, image=IMAGE, **tables):
    bench = Bench(tmp_path_factory.mktemp("bench"))
    bench.configure(docker={"base_image": image})
    write(bench.root / "start", STARTING_FILES)
    return bench.task(**{"nasde": {"source": {"path": "../../start"}}, **tables})


class TestDocker(SandboxContract):
    image = IMAGE

    @pytest.fixture(scope="class")
    @classmethod
    def start(cls, tmp_path_factory):
        require_sandbox("docker")
        with starter(Docker(), task_folder(tmp_path_factory, cls.image)) as start:
            yield start

    def test_closing_removes_the_container(self, start):
        with closing(start()) as sandbox:
            sandbox.exec("sleep 300 &")
        with engine() as api:
            assert api.containers(all=True, filters={"id": sandbox.container}) == []


def test_the_walk_for_what_was_touched_skips_only_what_is_still_the_images(tmp_path_factory):
    require_sandbox("docker")
    places = ("/opt/a/b/c", "/srv/a/volume/c", "/mnt/early/c", "/home/a/gone", "/media/a/unread")
    made = " && ".join(f"mkdir -p {place} && touch {place}/file" for place in places)
    spy = """printf '#!/bin/sh\\nexec /usr/bin/find -D search "$@" 2>/tmp/walked' >/usr/local/bin/spy"""
    dockerfile = f"FROM {IMAGE}\nWORKDIR /app\nRUN {made} && {spy}\nVOLUME /srv/a/volume\n"
    dockerfile += "RUN chmod +x /usr/local/bin/spy\n"
    folder = task_folder(tmp_path_factory, nasde=None, files={"environment/Dockerfile": dockerfile})
    with starter(Docker(), folder) as start, ExitStack() as stack:
        # An image that was unpacked a moment ago is walked whole.
        administer(stack.enter_context(closing(start())), "sleep 2")
        sandbox = stack.enter_context(closing(start()))
        administer(sandbox, "touch /mnt/early/c/other; ln -s spy /usr/local/bin/find; sleep 0.05")
        moment = administer(sandbox, "date +%s.%N; sleep 0.05").decode().strip()
        edited = [f"{place}/file" for place in places[:3]]
        administer(sandbox, f"echo x | tee -a {' '.join(edited)}; rm /home/a/gone/file; hash -r")
        touched = read_touched(administer(sandbox, touched_script("/", moment, ["/proc", "/sys", "/dev", "/tmp"])))
        walked = administer(sandbox, "cat /tmp/walked").decode()
    assert {**dict.fromkeys(edited, "f"), "/home/a/gone": "e"}.items() <= touched.items()
    assert ("/opt/a/b/c" in walked, "/media/a" in walked) == (True, False)


class TestDockerOnBusybox(TestDocker):
    image = BARE_IMAGE

    def test_sees_changes_on_a_volume(self, tmp_path_factory):
        require_sandbox("docker")
        dockerfile = f"FROM {BARE_IMAGE}\nWORKDIR /app\nRUN touch old\nVOLUME /app\n"
        folder = task_folder(tmp_path_factory, nasde=None, files={"environment/Dockerfile": dockerfile})
        with starter(Docker(), folder) as start, closing(start()) as sandbox:
            before = sandbox.changes("/app").listing
            sandbox.exec("rm old; echo x >new")
            changes = sandbox.changes("/app", before)
        assert (changes.written, list(changes.deleted)) == ({"new": 2}, ["old"])

    def test_the_relay_serves_only_its_own_container(self, start, sandbox):
        with socket.create_server(("127.0.0.1", 0)) as server, closing(start()) as other:
            relay = urlsplit(sandbox.reach(f"http://127.0.0.1:{server.getsockname()[1]}/v1"))
            assert relay.path == "/v1"
            for name, sender in (("stranger", other), ("owner", sandbox)):
                sender.exec(f"echo {name} | nc -w 1 {relay.hostname} {relay.port}", timeout=2)
            server.settimeout(10)
            with server.accept()[0] as first:
                assert first.recv(100) == b"owner\n"


class TestBubblewrap(SandboxContract):
    factory = Local(allow_unconfined=True)

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def confinement(cls):
        require_sandbox("local")

    def test_closing_leaves_no_process_and_no_file(self, start, tmp_path):
        with closing(start()) as sandbox:
            command = "mkdir -p locked/in; chmod 0 locked; setsid sh -c 'touch up; sleep 300; :' \"$TAG\" &"
            sandbox.exec(f"{command} until [ -e up ]; do sleep 0.02; done", env={"TAG": str(tmp_path)})
            left = [p for p in psutil.process_iter(["cmdline"]) if str(tmp_path) in (p.info["cmdline"] or [])]
        psutil.wait_procs(left, timeout=0.2)
        assert left and not [p for p in left if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
        assert not Path(sandbox.folder).exists()

    @pytest.mark.parametrize("move", ["mv a c; mv b a; mv c b", "rm -r a; mv b a; touch a/more"])
    def test_sees_a_folder_replaced_by_a_lookalike(self, tmp_path, move):
        bench = Bench(tmp_path)
        for path in write(tmp_path / "app", {"a/file": "1", "b/file": "2"}).glob("*/file"):
            os.utime(path, (1000, 1000))
        with starter(Local(), bench.task()) as start, closing(start()) as sandbox:
            root = sandbox.layout.workdir
            before = sandbox.changes(root).listing
            administer(sandbox, f"sleep 0.02; {move}", cwd=root)
            written = sandbox.changes(root, before).written
        assert "a/file" in written and "README.md" not in written


class TestUnconfined(TestBubblewrap):
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def confinement(cls):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(bubblewrap, "works", lambda: False)
            yield


@pytest.mark.parametrize(("name", "factory"), [("docker", Docker()), ("local", Local())])
def test_an_edit_does_not_bring_its_neighbours_along(tmp_path, name, factory):
    require_sandbox(name)
    bench = Bench(tmp_path)
    bench.write({"app/src/edited": "1", "app/src/neighbour": "2"})
    with starter(factory, bench.task()) as start, closing(start()) as sandbox:
        before = sandbox.changes("/app").listing
        sandbox.exec("echo >>src/edited")
        assert sandbox.changes("/app", before).written == {"src/edited": 2}

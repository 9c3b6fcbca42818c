"""The archive reader, the redactor and the cache, in process."""

import io
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given
from hypothesis import strategies as st

from pytest_nasde.benchmark.files import File
from pytest_nasde.host.cache import cached_folder
from pytest_nasde.host.run_state import RunState, scratch_folder
from pytest_nasde.sandboxes.archives import pack, unpack
from pytest_nasde.trial.redaction import Redactor

names = st.text("ab é\n-", min_size=1, max_size=120)
files = st.lists(
    st.builds(File, names, st.binary(max_size=700), st.booleans()), max_size=5, unique_by=lambda file: file.path
)
PATHS = ["a", "./b", "../a", "/a", "a/../../b"]
KINDS = [bytes([kind]) for kind in b"01234567LKSxg"]
SIZES = [0, 1, 512, 600, -1, -512, -1024, 2**40, 2**80]
headers = st.tuples(
    *map(st.sampled_from, (PATHS, KINDS, SIZES, PATHS)), st.sampled_from([b"", b"x" * 512, b"9 size=x\n"])
)


@given(files, files)
def test_joined_archives_give_back_the_wanted_files(wanted, others):
    paths = [file.path for file in wanted]
    assert list(unpack(io.BytesIO(pack([]) + pack(wanted) + pack(others)), paths, 10_000)) == wanted


@given(files, st.integers(0, 5000), st.integers(0, 1500))
def test_a_cut_archive_gives_only_whole_files_within_the_limit(packed, cut, limit):
    found = list(unpack(io.BytesIO(pack(packed)[:cut]), [file.path for file in packed], limit))
    assert all(file in packed for file in found)
    assert sum(len(file.content) for file in found) <= limit


@given(st.lists(headers, max_size=6))
def test_no_archive_gives_what_was_not_asked_for(entries):
    raw = b""
    for name, kind, size, link, body in entries:
        entry = tarfile.TarInfo(name)
        entry.type, entry.size, entry.linkname = kind, size, link
        raw += entry.tobuf(tarfile.GNU_FORMAT) + (body and body.ljust(512, b"\0"))
    found = list(unpack(io.BytesIO(raw), ["a", "b"], 1000))
    assert sorted(file.path for file in found) in ([], ["a"], ["b"], ["a", "b"])
    assert sum(len(file.content) for file in found if not file.is_link) <= 1000


@given(st.lists(st.text('ab"é/\n', min_size=8, max_size=20), min_size=1, max_size=3), st.data())
def test_a_secret_is_redacted_however_the_stream_is_cut(secrets, data):
    raw, redactor = [secret.encode() for secret in secrets], Redactor(secrets)
    parts = data.draw(st.lists(st.sampled_from([*raw, raw[0][:5], b"\xff", b"a", b"\n"]), min_size=1))
    stream, step = b"".join(parts), data.draw(st.integers(1, 30))
    written = held = b""
    for start in range(0, len(stream), step):
        safe, held = redactor.split(held + stream[start : start + step])
        written += safe
    written += redactor(held)
    assert written == redactor(stream)
    assert not any(secret in written for secret in raw)
    assert written.count(b"\xff") == stream.count(b"\xff")


def test_eight_workers_fill_a_cached_folder_once(tmp_path, monkeypatch):
    monkeypatch.setenv("NASDE_CACHE_DIR", str(tmp_path))
    fills = []

    def fill(folder):
        fills.append(folder)
        time.sleep(0.2)
        (folder / "file").write_text("whole")

    with ThreadPoolExecutor(8) as pool:
        seen = list(pool.map(lambda _: (cached_folder("tools", "key", fill) / "file").read_text(), range(8)))
    assert (seen, len(fills)) == (["whole"] * 8, 1)


def test_the_scratch_folder_of_a_killed_process_goes_and_a_live_one_stays(tmp_path, monkeypatch):
    monkeypatch.setenv("NASDE_CACHE_DIR", str(tmp_path))
    script = "import os, pytest_nasde.host.run_state as state\nwith state.scratch_folder(): os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", script], check=False)
    with scratch_folder() as live:
        assert len(list(live.parents[1].iterdir())) == 2
        RunState.begin().end()
        assert list(live.parents[1].iterdir()) == [live.parent]
    assert not live.exists()

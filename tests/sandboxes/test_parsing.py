import os

from hypothesis import given
from hypothesis import strategies as st

from pytest_nasde.sandboxes.listing import Listing, compare, is_safe, read_listing
from pytest_nasde.sandboxes.shell import split_marks

MARK = b"\x1eabc"
outputs = st.lists(st.sampled_from([b"\x1e", b"\x1ea", b"\x1eab", b"\n", b"x", b"\0"])).map(b"".join)
paths = st.text("a1 *\n/.é", min_size=1, max_size=6).filter(is_safe)
trees = st.dictionaries(paths, st.tuples(st.integers(0, 2), st.integers(0, 1)), max_size=8)


@given(st.lists(st.tuples(outputs, st.sampled_from([b"end 0", b"idle"]))), st.integers(1, 12))
def test_marks_are_found_however_the_stream_is_cut(parts, step):
    stream = b"".join(output + MARK + line + b"\n" for output, line in parts)
    found, output, held = [], b"", b""
    for start in range(0, len(stream), step):
        pieces, held = split_marks(held + stream[start : start + step], MARK)
        for data, is_mark in pieces:
            found += [(output, data)] if is_mark else []
            output = b"" if is_mark else output + data
    assert (found, output, held) == (parts, b"", b"")


def gnu(tree):
    text = "".join(f"{size} {time}.0 f644 {path}\0" for path, (size, time) in tree.items())
    return read_listing(os.fsencode(text), "gnu", None)


def busybox(tree):
    text = "".join(f"{size} {time} 81a4 5 ./{path}\n" for path, (size, time) in tree.items())
    return read_listing(os.fsencode(text), "busybox", "9")


@given(trees, trees, st.sampled_from([gnu, busybox]))
def test_listings_differ_as_their_trees_do(before, after, listed):
    changes = compare(listed(after), listed(before))
    assert changes.added == after.keys() - before.keys()
    assert set(changes.deleted) == before.keys() - after.keys()
    assert changes.altered == {path for path in after if before.get(path) != after[path]} <= changes.written.keys()
    assert all(after[path][0] == size for path, size in changes.written.items())


def test_a_star_in_a_name_is_part_of_the_name():
    assert compare(gnu({"d*/a": (1, 1)}), gnu({"d/a": (1, 1)})).altered == {"d*/a"}


@given(st.lists(st.sampled_from([b"1 2 f644 ", b"..", b"/", b"a", b".git", b"\0", b" ", b"\xff"])).map(b"".join))
def test_no_listing_names_a_path_outside_its_folder(raw):
    for path in compare(read_listing(raw, "gnu", "1"), Listing(b"1 2 f644 a\0")).written:
        assert os.path.normpath(f"/root/{path}") == f"/root/{path}" and ".git" not in path.split("/")

"""The limit on what a gzipped file, or an entry of a gzipped archive, may hold."""

import gzip
import math
import os
import struct
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from lattice import InputError, size_limits
from lattice.graphs import read_ark, read_arpa, read_fst, read_lexicon, read_symbols, read_text
from tests.support.fst_files import TEXT, arcs_of, binary

FILES = {
    read_text: b"some words of text",
    read_fst: TEXT.encode(),
    read_symbols: b"<eps> 0\nyes 1\n",
    read_lexicon: b"yes Y EH S\n",
    read_arpa: b"\\data\\\nngram 1=1\n\\1-grams:\n0 </s>\n\\end\\\n",
}
ENTRIES = {"vector": binary(), "const": binary("const"), "text": f"\n{TEXT}\n".encode()}


def header(states, kind="vector", arcs=0):
    whole = binary(kind, states=states)
    end = whole.index(b"standard") + len("standard") + struct.calcsize("<iiQqq")
    return whole[:end] + struct.pack("<q", arcs)


@pytest.mark.parametrize("reader", FILES, ids=lambda reader: reader.__name__)
def test_all_the_members_of_a_file_count(tmp_path, reader):
    content, path = FILES[reader], tmp_path / "f"
    path.write_bytes(gzip.compress(content[:-1]) + gzip.compress(content[-1:]) + bytes(9))
    with size_limits(unzipped_bytes=len(content)):
        reader(path)
    with size_limits(unzipped_bytes=len(content) - 1):
        with pytest.raises(InputError, match=f"f: .* {len(content)} bytes.*unzipped_bytes="):
            reader(path)
        path.write_bytes(content)
        reader(path)


@pytest.mark.parametrize("form", ENTRIES)
@pytest.mark.parametrize("name", ["ark", "scp"])
def test_an_archive_is_limited_entry_by_entry(tmp_path, monkeypatch, form, name):
    monkeypatch.setattr("lattice.graphs.io.openfst.reader._BLOCK", 5)
    entry = b"key " + ENTRIES[form]
    (tmp_path / "ark").write_bytes(gzip.compress(entry * 9))
    (tmp_path / "scp").write_text("".join(f"key ark:{4 + len(entry) * at}\n" for at in (8, 0, 3)))
    (tmp_path / "g").write_bytes(binary())
    with size_limits(unzipped_bytes=len(entry)):
        found = [arcs_of(graph) for _, graph in read_ark(tmp_path / name)]
    assert found == [arcs_of(read_fst(tmp_path / "g"))] * (9 if name == "ark" else 3)
    with size_limits(unzipped_bytes=len(entry) - 9), pytest.raises(InputError, match="entry has"):
        next(read_ark(tmp_path / name))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
def test_a_pipe_is_read_only_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    content = gzip.compress((b"key " + binary()) * 2)
    threading.Thread(target=pipe.write_bytes, args=[content], daemon=True).start()
    with size_limits(unzipped_bytes=math.inf):
        assert [graph.num_arcs for _, graph in read_ark(pipe)] == [3, 3]


def write_huge_files(folder):
    """Write files of a few MB that hold 4 GiB, and return each one's name after its reader's."""
    piece = 1 << 22
    state = struct.pack("<fq", 0, piece // 16) + bytes(piece)
    shapes = {
        "zeros": (b"", bytes(piece)),
        "line": (b"key \n0 1 ", b"1" * piece),
        "script_line": (b"key ", b"a" * piece),
        "blanks": (b"key \n0\n", b"\n" * piece),
        "arcs": (b"key \n", b"0 0 1 1\n" * (piece // 8)),
        "crlf": (b"key \r\n", b"0 0 1 1\r\n" * (piece // 8)),
        "wide": ("key \n".encode("utf-16"), "0 0 1 1\n".encode("utf-16-le") * (piece // 16)),
        "states": (b"key " + header(2**32 // 12), bytes(piece)),
        "uncounted": (b"key " + header(-1), bytes(piece)),
        "degrees": (b"key " + header(1024), state),
        "const": (b"key " + header(2**26, "const", 2**26), bytes(piece)),
    }
    for name, (head, body) in shapes.items():
        (folder / name).write_bytes(gzip.compress(head) + gzip.compress(body) * 1024)
    (folder / "scp").write_text("key zeros\n")
    (folder / "scp_offset").write_text("key degrees:4\n")
    archives = [*shapes, "scp", "scp_offset"]
    return [f"{each.__name__} zeros" for each in FILES] + [f"read_ark {x}" for x in archives]


PROGRAM = """
import resource, sys
import lattice

used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 200_000_000,) * 2)
for case in sys.argv[2:]:
    reader, name = case.split()
    try:
        with lattice.size_limits(unzipped_bytes=2**25):
            list(getattr(lattice.graphs, reader)(f"{sys.argv[1]}/{name}"))
    except lattice.InputError as error:
        print(case, error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps the memory as Linux does")
def test_4_gib_are_refused_in_the_memory_of_the_limit(tmp_path):
    cases = write_huge_files(tmp_path)
    command = [sys.executable, "-c", PROGRAM, tmp_path, *cases]
    lines = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).splitlines()
    causes = {"zeros": "a key and its FST", "script_line": "a line of over 1,048,576 bytes"}
    causes.update(blanks="over 1,048,576 blank bytes")
    for case, line in zip(cases, lines, strict=True):
        assert causes.get(case.removeprefix("read_ark "), "the limit is 33,554,432") in line

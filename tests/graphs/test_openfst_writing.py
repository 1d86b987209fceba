import gzip
import math
import os
import struct

import numpy as np
import pytest
import torch

from lattice import Graph, InputError
from lattice.graphs import SymbolTable, for_chunks, read_fst, read_symbols, write_fst, write_symbols
from tests.support.fst_files import TEXT, arcs_of, binary, binary_table, mutations, tool
from tests.support.paths import enumerated_total
from tests.support.random_graphs import random_graph

LOOP = Graph.from_arcs([(0, 0, 1, -0.1)], final=0)
NAMED = Graph.from_arcs(
    [(1, 2, 0, -0.5), (0, 1, 1), (1, 0, -1, -1.0)],
    start=1,
    final={2: -0.25},
    output_labels=[1, -1, 0],
    symbols=SymbolTable(["é", "b"], epsilon="-"),
    output_symbols={"yes": 0, "no": 1, "far": 40},
)


@pytest.mark.parametrize("arc_type", ["standard", "log", "log64"])
def test_the_bytes_are_openfsts(tmp_path, arc_type):
    (tmp_path / "g.txt").write_text(TEXT)
    write_fst(read_fst(tmp_path / "g.txt"), tmp_path / "g.fst", arc_type=arc_type)
    unknown, of_a_vector = (struct.pack("<iiQ", 2, 0, properties) for properties in (0, 3))
    expected = binary(arc_type=arc_type).replace(unknown, of_a_vector, 1)
    assert (tmp_path / "g.fst").read_bytes() == expected


@pytest.mark.parametrize("name", ["g.fst", "g.fst.gz", "g.txt", "g.txt.gz"])
@pytest.mark.parametrize("start", [{1: 0.0}, {2: -0.7}, {0: 0.0, 2: 0.0}, {0: 0.3, 1: -1.0}, {}])
def test_every_start_keeps_the_total(tmp_path, name, start):
    graph = random_graph(np.random.default_rng(0), 4, 3, offsets=(-1, 0, 1)).replace(start=start)
    write_fst(graph, tmp_path / name, arc_type="log64")
    content = (tmp_path / name).read_bytes()
    assert (gzip.decompress(content) if "gz" in name else content).isascii() == ("txt" in name)
    found = read_fst(tmp_path / name)
    assert [arc for arc in arcs_of(found) if arc[0] < 4] == arcs_of(graph)
    assert (found.num_states == 4) or start != {1: 0.0}
    for steps in 0, 3:
        scores = torch.randn(steps, 3)
        torch.testing.assert_close(enumerated_total(scores, found), enumerated_total(scores, graph))


@pytest.mark.parametrize("text", [False, True])
def test_lone_states_and_impossible_arcs_are_kept(tmp_path, text):
    graph = Graph.from_arcs([(0, 1, 0, -math.inf)], start=2, final={1: 1e-30, 4: -math.inf})
    write_fst(graph, tmp_path / "g", text=text, arc_type="log64")
    found = read_fst(tmp_path / "g")
    assert arcs_of(found) == arcs_of(graph)
    assert torch.equal(found.start, graph.start) and torch.equal(found.final, graph.final)
    write_fst(Graph.from_arcs([], start=[], final=[]), tmp_path / "g", text=text)
    assert read_fst(tmp_path / "g").num_arcs == 0


def test_tables_and_learned_weights_are_written(tmp_path):
    write_fst(NAMED, tmp_path / "g")
    found = read_fst(tmp_path / "g")
    assert arcs_of(found) == arcs_of(NAMED)
    assert (found.symbols, found.output_symbols) == (NAMED.symbols, NAMED.output_symbols)
    assert found.symbols.epsilon == "-"
    learned = LOOP.replace(weight=torch.nn.Parameter(torch.full((1,), -2.0)))
    write_fst(learned, tmp_path / "g")
    assert read_fst(tmp_path / "g").weight.tolist() == [-2]


def test_a_real_symbol_may_be_called_eps(tmp_path):
    graph = Graph.from_arcs([(0, 1, 0), (1, 2, -1)], final=2, symbols=["<eps>"])
    write_fst(graph, tmp_path / "g.fst")
    (tmp_path / "g.txt").write_bytes(tool("fstprint", tmp_path / "g.fst"))
    assert read_fst(tmp_path / "g.txt", symbols=graph.symbols).label.tolist() == [0, -1]


@pytest.mark.parametrize("kind", ["sttable", "stlist"])
def test_a_far_archive_is_named(tmp_path, kind):
    write_fst(NAMED, tmp_path / "g.fst")
    tool("farcreate", f"--far_type={kind}", tmp_path / "g.fst", tmp_path / "g.far")
    with pytest.raises(InputError, match="farextract"):
        read_fst(tmp_path / "g.far")


def test_openfst_prints_what_was_written(tmp_path):
    write_fst(NAMED, tmp_path / "g.fst")
    printed = tool("fstprint", tmp_path / "g.fst")
    assert printed.decode() == "1\t2\té\tno\t0.5\n1\t0\t-\tyes\t1\n0\t1\tb\t<eps>\n2\t0.25\n"
    write_symbols(NAMED.symbols, tmp_path / "in")
    write_symbols(NAMED.output_symbols, tmp_path / "out")
    write_fst(NAMED, tmp_path / "g.txt")
    compiled = tool("fstcompile", "--keep_state_numbering", tmp_path / "g.txt")
    tables = f"--isymbols={tmp_path / 'in'}", f"--osymbols={tmp_path / 'out'}"
    assert tool("fstprint", *tables, given=compiled) == printed


@pytest.mark.parametrize("arc_type", ["standard", "log64"])
@pytest.mark.parametrize("kind", ["vector", "const"])
def test_a_file_comes_back_from_openfst_aligned(tmp_path, kind, arc_type):
    write_fst(NAMED, tmp_path / "a", arc_type=arc_type)
    tool("fstconvert", f"--fst_type={kind}", "--fst_align", tmp_path / "a", tmp_path / "b")
    found = read_fst(tmp_path / "b")
    assert (arcs_of(found), found.output_symbols) == (arcs_of(NAMED), NAMED.output_symbols)
    assert torch.equal(found.start, NAMED.start) and torch.equal(found.final, NAMED.final)


def test_openfst_finds_the_same_total(tmp_path):
    graph = random_graph(np.random.default_rng(1), 4, 1, offsets=(1, 1, 2))
    graph = graph.replace(start={0: -0.3, 1: 0.6})
    write_fst(graph, tmp_path / "g.fst", arc_type="log")
    distances = tool("fstshortestdistance", "--reverse", tmp_path / "g.fst").split()
    totals = torch.stack([enumerated_total(torch.zeros(steps, 1), graph) for steps in range(4)])
    assert -float(distances[-1]) == pytest.approx(totals.logsumexp(0).item(), abs=1e-5)


def test_what_cannot_be_stored_is_named(tmp_path):
    with pytest.raises(InputError, match="has a leak of its own"):
        write_fst(for_chunks(LOOP), tmp_path / "g")
    with pytest.raises(InputError, match=r"weight of -1e\+300.*log64"):
        write_fst(LOOP.replace(weight=[-1e300]), tmp_path / "g")
    with pytest.raises(InputError, match="arc_type is 'real'"):
        write_fst(LOOP, tmp_path / "g", arc_type="real")
    with pytest.raises(InputError, match="graph must be a Graph, but is str"):
        write_fst("g", LOOP)
    with pytest.raises(FileNotFoundError, match=r"absent.g\.fst"):
        write_fst(LOOP, tmp_path / "absent/g.fst")
    for symbol in " ", "", "a\nb":
        with pytest.raises(InputError, match="is empty or holds white space"):
            write_symbols(SymbolTable([symbol]), tmp_path / "g")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "g").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_fst(LOOP, tmp_path / "g")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_links_and_permissions_stay(tmp_path):
    (tmp_path / "g").touch(0o600)
    (tmp_path / "link").symlink_to("g")
    write_fst(LOOP, tmp_path / "link")
    assert read_fst(tmp_path / "g").num_arcs == 1
    assert (tmp_path / "g").stat().st_mode & 0o777 == 0o600


TABLE = "<blk> 0\n#0 7\n\u3000 2\n"
TABLES = {
    "text": TABLE.encode(),
    "Windows": ("\ufeff\n" + TABLE).replace(" ", " \t").replace("\n", " \r\n\r\n").encode(),
    "gzip": gzip.compress(TABLE.encode(), mtime=0),
    "binary": binary_table([(b"<blk>", 0), (b"#0", 7), ("\u3000".encode(), 2)]),
}


@pytest.mark.filterwarnings("ignore:.* is not Unicode")
@pytest.mark.parametrize("form", TABLES)
def test_symbol_tables(tmp_path, form):
    path = tmp_path / "words"
    path.write_bytes(TABLES[form])
    table = read_symbols(path)
    assert (table, table.epsilon) == ({"#0": 6, "\u3000": 1}, "<blk>")
    write_symbols(table, path)
    assert path.read_bytes() == TABLE.replace(" ", "\t").encode()
    refused = 0
    for damaged in mutations(TABLES[form], 200):
        path.write_bytes(damaged)
        try:
            read_symbols(path)
        except InputError:
            refused += 1
    assert refused > 80


@pytest.mark.parametrize("symbol", ["\v", "\f", "a\x1cb", "\x85", "\xa0", "\u2028", "\0"])
def test_only_spaces_and_tabs_part_a_tables_fields(tmp_path, symbol):
    (tmp_path / "words").write_bytes(f"<eps> 0\na 1\n\f\n{symbol} 2\n".encode())
    assert read_symbols(tmp_path / "words") == {"a": 0, symbol: 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file is empty"),
        (b"a 1\nb\n", "line 2 has 1 fields"),
        (b"1 a\n", "line 1: the number 'a'"),
        (b"a 1\na 2\n", "line 2: the symbol 'a' has number 2, but it already has number 1"),
        (binary(), "this is an FST"),
        (binary_table([])[:-8] + struct.pack("<q", 2**50), f"byte 25: a table of {2**50} symbols"),
    ],
)
def test_a_bad_table_is_named(tmp_path, content, message):
    (tmp_path / "words").write_bytes(content)
    with pytest.raises(InputError, match=f"words: {message}"):
        read_symbols(tmp_path / "words")

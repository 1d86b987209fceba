import bz2
import gzip
import lzma
import math
import re
import struct

import pytest
import torch

from lattice import InputError, size_limits, total_score
from lattice.graphs import SymbolTable, read_fst, read_symbols
from tests.support.fst_files import TEXT, arcs_of, binary, mutations, tool


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "g.fst").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return read_fst(tmp_path / "g.fst", **options)

    return read


FORMS = {
    "text": TEXT,
    "CRLF": TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "BOM": "\ufeff" + TEXT,
    "UTF-16": TEXT.encode("utf-16"),
    "tabs": TEXT.replace(" ", "\t"),
    "blank lines and spaces": "\n \n" + TEXT.replace(" ", "  ").replace("\n", " \n\n  "),
    "no last newline": TEXT.strip().replace("Infinity", "inf"),
    "gzip": gzip.compress(TEXT.encode(), mtime=0),
    "vector": binary(),
    "vector of unknown size": binary(states=-1),
    "vector log64": binary("vector", "log64"),
    "const": binary("const", "log"),
    "const log64": binary("const", "log64"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_alike(read, form):
    graph = read(FORMS[form])
    assert arcs_of(graph) == [(0, 0, 0, -1, 0), (0, 1, -1, 1, -math.inf), (2, 0, 2, 4, -0.5)]
    assert graph.start.tolist() == [-math.inf, -math.inf, 0]
    assert graph.final.tolist() == [0, -1.25, -math.inf]


def test_four_columns(read):
    assert read("0 1 2 3\n1 1 2\n").weight.tolist() == [-3, 0]
    assert read("0 1 2 3\n1 1 2 0.5\n").weight.tolist() == [-3, -0.5]
    assert read("0 1 2 3\n1 1 2 2 1\n").weight.tolist() == [0, -1]
    assert read("0 1 2 3\n1\n", acceptor=True).weight.tolist() == [-3]
    assert read("0 1 2 3\n1\n", acceptor=False).output_labels.tolist() == [2]
    with pytest.raises(
        InputError, match=r"line 2 has four integers.*acceptor=True or acceptor=False"
    ):
        read("\n0 1 2 3\n1\n")


def test_label_map(read):
    for label_map in {1: 7, 3: 4}, [99, 7, 99, 4], torch.tensor([99, 7, 99, 4]):
        assert read(TEXT, label_map=label_map).label.tolist() == [4, 7, -1]
    with pytest.raises(InputError, match="input label 3, but label_map does not"):
        read(TEXT, label_map=[0, 7])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        ("0 1 a a 0.5\n", "line 1: the label 'a'.*pass its table as symbols="),
        ("0 1 1 1 0.5\n-1\n", "line 2: the state '-1'"),
        ("0 1 1 1 0,5\n", "line 1: the cost '0,5' must be a number"),
        ("0 1 1 1 nan\n", "line 1: the cost 'nan'"),
        ("0 1 1 1 0.5\n1 1 1\n", "line 2 has 3 fields, but an arc of a transducer has 4 or 5"),
        ("0 1 1\n1 1 1 1 0.5\n", "line 2 has 5 fields.*an acceptor.*line 1 shows"),
        ("# my graph\n0 1 1 1 0.5\n", "line 1: the state '#'"),
        ("# mine\n0 1 1 1\n", "line 1: the state '#'"),
        (bz2.compress(TEXT.encode()), "bzip2 is not read"),
        (lzma.compress(TEXT.encode()), "xz is not read"),
        (f"0 {10**19} 1\n", f"line 1: the state '{10**19}'"),
        ("0 1 10 0.1\n1 2 -1 0.2\n2\n", "line 2 has the label -1, with which k2.*from_arcs"),
        ("0 1 7 8 0.1\n1 2 -1 -1 0\n2\n", "line 2 .* k2"),
        ("0 1 7 1\n1 2 -1 0\n2\n", "line 2 .* k2"),
        (b"\x00\x02\x03\x01", "line 1 holds a NUL, so this is not a text file"),
        (FORMS["gzip"][:-5], "the gzip data is damaged"),
        (binary()[:-3], r"byte \d+: the arcs of state 2 should take 16 bytes, but 13 are left"),
        (binary() + b"x", "1 more bytes follow"),
        (binary("const", states=2**60), f"{2**60} states should take"),
        (binary(states=2**40), f"the header's {2**40} states should take"),
        (b"key " + binary(), "read it with read_ark"),
        ("0 1 1 0,5\n", "line 1: the cost '0,5'"),
        ("0 1 1 a\n", "line 1: the label 'a'.*output_symbols="),
        (binary("compact"), "the FST type is 'compact'"),
        (binary(arc_type="lattice4"), "the arc type is 'lattice4'"),
        (binary()[:-4] + struct.pack("<i", 9), "state 2 .* has an arc to state 9"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_named(read, content, message):
    with pytest.raises(InputError, match=rf"g\.fst: .*({message})"):
        read(content)


@pytest.mark.parametrize("far", [5_000_000, 2_000_000_000, 2**40])
def test_sparse_states_are_numbered_in_the_order_of_their_first_use(read, far):
    graph = read(f"7 {far} 1 1 0.5\n{far} 3 2 2\n03 7 3 3\n3 0.25\n")
    assert arcs_of(graph) == [(0, 1, 0, 0, -0.5), (1, 2, 1, 1, 0), (2, 0, 2, 2, 0)]
    assert graph.start.tolist() == [0, -math.inf, -math.inf]
    assert graph.final.tolist() == [-math.inf, -math.inf, -0.25]


def test_sparse_states_are_fstcompiles(read):
    text = b"9 5000000 1 1 0.5\n4 1.5\n5000000 4 2 3\n8 9 1 1\n"
    ours, theirs = read(text), read(tool("fstcompile", given=text))
    assert arcs_of(ours) == arcs_of(theirs)
    assert (ours.start.tolist(), ours.final.tolist()) == (
        theirs.start.tolist(),
        theirs.final.tolist(),
    )


def test_state_numbers_that_are_kept_count_against_the_limit(read):
    with size_limits(states=1000):
        assert read("0 999 1\n").num_states == 1000
        with pytest.raises(InputError, match="1,001 states, but the limit is 1,000"):
            read("0 1000 1\n")


def test_a_symbol_may_be_called_minus_one(read):
    assert read("0 1 -1\n", symbols=["1", "-1"]).label.tolist() == [1]
    with pytest.raises(InputError, match="k2"):
        read("0 1 -1\n", symbols=["1"])


LETTERS = SymbolTable(["a", "b", "c", "#0", "\u3000"])
DIGITS = SymbolTable(["0", "1", "2"])


@pytest.mark.parametrize(
    ("line", "options", "expected"),
    [
        ("0 1 b", {}, (1, 1, 0)),
        ("0 1 b 0.5", {}, (1, 1, -0.5)),
        ("0 1 b Infinity", {}, (1, 1, -math.inf)),
        ("0 1 b c", {}, (1, 2, 0)),
        ("0 1 #0 <eps> 2", {}, (3, -1, -2)),
        ("0 1 \u3000 a", {}, (4, 0, 0)),
        ("0 1 b 7 2", {}, (1, 6, -2)),
        ("0 1 b 2", {"acceptor": True}, (1, 1, -2)),
        ("0 1 b 2", {"acceptor": False, "output_symbols": DIGITS}, (1, 2, 0)),
        ("0 1 b b", {"output_symbols": ["b"]}, (1, 0, 0)),
        ("0 1 2 2 0", {}, (1, 1, 0)),
        ("0 1 2 2 0", {"symbols": DIGITS}, (2, 2, 0)),
        ("0 1 b 0.5", {"label_map": {2: 9}}, (9, 1, -0.5)),
    ],
)
def test_symbolic_text(read, line, options, expected):
    assert arcs_of(read(line, **{"symbols": LETTERS, **options})) == [(0, 1, *expected)]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("0 1 a\n1 1 z", {}, "line 2: the label 'z' is not in symbols"),
        ("0 1 a\n1 1 2", {}, "line 2: the label '2' is not in symbols"),
        ("0 1 a yes", {}, "line 1: the label 'yes'.*output_symbols="),
        ("0 1 a 7 0", {"output_symbols": DIGITS, "acceptor": True}, "line 1 has 5 fields"),
        ("0 1 a 2", {}, "line 1 has four fields.*acceptor=True"),
        ("0 1 a 2", {"output_symbols": DIGITS}, "line 1 has four fields.*acceptor=True"),
        ("0 1 2\n1 1 9", {"symbols": DIGITS}, "'9' is not in symbols; if the labels are numbers"),
        ("0 1 a 2", {"acceptor": "no"}, "acceptor is 'no', but must be True or False"),
        ("0 1 a", {"symbols": 3}, "symbols must be a SymbolTable or its file's path, but is int"),
    ],
)
def test_symbols_are_never_guessed(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **{"symbols": LETTERS, **options})


def test_tables_land_on_the_graph(read):
    stored = binary(tables=[[(b"-", 0), (b"x", 1), (b"same", 1)], [(b"\xe9", 2), (b"<eps>", 5)]])
    with pytest.raises(InputError, match="encoding="):
        read(stored)
    graph = read(stored, encoding="latin-1")
    assert (graph.symbols, graph.symbols.epsilon) == ({"x": 0}, "-")
    assert graph.output_symbols == {"é": 1, "<eps>": 4}
    renamed = read(stored, symbols=LETTERS, encoding="latin-1")
    assert (renamed.symbols, renamed.output_symbols) == (LETTERS, graph.output_symbols)
    assert arcs_of(renamed) == arcs_of(graph)
    assert read("0 1 a b", symbols=LETTERS).output_symbols == LETTERS
    assert read("0 1 a a", symbols=LETTERS).output_labels is None
    mapped = read("0 1 a", symbols=LETTERS, label_map=[0, 5])
    assert (mapped.symbols, mapped.output_symbols) == (None, LETTERS)


MUTATED = {
    **{form: FORMS[form] for form in ("text", "gzip", "vector", "vector of unknown size")},
    "const": FORMS["const log64"],
    "tables": binary(tables=[[(b"<eps>", 0), (b"x", 1)]] * 2),
    "symbolic": "0 1 a b 0.5\n1 1 #0 <eps>\n1 2.5\n",
}


@pytest.mark.filterwarnings("ignore:.* is not Unicode")
@pytest.mark.parametrize("form", MUTATED)
def test_damage_gives_a_graph_or_an_input_error(read, form):
    messages = []
    for damaged in mutations(MUTATED[form]):
        try:
            read(damaged, symbols=LETTERS if form == "symbolic" else None)
        except InputError as error:
            messages.append(str(error))
    assert len(messages) > 150
    assert [
        m for m in messages if not re.search(r"g\.fst: .*(line \d|byte \d|empty|gzip)", m)
    ] == []


def test_every_form_of_the_wsj_numerator_gives_one_total(data):
    scores = torch.randn(1, 180, 84, dtype=torch.float64)
    expected = total_score(scores, read_fst(data / "wsj/num_fsm_wsj.txt"))
    assert expected.isfinite()
    forms = "acceptor.txt", "const.fst", "const_aligned.fst", "log.fst", "log64.fst", "symbols.fst"
    for path in "wsj/num_fsm_wsj.fst", *(f"formats/openfst/num_{form}" for form in forms):
        torch.testing.assert_close(
            total_score(scores, read_fst(data / path)), expected, rtol=0, atol=1e-5
        )
    folder = data / "formats/openfst"
    graph = read_fst(folder / "num_symbols.txt", symbols=folder / "pdfs.syms")
    torch.testing.assert_close(total_score(scores, graph), expected, rtol=0, atol=1e-5)
    assert graph.symbols == read_fst(folder / "num_symbols.fst").symbols
    assert read_symbols(folder / "pdfs.syms") == {f"pdf{pdf}": pdf for pdf in range(84)}


@pytest.mark.parametrize(("name", "sizes"), [("hcl", (215, 942)), ("g", (9, 23))])
def test_transducers_from_other_tools(data, name, sizes):
    graph = read_fst(data / f"formats/openfst/{name}.fst")
    assert (graph.num_states, graph.num_arcs) == sizes

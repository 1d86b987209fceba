import gzip
import math
import struct

import numpy as np
import pytest
import torch

from lattice import InputError, total_score
from lattice.graphs import read_fst

TEXT = "2 0 3 5 0.5\n0 0 1 0\n0 1 0 2 Infinity\n1 1.25\n0\n"
ARCS = [[(1, 0, 0.0, 0), (0, 2, math.inf, 1)], [], [(3, 5, 0.5, 0)]]
FINALS = [0.0, 1.25, math.inf]


def binary(kind="vector", arc_type="standard", states=3):
    """The FST of `TEXT`, as OpenFst lays it out."""
    strings = b"".join(struct.pack("<i", len(word)) + word.encode() for word in (kind, arc_type))
    header = struct.pack("<i", 2125659606) + strings + struct.pack("<iiQqqq", 2, 0, 0, 2, states, 3)
    cost = "d" if arc_type == "log64" else "f"
    spare = "4x" if (kind, cost) == ("const", "d") else ""
    arcs = [b"".join(struct.pack(f"<ii{cost}i{spare}", *arc) for arc in own) for own in ARCS]
    if kind == "const":
        table = zip(FINALS, [0, 2, 2], map(len, ARCS), strict=True)
        return header + b"".join(
            [*(struct.pack(f"<{cost}IIII", *row, 0, 0) for row in table), *arcs]
        )
    rows = zip(FINALS, ARCS, arcs, strict=True)
    return header + b"".join(
        struct.pack(f"<{cost}q", final, len(own)) + data for final, own, data in rows
    )


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "g.fst").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return read_fst(tmp_path / "g.fst", **options)

    return read


def arcs_of(graph):
    parts = graph.src, graph.dst, graph.label, graph.output_labels, graph.weight
    return sorted(zip(*(part.tolist() for part in parts), strict=True))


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
        ("0 1 a a 0.5\n", "line 1: the label 'a'.*fstprint --numeric"),
        ("0 1 1 1 0.5\n-1\n", "line 2: the state '-1'"),
        ("0 1 1 1 0,5\n", "line 1: the cost '0,5' must be a number"),
        ("0 1 1 1 nan\n", "line 1: the cost 'nan'"),
        ("0 1 1 1 0.5\n1 1 1\n", "line 2 has 3 fields, but an arc of a transducer has 4 or 5"),
        ("0 2000000000 1\n", "line 1 names state 2000000000"),
        (b"\x00\xff\xfe\x01", "byte 1 is not text"),
        (FORMS["gzip"][:-5], "the gzip data is damaged"),
        (binary()[:-3], r"byte \d+: the arcs of state 2 should take 16 bytes, but 13 are left"),
        (binary() + b"x", "1 more bytes follow"),
        (binary("const", states=2**60), f"{2**60} states should take"),
        (binary("compact"), "the FST type is 'compact'"),
        (binary(arc_type="lattice4"), "the arc type is 'lattice4'"),
        (binary()[:-4] + struct.pack("<i", 9), "state 2 .* has an arc to state 9"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_named(read, content, message):
    with pytest.raises(InputError, match=rf"g\.fst: .*({message})"):
        read(content)


@pytest.mark.parametrize("form", ["text", "gzip", "vector", "const log64"])
def test_damage_gives_a_graph_or_an_input_error(read, form):
    rng, clean = np.random.default_rng(0), FORMS[form]
    clean = clean.encode() if isinstance(clean, str) else clean
    refused = 0
    for _ in range(400):
        data = np.frombuffer(clean, np.uint8).copy()
        data[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
        try:
            read(data[: rng.choice([len(data), rng.integers(len(data))])].tobytes())
        except InputError:
            refused += 1
    assert refused > 200


def test_every_form_of_the_wsj_numerator_gives_one_total(data):
    scores = torch.randn(1, 180, 84, dtype=torch.float64)
    expected = total_score(scores, read_fst(data / "wsj/num_fsm_wsj.txt"))
    assert expected.isfinite()
    forms = "acceptor.txt", "const.fst", "const_aligned.fst", "log.fst", "log64.fst", "symbols.fst"
    for path in "wsj/num_fsm_wsj.fst", *(f"formats/openfst/num_{form}" for form in forms):
        torch.testing.assert_close(
            total_score(scores, read_fst(data / path)), expected, rtol=0, atol=1e-5
        )


@pytest.mark.parametrize(("name", "sizes"), [("hcl", (215, 942)), ("g", (9, 23))])
def test_transducers_from_other_tools(data, name, sizes):
    graph = read_fst(data / f"formats/openfst/{name}.fst")
    assert (graph.num_states, graph.num_arcs) == sizes

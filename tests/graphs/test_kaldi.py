import bz2
import gzip
import math
import random
import re
import tracemalloc
from pathlib import Path

import pytest
import torch

from lattice import InputError, total_score
from lattice.graphs import read_ark
from tests.support.fst_files import TEXT, arcs_of, binary, mutations, tool

ARCS = [(0, 0, 0, -1, 0), (0, 1, -1, 1, -math.inf), (2, 0, 2, 4, -0.5)]
KEYS = ["first", "1", "ü"]
TEXT_ARK = "".join(f"{key} \n{TEXT}\n" for key in KEYS)
BINARY_ARK = b"".join(f"{key} ".encode() + binary() for key in KEYS)

ARCHIVES = {
    "binary": BINARY_ARK,
    "marked": b"".join(f"{key} \0B".encode() + binary("const") for key in KEYS),
    "gzip": gzip.compress(BINARY_ARK, mtime=0),
    "text": TEXT_ARK,
    "mixed": f"first \n{TEXT}\n1 ".encode() + binary() + f"ü \n{TEXT}".encode(),
    "Windows": "\ufeff" + TEXT_ARK.replace("\n", "\r\n"),
    "CR": TEXT_ARK.replace("\n", "\r"),
    "UTF-16": TEXT_ARK.encode("utf-16"),
    "stripped": TEXT_ARK.replace(" \n", "\n").replace(" ", "\t").strip(),
    "blank lines": "\n" + TEXT_ARK.replace("\n", "\n\n"),
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content, name="graphs"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def require_whole(entries, keys=KEYS):
    found = [(key, arcs_of(graph), graph.final.tolist()) for key, graph in entries]
    assert found == [(key, ARCS, [0, -1.25, -math.inf]) for key in keys]


@pytest.mark.parametrize("form", ARCHIVES)
@pytest.mark.parametrize("block", [5, 1 << 16])
def test_every_form_reads_alike(form, block, monkeypatch):
    monkeypatch.setattr("lattice.graphs.io.openfst.reader._BLOCK", block)
    monkeypatch.setattr("lattice.graphs.io.kaldi._LONGEST_KEY", 24)
    require_whole(read_ark(saved(ARCHIVES[form])))


def test_four_fields_are_a_transducer_and_things_may_be_empty():
    graphs = dict(read_ark("ark,t:" + saved("none \n\none \n0 1 2 3\n1\n\n"), label_map=[0, 0, 9]))
    assert (graphs["none"].num_states, arcs_of(graphs["one"])) == (0, [(0, 1, 9, 2, 0)])
    assert list(read_ark(saved(""))) == []


@pytest.mark.parametrize("form", ["binary", "gzip", "text"])
def test_scripts(form):
    plain = TEXT_ARK.encode() if form == "text" else BINARY_ARK
    body = b"\n" + TEXT.encode() if form == "text" else binary()
    offsets = [match.start() for match in re.finditer(re.escape(body), plain)]
    saved(ARCHIVES[form], "exp/my  graphs:1.ark")
    saved(binary(), "exp/whole.fst")
    lines = [f"{at}\texp/my  graphs:1.ark:{offsets[at]} " for at in (2, 0, 1)] + ["", "3 whole.fst"]
    require_whole(read_ark("scp:" + saved("\ufeff" + "\r\n".join(lines), "exp/g.scp")), "2013")


def test_a_script_may_go_back_in_a_large_gzipped_archive():
    noise = random.Random(0).randbytes(700_000)
    saved(gzip.compress((binary() + noise) * 3, compresslevel=1), "big.gz")
    lines = [f"{at} big.gz:{at * len(binary() + noise)}\n" for at in (1, 0, 2, 1, 1)]
    require_whole(read_ark(saved("".join(lines))), "10211")


def test_no_command_is_run():
    with pytest.raises(InputError, match=r"line 1: 'touch ran \|' is a command"):
        list(read_ark(saved("key touch ran |\n")))
    with pytest.raises(InputError, match="is a command"):
        read_ark("ark:touch ran |")
    assert not Path("ran").exists()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_archive_is_read_a_graph_at_a_time(pack):
    name = saved(pack(BINARY_ARK * 20_000))
    tracemalloc.start()
    entries = read_ark(name)
    require_whole(next(entries) for _ in KEYS)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(BINARY_ARK) * 2_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BINARY_ARK[:-3], r"key 'ü': byte \d+: the arcs of state 2 should take 16 bytes"),
        (BINARY_ARK + b"next", r"byte \d+: a key and its FST should begin"),
        (BINARY_ARK + b"next ", r"key 'next': byte \d+: an FST should begin"),
        (ARCHIVES["gzip"][:-9], "the gzip data is damaged"),
        (b"features \0BFM \4\1\0\0\0", "key 'features': byte 11: an FST should begin"),
        (binary(), "read it with read_fst"),
        (bz2.compress(BINARY_ARK), "bzip2 is not read"),
        (TEXT_ARK + "bad \n0 1 1 1 x\n", "key 'bad': line 23: the cost 'x'"),
        ("a \n0 1 1 1\n\n1\n", "line 4 could be a key or a final state"),
        ("a absent.ark:3\n", "line 1: 'absent.ark' is not a file"),
        ("a real.ark:6\nb\n", "line 2: the key 'b' must be followed by a file"),
        ("a real.ark:7\n", r"line 1: real\.ark: byte 7: an FST should begin"),
        ("a real.ark:99999\n", "byte 99999 lies past the end"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_named(content, message):
    saved(BINARY_ARK, "real.ark")
    with pytest.raises(InputError, match=f"^graphs: .*{message}"):
        list(read_ark(saved(content)))


def test_bad_arguments_are_refused_at_the_call():
    with pytest.raises(FileNotFoundError):
        read_ark("absent.ark")
    with pytest.raises(InputError, match="path must be a file's path"):
        read_ark(3)
    with pytest.raises(InputError, match="key 'first': the file has input label 3"):
        next(read_ark(saved(BINARY_ARK), label_map=[0, 1]))


@pytest.mark.filterwarnings("ignore:.* is not Unicode")
@pytest.mark.parametrize("form", ["binary", "gzip", "text", "script"])
def test_damage_gives_graphs_or_an_input_error(form):
    saved(ARCHIVES["gzip"], "real.ark")
    refused = 0
    for damaged in mutations(ARCHIVES.get(form, "a real.ark:6\nb real.ark:6\n"), 300):
        try:
            list(read_ark(saved(damaged)))
        except InputError:
            refused += 1
    assert refused > 150


def test_kaldis_training_graphs_run_with_their_epsilons(data):
    graphs = dict(read_ark(data / "formats/kaldi/fsts.1.2.ark"))
    assert list(graphs) == ["1-1", "1-2"]
    for graph in graphs.values():
        assert (graph.num_states, graph.num_arcs, (graph.label < 0).sum()) == (5778, 12151, 3130)
    scores = torch.zeros(2, 400, int(graph.label.max()) + 1)
    assert total_score(scores, list(graphs.values())).isfinite().all()


def test_a_training_graph_is_what_openfst_prints(data):
    path = data / "formats/kaldi/fsts.1.2.ark"
    printed = tool("fstprint", given=path.read_bytes()[len("1-1 ") :])
    graphs = (next(read_ark(name))[1] for name in (path, saved(b"1-1 \n" + printed)))
    torch.testing.assert_close(*(torch.tensor(arcs_of(graph)) for graph in graphs))

"""Small files as other tools and people write them, each with its known answer."""

import math

import pytest

from lattice import InputError
from lattice.graphs import compose, read_arpa, read_fst, read_lexicon, read_symbols
from tests.support.fst_files import arcs_of
from tests.support.relations import line, paths

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def folder(data):
    return data / "formats/awkward"


def spelled(lexicon):
    return {
        word: " ".join(lexicon.phones.decode(lexicon.spell([word]).label)) for word in lexicon.words
    }


def log10_probability(graph, words):
    ((_, _, weight),) = paths(compose(line(graph.symbols.encode(words)), graph))
    return weight / math.log(10)


@pytest.mark.parametrize(
    ("name", "reader", "message"),
    [
        ("intermediate.iarpa", read_arpa, "compile-lm"),
        ("nan_probability.dict", read_lexicon, "line 1: the probability is nan"),
        ("k2_fsa.txt", read_fst, "line 2 .* k2's text"),
    ],
)
def test_refusals(folder, name, reader, message):
    with pytest.raises(InputError, match=message):
        reader(folder / name)


def test_mixed_columns(folder):
    with pytest.warns(UserWarning, match="silence probabilities"):
        lexicon = read_lexicon(folder / "mixed_columns.dict")
    assert spelled(lexicon) == {"kot": "k o t", "dom": "d o m"}


def test_word_pieces(folder):
    lexicon = read_lexicon(folder / "word_pieces.dict")
    assert spelled(lexicon) == {"playing": "play ##ing", "played": "play ##ed"}


def test_gbk(folder):
    assert spelled(read_lexicon(folder / "gbk.dict", encoding="gbk")) == {"你好": "n i h ao"}
    with pytest.raises(InputError, match="encoding="):
        read_lexicon(folder / "gbk.dict")


def test_latin1_symbols(folder):
    with pytest.raises(InputError, match="encoding="):
        read_symbols(folder / "latin1.syms")
    assert read_symbols(folder / "latin1.syms", encoding="latin-1") == {"café": 0}


def test_vertical_tab(folder):
    graph = read_arpa(folder / "vertical_tab.arpa")
    assert list(graph.symbols) == ["cat", "\v"]
    assert log10_probability(graph, ["\v", "cat"]) == pytest.approx(-3.6)


def test_end_twice(folder):
    with pytest.warns(UserWarning, match="line 9: '</s>' is listed twice"):
        graph = read_arpa(folder / "end_twice.arpa")
    assert log10_probability(graph, ["cat"]) == pytest.approx(-1)


def test_sparse_states(folder):
    graph = read_fst(folder / "sparse_states.txt")
    assert (arcs_of(graph), graph.final.tolist()) == ([(0, 1, 0, 0, 0)], [-math.inf, 0])

import math
import sys
from xml.etree import ElementTree

import pytest
import torch

from lattice import Graph, InputError, plot_posteriors
from lattice.graphs.drawing import draw, svg
from tests.support.fst_files import tool

GRAPH = Graph.from_arcs(
    [(0, 1, 0, -0.5), (1, 1, 5), (1, 2, -1, -math.inf)],
    start={0: 0.0, 1: -2.0},
    final={1: 0.0, 2: 0.25},
    output_labels=[0, -1, 1],
    symbols=["a"],
    output_symbols=["yes", "no"],
)
AWKWARD = ['"', 'a"b\\"', "\\", "\\N\\n", "<b>x</b>", "<eps>", "&amp;", "&#65;", "é字", "node"]
AWKWARD += ['"]; x -> y [a="', "$x^$", "$a$", "\\$", "{a|b}"]
SPELLED = {"a\nb": "a\\nb", "\0": "\\x00", " ": "' '", "": "''", "\ud800": "\\ud800"}


def texts(picture):
    return [text.text for text in ElementTree.fromstring(picture).findall(".//{*}text")]


def test_the_picture_holds_every_part():
    pytest.importorskip("graphviz")
    lines = [line.strip() for line in draw(GRAPH).body]
    assert lines == [
        "0",
        "start0 [shape=point style=invis width=0]",
        "start0 -> 0",
        "1 [label=1 shape=doublecircle]",
        "start1 [shape=point style=invis width=0]",
        "start1 -> 1 [label=-2]",
        '2 [label="2/0.25" shape=doublecircle]',
        '0 -> 1 [label="a:yes/-0.5"]',
        '1 -> 1 [label="5:ε"]',
        '1 -> 2 [label="ε:no/-inf" style=dotted]',
    ]
    assert "b:c/-0.5" in draw(GRAPH, symbols=["b"], output_symbols={"c": 0}).source


def test_labels_may_share_a_name():
    pytest.importorskip("graphviz")
    graph = Graph.from_arcs([(0, 1, 0), (1, 1, 1)], final=1)
    assert graph.draw(symbols=["ow", "ow"]).source.count("label=ow") == 2


def test_graphviz_shows_symbols_as_they_are():
    pytest.importorskip("graphviz")
    symbols = [*AWKWARD, *SPELLED, "x" * 20_000]
    graph = Graph.from_arcs([(0, 1, at) for at in range(len(symbols))], final=1, symbols=symbols)
    picture = tool("dot", "-Tsvg", given=graph.draw().source.encode())
    expected = ["0", "1", *AWKWARD, *SPELLED.values(), "x" * 200 + "…"]
    assert sorted(texts(picture)) == sorted(expected)
    assert texts(graph._repr_svg_()) == texts(picture)


def test_a_notebook_falls_back_to_text(monkeypatch):
    assert svg(Graph.from_arcs([(0, 0, 0)] * 301, final=0)) is None
    assert svg(Graph.from_arcs([], final=100)) is None
    monkeypatch.setenv("PATH", "")
    assert svg(GRAPH) is None


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "graphviz", None)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert svg(GRAPH) is None
    with pytest.raises(ImportError, match=r"lattice-fb\[draw\]"):
        GRAPH.draw()
    with pytest.raises(ImportError, match=r"lattice-fb\[plot\]"):
        plot_posteriors(torch.eye(2))


@pytest.fixture
def pyplot():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    with pyplot.rc_context({"svg.fonttype": "none"}):
        yield pyplot
    pyplot.close("all")


def test_posteriors_are_rows_with_their_symbols(pyplot, tmp_path):
    symbols = [symbol for symbol in AWKWARD if symbol.isascii()]
    shares = torch.rand(7, len(symbols), requires_grad=True).bfloat16()
    _, axes = pyplot.subplots()
    assert plot_posteriors(shares, symbols=symbols, axes=axes) is axes
    assert axes.images[0].get_array().tolist() == shares.T.tolist()
    axes.figure.savefig(tmp_path / "plot.svg")
    assert set(symbols) <= set(texts((tmp_path / "plot.svg").read_bytes()))


def test_a_spike_shows_among_many_steps_and_labels(pyplot):
    shares = torch.zeros(6001, 300)
    shares[4000, 299] = 1
    axes = plot_posteriors(shares.numpy())
    image = axes.images[0]
    (row,), (column,) = image.get_array().nonzero()
    assert (axes.get_yticklabels()[row].get_text(), image.get_array().max()) == ("299", 1)
    left, right, *_ = image.get_extent()
    width = (right - left) / image.get_array().shape[1]
    assert left + column * width < 4000 < left + (column + 1) * width
    assert axes.get_ylabel() == "label (top 50 of 300)"


@pytest.mark.parametrize(
    ("shares", "symbols", "message"),
    [
        (torch.ones(1, 2, 3), None, r"shape \[1, 2, 3\].*posteriors\[b, :length\]"),
        (torch.eye(2).log(), None, r"posteriors\[0, 1\] is -inf.*exp"),
        (None, None, "must be a tensor"),
        (torch.eye(2), {0: "a"}, "symbols must be a SymbolTable"),
    ],
)
def test_bad_posteriors_are_named(shares, symbols, message):
    with pytest.raises(InputError, match=message):
        plot_posteriors(shares, symbols=symbols)

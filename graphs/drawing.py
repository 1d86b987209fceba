"""Pictures of graphs, drawn by Graphviz."""

import math
import re
import subprocess
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from lattice._checks import instance
from lattice.errors import InputError
from lattice.graphs.core.arcs import EPSILON
from lattice.graphs.graph import Graph

if TYPE_CHECKING:
    import graphviz

SymbolNames = Mapping[str, int] | Iterable[str]
"""A `SymbolTable` or any mapping from symbol to label, or the symbols of labels 0, 1, ..."""

_MOST_STATES_INLINE, _MOST_ARCS_INLINE = 100, 300
_SECONDS_INLINE = 10
"""The time of a layout depends on more than size, and showing a graph must not hang a notebook."""

_LONGEST_SYMBOL = 200
"""Graphviz refuses very long labels."""

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


def draw(
    graph: Graph, *, symbols: SymbolNames | None = None, output_symbols: SymbolNames | None = None
) -> "graphviz.Digraph":
    """Return a picture of `graph`. `symbols` and `output_symbols` replace the graph's own tables.

    An arc reads `label:output/weight`, without the parts that it lacks. An arrow from nowhere
    marks a start state and a double ring a final one. Weights of 0 are left out.
    """
    instance(graph, Graph, "graph")
    try:
        import graphviz
    except ImportError as error:
        raise ImportError(
            "drawing a graph needs the graphviz package: pip install 'lattice-fb[draw]'"
        ) from error
    inputs = label_names(graph.symbols if symbols is None else symbols, "symbols")
    outputs = label_names(
        graph.output_symbols if output_symbols is None else output_symbols, "output_symbols"
    )
    font = {"fontname": "Helvetica", "fontsize": "11"}
    picture = graphviz.Digraph(
        format="svg",
        graph_attr={"rankdir": "LR"},
        node_attr={"shape": "circle", "margin": "0.03", "width": "0.35", **font},
        edge_attr={"arrowsize": "0.7", **font},
    )
    src, dst, label, weight, start, final = (part.tolist() for part in graph._arcs)
    for state, (entering, leaving) in enumerate(zip(start, final, strict=True)):
        if leaving > -math.inf:
            picture.node(str(state), _weighted(str(state), leaving), shape="doublecircle")
        else:
            picture.node(str(state))
        if entering > -math.inf:
            picture.node(f"start{state}", shape="point", style="invis", width="0")
            picture.edge(f"start{state}", str(state), _number(entering) if entering else None)
    names = [_name(each, inputs) for each in label]
    if graph._plain.output_labels is not None:
        pairs = zip(names, graph._plain.output_labels.tolist(), strict=True)
        names = [f"{name}:{_name(output, outputs)}" for name, output in pairs]
    for tail, head, name, score in zip(src, dst, names, weight, strict=True):
        # Graphviz reads backslashes and entities in every label, and <...> as markup.
        text = graphviz.escape(_weighted(name, score).replace("&", "&amp;"))
        picture.edge(str(tail), str(head), text, style="dotted" if score == -math.inf else None)
    return picture


def svg(graph: Graph) -> str | None:
    """Return the picture for a notebook, or None if it cannot be drawn, or not at a glance."""
    if graph.num_states > _MOST_STATES_INLINE or graph.num_arcs > _MOST_ARCS_INLINE:
        return None
    try:
        source: bytes = draw(graph).source.encode()
        # The graphviz package runs dot with no time limit.
        drawn = subprocess.run(
            ["dot", "-Tsvg"], input=source, capture_output=True, check=True, timeout=_SECONDS_INLINE
        )
    except (ImportError, OSError, subprocess.SubprocessError):
        return None
    return drawn.stdout.decode()


def label_names(symbols: SymbolNames | None, argument: str) -> dict[int, str]:
    """Return each label's symbol, with what has no shape spelled out as Python would."""
    if symbols is None:
        return {}
    if isinstance(symbols, Mapping) and all(isinstance(symbol, str) for symbol in symbols):
        named = {label: symbol for symbol, label in symbols.items()}
    elif isinstance(symbols, Iterable) and not isinstance(symbols, Mapping):
        named = dict(enumerate(map(str, symbols)))
    else:
        raise InputError(
            f"{argument} must be a SymbolTable, a mapping from symbol to label or a list of "
            f"symbols, but is {symbols!r:.60}"
        )
    return {label: _visible(symbol) for label, symbol in named.items()}


def _visible(symbol: str) -> str:
    if not symbol.strip():
        return repr(symbol)
    symbol = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], symbol)
    return symbol if len(symbol) <= _LONGEST_SYMBOL else symbol[:_LONGEST_SYMBOL] + "…"


def _name(label: int, names: Mapping[int, str]) -> str:
    return "ε" if label == EPSILON else names.get(label, str(label))


def _weighted(text: str, weight: float) -> str:
    return f"{text}/{_number(weight)}" if weight else text


def _number(weight: float) -> str:
    return f"{weight:.3g}"

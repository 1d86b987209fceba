"""An FST as OpenFst stores it, and how its labels and costs become ours and back."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lattice.errors import InputError
from lattice.graphs.core import values
from lattice.graphs.core.arcs import EPSILON, FloatArray, IntArray
from lattice.graphs.graph import Graph
from lattice.graphs.symbols import SymbolTable


class Fst(NamedTuple):
    """Label 0 is epsilon, and a cost is minus a log weight."""

    src: IntArray  # [A]
    dst: IntArray  # [A]
    input_label: IntArray  # [A]
    output_label: IntArray  # [A]
    cost: FloatArray  # [A]
    start: int  # -1 if there is none
    final_cost: FloatArray  # [S]
    symbols: SymbolTable | None = None
    output_symbols: SymbolTable | None = None


LabelMap = Mapping[int, Any] | None


def read_label_map(label_map: Any) -> LabelMap:
    """Return a user's mapping or vector as a mapping."""
    if label_map is None or isinstance(label_map, Mapping):
        return label_map
    return dict(enumerate(values.indices(label_map, "label_map", low=EPSILON).tolist()))


def to_graph(fst: Fst, label_map: LabelMap) -> Graph:
    symbols, output_symbols = fst.symbols, fst.output_symbols
    label, outputs = fst.input_label - 1, fst.output_label - 1
    is_acceptor = np.array_equal(label, outputs) and output_symbols in (None, symbols)
    if is_acceptor:
        output_symbols = symbols
    if label_map is not None:
        # The input table names the file's labels, not the columns that they become.
        label, symbols, is_acceptor = _map(fst.input_label, label_map), None, False
    return Graph(
        src=fst.src,
        dst=fst.dst,
        label=label,
        weight=0.0 - fst.cost,
        start=np.where(np.arange(len(fst.final_cost)) == fst.start, 0.0, -np.inf),
        final=0.0 - fst.final_cost,
        output_labels=None if is_acceptor else outputs,
        symbols=symbols,
        output_symbols=None if is_acceptor else output_symbols,
    )


def _map(labels: IntArray, label_map: Mapping[int, Any]) -> IntArray:
    used, place = np.unique(labels, return_inverse=True)
    for label in used.tolist():
        if label != 0 and label not in label_map:
            raise InputError(f"the file has input label {label}, but label_map does not")
    columns = [label_map[label] if label else EPSILON for label in used.tolist()]
    return values.indices(columns, "the columns of label_map", low=EPSILON)[place]


def from_graph(graph: Graph) -> Fst:
    """Return the graph with one start state at most, and its arcs sorted by `src`."""
    src, dst, label, weight, start, final = graph._arcs
    outputs, output_symbols = graph._plain.output_labels, graph.output_symbols
    if outputs is None:
        outputs, output_symbols = label, graph.symbols
    starts = np.flatnonzero(start > -np.inf)
    first = int(starts[0]) if len(starts) else -1
    if len(starts) > 1 or start[starts].any():
        first, epsilons = len(start), np.full(len(starts), EPSILON)
        src, dst = np.append(src, np.full(len(starts), first)), np.append(dst, starts)
        label, outputs = np.append(label, epsilons), np.append(outputs, epsilons)
        weight, final = np.append(weight, start[starts]), np.append(final, -np.inf)
    order = np.argsort(src, kind="stable")
    arcs = src[order], dst[order], label[order] + 1, outputs[order] + 1, 0.0 - weight[order]
    return Fst(*arcs, first, 0.0 - final, graph.symbols, output_symbols)

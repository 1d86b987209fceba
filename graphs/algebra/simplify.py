"""Smaller graphs with the same paths."""

import numpy as np
import torch

from lattice._checks import instance
from lattice.graphs.algebra.draft import Draft, draft_of, finish, outputs, summed, trimmed
from lattice.graphs.core.arcs import EPSILON, join
from lattice.graphs.epsilon.folding import fold_epsilons
from lattice.graphs.epsilon.routes import require_foldable
from lattice.graphs.graph import Graph, builds_graph


@builds_graph
def connect(graph: Graph) -> Graph:
    """Return `graph` without the states and arcs that are on no possible path.

    The rest keep their order. A graph without a path becomes one without states.

    >>> connect(Graph.from_arcs([(0, 1, 0), (0, 2, 1)], final=2))
    Graph(2 states, 1 arcs)
    """
    instance(graph, Graph, "graph")
    draft, kept = trimmed(draft_of(graph))
    leak = None if graph._plain.leak is None else graph._plain.leak[kept]
    return finish(
        draft, graph._plain.output_labels is None, graph.symbols, graph.output_symbols, leak
    )


@builds_graph
def remove_epsilon(graph: Graph) -> Graph:
    """Return a graph on the same states that gives each input and output the same summed weight.

    Every run of epsilons, cycles included, joins the arc or final weight that follows it, and arcs
    that then differ only in weight are summed. Cycles whose sum diverges raise `InputError`.

    An epsilon's output label moves to the arcs that follow. Where those have labels of their own to
    write, or the path may end, the epsilon stays, so that no output is lost.

    >>> graph = Graph.from_arcs([(0, 1, -1), (1, 2, 4)], final=2, output_labels=[9, -1])
    >>> graph = connect(remove_epsilon(graph))
    >>> graph.label, graph.output_labels
    (tensor([4]), tensor([9]))
    """
    instance(graph, Graph, "graph")
    arcs, written = graph._arcs, outputs(graph)
    if not (arcs.label == EPSILON).any():
        return graph
    # Folding with each arc's own number as its label tells where every new arc came from.
    is_empty = (arcs.label == EPSILON) & (written == EPSILON)
    number = np.where(is_empty, EPSILON, np.arange(graph.num_arcs))
    folded = fold_epsilons(arcs._replace(label=number))
    weight, start, final = (torch.tensor(x) for x in (folded.weight, folded.start, folded.final))
    label, output = arcs.label[folded.label], written[folded.label]
    draft = summed(
        _move_outputs(Draft(folded.src, folded.dst, label, output, weight, start, final))
    )
    is_acceptor = graph._plain.output_labels is None
    return finish(draft, is_acceptor, graph.symbols, graph.output_symbols, graph._plain.leak)


def _move_outputs(draft: Draft) -> Draft:
    """Fold the epsilons that write a label, where every arc that follows is free to write it."""
    is_busy = draft.final.numpy() > -np.inf
    is_busy[draft.src[draft.output != EPSILON]] = True
    moves = (draft.label == EPSILON) & ~is_busy[draft.dst]
    epsilons = draft.select(moves)
    before, after = join(epsilons.dst, draft.src, require_foldable)
    moved = draft.select(after)._replace(
        src=epsilons.src[before],
        output=epsilons.output[before],
        weight=epsilons.weight[before] + draft.weight[after],
    )
    return draft.select(~moves).plus(moved)

"""Union and its inverse, concatenation and closure."""

import itertools
from collections.abc import Iterable

import numpy as np
import torch

from lattice._checks import instance
from lattice.errors import InputError
from lattice.graphs.algebra.draft import Draft, draft_of, finish, possible
from lattice.graphs.algebra.tables import common, output_table
from lattice.graphs.core.arcs import EPSILON, Arcs, IntArray, stable_order
from lattice.graphs.graph import Graph, builds_graph, unchecked_graph


@builds_graph
def union(*graphs: Graph | Iterable[Graph]) -> Graph:
    """Return the graph with the paths of all `graphs`, given one by one or as a list.

    They stand side by side, in order, and keep their start states. No arc is added.

    >>> one, two = (Graph.from_arcs([(0, 1, label)], final=1) for label in (1, 2))
    >>> union(one, two).start
    tensor([0., -inf, 0., -inf], dtype=torch.float64)
    """
    listed = _listed(graphs)
    return _finish(_side_by_side(listed)[0], listed)


def separate(graph: Graph, first: IntArray) -> list[Graph]:
    """Undo `union`: return the graphs that begin at the states `first`, which rise from 0."""
    states = [*first.tolist(), graph.num_states]
    owner = np.arange(len(first)).repeat(np.diff(states))[graph._plain.arcs.src]
    order = stable_order(owner)
    arcs = [0, *np.bincount(owner, minlength=len(first)).cumsum().tolist()]
    bounds = zip(itertools.pairwise(states), itertools.pairwise(arcs), strict=True)
    whole, output = graph._plain.arcs, graph._plain.output_labels
    learned = draft_of(graph) if graph._learned else None
    parts = []
    for (low, high), (begin, end) in bounds:
        own = order[begin:end]
        part = Arcs(
            src=whole.src[own] - low,
            dst=whole.dst[own] - low,
            label=whole.label[own],
            weight=whole.weight[own],
            start=whole.start[low:high].copy(),
            final=whole.final[low:high].copy(),
        )
        parts.append(unchecked_graph(part, None if output is None else output[own], graph))
        if learned is not None:
            ends = {"start": learned.start[low:high], "final": learned.final[low:high]}
            parts[-1] = parts[-1].replace(weight=learned.weight[torch.from_numpy(own)], **ends)
    return parts


@builds_graph
def concatenate(*graphs: Graph | Iterable[Graph]) -> Graph:
    """Return the graph whose paths run through each of `graphs` in turn.

    Their states come first, in order. Then comes a state for each joint, with epsilons to and from
    it.

    >>> one, two = (Graph.from_arcs([(0, 1, label)], final=1) for label in (1, 2))
    >>> concatenate(one, two).label
    tensor([ 1,  2, -1, -1])
    """
    listed = _listed(graphs)
    draft, owner = _side_by_side(listed)
    size, last = len(owner), len(listed) - 1
    is_first, is_last = torch.from_numpy(owner == 0), torch.from_numpy(owner == last)
    ends = possible(draft.final.masked_fill(is_last, -np.inf))
    begins = possible(draft.start.masked_fill(is_first, -np.inf))
    never = draft.start.new_full((last,), -np.inf)
    draft = _joined(draft, ends, size + owner[ends], size + owner[begins] - 1, begins)._replace(
        start=torch.cat([draft.start.masked_fill(~is_first, -np.inf), never]),
        final=torch.cat([draft.final.masked_fill(~is_last, -np.inf), never]),
    )
    return _finish(draft, listed)


@builds_graph
def closure(graph: Graph) -> Graph:
    """Return the graph whose paths run through `graph` any number of times, none included.

    One new state, the last, starts and ends every path. Epsilons lead to and from it.

    >>> closure(Graph.from_arcs([(0, 1, 7)], final=1)).label
    tensor([ 7, -1, -1])
    """
    instance(graph, Graph, "graph")
    draft, size = draft_of(graph), graph.num_states
    ends, begins = possible(draft.final), possible(draft.start)
    draft = _joined(draft, ends, np.full_like(ends, size), np.full_like(begins, size), begins)
    only_new = (torch.arange(size + 1) == size).double().log()
    return _finish(draft._replace(start=only_new, final=only_new), [graph])


def _listed(graphs: tuple[Graph | Iterable[Graph], ...]) -> list[Graph]:
    items = graphs[0] if len(graphs) == 1 and isinstance(graphs[0], Iterable) else graphs
    listed = []
    for at, graph in enumerate(items):
        instance(graph, Graph, f"graphs[{at}]")
        assert isinstance(graph, Graph)
        listed.append(graph)
    if not listed:
        raise InputError("graphs is empty, but must hold at least one Graph")
    return listed


def _side_by_side(graphs: list[Graph]) -> tuple[Draft, IntArray]:
    """Return all the graphs as one, and [S]: the graph that each state comes from."""
    parts, sizes = [draft_of(graph) for graph in graphs], [graph.num_states for graph in graphs]
    whole = parts[0].plus(*parts[1:])
    shift = np.repeat(np.cumsum(sizes) - sizes, [graph.num_arcs for graph in graphs])
    whole = whole._replace(
        src=whole.src + shift,
        dst=whole.dst + shift,
        start=torch.cat([part.start for part in parts]),
        final=torch.cat([part.final for part in parts]),
    )
    return whole, np.repeat(np.arange(len(graphs)), sizes)


def _joined(
    draft: Draft, ends: IntArray, after: IntArray, before: IntArray, begins: IntArray
) -> Draft:
    """Add epsilons: `ends` to `after` with final weights, `before` to `begins` with start ones."""
    src, dst = np.append(ends, before), np.append(after, begins)
    weight = torch.cat([draft.final[ends], draft.start[begins]])
    silent = np.full_like(src, EPSILON)
    return draft.plus(Draft(src, dst, silent, silent, weight, draft.start, draft.final))


def _finish(draft: Draft, graphs: list[Graph]) -> Graph:
    return finish(
        draft,
        all(graph._plain.output_labels is None for graph in graphs),
        common([graph.symbols for graph in graphs], "symbols", "graphs"),
        common([output_table(graph) for graph in graphs], "output symbols", "graphs"),
    )

"""A graph under construction. Its weights are tensors, so that learned ones keep gradients."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse.csgraph import breadth_first_order, connected_components

from lattice.errors import InputError
from lattice.graphs.core.arcs import EPSILON, Arcs, IntArray, join, links, running_total
from lattice.graphs.core.building import require_readable
from lattice.graphs.epsilon.folding import folded_size
from lattice.graphs.epsilon.routes import SizeCheck, most_foldable, require_foldable
from lattice.graphs.graph import Graph
from lattice.graphs.symbols import SymbolTable


class Draft(NamedTuple):
    """A arcs over S states."""

    src: IntArray  # [A]
    dst: IntArray  # [A]
    label: IntArray  # [A]
    output: IntArray  # [A]; an acceptor's are its labels
    weight: torch.Tensor  # [A]
    start: torch.Tensor  # [S]
    final: torch.Tensor  # [S]

    def indices(self) -> tuple[IntArray, IntArray, IntArray, IntArray]:
        """Return all that describes the arcs, but for their weights."""
        return self.src, self.dst, self.label, self.output

    def select(self, which: NDArray[Any]) -> "Draft":
        """Keep all states, and the arcs that the mask or index `which` picks."""
        src, dst, label, output = (field[which] for field in self.indices())
        weight = self.weight[torch.from_numpy(which)]
        return Draft(src, dst, label, output, weight, self.start, self.final)

    def plus(self, *others: "Draft") -> "Draft":
        """Keep all states, and add the arcs of `others`."""
        parts = self, *others
        src, dst, label, output = map(np.concatenate, zip(*map(Draft.indices, parts), strict=True))
        weight = torch.cat([part.weight for part in parts])
        return Draft(src, dst, label, output, weight, self.start, self.final)


def outputs(graph: Graph) -> IntArray:
    """Return what each arc writes. An acceptor writes what it reads."""
    return graph._arcs.label if graph._plain.output_labels is None else graph._plain.output_labels


def pick(graph: Graph, name: str, index: IntArray | slice = slice(None)) -> torch.Tensor:
    """Return `graph.weight`, `start` or `final` at `index`, without copying a large constant."""
    if not graph._learned:
        return torch.from_numpy(np.array(getattr(graph._arcs, name)[index]))
    learned: torch.Tensor = getattr(graph, name)
    require_readable(learned, name)
    learned = learned.cpu()
    return learned[index if isinstance(index, slice) else torch.tensor(index)]


def draft_of(graph: Graph) -> Draft:
    arcs = graph._arcs
    weight, start, final = (pick(graph, name) for name in ("weight", "start", "final"))
    return Draft(arcs.src, arcs.dst, arcs.label, outputs(graph), weight, start, final)


def possible(weight: torch.Tensor) -> IntArray:
    """Return where `weight` is not `-inf`."""
    return np.flatnonzero(weight.detach().numpy() > -np.inf)


def log_sum(group: IntArray, weight: torch.Tensor, size: int) -> torch.Tensor:
    """`log_sum_by`, with gradients."""
    real = possible(weight)
    index, weight = torch.from_numpy(group[real]), weight[real]
    top = weight.new_full((size,), -np.inf).scatter_reduce(0, index, weight.detach(), "amax")
    mass = (top == -np.inf).double().index_add(0, index, (weight - top[index]).exp())
    return top + mass.log()


def summed(draft: Draft) -> Draft:
    """Replace arcs that differ only in weight by their sum."""
    draft = draft.select(np.lexsort((draft.output, draft.label, draft.dst, draft.src)))
    is_new = np.count_nonzero(np.diff(np.stack(draft.indices()), prepend=-2), axis=0) > 0
    weight = log_sum(is_new.cumsum() - 1, draft.weight, int(is_new.sum()))
    return draft.select(is_new)._replace(weight=weight)


def trimmed(draft: Draft) -> tuple[Draft, IntArray]:
    """Return the states and arcs that lie on a possible path, and those states' old numbers."""
    size, real = len(draft.start), possible(draft.weight)
    src, dst = draft.src[real], draft.dst[real]
    is_used = _reached(src, dst, possible(draft.start), size)
    is_used &= _reached(dst, src, possible(draft.final), size)
    draft = draft.select(real[is_used[src] & is_used[dst]])
    kept, number = np.flatnonzero(is_used), np.cumsum(is_used) - 1
    draft = draft._replace(src=number[draft.src], dst=number[draft.dst])
    return draft._replace(start=draft.start[kept], final=draft.final[kept]), kept


def finish(
    draft: Draft,
    is_acceptor: bool,
    symbols: SymbolTable | None,
    output_symbols: SymbolTable | None,
    leak: Any = None,
) -> Graph:
    """Return the `Graph`. A learned one may have no epsilons, so there they are folded."""
    if any(part.requires_grad for part in (draft.weight, draft.start, draft.final)):
        draft = _without_epsilons(draft)
    return Graph(
        src=draft.src,
        dst=draft.dst,
        label=draft.label,
        weight=draft.weight,
        start=draft.start,
        final=draft.final,
        output_labels=None if is_acceptor else draft.output,
        symbols=symbols,
        output_symbols=None if is_acceptor else output_symbols,
        leak=leak,
    )


def _reached(src: IntArray, dst: IntArray, origins: IntArray, size: int) -> NDArray[np.bool_]:
    """Return [size]: whether arcs lead to a state from one of `origins`."""
    src, dst = np.append(src, np.full(len(origins), size)), np.append(dst, origins)
    is_reached = np.zeros(size + 1, bool)
    order = breadth_first_order(links(src, dst, size + 1), size, return_predecessors=False)
    is_reached[order] = True
    return is_reached[:size]


def _without_epsilons(draft: Draft) -> Draft:
    """Join each epsilon to what follows it, differentiably: a round for each in a row."""
    size, is_epsilon = len(draft.start), draft.label == EPSILON
    if not is_epsilon.any():
        return draft
    runs = epsilons = draft.select(is_epsilon)
    parts = connected_components(links(runs.src, runs.dst, size), connection="strong")[0]
    if parts < size or (runs.src == runs.dst).any() or (runs.output != EPSILON).any():
        raise InputError(
            "the result would have learned weights, and epsilon arcs that form a cycle or carry "
            "output labels: detach the weights, or remove those arcs first"
        )
    if len(epsilons.src) * len(draft.src) > most_foldable():
        require_foldable(_count_runs(draft))
    result = real = draft.select(~is_epsilon)
    check = running_total(require_foldable)
    while len(runs.src):
        states = np.append(np.arange(size), runs.src)
        final = torch.cat([result.final, runs.weight + draft.final[runs.dst]])
        result = result.plus(_followed(runs, real, check))
        result = result._replace(final=log_sum(states, final, size))
        runs = summed(_followed(runs, epsilons, check))  # Else they could grow exponentially.
    return result


def _count_runs(draft: Draft) -> int:
    """Return about how many arcs and longer runs `_without_epsilons` would make, in all rounds.

    Each run is joined to every arc after it, so here each epsilon also counts as an arc that steps.
    """
    epsilon, nowhere = np.flatnonzero(draft.label == EPSILON), np.full(len(draft.start), -np.inf)
    src, dst = np.append(draft.src, draft.src[epsilon]), np.append(draft.dst, draft.dst[epsilon])
    label = np.append(draft.label, np.zeros_like(epsilon))
    return folded_size(Arcs(src, dst, label, np.zeros(len(src)), nowhere, nowhere))


def _followed(epsilons: Draft, arcs: Draft, check: SizeCheck) -> Draft:
    before, after = join(epsilons.dst, arcs.src, check)
    joined = arcs.select(after)
    return joined._replace(src=epsilons.src[before], weight=epsilons.weight[before] + joined.weight)

"""Graphs as transition matrices."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from scipy import sparse

from lattice._checks import instance
from lattice._tensors import near_float64
from lattice.errors import InputError, warn
from lattice.graphs.algebra.draft import draft_of, log_sum, possible
from lattice.graphs.core import values
from lattice.graphs.core.arcs import EPSILON, IntArray
from lattice.graphs.core.building import require_readable, untraced
from lattice.graphs.graph import Graph, builds_graph


@untraced
def to_matrix(graph: Graph, *, label: int | None = None, log: bool = False) -> Any:
    """Return [S, S]: the summed probability of the arcs from each state to each state.

    The result is a SciPy `csr_array`. With `log`, it is a dense tensor of weights instead, `-inf`
    where there is no arc, and differentiable. With `label`, only arcs that have it count.

    >>> to_matrix(Graph.from_arcs([(0, 1, 0), (0, 1, 1), (1, 1, 1)], final=1)).toarray()
    array([[0., 2.],
           [0., 1.]])
    """
    instance(graph, Graph, "graph")
    draft, size = draft_of(graph), graph.num_states
    if label is not None:
        draft = draft.select(draft.label == values.indices([label], "label", low=EPSILON)[0])
    elif (draft.label == EPSILON).any():
        raise InputError("graph has epsilon arcs, which take no step: use remove_epsilon first")
    if log:
        return log_sum(draft.src * size + draft.dst, draft.weight, size * size).view(size, size)
    if draft.weight.requires_grad:
        raise InputError(
            "graph has learned weights, whose gradients a SciPy matrix would lose: pass log=True "
            "for a tensor, or call to_matrix under torch.no_grad()"
        )
    draft = draft.select(possible(draft.weight))
    matrix = sparse.csr_array((draft.weight.exp().numpy(), (draft.src, draft.dst)), (size, size))
    if np.isinf(matrix.data).any():
        raise InputError(
            f"graph has a weight of {draft.weight.max():g}, too large for a probability: "
            "pass log=True"
        )
    return matrix


@builds_graph
def from_matrix(
    matrix: Any, *, start: Any = 0, final: Any = None, labels: Any = None, log: bool = False
) -> Graph:
    """Return the graph with an arc from state i to state j wherever `matrix[i, j]` allows one.

    A path takes a transition at every step, the first included. The usual HMM, whose first
    observation comes from the start state itself, is `markov_chain`. So a `start` that looks like
    an HMM's, a vector or a mapping of several states, gives a warning. `replace` gives none.

    Args:
        matrix: [S, S] probabilities: a SciPy sparse matrix, an array or a tensor. A tensor that
            requires gradients gets them.
        start: a state, a list of states, `{state: probability}`, or [S] floating-point
            probabilities. This is where a path is before its first step.
        final: the same for after its last step. By default a path may end anywhere.
        labels: [S], the label of the arcs into each state, by default its number; or [S, S].
        log: whether `matrix`, `start` and `final` hold weights instead of probabilities. Then
            `-inf`, or an entry that a sparse matrix does not store, means no arc.

    >>> from_matrix([[0.5, 0.5], [0.0, 1.0]], final=1).label
    tensor([0, 1, 1])
    """
    if sparse.issparse(matrix):
        size = _square(matrix.shape)
        stored = sparse.coo_array(matrix, copy=True)
        stored.sum_duplicates()
        place = stored.row.astype(np.int64) * size + stored.col
        entries = _tensor(stored.data, "matrix")
    else:
        entries = _tensor(matrix, "matrix")
        size = _square(entries.shape)
        place, entries = np.arange(size * size), entries.flatten()
    weight = _weights(entries, "matrix", log, place, (size, size))
    real = possible(weight)
    src, dst = np.divmod(place[real], max(size, 1))
    graph = Graph(
        src=src,
        dst=dst,
        label=dst if labels is None else _labels(labels, src, dst, size),
        weight=weight[real],
        start=_ends(start, "start", size, log),
        final=np.zeros(size) if final is None else _ends(final, "final", size, log),
    )
    if _is_distribution(start) and (labels is None or _tensor(labels, "labels").ndim == 1):
        warn(
            "from_matrix takes a transition before the first step, so the first state that scores "
            "is not drawn from `start`, as an HMM's is. For that, use `markov_chain(log_matrix, "
            "log_start)`. If this graph is what you want, leave `start` out and set it with "
            "`graph.replace(start=log_start)`"
        )
    return graph


def _is_distribution(start: Any) -> bool:
    if isinstance(start, (Mapping, set, frozenset)):
        return isinstance(start, Mapping) and len(start) > 1
    vector = _tensor(start, "start")
    return vector.is_floating_point() and vector.numel() > 0


def _square(shape: tuple[int, ...]) -> int:
    if len(shape) != 2 or shape[0] != shape[1]:
        raise InputError(f"matrix must be square, [S, S], but has shape {list(shape)}")
    return shape[0]


def _tensor(given: Any, name: str) -> torch.Tensor:
    """Return a dense tensor on the host, of the type that `given` has."""
    try:
        tensor = given if isinstance(given, torch.Tensor) else torch.from_numpy(np.array(given))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be an array of numbers or one tensor: {error}") from None
    if tensor.is_complex():
        raise InputError(f"{name} must hold real numbers, but holds {tensor.dtype}")
    require_readable(tensor, name)
    return tensor.to_dense().cpu()


def _weights(
    entries: torch.Tensor, name: str, log: bool, place: IntArray, shape: tuple[int, ...]
) -> torch.Tensor:
    """Return checked `entries` as weights. `place` tells where each is in an array of `shape`."""
    entries = near_float64(entries).double()
    is_good = (entries < np.inf) & (entries >= (-np.inf if log else 0))
    if not is_good.all():
        at = int(is_good.numpy().argmin())
        index = ", ".join(map(str, np.unravel_index(place[at], shape)))
        expected = "finite or -inf" if log else "a probability (for weights, pass log=True)"
        raise InputError(f"{name}[{index}] is {entries[at].item()}, but must be {expected}")
    if log:
        return entries
    # The logarithm never sees a 0, whose gradient would be NaN.
    return entries.masked_fill(entries == 0, 1).log().masked_fill(entries == 0, -np.inf)


def _ends(given: Any, name: str, size: int, log: bool) -> Any:
    """Return a start or final weight for each state."""
    if isinstance(given, Mapping):
        states = values.indices(list(given), f"the states of {name}", high=size - 1)
        entries = [near_float64(_tensor(entry, name)).double() for entry in given.values()]
        if any(entry.ndim for entry in entries):
            raise InputError(f"{name} must map each state to one number")
        stacked = torch.stack(entries) if entries else torch.zeros(0)
        return log_sum(states, _weights(stacked, name, log, states, (size,)), size)
    vector = _tensor(sorted(given) if isinstance(given, (set, frozenset)) else given, name)
    if not vector.is_floating_point() or vector.shape == (0,):
        return values.state_weights(vector.long(), name, size)
    if vector.shape != (size,):
        raise InputError(f"{name} has shape {list(vector.shape)}, but matrix has {size} states")
    return _weights(vector, name, log, np.arange(size), (size,))


def _labels(labels: Any, src: IntArray, dst: IntArray, size: int) -> IntArray:
    table = _tensor(labels, "labels")
    if table.shape not in ((size,), (size, size)):
        raise InputError(
            f"labels must have shape [{size}] or [{size}, {size}], but has {list(table.shape)}"
        )
    flat = values.indices(table.flatten(), "labels", low=EPSILON)
    return flat[dst if table.ndim == 1 else src * size + dst]

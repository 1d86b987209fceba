"""A batch of graphs, as users hold it."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lattice._checks import flag, instance, require_known_format
from lattice._tensors import device_for_graphs, moved
from lattice._torch import is_eager
from lattice.errors import InputError
from lattice.graphs.core.building import untraced
from lattice.graphs.expand.periodic import Period
from lattice.graphs.from_tensors import listed_batch
from lattice.graphs.graph import FORMAT_VERSION, Graph
from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.dense import Dense
from lattice.graphs.layouts.sparse import Sparse
from lattice.graphs.structure.base import Batch, Target
from lattice.graphs.structure.of_graphs import OfGraphs
from lattice.graphs.weights import FIELDS, Watch, late_watch, watch_over


class GraphBatch:
    """A graph for each sequence of a batch.

    Queries compile a list of graphs at every call, and a `GraphBatch` only once. An integer index
    gives a `Graph`; a slice, a list or a tensor gives a `GraphBatch`.

    >>> loop = Graph.from_arcs([(0, 0, 0)], final=0)
    >>> chain = Graph.from_arcs([(0, 1, 0), (1, 1, 1)], final=1)
    >>> batch = GraphBatch([loop, chain])
    >>> len(batch), batch[1]
    (2, Graph(2 states, 2 arcs))
    """

    _batch: Batch
    _size: int
    _weights: Tensor | None = None  # of a batch that tensor operations built
    _watches: Sequence[Watch] = ()  # over those
    _graphs: Sequence[Graph] | None = None  # of any other batch
    _learned: Sequence[Graph] = ()  # its distinct graphs, if any has learned weights
    _serves_all = False  # whether its one graph is for every sequence, however many there are
    _device = torch.device("cpu")

    @untraced
    def __init__(self, graphs: Iterable[Graph]) -> None:
        instance(graphs, Iterable, "graphs", "list of Graphs")
        self._graphs = tuple(graphs)
        structure, self._learned = _structure_of(self._graphs, "graphs")
        self._batch, self._size = Batch(structure.with_handle()), len(self._graphs)

    @staticmethod
    def _of(
        batch: Batch,
        weights: Tensor | None,
        size: int | None,
        watches: Iterable[Watch | None] = (),
        graphs: Sequence[Graph] | None = None,
    ) -> "GraphBatch":
        """Wrap tensors that nobody will change. Without a `size`, one graph serves any batch."""
        if weights is not None and is_eager(weights) and weights.is_inference():
            weights = torch.inference_mode(False)(weights.clone)()  # Autograd may save them later.
        new = GraphBatch.__new__(GraphBatch)
        new._batch = Batch(batch.structure, batch.labels, batch.sizes, {})
        new._weights, new._watches = weights, [each for each in watches if each is not None]
        new._size, new._serves_all, new._graphs = 1 if size is None else size, size is None, graphs
        if (tensor := batch.sizes if weights is None else weights) is not None:
            new._device = tensor.device
        return new

    @staticmethod
    def from_arcs(
        src: Any,
        dst: Any,
        label: Any,
        weight: Any = None,
        *,
        start: Any,
        final: Any,
        validate: bool = True,
    ) -> "GraphBatch":
        """Build graphs that share their N arcs and S states, but not their labels or weights.

        It takes a fixed number of tensor operations on the inputs' device, and gradients reach
        `weight`, `start` and `final`. There are no epsilons. A graph leaves an arc out by the
        weight `-inf`, whatever its label. If no argument has a batch axis, the result serves a
        batch of any size. `torch.compile` traces the call if `start` or `final` is [S] or [B, S].

        Args:
            src: [N] the state that each arc leaves. Keep it on the CPU, where it is read.
            dst: [N] the state that it enters, likewise.
            label: [N] or [B, N].
            weight: [N] or [B, N] log weights; zeros by default.
            start: [S] or [B, S] floating-point log weights. Or, as in `Graph.from_arcs`, a state,
                a list of states or `{state: weight}`. Or [B, n] integers: each graph's own states.
            final: likewise.
            validate: whether to check the states and labels, which synchronises a GPU.

        >>> labels = torch.tensor([[0, 0, 1, 1], [2, 2, 0, 0]])
        >>> src, dst = [0, 1, 1, 2], [1, 1, 2, 2]
        >>> batch = GraphBatch.from_arcs(src, dst, labels, start=0, final=[[2], [1]])
        >>> lattice.best_path(torch.zeros(2, 2, 3), batch).labels
        tensor([[0, 1],
                [2, 2]])
        """
        given = listed_batch(src, dst, label, weight, start, final, flag(validate, "validate"))
        batch, weights, size, parts = given
        return GraphBatch._of(batch, weights, size, [watch_over(weights, *parts)])

    def __len__(self) -> int:
        return self._size

    @overload
    def __getitem__(self, index: int) -> Graph: ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | Tensor) -> "GraphBatch": ...

    @untraced
    def __getitem__(self, index: Any) -> "Graph | GraphBatch":
        picked = np.arange(len(self))[index.tolist() if torch.is_tensor(index) else index]
        self._check()
        graphs = self._as_graphs(np.atleast_1d(picked).tolist())
        return graphs[0] if isinstance(picked, Integral) else GraphBatch(graphs).to(self._device)

    @untraced
    def __iter__(self) -> Iterator[Graph]:
        self._check()
        return iter(self._as_graphs(range(len(self))))

    def _check(self) -> None:
        for watch in self._watches or [*filter(None, [late_watch(self._weights)])]:
            watch.check(torch.is_grad_enabled())

    def _as_graphs(self, which: Iterable[int]) -> list[Graph]:
        if self._graphs is not None:
            return [self._graphs[at] for at in which]
        *ends, arcs, is_arc = self._batch.structure.listing(self._batch, self._weights)
        parts = [each.cpu().expand(self._size, *each.shape[1:]) for each in (*ends, is_arc, *arcs)]
        graphs = []
        for at in which:
            size, start, final, is_arc, *fields = (part[at] for part in parts)
            own = {name: each[is_arc] for name, each in zip(arcs._fields, fields, strict=True)}
            graphs.append(Graph(**own, start=start[:size], final=final[:size]))
        return graphs

    def to(self, device: torch.device | str | int) -> "GraphBatch":
        """Return the batch on `device`. Queries do not need this: it follows their scores."""
        target = self._device if device == self._device else device_for_graphs(device)
        if target == self._device:
            return self
        structure, *tensors = *self._batch[:3], self._weights
        labels, sizes, weights = (None if each is None else moved(each, target) for each in tensors)
        batch = Batch(structure, labels, sizes, {})
        return self._with(_batch=batch, _weights=weights, _device=target)

    def detach(self) -> "GraphBatch":
        """Return the batch with its weights as constants, which never go out of date."""
        if self._learned:
            batch = GraphBatch(graph.detach() for graph in self._as_graphs(range(len(self))))
            return batch.to(self._device)._with(_serves_all=self._serves_all)
        weights = None if self._weights is None else self._weights.detach()
        return self._with(_weights=weights, _watches=())

    def _with(self, **changes: Any) -> "GraphBatch":
        twin = GraphBatch.__new__(GraphBatch)
        vars(twin).update(vars(self), **changes)
        return twin

    def __repr__(self) -> str:
        graphs = "1 graph" if self._size == 1 else f"{self._size} graphs"
        if self._device.type == "meta" or any(each.is_meta for each in self._tensors()):
            return f"GraphBatch({graphs}, without values, from the meta device)"
        target = Target((Band, Dense, Sparse), Period.compiled, self._device)
        weights = None if self._weights is None else self._weights.detach()
        layout = self._batch.structure.compile(self._batch, weights, target)[0].tensors.arcs.name
        return f"GraphBatch({graphs}, {layout} layout, on {self._device})"

    def _tensors(self) -> list[Tensor]:
        return [part.values for graph in self._learned for part in graph._weight_parts()]

    def __deepcopy__(self, memo: dict[int, Any]) -> "GraphBatch":
        if not (self._learned or self._watches):
            return self
        twin = GraphBatch.__new__(GraphBatch)
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "graphs": self._as_graphs(range(len(self))),
            "serves_all": self._serves_all,
            "watches": [watch.stored() for watch in self._watches],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(state, "batch", FORMAT_VERSION)
        GraphBatch.__init__(self, state["graphs"])
        self._serves_all = state.get("serves_all", False)
        like = torch.zeros(
            sum(map(torch.numel, self._tensors())), requires_grad=bool(self._learned)
        )
        self._watches = [Watch.restored(like, *each) for each in state.get("watches", ())]


Graphs = Graph | GraphBatch | Sequence[Graph]
"""One graph for the whole batch, or one for each sequence."""


def read_graphs(graphs: Graphs, name: str, size: int) -> tuple[Batch, Tensor | None, list[Watch]]:
    """Check that `graphs` suit a batch of `size`, and return them with their weights.

    In a trace, the watches over those come too, as only the running program can check them.
    """
    watches: Sequence[Watch] = ()
    if isinstance(graphs, GraphBatch):
        batch, weights = graphs._batch, graphs._weights
        learned, watches = graphs._learned, graphs._watches
        count = size if graphs._serves_all else graphs._size
    elif isinstance(graphs, (Graph, list, tuple)):
        listed, count = ([graphs], size) if isinstance(graphs, Graph) else (graphs, len(graphs))
        structure, learned = _structure_of(listed, name)
        batch, weights = Batch(structure), None
    else:
        raise InputError(
            f"{name} must be a Graph, a list of Graphs or a GraphBatch, "
            f"but is {type(graphs).__name__}"
        )
    if count != size:
        raise InputError(f"{name} has {count} graphs, but the batch has {size} sequences")
    if learned:
        weights = _learned_weights(learned)
    if torch.compiler.is_compiling():
        found = [part.watch for graph in learned for part in graph._weight_parts()]
        return batch, weights, [*watches, *[each for each in found if each is not None]]
    if weights is not None and isinstance(graphs, GraphBatch):
        graphs._check()
    return batch, weights, []


def _structure_of(graphs: Sequence[Graph], name: str) -> tuple[OfGraphs, Sequence[Graph]]:
    """Return the structure, and its graphs if any is learned. A repeated one is taken once."""
    is_one, is_learned = not torch.compiler.is_compiling(), False
    for at, graph in enumerate(graphs):
        if not isinstance(graph, Graph):
            instance(graph, Graph, f"{name}[{at}]")
        is_one, is_learned = is_one and graph is graphs[0], is_learned or bool(graph._learned)
    graphs = graphs[:1] if is_one else graphs
    plain = [graph._plain for graph in graphs]
    if not is_learned:
        return OfGraphs(plain), ()
    bits = [[2**at for at, field in enumerate(FIELDS) if field in each._learned] for each in graphs]
    return OfGraphs(plain, tuple([sum(each) for each in bits])), graphs


def _learned_weights(graphs: Sequence[Graph]) -> Tensor:
    """Return [G, L] float64: each graph's learned vectors, and then padding."""
    by_graph = [
        [each._learned[name].read() for name in FIELDS if name in each._learned] for each in graphs
    ]
    nothing = next(part for own in by_graph for part in own).new_zeros(0)
    joined = [
        torch.cat([nothing, *[moved(part, nothing.device) for part in own]]) for own in by_graph
    ]
    longest = max([1] + [own.shape[0] for own in joined])
    return torch.stack([pad(own, (0, longest - own.shape[0])) for own in joined])

"""A compiled batch of graphs: the only form that kernels see."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, overload

import numpy as np
import torch

from lattice.errors import InputError
from lattice.graphs.arcs import Integers
from lattice.graphs.band import Band
from lattice.graphs.compiler import Compiled, analysis, compile_graphs, distinct_labels
from lattice.graphs.constants import moved
from lattice.graphs.graph import FORMAT_VERSION, Graph, check_version, require_graph
from lattice.graphs.handles import new_handle
from lattice.graphs.memo import Remembers, Result
from lattice.graphs.sparse import stack
from lattice.graphs.stand_ins import numbered
from lattice.graphs.transforms import requires_grad


class GraphBatch(Remembers):
    """A graph for each sequence of a batch, compiled for the kernels.

    Queries compile a list of graphs by themselves; build a `GraphBatch` to do that once for many
    calls. An integer index gives a `Graph`; a slice, a list or a tensor gives a `GraphBatch`.

    >>> loop = Graph.from_arcs([(0, 0, 0)], final=0)
    >>> chain = Graph.from_arcs([(0, 1, 0), (1, 1, 1)], final=1)
    >>> batch = GraphBatch([loop, chain])
    >>> len(batch), batch[1]
    (2, Graph(2 states, 2 arcs))
    """

    _numbered: "GraphBatch | None" = None
    """If weights are learned: the structure, whose weights are only numbers. See `weighing.py`."""

    def __init__(self, graphs: Iterable[Graph]) -> None:
        if not isinstance(graphs, Iterable):
            raise InputError(f"graphs must be a list of Graphs, but is {type(graphs).__name__}")
        listed = tuple(graphs)
        for at, graph in enumerate(listed):
            require_graph(graph, f"graphs[{at}]")
        if any(graph._is_learned for graph in listed):
            structures = [numbered(graph) for graph in listed]
            self._numbered = batch_of(structures[:1] if _are_one(listed) else structures)
            self._fill(len(listed), self._numbered._compiled, listed)
        elif len(listed) > 1 and _are_one(listed):
            single = batch_of_one(listed[0])
            self._fill(len(listed), single._compiled, listed)
            self._memo = single._memo
        else:
            self._fill(len(listed), compile_graphs(listed), listed)

    def _fill(self, size: int, compiled: Compiled, graphs: tuple[Graph, ...] | None) -> None:
        self._size = size
        self._compiled = compiled
        self._graphs = graphs
        self._is_one_graph = graphs is not None and _are_one(graphs)
        self._num_states = compiled.start.shape[1]
        if graphs is not None:
            self._num_states = max((graph.num_states for graph in graphs), default=0)
        self._memo = {}
        self._handle = None if graphs is None else new_handle(self)

    def __len__(self) -> int:
        return self._size

    @overload
    def __getitem__(self, index: int) -> Graph: ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | torch.Tensor) -> "GraphBatch": ...

    def __getitem__(self, index: Any) -> "Graph | GraphBatch":
        picked = np.arange(self._size)[index.tolist() if torch.is_tensor(index) else index]
        if isinstance(picked, Integral):
            return self._as_graphs()[picked]
        return GraphBatch(self._as_graphs()[at] for at in picked).to(self._device)

    def __iter__(self) -> Iterator[Graph]:
        return iter(self._as_graphs())

    def to(self, device: torch.device | str | int) -> "GraphBatch":
        """Return the batch on `device`. The copy is remembered."""
        target = device if device == self._device else torch.empty(0, device=device).device
        if target == self._device:
            return self
        # Batches of one shared graph share their memo, whatever their size.
        compiled, memo = self._remember(
            target, lambda: (self._compiled.to(target), dict[Hashable, Any]())
        )
        batch = from_compiled(self._size, compiled, self._graphs)
        batch._memo, batch._numbered = memo, self._numbered
        return batch

    def __repr__(self) -> str:
        return f"GraphBatch({self._size} graphs, {self._layout} layout, on {self._device})"

    def __getstate__(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "graphs": list(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state["version"])
        GraphBatch.__init__(self, state["graphs"])

    @property
    def _device(self) -> torch.device:
        return self._compiled.start.device

    @property
    def _layout(self) -> str:
        if isinstance(self._compiled.arcs, Band):
            return "band"
        return "shared" if len(self._compiled.start) == 1 else "sparse"

    def _remember(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """What is made from a learned band belongs to one call's record for autograd."""
        _, start, final, arcs = self._compiled
        if isinstance(arcs, Band) and any(map(requires_grad, (start, final, arcs.weight))):
            return compute()
        return super()._remember(key, compute)

    def _arc_list(self) -> tuple[torch.Tensor, ...]:
        """Return src, dst, label and weight, each [G, A]. Padding is (0, 0, -1, -inf)."""
        src, dst, label, weight = self._compiled.arcs.arc_list()
        size = self._compiled.num_states[:, None].clamp(max=self._compiled.start.shape[1])
        real = (weight != -np.inf) & (src >= 0) & (src < size) & (dst >= 0) & (dst < size)
        paddings = (src, 0), (dst, 0), (label, -1), (weight, -np.inf)
        return tuple(torch.where(real, part, padding) for part, padding in paddings)

    def _as_graphs(self) -> tuple[Graph, ...]:
        return self._graphs if self._graphs is not None else self._remember("graphs", self._decode)

    def _decode(self) -> tuple[Graph, ...]:
        parts = *self._compiled[:3], *self._arc_list()
        rows = zip(*(part.cpu().expand(self._size, *part.shape[1:]) for part in parts), strict=True)
        graphs = []
        for size, start, final, src, dst, label, weight in rows:
            real = weight > -np.inf
            arcs = {"src": src, "dst": dst, "label": label, "weight": weight}
            arcs = {name: part[real] for name, part in arcs.items()}
            graphs.append(Graph(**arcs, start=start[:size], final=final[:size]))
        return tuple(graphs)

    def _distinct_graphs(self) -> tuple[Graph, ...]:
        return self._as_graphs()[:1] if self._is_one_graph else self._as_graphs()

    def _mapped(self, stand_in: Callable[[Graph], Graph]) -> "GraphBatch":
        """Return the batch with `stand_in` for each graph that has epsilons."""
        graphs = self._graphs
        if graphs is None or not any(graph._has_epsilons for graph in graphs):
            return self
        # Batches of one shared graph share their memo, whatever their size.
        return self._remember((stand_in, len(graphs)), lambda: GraphBatch(map(stand_in, graphs)))

    def _leak(self) -> torch.Tensor:
        """Return [G, S]: the probabilities that `Leaky` leaks into."""

        def compute() -> torch.Tensor:
            leak = stack([graph._leak_array() for graph in self._distinct_graphs()], 0.0)
            spare = self._compiled.start.shape[1] - leak.shape[1]
            return moved(torch.nn.functional.pad(leak, (0, spare)), self._device)

        return self._remember("leak", compute)

    def _labels(self) -> list[Integers]:
        """Return each distinct graph's sorted labels, on the host."""
        graphs = self._distinct_graphs()
        if any(graph._is_learned for graph in graphs):
            graphs = tuple(map(numbered, graphs))
        return [analysis(graph, distinct_labels) for graph in graphs]

    def _most_labels(self) -> int:
        """Return a bound on the distinct labels of any one graph, without reading a tensor."""
        arcs = self._compiled.arcs
        if self._graphs is None and isinstance(arcs, Band):
            return arcs.label.shape[1] * arcs.label.shape[2]
        return self._remember("most labels", lambda: max([1, *map(len, self._labels())]))


torch.serialization.add_safe_globals([Graph, GraphBatch])


def from_compiled(
    size: int, compiled: Compiled, graphs: tuple[Graph, ...] | None = None
) -> GraphBatch:
    """Wrap tensors that are already laid out."""
    batch = GraphBatch.__new__(GraphBatch)
    batch._fill(size, compiled, graphs)
    return batch


def batch_of_one(graph: Graph) -> GraphBatch:
    """Return `graph` compiled, once, to serve a batch of any size."""
    return graph._remember("batch", lambda: GraphBatch([graph]))


def batch_of(graphs: Sequence[Graph]) -> GraphBatch:
    """Return `graphs` compiled. A single one serves a batch of any size."""
    return batch_of_one(graphs[0]) if len(graphs) == 1 else GraphBatch(graphs)


def _are_one(graphs: Sequence[Graph]) -> bool:
    return len(graphs) > 0 and all(graph is graphs[0] for graph in graphs)

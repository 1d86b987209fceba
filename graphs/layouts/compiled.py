"""The record of a compiled batch of graphs: the only form that the engine and the kernels see."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from lattice._tensors import for_stream, moved
from lattice._torch import any_requires_grad
from lattice.graphs.core.arcs import ArcList
from lattice.graphs.core.handles import new_handle
from lattice.graphs.core.stand_ins import (
    for_entropy,
    for_selection,
    has_hubs,
    num_own_arcs,
    num_own_states,
    numbered,
    with_tape,
    without_hubs,
)
from lattice.graphs.graph import Graph
from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.compiler import GraphTensors, analysis, compile_graphs, distinct_labels
from lattice.graphs.layouts.dense import Dense
from lattice.graphs.layouts.listed import Listed
from lattice.graphs.layouts.placement import Placement
from lattice.graphs.layouts.sparse import Sparse, stack
from lattice.semirings import Selective, Semiring

Result = TypeVar("Result")


class CompiledBatch:
    """The tensors of B graphs, and what is derived from them. A `GraphBatch` wraps one.

    Attributes:
        size: B.
        tensors: the graphs' states and arcs. If they hold one graph, it serves every sequence.
        graphs: the B graphs, or None for a batch that tensor operations built.
        structure: if `graphs` have learned weights, the same batch with each arc's index as its
            weight. `tensors` are then that batch's, until a `WeightTable` fills them in.
        most_states: the states of the largest graph, without the hubs that folding may add.
        most_arcs: likewise its arcs, as the user gave them; without `graphs`, the slots.
    """

    def __init__(
        self,
        size: int,
        tensors: GraphTensors,
        graphs: tuple[Graph, ...] | None = None,
        structure: "CompiledBatch | None" = None,
        memo: dict[Hashable, Any] | None = None,
        arcs_memo: dict[Hashable, Any] | None = None,
        most_labels: int | None = None,
    ) -> None:
        self.size, self.tensors, self.graphs, self.structure = size, tensors, graphs, structure
        self.most_states, self.most_arcs = tensors.start.shape[1], tensors.arcs.num_slots
        if graphs is not None:
            self.most_states = max(map(num_own_states, graphs), default=0)
            self.most_arcs = max(map(num_own_arcs, graphs), default=0)
        self._most_labels = most_labels
        self._handle: torch.Tensor | None = None
        self._is_one_graph = graphs is not None and _are_one(graphs)
        self._memo = {} if memo is None else memo
        self._arcs_memo = self._memo if arcs_memo is None else arcs_memo

    @property
    def device(self) -> torch.device:
        return self.tensors.start.device

    @property
    def layout(self) -> str:
        """One of "band", "dense", "sparse" and "shared": the sparse layout of a single graph."""
        if isinstance(self.tensors.arcs, Listed):
            return self.laid_out().layout
        if isinstance(self.tensors.arcs, Dense):
            return "dense"
        if isinstance(self.tensors.arcs, Band):
            return "band"
        return "shared" if len(self.tensors.start) == 1 else "sparse"

    def handle(self) -> torch.Tensor:
        """Return the tensor that stands for this batch in a traced program."""
        if self._handle is None:
            self._handle = new_handle(self)
        return self._handle

    def repeated(self, copies: int) -> "CompiledBatch":
        """Return a batch that has all of `graphs`, `copies` times over."""
        graphs = self.graphs
        if copies == 1 or self._is_one_graph or graphs is None:
            return self
        return compile_batch(graphs * copies)

    def remember(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Return `compute()`, called once for each `key`.

        Batches of one shared graph share this cache, whatever their size. A band that requires
        gradients caches nothing, as autograd frees a result's history after one backward pass.
        """
        return self._cached(self._memo, key, compute)

    def remember_for_arcs(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """As `remember`, for what depends on the arcs and their weights alone, such as a plan.

        Graphs that differ only in their start, final or leak share this cache.
        """
        return self._cached(self._arcs_memo, key, compute)

    def _cached(
        self, memo: dict[Hashable, Any], key: Hashable, compute: Callable[[], Result]
    ) -> Result:
        if key not in memo:
            _, start, final, arcs = self.tensors
            if not isinstance(arcs, Sparse) and any_requires_grad(start, final, arcs.weight):
                return compute()
            memo[key] = compute()
        result: Result = memo[key]
        return result

    def to(self, device: torch.device) -> "CompiledBatch":
        """Return the batch on `device`. The copy is cached."""
        if device == self.device:
            return self
        move, empty = functools.partial(moved, device=device), dict[Hashable, Any]
        num_states, start, final, own = self.tensors
        arcs, arcs_memo = for_stream(
            self.remember_for_arcs(("arcs", device), dict), device, lambda: (own.map(move), empty())
        )
        tensors, memo = for_stream(
            self.remember(device, dict),
            device,
            lambda: (GraphTensors(move(num_states), move(start), move(final), arcs), empty()),
        )
        return CompiledBatch(self.size, tensors, self.graphs, self.structure, memo, arcs_memo)

    def laid_out(self) -> "CompiledBatch":
        """Return `Listed` arcs in a layout, without gradients, and any other batch as it is."""
        num_states, start, final, arcs = self.tensors
        if not isinstance(arcs, Listed):
            return self

        def compute() -> CompiledBatch:
            *ends, weight = (part.detach().double() for part in (start, final, arcs.weight))
            layout = Placement(arcs, start.shape[1]).laid_out(weight)
            tensors = GraphTensors(num_states, ends[0], ends[1], layout)
            return CompiledBatch(self.size, tensors, most_labels=self.most_labels())

        return for_stream(self.remember(Listed, dict), self.device, compute)

    def as_sparse(self, *, by_arc: bool = False) -> "CompiledBatch":
        """Return a dense batch in the sparse layout, and any other as it is."""
        num_states, start, final, dense = self.tensors
        if not isinstance(dense, Dense):
            return self
        arcs, arcs_memo = for_stream(
            self.remember_for_arcs(("as sparse", by_arc), dict),
            self.device,
            lambda: (dense.as_sparse(), dict[Hashable, Any]()),
        )
        num_states = torch.full_like(num_states, start.shape[1])
        tensors = GraphTensors(num_states, start, final, arcs.by_arc() if by_arc else arcs)
        memo = self.remember(("as sparse memo", by_arc), dict[Hashable, Any])
        if "leak" in self._memo:
            memo["leak"] = self._memo["leak"]
        labels = self.most_labels()
        return CompiledBatch(self.size, tensors, self.graphs, None, memo, arcs_memo, labels)

    def arc_list(self) -> ArcList:
        """Return every slot's arc. An empty slot holds (0, 0, -1, -inf)."""
        src, dst, label, weight = self.tensors.arcs.arc_list()
        size = self.tensors.num_states[:, None].clamp(max=self.tensors.start.shape[1])
        real = (weight != -math.inf) & (src >= 0) & (src < size) & (dst >= 0) & (dst < size)
        paddings = (src, 0), (dst, 0), (label, -1), (weight, -math.inf)
        return ArcList(*(torch.where(real, part, padding) for part, padding in paddings))

    def leak(self) -> torch.Tensor:
        """Return [G, S]: the probabilities that `Leaky` leaks into."""

        def compute() -> torch.Tensor:
            leak = stack([graph._leak_array() for graph in self.distinct_graphs()], 0.0)
            spare = self.tensors.start.shape[1] - leak.shape[1]
            return moved(torch.nn.functional.pad(leak, (0, spare)), self.device)

        given: torch.Tensor | None = self._memo.get("leak")
        if given is not None:  # A `WeightTable` has worked it out.
            return given
        return for_stream(self.remember(("leak", self.device), dict), self.device, compute)

    def most_labels(self) -> int:
        """Return a bound on the distinct labels of any one graph, without reading a tensor."""
        arcs = self.tensors.arcs
        if self.graphs is None and isinstance(arcs, Dense):
            return arcs.label.shape[1]
        if self._most_labels is not None:
            return self._most_labels
        if isinstance(arcs, Listed):
            return max(arcs.num_slots, 1)
        if self.graphs is None and isinstance(arcs, Band):
            return arcs.label.shape[1] * arcs.label.shape[2]
        return self.remember_for_arcs("most labels", lambda: max([1, *map(len, self._labels())]))

    def largest_labels(self) -> torch.Tensor:
        """Return [G]: each graph's largest label, or -1. It is on the CPU if `graphs` are known."""
        if self.graphs is None:
            arcs = self.tensors.arcs
            label = (arcs if isinstance(arcs, Dense) else self.arc_list()).label
            return label.amax(1) if label.shape[1] else label.new_full((len(label),), -1)
        largest = self.remember_for_arcs(
            "largest labels", lambda: [int(own[-1]) if len(own) else -1 for own in self._labels()]
        )
        return torch.from_numpy(np.array(largest, np.int64))

    def as_graphs(self) -> tuple[Graph, ...]:
        """Return the B graphs. Those of a band built from tensors are read back from it."""
        return self.graphs if self.graphs is not None else self.remember("graphs", self._decode)

    def distinct_graphs(self) -> tuple[Graph, ...]:
        """Return the G graphs that `tensors` hold."""
        return self.as_graphs()[:1] if self._is_one_graph else self.as_graphs()

    def for_semiring(self, semiring: Semiring) -> "CompiledBatch":
        """Return the batch with its epsilons folded by `semiring`. `Log`'s way is the default."""
        if isinstance(semiring, Selective):
            return self._folded(semiring, lambda graph: for_selection(graph, semiring))
        return self.without_hubs(semiring) if semiring.leak else self

    def without_hubs(self, semiring: Semiring) -> "CompiledBatch":
        """Return a result of `for_semiring` on the graphs' own states; itself, if it is on them."""
        graphs = self.graphs
        if graphs is None or not any(map(has_hubs, self.distinct_graphs())):
            return self
        return self.remember(
            (without_hubs, len(graphs)),
            lambda: compile_batch([without_hubs(graph, semiring) for graph in graphs]),
        )

    def for_entropy(self) -> "CompiledBatch":
        """Return the batch whose weights are the direction of its entropy: see `for_entropy`."""
        return self._folded("entropy", for_entropy)

    def with_tapes(self, semiring: Semiring) -> "CompiledBatch":
        """As `for_semiring` in `Log` or `Leaky`, with a `TapedGraph` for each that has epsilons."""
        hubs = semiring.leak == 0
        return self._folded((with_tape, hubs), functools.partial(with_tape, hubs=hubs))

    def _folded(self, key: Hashable, stand_in: Callable[[Graph], Graph]) -> "CompiledBatch":
        graphs = self.graphs
        if graphs is None or not any(graph._has_epsilons for graph in graphs):
            return self
        return self.remember((key, len(graphs)), lambda: compile_batch([*map(stand_in, graphs)]))

    def _labels(self) -> list[Any]:
        """Return each distinct graph's sorted labels, on the host."""
        graphs = self.distinct_graphs()
        if any(graph._is_learned for graph in graphs):
            graphs = tuple(map(numbered, graphs))
        return [analysis(graph, distinct_labels) for graph in graphs]

    def _decode(self) -> tuple[Graph, ...]:
        # Every slot of a matrix or a list stays an arc: forbidding one must not renumber the rest.
        keeps_all = isinstance(self.tensors.arcs, (Dense, Listed))
        listed = (self.tensors.arcs if keeps_all else self).arc_list()
        parts = self.tensors.num_states, self.tensors.start, self.tensors.final, *listed
        by_graph = (part.cpu().expand(self.size, *part.shape[1:]) for part in parts)
        graphs = []
        for size, start, final, src, dst, label, weight in zip(*by_graph, strict=True):
            real = (weight > -math.inf) | keeps_all
            arcs = {"src": src, "dst": dst, "label": label, "weight": weight}
            arcs = {name: part[real] for name, part in arcs.items()}
            graphs.append(Graph(**arcs, start=start[:size], final=final[:size]))
        return tuple(graphs)


def compile_batch(graphs: Sequence[Graph]) -> CompiledBatch:
    """Compile a graph for each sequence. One graph, repeated, is compiled once for good."""
    graphs, size = tuple(graphs), len(graphs)
    if any(graph._is_learned for graph in graphs):
        structure = compile_structure(graphs[:1] if _are_one(graphs) else graphs)
        return CompiledBatch(size, structure.tensors, graphs, structure)
    if size > 1 and _are_one(graphs):
        single = compile_shared(graphs[0])
        return CompiledBatch(size, single.tensors, graphs, None, single._memo, single._arcs_memo)
    return CompiledBatch(size, compile_graphs(graphs), graphs)


def compile_structure(graphs: Sequence[Graph]) -> CompiledBatch:
    """Return `CompiledBatch.structure` for the distinct `graphs` of a batch."""
    indexed = [numbered(graph) for graph in graphs]
    return compile_shared(indexed[0]) if len(indexed) == 1 else compile_batch(indexed)


def compile_shared(graph: Graph) -> CompiledBatch:
    """Return `graph` compiled to serve a batch of any size. The graph caches it."""
    # The cache does not hold the graph itself: in a cycle, both would outlive their last use.
    if "batch" not in graph._memo:
        graph._memo["batch"] = _compile_alone(graph)
    kept: CompiledBatch = graph._memo["batch"]
    return CompiledBatch(1, kept.tensors, (graph,), kept.structure, kept._memo, kept._arcs_memo)


def _compile_alone(graph: Graph) -> CompiledBatch:
    """Compile `graph`, reusing what was compiled for those that it came from by `replace`."""
    if graph._has_epsilons:
        return CompiledBatch(1, compile_graphs([graph]))
    if graph._is_learned:
        structure = compile_shared(numbered(graph))
        arcs_memo = graph._of_arcs.setdefault("learned", {})
        return CompiledBatch(1, structure.tensors, structure=structure, arcs_memo=arcs_memo)
    if "tensors" not in graph._of_arcs:
        graph._of_arcs["tensors"] = _laid_out(graph), {}
    tensors, arcs_memo = graph._of_arcs["tensors"]
    start, final = (stack([each], -math.inf) for each in (graph._given.start, graph._given.final))
    return CompiledBatch(1, tensors._replace(start=start, final=final), arcs_memo=arcs_memo)


def _laid_out(graph: Graph) -> GraphTensors:
    """Return the tensors of a graph without epsilons or learned weights.

    If its structure was compiled before with other weights, the new ones are gathered into that.
    """
    is_first = "is compiled" not in graph._of_structure
    graph._of_structure["is compiled"] = True
    weight = graph._given.weight
    if is_first or (weight == -math.inf).any():  # An impossible arc has no slot.
        return compile_graphs([graph])
    tensors = compile_shared(numbered(graph)).tensors
    table = torch.from_numpy(np.append(weight, -math.inf))
    return tensors._replace(arcs=tensors.arcs.reweighted(lambda at: table[at.clamp(min=-1).long()]))


def _are_one(graphs: Sequence[Graph]) -> bool:
    return len(graphs) > 0 and all(graph is graphs[0] for graph in graphs)

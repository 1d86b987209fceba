"""A batch of graphs, as users hold it."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, cast, overload

import numpy as np
import torch

from lattice._checks import flag
from lattice.errors import InputError
from lattice.graphs.core.building import NoValuesError, Unbuilt, untraced
from lattice.graphs.from_tensors import listed_batch
from lattice.graphs.graph import FORMAT_VERSION, Graph, check_version, require_graph
from lattice.graphs.layouts.afresh import Afresh
from lattice.graphs.layouts.compiled import CompiledBatch, compile_batch


class GraphBatch:
    """A graph for each sequence of a batch, compiled for the kernels.

    Queries compile a list of graphs by themselves; build a `GraphBatch` to do that once for many
    calls. An integer index gives a `Graph`; a slice, a list or a tensor gives a `GraphBatch`.

    >>> loop = Graph.from_arcs([(0, 0, 0)], final=0)
    >>> chain = Graph.from_arcs([(0, 1, 0), (1, 1, 1)], final=1)
    >>> batch = GraphBatch([loop, chain])
    >>> len(batch), batch[1]
    (2, Graph(2 states, 2 arcs))
    """

    _source: CompiledBatch | Afresh
    _serves_all = False
    """Whether its one graph is for every sequence, however many there are."""

    @untraced
    def __init__(self, graphs: Iterable[Graph]) -> None:
        if not isinstance(graphs, Iterable):
            raise InputError(f"graphs must be a list of Graphs, but is {type(graphs).__name__}")
        listed = tuple(graphs)
        for at, graph in enumerate(listed):
            require_graph(graph, f"graphs[{at}]")
        try:
            self._source = compile_batch(listed)
        except NoValuesError as error:
            self._source = cast(CompiledBatch, Unbuilt(error))
        else:
            self._source.handle()  # It cannot be made while `torch.compile` traces.

    @property
    def _compiled(self) -> CompiledBatch:
        source = self._source
        return source.compiled() if isinstance(source, Afresh) else source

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

        >>> import lattice
        >>> labels = torch.tensor([[0, 0, 1, 1], [2, 2, 0, 0]])
        >>> src, dst = [0, 1, 1, 2], [1, 1, 2, 2]
        >>> batch = GraphBatch.from_arcs(src, dst, labels, start=0, final=[[2], [1]])
        >>> lattice.best_path(torch.zeros(2, 2, 3), batch).labels
        tensor([[0, 1],
                [2, 2]])
        """
        validate = flag(validate, "validate")
        source, is_one = listed_batch(src, dst, label, weight, start, final, validate)
        return as_graph_batch(source, serves_all=is_one)

    def __len__(self) -> int:
        return self._source.size

    @overload
    def __getitem__(self, index: int) -> Graph: ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | torch.Tensor) -> "GraphBatch": ...

    @untraced
    def __getitem__(self, index: Any) -> "Graph | GraphBatch":
        picked = np.arange(len(self))[index.tolist() if torch.is_tensor(index) else index]
        graphs = self._compiled.as_graphs()
        if isinstance(picked, Integral):
            return graphs[picked]
        return GraphBatch(graphs[at] for at in picked).to(self._compiled.device)

    @untraced
    def __iter__(self) -> Iterator[Graph]:
        return iter(self._compiled.as_graphs())

    def to(self, device: torch.device | str | int) -> "GraphBatch":
        """Return the batch on `device`. The copy is cached."""
        own = self._compiled.device
        target = own if device == own else torch.empty(0, device=device).device
        if target == own:
            return self
        if isinstance(self._source, Afresh):
            return as_graph_batch(self._source._replace(device=target), serves_all=self._serves_all)
        batch = as_graph_batch(self._compiled.to(target), serves_all=self._serves_all)
        if batch._compiled.graphs is not None:
            batch._compiled.handle()
        return batch

    def __repr__(self) -> str:
        compiled = self._compiled
        if isinstance(compiled, Unbuilt):
            return "GraphBatch(without values, from the meta device)"
        graphs = "1 graph" if compiled.size == 1 else f"{compiled.size} graphs"
        return f"GraphBatch({graphs}, {compiled.layout} layout, on {compiled.device})"

    def _learned_tensors(self) -> list[torch.Tensor]:
        if isinstance(self._source, Afresh):
            return self._source.learned_tensors()
        graphs = None if isinstance(self._source, Unbuilt) else self._source.graphs
        return [each for graph in graphs or () for each in graph._learned_tensors()]

    def __deepcopy__(self, memo: dict[int, Any]) -> "GraphBatch":
        if isinstance(self._source, Afresh):
            return as_graph_batch(copy.deepcopy(self._source, memo), serves_all=self._serves_all)
        twin = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "graphs": list(self), "serves_all": self._serves_all}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state["version"])
        GraphBatch.__init__(self, state["graphs"])
        self._serves_all = state.get("serves_all", False)


torch.serialization.add_safe_globals([Graph, GraphBatch])


def as_graph_batch(source: CompiledBatch | Afresh, *, serves_all: bool = False) -> GraphBatch:
    """Wrap graphs that are already compiled. With `serves_all`, that is one for any batch."""
    batch = GraphBatch.__new__(GraphBatch)
    batch._source, batch._serves_all = source, serves_all
    return batch


def serves_all(batch: object) -> bool:
    """Return whether this is a `GraphBatch` whose one graph serves a batch of any size."""
    return isinstance(batch, GraphBatch) and batch._serves_all


def compiled_of(batch: GraphBatch) -> CompiledBatch:
    """Return the record that the engine and the kernels read."""
    return batch._compiled

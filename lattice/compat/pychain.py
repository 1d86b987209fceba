"""The interface of pychain: `from lattice.compat import pychain`."""

import os
from collections.abc import Sequence

import torch

from lattice._checks import Integers, flag, instance, integers, number, one_of, scores_tensor
from lattice._tensors import widened
from lattice.errors import InputError
from lattice.graphs import for_chunks, read_fst
from lattice.graphs.batch import GraphBatch
from lattice.graphs.graph import Graph
from lattice.losses.lfmmi import mmi_loss
from lattice.losses.lfmmi_guards import clamp_finite
from lattice.queries import total_score
from lattice.semirings import Leaky

__all__ = ["ChainFunction", "ChainGraph", "ChainGraphBatch", "ChainLoss"]

_DEFAULT_LEAK = 1e-5


class ChainGraph:
    """A graph, and how to sum over it: in `Log` if `log_domain`, else in `Leaky`.

    `fst` is a `Graph` or an OpenFst file's path. With `initial_mode="leaky"` paths start according
    to the leak distribution, and with `final_mode="ones"` they may end in any state.

    >>> ChainGraph(Graph.from_arcs([(0, 1, 0), (1, 1, 1)], final=1), "leaky", "ones").num_states
    2
    """

    def __init__(
        self,
        fst: Graph | str | os.PathLike[str],
        initial_mode: str = "fst",
        final_mode: str = "fst",
        log_domain: bool = False,
    ) -> None:
        if not isinstance(fst, (Graph, str, os.PathLike)):
            raise InputError(f"fst must be a Graph or a file's path, but is {type(fst).__name__}")
        graph = fst if isinstance(fst, Graph) else read_fst(fst)
        starts_anywhere = one_of(initial_mode, "initial_mode", ("fst", "leaky")) == "leaky"
        ends_anywhere = one_of(final_mode, "final_mode", ("fst", "ones")) == "ones"
        if ends_anywhere:
            chunks = for_chunks(graph)
            graph = chunks if starts_anywhere else chunks.replace(start=graph.start)
        elif starts_anywhere:
            graph = graph.replace(start=graph.leak.log(), leak=graph.leak)
        self._graph = graph
        self.log_domain = flag(log_domain, "log_domain")
        self.num_states = graph.num_states
        self.num_transitions = graph.num_arcs


class ChainGraphBatch:
    """One `ChainGraph` for `batch_size` sequences, or a list with one for each.

    Nothing is padded, so `max_num_transitions` and `max_num_states` are not needed.

    >>> ChainGraphBatch(ChainGraph(Graph.from_arcs([(0, 0, 0)], final=0)), 4).batch_size
    4
    """

    def __init__(
        self,
        graphs: ChainGraph | Sequence[ChainGraph],
        batch_size: int | None = None,
        max_num_transitions: int | None = None,
        max_num_states: int | None = None,
    ) -> None:
        if isinstance(graphs, ChainGraph):
            if not isinstance(batch_size, int) or batch_size < 0:
                raise InputError(f"batch_size is {batch_size!r}, but one graph needs a batch size")
            listed, self.log_domain = [graphs] * batch_size, graphs.log_domain
        elif isinstance(graphs, Sequence) and all(isinstance(g, ChainGraph) for g in graphs):
            listed, self.log_domain = list(graphs), all(graph.log_domain for graph in graphs)
        else:
            raise InputError(f"graphs must be a ChainGraph or a list of them, but is {graphs!r}")
        if any(graph.log_domain != self.log_domain for graph in listed):
            raise InputError("graphs must agree on log_domain, but some are True and some False")
        if batch_size is not None and batch_size != len(listed):
            raise InputError(f"batch_size is {batch_size}, but there are {len(listed)} graphs")
        self._graphs = GraphBatch(graph._graph for graph in listed)
        self.batch_size = len(listed)
        self.num_states = max([max_num_states or 0, *(graph.num_states for graph in listed)])

    def reorder(self, new_order: Integers) -> None:
        """Keep the graphs that `new_order` names, in that order."""
        order = integers(new_order, "new_order").reshape(-1)
        if len(order) and not 0 <= int(order.min()) <= int(order.max()) < self.batch_size:
            raise InputError(
                f"new_order is {order.tolist()}, but there are {self.batch_size} graphs"
            )
        self._graphs, self.batch_size = self._graphs[order], len(order)


def _read_batch(graphs: object, name: str, leak: float) -> tuple[GraphBatch, Leaky]:
    batch = instance(graphs, ChainGraphBatch, name)
    return batch._graphs, Leaky(0.0 if batch.log_domain else leak)


class ChainFunction:
    """The summed total of a batch.

    >>> graphs = ChainGraphBatch(ChainGraph(Graph.from_arcs([(0, 0, 0)], final=0)), 2)
    >>> ChainFunction.apply(torch.ones(2, 3, 1), [3, 2], graphs, 0.0)
    tensor(5.)
    """

    @staticmethod
    def apply(
        input: torch.Tensor,  # noqa: A002
        input_lengths: Integers,
        graphs: ChainGraphBatch,
        leaky_coefficient: float = _DEFAULT_LEAK,
    ) -> torch.Tensor:
        """`input` is [B, T, D], and is clamped to +-30 as in `lfmmi_loss`."""
        leak = number(leaky_coefficient, "leaky_coefficient", least=0)
        batch, semiring = _read_batch(graphs, "graphs", leak)
        scores = clamp_finite(widened(scores_tensor(input, "input", "B, T, D")))
        return total_score(scores, batch, input_lengths, semiring=semiring).sum()


class ChainLoss(torch.nn.Module):
    """`LFMMILoss`, with its failure policy, summed or (`avg`) divided by all frames.

    >>> anything = ChainGraph(Graph.from_arcs([(0, 0, 0), (0, 0, 1)], final=0))
    >>> zero_one = ChainGraph(Graph.from_arcs([(0, 1, 0), (1, 2, 1)], final=2), log_domain=True)
    >>> ChainLoss(anything)(torch.zeros(1, 2, 2), [2], ChainGraphBatch([zero_one]))
    tensor(0.6932)
    """

    def __init__(
        self, den_graph: ChainGraph, leaky_coefficient: float = _DEFAULT_LEAK, avg: bool = True
    ) -> None:
        super().__init__()
        self.den_graph: ChainGraph = instance(den_graph, ChainGraph, "den_graph")
        self.leaky_coefficient = number(leaky_coefficient, "leaky_coefficient", least=0)
        self.avg = flag(avg, "avg")

    def forward(
        self, x: torch.Tensor, x_lengths: Integers, num_graphs: ChainGraphBatch
    ) -> torch.Tensor:
        numerators, num_semiring = _read_batch(num_graphs, "num_graphs", _DEFAULT_LEAK)
        den_semiring = Leaky(0.0 if self.den_graph.log_domain else self.leaky_coefficient)
        graphs, reduction = (numerators, self.den_graph._graph), "mean" if self.avg else "sum"
        return mmi_loss(x, x_lengths, graphs, (num_semiring, den_semiring), reduction)

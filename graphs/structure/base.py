"""The one kind of batch that the engine knows: a structure, and weights.

The weights are a float64 matrix [G, L] apart, as they may have a gradient. G is B, or 1 for a
graph that serves every sequence. Without them, the structure's own weights apply.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lattice._tensors import Cache
from lattice.graphs.core.arcs import ArcList
from lattice.graphs.core.plain import PlainGraph
from lattice.graphs.layouts.layout import CompiledBatch, Layout
from lattice.graphs.structure.arc_map import ArcMap
from lattice.semirings import Folding

KINDS: dict[str, type["Structure"]] = {}
"""The structures that a traced program can name, by their `kind`."""


class Batch(NamedTuple):
    """All of a batch of graphs but its weights. Its structure says what the tensors mean."""

    structure: "Structure"
    labels: Tensor | None = None  # [G, ...] int64
    sizes: Tensor | None = None  # [G] int64
    cache: Cache | None = None  # if the batch may meet several calls, all with the same weights


class Target(NamedTuple):
    """What a batch is compiled for."""

    layouts: tuple[type[Layout], ...]  # those that the back end reads, the fastest first
    expand: Callable[..., CompiledBatch]  # the back end's job of that name
    device: torch.device
    folding: Folding = Folding()
    leaks: bool = False
    counts: bool = False  # whether every arc must have a slot in which a sweep counts it


class Listing(NamedTuple):
    """G graphs as tensors, from which a `Graph` can be made of each."""

    num_states: Tensor  # [G]
    start: Tensor  # [G, S]
    final: Tensor  # [G, S]
    arcs: ArcList
    is_arc: Tensor  # [G, N] whether each entry of `arcs` is one of the graph's


class Structure:
    """States and arcs. Making one is cheap and can be traced: the work waits for `compile`."""

    kind: ClassVar[str]

    most_states: Any
    """The states of the largest graph, without any that folding its epsilons adds."""

    most_arcs: Any
    """Likewise its arcs, or a bound on them."""

    most_labels: Any
    """A bound on the distinct labels of any one graph. It may be None in a trace."""

    graphs: Sequence[PlainGraph] = ()
    """The G graphs, if the batch was made of `Graph`s."""

    has_epsilons: Any = False

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    def compile(
        self, batch: Batch, weights: Tensor | None, target: Target
    ) -> tuple[CompiledBatch, ArcMap]:
        """Return the graphs in a layout, and the way between its slots and the `weights`."""
        raise NotImplementedError

    def describe(self) -> tuple[list[int], Tensor | None]:
        """Return some numbers and a tensor on the host, which stand for it in a traced program."""
        raise NotImplementedError

    @classmethod
    def described(cls, numbers: list[int], key: Any, size: int) -> "Structure":
        """Undo `describe`, for a batch of `size` sequences, which `vmap` may have multiplied."""
        raise NotImplementedError

    def largest_labels(
        self, batch: Batch, weights: Tensor | None, classes: int
    ) -> Tensor | list[int]:
        """Return [G]: each graph's largest label, or -1. Below `classes`, any number will do."""
        _, _, _, arcs, is_arc = self.listing(batch, weights)
        return torch.nn.functional.pad(arcs.label.where(is_arc, -1), (1, 0), value=-1).amax(1)

    def check_columns(self, classes: int) -> None:
        """Object to scores with this many columns, for a reason other than the labels."""

    def listing(self, batch: Batch, weights: Tensor | None) -> Listing:
        """Return the graphs, differentiably. A batch of `Graph`s has no need of that."""
        raise NotImplementedError

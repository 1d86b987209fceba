"""The way between a batch's weights and the slots of its layout.

Between them lies the *table* [G, P]: each graph's S start weights, S final weights, and then the
weights of its arcs in their own order. A place is a column of the table.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lattice._tensors import moved
from lattice.graphs.core.arcs import Arcs, FloatArray, stack
from lattice.graphs.core.occupancy import mean_occupancy
from lattice.graphs.core.plain import PlainGraph
from lattice.graphs.layouts.layout import GraphTensors, Incoming


class ArcMap:
    """The simplest map: the weights are the whole table, and the arcs are the slots, in order.

    `tensors` are always those that came with the map from `Structure.compile`.
    """

    graphs: Sequence[PlainGraph] = ()
    """The G graphs that were laid out, with their epsilons folded, if they are on the host."""

    def gather(self, table: Tensor, tensors: GraphTensors) -> GraphTensors:
        """Return `tensors` with the weights of `table`, which may have more rows."""
        rows, states = len(table), tensors.start.shape[1]

        def repeated(part: Tensor) -> Tensor:
            return part.expand(rows, *part.shape[1:])

        def weight(old: Tensor) -> Tensor:
            return table[:, 2 * states :].view(rows, *old.shape[1:])

        arcs = tensors.arcs.map(weight, repeated, repeated)
        ends = table[:, :states], table[:, states : 2 * states]
        return GraphTensors(repeated(tensors.num_states), *ends, arcs)

    def scatter(self, by_slot: Tensor) -> Tensor:
        """Return a table [B, P], given a value for each start, final weight and slot."""
        return by_slot

    def table_of(self, change: Tensor) -> Tensor:
        """Return the table that has `change` [B, L] at the weights' places, and 0 at the others."""
        return change

    def weights_of(self, table: Tensor) -> Tensor:
        """Return [B, L]: the part of `table` that lies at the weights' places."""
        return table

    def weight_numbers(self, places: Tensor) -> Tensor:
        """Return which of the L weights lies at each of `places` [B, ...], or -1."""
        return places

    def incoming(self, tensors: GraphTensors, weights: Tensor | None) -> Incoming | None:
        """Return the arcs into each state, or None if they are the slots of a band, in order."""
        raise NotImplementedError

    def own_arcs(self, table: Tensor, tensors: GraphTensors, count: int) -> Tensor:
        """Return [B, `count`] by the user's arcs, given how often paths take each place."""
        return self.in_own_order(table[:, 2 * tensors.start.shape[1] :], tensors, count)

    def table_of_own_arcs(self, values: Tensor, tensors: GraphTensors) -> Tensor:
        """The transpose of `own_arcs`, for `values` that are 0 in padding."""
        return pad(values, (2 * tensors.start.shape[1], 0))

    def in_own_order(self, by_number: Tensor, tensors: GraphTensors, count: int) -> Tensor:
        """Return [B, `count`] by the user's arcs, given values by `Incoming.number`."""
        return pad(by_number, (0, count - by_number.shape[1]))

    def is_own_arc(self, tensors: GraphTensors, count: int) -> Tensor:
        """Return [G, `count`]: which of the user's arcs are not padding."""
        return tensors.start.new_ones(1, count, dtype=torch.bool)


def default_leaks(tensors: GraphTensors, given: Sequence[FloatArray | None]) -> Tensor:
    """Return [G, S]: the `given` leak of each graph, or else the one that its weights define."""
    leaks, states = list(given), tensors.start.shape[1]
    if any(leak is None for leak in leaks):
        parts = *tensors.arc_list(), tensors.start, tensors.final
        arrays = [part.cpu().expand(len(tensors.num_states), -1).numpy() for part in parts]
        for at in [at for at, leak in enumerate(leaks) if leak is None]:
            arcs = Arcs(*(part[at] for part in arrays))
            leaks[at] = mean_occupancy(arcs.select(arcs.weight != -math.inf))
    padded = stack([np.zeros(states), *(leak for leak in leaks if leak is not None)], 0.0)[1:]
    return moved(padded, tensors.start.device)

"""Dynamic time warping."""

from typing import NamedTuple

import torch
from torch import Tensor

from lattice._checks import Integers
from lattice.engine.call import result_for
from lattice.losses.warping import WarpingGrid
from lattice.queries import best_path


class Warping(NamedTuple):
    """The cheapest path through each of B matrices, as `dtw` returns it.

    Attributes:
        cost: [B], differentiable. Where it is not finite, there is no path.
        path: [B, N + M - 1, 2] the row and the column of each cell, from (0, 0) on, and then -1.

    >>> lattice.align.dtw(torch.ones(1, 1, 1))
    Warping(cost=tensor([1.]), path=tensor([[[0, 0]]]))
    """

    cost: Tensor
    path: Tensor


def dtw(
    costs: Tensor,
    lengths: Integers | None = None,
    other_lengths: Integers | None = None,
    *,
    band: int | None = None,
    validate: bool = True,
) -> Warping:
    """Return the cheapest way to warp two sequences onto each other, and its summed `costs`.

    The paths and the arguments are those of `losses.soft_dtw`. Of equal paths, it is the one that,
    going back from the end, prefers a diagonal move, and then one that changes the row.

    >>> x, y = torch.tensor([[0.0, 1.0, 3.0]]), torch.tensor([[0.0, 0.0, 1.0, 2.0]])
    >>> found = dtw((x[:, :, None] - y[:, None]).abs())
    >>> found.cost, found.path[0].tolist()
    (tensor([1.]), [[0, 0], [0, 1], [1, 2], [2, 3], [-1, -1], [-1, -1]])
    """
    grid = WarpingGrid(costs, lengths, other_lengths, band, validate)
    best = grid.ask(best_path, grid.cells, 1.0)
    diagonal = (best.labels[:, 1:] <= 0).byte().argsort(stable=True)  # Waits go to the end.
    labels = best.labels[:, 1:].gather(1, diagonal)
    i = (labels - 1 - grid.origin - grid.across * diagonal) // (grid.down - grid.across)
    path = torch.stack([i, diagonal - i], 2).masked_fill(labels[:, :, None] <= 0, -1)
    return Warping(result_for(costs, 0.0 - best.score), path.to(costs.device))

"""Arc counts, from the order in which the backward sweep finds them to that of `arc_list`."""

import numpy as np
import torch

from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.plan.plan import Plan


def most_slots(plan: Plan) -> int:
    """Return the most slots of any graph's backward sweep."""
    return int(np.diff(_first_backward_slots(plan)).max())


def own_indices(weight: torch.Tensor) -> torch.Tensor:
    """Return weights that number each graph's slots. Regrouped, they say which arc went where."""
    place = torch.arange(weight[0].numel(), dtype=torch.float64, device="cpu")
    return place.view(weight.shape[1:]).expand_as(weight)


def reorder_counts(
    plan: Plan, places: Array, counts: Array, items: Array, span: int, out: Array
) -> None:
    """Move `counts` [items, slots * lanes] of `items` to their `places` in `out` [B, N]."""
    first = _first_backward_slots(plan) * span
    for sequences, own in zip(items, counts, strict=True):
        graph = sequences[0] % len(plan.num_states)
        place = places[first[graph] : first[graph + 1]]
        entry = np.flatnonzero(place >= 0)
        by_sequence = own.reshape(-1, len(sequences))[entry].T
        out[sequences[:, None], place[entry].astype(np.int64)] = by_sequence


def _first_backward_slots(plan: Plan) -> Array:
    """Return [G + 1]: where each graph's backward slots begin."""
    first: Array = plan.arcs.first[len(plan.num_states) * plan.blocks :: plan.blocks]
    return first

"""How a unit (a token, a phone) spends its frames, and whole batches of graphs made from that."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch.nn.functional import pad

from lattice.graphs.band import Band
from lattice.graphs.batch import GraphBatch, from_compiled
from lattice.graphs.compiler import Compiled
from lattice.graphs.constants import constant, remembered

# A place holds one unit, except that place 0 holds only the start state. Its arcs and final weights
# depend on its context: 2 * min(place, 2), plus 1 if it repeats the unit before, plus this if it
# is the last.
_LAST = 6


class Topology:
    """The states and arcs that stand for one unit, and what may lie between units.

    A unit has `len(labels)` states, and each frame is spent in one of them. State i of unit y
    scores column `y * stride + labels[i]`. `arcs` maps (i, j) to the weight of moving from state i
    to state j; `enter` and `leave` map a state to the weight of beginning or ending there.

    If `blank` is a column, any number of blank frames may stand before, between and after the
    units, and `blank_between_repeats` demands at least one between equal neighbours.

    In an expanded graph, state 0 is the start (and the first blank). Each unit follows with its
    own states and then its blank, if there is one. So the graph repeats with a fixed period, and
    is a band whose weights are one look-up in a small table.
    """

    def __init__(
        self,
        *,
        labels: Sequence[int],
        stride: int,
        arcs: Mapping[tuple[int, int], float],
        enter: Mapping[int, float],
        leave: Mapping[int, float],
        blank: int | None = None,
        blank_between_repeats: bool = False,
    ) -> None:
        size = len(labels)
        blanks = () if blank is None else (blank,)
        period = size + len(blanks)
        # Each maps (src, dst) to a weight, counting from the unit's first state: -1 is the state
        # just before it.
        own = dict(arcs)
        from_before = {(-1, j): weight for j, weight in enter.items()}
        from_unit = {(i - period, j): leave[i] + enter[j] for i in leave for j in enter}
        between = from_before if blanks else {}
        blank_loop = {(size, size): 0.0} if blanks else {}
        if blanks:
            own.update({(i, size): weight for i, weight in leave.items()})
            own.update(blank_loop)
        first = {**own, **from_before}
        other = {**own, **between, **from_unit}
        repeated = {**own, **between} if blank_between_repeats else other
        by_context = blank_loop, blank_loop, first, first, other, repeated
        self._offsets = tuple(sorted({j - i for table in by_context for i, j in table}))
        never = (-math.inf,) * period
        last_unit = tuple(leave.get(i, -math.inf) for i in range(size)) + (0.0,) * len(blanks)
        weights, finals = [], []
        for is_last in (False, True):
            for table in by_context:
                ends = [(j - offset, j) for j in range(period) for offset in self._offsets]
                weights.append(tuple(table.get(arc, -math.inf) for arc in ends))
                only_start = table is blank_loop
                finals.append(
                    ((*never[1:], 0.0) if only_start else last_unit) if is_last else never
                )
        self._weights, self._finals, self._period = tuple(weights), tuple(finals), period
        self._label_scale = (stride,) * size + (0,) * len(blanks)
        self._label_shift = (*labels, *blanks)

    def expand(
        self,
        targets: torch.Tensor,
        target_lengths: torch.Tensor,
        *,
        units: torch.Tensor | None = None,
        pending_weight: float = 0.0,
    ) -> GraphBatch:
        """Return the graph of each transcript, with tensor operations only.

        `targets` is [B, U] and `target_lengths` is [B], both int64. `units` [B or 1, U] replaces
        the targets in choosing columns, but not in finding repeats. Every frame also scores
        `pending_weight` for each unit that has not yet begun when it ends.
        """
        size, width = targets.shape
        device, period = targets.device, self._period
        room = width + 1 if torch.compiler.is_compiling() else 2 ** width.bit_length()
        place, context, start = _templates(room, period, device)
        place, states = place[: width + 1], width * period + 1

        def look_up(table: tuple[tuple[float, ...], ...], *shape: int) -> torch.Tensor:
            rows = constant(table, torch.float64, device).index_select(0, context)
            return rows.view(size, (width + 1) * period, *shape)[:, period - 1 :]

        nothing = constant((0,), torch.int64, device)
        padded = torch.cat([nothing.expand(size, 2), targets], 1)
        context = context[: width + 1] + (padded[:, 1:] == padded[:, :-1])
        context = context.add(place == target_lengths[:, None], alpha=_LAST).view(-1)
        weight = look_up(self._weights, len(self._offsets))
        if pending_weight != 0:
            begun = (torch.arange(states, device=device) + period - 1) // period
            weight = (
                weight + pending_weight * (target_lengths[:, None] - begun)[:, :, None].double()
            )
        label = torch.addcmul(
            constant(self._label_shift, torch.int64, device),
            padded[:, 1:, None] if units is None else pad(units, (1, 0))[:, :, None],
            constant(self._label_scale, torch.int64, device),
        )
        band = Band(self._offsets, label.flatten(1)[:, period - 1 :, None], weight)
        num_states = constant((1,), torch.int64, device).add(target_lengths, alpha=period)
        return from_compiled(
            size, Compiled(num_states, start[:, :states], look_up(self._finals), band)
        )


@remembered
def _templates(places: int, period: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Return what every transcript shares: the places, their contexts and the start weights."""
    place = torch.arange(places, device=device)
    is_start = torch.arange(places * period, device=device)[None] == 0
    return place, 2 * place.clamp(max=2), is_start.double().log()

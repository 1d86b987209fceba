"""The graphs of a whole batch of transcripts, with a fixed number of tensor operations.

State 0 is the start (and the first blank). Each unit follows with its own states and then its
blank, if there is one. So a graph repeats with a fixed period, and is a band whose weights are one
look-up in a small table.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad

from lattice._tensors import constant, remembered, tensor_on
from lattice._torch import is_eager
from lattice.graphs.batch import GraphBatch, as_graph_batch
from lattice.graphs.core.arcs import IntArray
from lattice.graphs.expand.unit import CERTAIN, NEVER, Unit
from lattice.graphs.layouts.band import Band, BandTensors
from lattice.graphs.layouts.compiled import CompiledBatch
from lattice.graphs.layouts.compiler import GraphTensors

# A transcript of U units has U + 1 places: place 0 is the start state, and each other place holds
# one unit's states. A place's arcs and final weights depend only on its context, a number:
#
#   0 for place 0, 2 for the first unit, and 4 for any later unit;
#   plus 1 if the unit repeats the one before it;
#   plus `LAST` if the transcript ends with this place.
LAST = 6

_Table = tuple[tuple[tuple[int, int], ...], ...]
"""By context and by slot or state, two indices into `Unit.weights`, whose weights are added up:
one of the unit itself, and one of the unit before it."""


class PeriodTables(NamedTuple):
    """A period of P states with K slots each, whose weights are all numbers."""

    weight: torch.Tensor  # [contexts, P * K] float64
    final: torch.Tensor  # [contexts, P] float64
    scale: torch.Tensor  # [P] int64: a state's label is its unit times this,
    shift: torch.Tensor  # [P] int64: plus this


Expander = Callable[[torch.Tensor, torch.Tensor, PeriodTables], BandTensors]
"""A kernel that does the work of `Period.expand`, from the targets and their lengths."""


class Period:
    """The arcs and final weights of one place, in each context."""

    def __init__(self, unit: Unit) -> None:
        size, blanks = len(unit.scale), () if unit.blank is None else (unit.blank,)
        period = size + len(blanks)
        # Each maps (src, dst), counting from the unit's first state: -1 is the state just before.
        own = {ends: (at, CERTAIN) for ends, at in unit.arcs.items()}
        from_before = {(-1, j): (at, CERTAIN) for j, at in unit.enter.items()}
        from_unit = {
            (i - period, j): (unit.enter[j], unit.leave[i]) for i in unit.leave for j in unit.enter
        }
        between = from_before if blanks else {}
        blank_loop = {(size, size): (CERTAIN, CERTAIN)} if blanks else {}
        if blanks:
            own.update({(i, size): (at, CERTAIN) for i, at in unit.leave.items()})
            own.update(blank_loop)
        first = {**own, **from_before}
        other = {**own, **between, **from_unit}
        repeated = {**own, **between} if unit.blank_between_repeats else other
        by_context = blank_loop, blank_loop, first, first, other, repeated
        self._offsets = tuple(sorted({j - i for table in by_context for i, j in table})) or (0,)
        slots = [(j - offset, j) for j in range(period) for offset in self._offsets]
        arcs = [tuple(table.get(arc, (NEVER, CERTAIN)) for arc in slots) for table in by_context]
        never = (NEVER,) * period
        last_unit = tuple(unit.leave.get(i, NEVER) for i in range(size)) + (CERTAIN,) * len(blanks)
        finals = [never] * LAST + [(*never[1:], CERTAIN)] * 2 + [last_unit] * 4
        self._places: tuple[_Table, _Table] = (
            tuple(arcs + arcs),
            tuple(tuple((at, CERTAIN) for at in row) for row in finals),
        )
        self._unit, self._period, self._fixed = unit, period, None
        self._scale, self._shift = unit.scale + (0,) * len(blanks), unit.shift + blanks
        self._on_host: list[NDArray[Any]] = []
        if not unit.tensors():
            weights: Any = unit.weights
            values = [
                [[weights[a] + weights[b] for a, b in row] for row in table]
                for table in self._places
            ]
            self._fixed = _fixed_tables(values)
            if not torch.compiler.is_compiling():
                self._on_host = [np.array(each) for each in (*values, self._scale, self._shift)]
        self._own_labels = len([scale for scale in unit.scale if scale])

    def expand(
        self,
        targets: torch.Tensor,
        target_lengths: torch.Tensor,
        units: torch.Tensor | None = None,
        pending_weight: float = 0.0,
        kernel: Expander | None = None,
    ) -> GraphBatch:
        """Return the graph of each transcript, unchecked.

        `targets` is [B, U] and `target_lengths` is [B], both int64. `units` [B or 1, U] replaces
        the targets in choosing columns, but not in finding repeats. Every frame also scores
        `pending_weight` for each unit that has not yet begun by the end of that frame. A `kernel`
        is used where it can be.
        """
        size, width = targets.shape
        device, period = targets.device, self._period
        is_usual = units is None and pending_weight == 0
        if is_usual and kernel is not None and self._fixed is not None and size > 0:
            labels = (constant(each, torch.int64, device) for each in (self._scale, self._shift))
            tables = PeriodTables(*self._fixed(device), *labels)
            return self._batch(*kernel(targets, target_lengths, tables))
        if is_usual and targets.is_cpu and is_eager(targets, target_lengths) and self._on_host:
            return self._batch(*self._expand_on_host(targets.numpy(), target_lengths.numpy()))
        room = width + 1 if torch.compiler.is_compiling() else 2 ** width.bit_length()
        place, context, start = _templates(room, period, device)
        place, states = place[: width + 1], width * period + 1
        nothing = constant((0,), torch.int64, device)
        padded = torch.cat([nothing.expand(size, 2), targets], 1)
        context = context[: width + 1] + (padded[:, 1:] == padded[:, :-1])
        context = context.add(place == target_lengths[:, None], alpha=LAST).view(-1)
        weight, final = self._look_up(context, padded)
        weight = weight.view(size, (width + 1) * period, len(self._offsets))[:, period - 1 :]
        final = final.view(size, (width + 1) * period)[:, period - 1 :]
        if pending_weight != 0:
            begun = (torch.arange(states, device=device) + period - 1) // period
            weight = (
                weight + pending_weight * (target_lengths[:, None] - begun)[:, :, None].double()
            )
        label = torch.addcmul(
            constant(self._shift, torch.int64, device),
            padded[:, 1:, None] if units is None else pad(units, (1, 0))[:, :, None],
            constant(self._scale, torch.int64, device),
        )
        num_states = constant((1,), torch.int64, device).add(target_lengths, alpha=period)
        label = label.flatten(1)[:, period - 1 :, None]
        return self._batch(num_states, start[:, :states], final, label, weight)

    def _expand_on_host(self, targets: IntArray, lengths: IntArray) -> list[torch.Tensor]:
        """Return what `expand` gives to `_batch`. On small arrays, NumPy is much faster."""
        (size, width), period = targets.shape, self._period
        weights, finals, scale, shift = self._on_host
        place, context, start = _host_templates(2 ** width.bit_length(), period)
        padded, states = np.zeros((size, width + 2), np.int64), (width + 1) * period
        padded[:, 2:] = targets
        context = context[: width + 1] + (padded[:, 1:] == padded[:, :-1])
        context[place[: width + 1] == lengths[:, None]] += LAST
        parts = (
            lengths * period + 1,
            start[:, : states - period + 1],
            finals.take(context, 0).reshape(size, states)[:, period - 1 :],
            (padded[:, 1:, None] * scale + shift).reshape(size, states, 1)[:, period - 1 :],
            weights.take(context, 0).reshape(size, states, len(self._offsets))[:, period - 1 :],
        )
        return [torch.from_numpy(part) for part in parts]

    def _batch(
        self,
        num_states: torch.Tensor,
        start: torch.Tensor,
        final: torch.Tensor,
        label: torch.Tensor,
        weight: torch.Tensor,
    ) -> GraphBatch:
        tensors = GraphTensors(num_states, start, final, Band(self._offsets, label, weight))
        size, states = final.shape
        # The one label that no unit owns is the blank, or else that of the start state.
        most_labels = (states - 1) // self._period * self._own_labels + 1
        return as_graph_batch(CompiledBatch(size, tensors, most_labels=most_labels))

    def _look_up(self, context: torch.Tensor, padded: torch.Tensor) -> list[torch.Tensor]:
        """Return each place's arc weights, and its final weights."""
        device = context.device
        if self._fixed is not None:
            return [table.index_select(0, context) for table in self._fixed(device)]
        weights = self._unit.weight_table(device)
        first = padded.clamp(0, len(weights) - 1) * weights.shape[1]
        first = torch.stack([first[:, 1:], first[:, :-1]], 2).view(-1, 1, 2)
        places = [constant(table, torch.int64, device)[context] for table in self._places]
        return [weights.view(-1)[first + place].sum(2) for place in places]


def _fixed_tables(values: Sequence[Any]) -> Callable[[torch.device], list[torch.Tensor]]:
    """Return the source of the tables of weights that are all numbers.

    Its cache ends with the topology, as training may make one with other numbers at every step.
    """

    def tables(device: torch.device) -> list[torch.Tensor]:
        return [tensor_on(table, torch.float64, device) for table in values]

    return tables if torch.compiler.is_compiling() else remembered(tables)


@remembered
def _templates(places: int, period: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Return what every transcript shares: the places, their contexts and the start weights."""
    place = torch.arange(places, device=device)
    is_start = torch.arange(places * period, device=device)[None] == 0
    return place, 2 * place.clamp(max=2), is_start.double().log()


@functools.cache
def _host_templates(places: int, period: int) -> list[NDArray[Any]]:
    return [each.numpy() for each in _templates(places, period, torch.device("cpu"))]

"""Graphs that repeat with a fixed period: those of transcripts, and the grids of transducers.

A graph of U units has U + 1 places, each of P states. Place 0 has no unit, and ends with the start
state. Such a graph is a band, whose weights are one look-up in a small table.
"""

import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lattice._tensors import constant, moved, remembered, tensor_on
from lattice._torch import has_modes
from lattice.graphs.core.handles import new_handle, owners_of
from lattice.graphs.expand.unit import CERTAIN, NEVER, Unit
from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.layout import CompiledBatch, GraphTensors
from lattice.graphs.structure.arc_map import ArcMap
from lattice.graphs.structure.base import Batch, Listing, Structure, Target
from lattice.graphs.structure.of_tensors import BAND_MAP, Bands, as_compiled, listing_of_band

# A place's arcs and final weights depend only on its context, a number:
#
#   0 for place 0, 2 for the first unit, and 4 for any later unit;
#   plus 1 if the unit repeats the one before it;
#   plus `LAST` if the graph ends with this place.
LAST = 6

Terms = tuple[tuple[tuple[int, int], ...], ...]
"""By context and by slot or state, two indices into a list of weights, which are added up: one of
the place's own unit, and one of the unit before it."""


class PeriodTables(NamedTuple):
    """A period of P states with K slots each, whose weights are all numbers."""

    weight: Tensor  # [contexts, P * K] float64
    final: Tensor  # [contexts, P] float64
    label: Tensor  # [3, P, K or 1] int64: a label is [0] times the unit, [1] times U + 1, and [2]


class Period:
    """The arcs and final weights of one place, in each context.

    Attributes:
        offsets: the band's.
        states: P.
        skipped: how many of place 0's states are left out, since nothing leads there.
        tables: gives the `PeriodTables` on a device. It is None unless the weights are all numbers.
    """

    def __init__(
        self,
        offsets: tuple[int, ...],
        skipped: int,
        label: tuple[Any, ...],
        terms: tuple[Terms, Terms],
        weights: Sequence[Any] | None,
    ) -> None:
        self.offsets, self.states, self.skipped = offsets, len(label[0]), skipped
        self.by_state = len(label[0][0]) == 1
        self._label, self._terms = label, terms
        # A label that grows with the unit may be new at each place.
        scales = [scale for slots in label[0] for scale in slots]
        self.label_terms = list(
            zip(*[[x for row in part for x in row] for part in label], strict=True)
        )
        self.labels_a_place = len([scale for scale in scales if scale])
        self.first_labels = len(scales) if skipped < self.states - 1 or not self.by_state else 1
        self.tables: Any = None
        self.handle: Tensor | None = None
        if weights is not None:
            sums = [[[weights[a] + weights[b] for a, b in row] for row in each] for each in terms]
            self.tables = functools.partial(_tables, sums[0], sums[1], label)
            if not torch.compiler.is_compiling():  # This cache ends with the topology.
                self.tables, self.handle = remembered(self.tables), new_handle(self)

    def expand(
        self,
        units: Tensor | None,
        counts: Tensor,
        width: int,
        table: Tensor | None = None,
        columns: Tensor | None = None,
        pending_weight: float = 0.0,
    ) -> tuple[Batch, Tensor | None]:
        """Return the graphs of [B] `counts` units each, of at most `width`, and their weights.

        Args:
            units: [B, width] int64. Without them, the unit of each place is the place's number.
            table: [units or 1, weights] float64, if the period's weights are not all numbers.
            columns: [B or 1, width] replaces the units in the labels, but not in finding repeats.
            pending_weight: what each step scores for every unit that has not begun by its end.
        """
        structure = Periodic(self, width, pending_weight)
        is_traced = torch.compiler.is_dynamo_compiling() or has_modes()
        if table is None and columns is None and not is_traced:
            return Batch(structure, units, counts), None  # The back end fills it, in one kernel.
        num_states, start, final, band = self.tensors(
            units, counts, width, pending_weight, table, columns
        )
        size, states = final.shape
        bands = Bands(states, structure.most_labels, int(self.by_state), *self.offsets)
        weights = torch.cat([start.expand(size, -1), final, band.weight.flatten(1)], 1)
        return Batch(bands, band.label, num_states), weights

    def compiled(
        self, units: Tensor | None, counts: Tensor, width: int, pending_weight: float, _: bool
    ) -> CompiledBatch:
        """This defines `Jobs.expand`."""
        most_labels = Periodic(self, width).most_labels
        return CompiledBatch(
            self.tensors(units, counts, width, pending_weight), most_labels, None, {}, {}
        )

    def empty(self, size: int, width: int, like: PeriodTables) -> Any:
        """Return unset tensors for `Jobs.expand`. All graphs share the start weights."""
        shape = Periodic(self, width)
        states = size, shape.most_states
        weight = like.final.new_empty(*states, len(self.offsets))
        label = like.label.new_empty(*states, like.label.shape[2])
        band = Band(self.offsets, label, weight, self.by_state)
        ends = weight.new_empty(1, shape.most_states), weight.new_empty(states)
        tensors = GraphTensors(label.new_empty(size), *ends, band)
        return CompiledBatch(tensors, shape.most_labels, None, {}, {})

    def tensors(
        self,
        units: Tensor | None,
        counts: Tensor,
        width: int,
        pending_weight: float,
        table: Tensor | None = None,
        columns: Tensor | None = None,
    ) -> Any:
        """Return the `GraphTensors` of `expand`, in plain torch."""
        size, device, period, skipped = counts.shape[0], counts.device, self.states, self.skipped
        place = torch.arange(width + 1, device=device)
        padded = pad(place[None], (1, 0)) if units is None else pad(units, (2, 0))
        context = 2 * place.clamp(max=2) + (padded[:, 1:] == padded[:, :-1])
        context = context.add(place == counts[:, None], alpha=LAST).view(-1)
        if table is None:
            weight, final = (each.index_select(0, context) for each in self.tables(device)[:2])
        else:
            first = padded.clamp(0, len(table) - 1) * table.shape[1]
            first = torch.stack([first[:, 1:], first[:, :-1]], 2).view(-1, 1, 2)
            terms = [constant(each, torch.int64, device)[context] for each in self._terms]
            weight, final = (table.view(-1)[first + each].sum(2) for each in terms)
        scale, across, shift = constant(self._label, torch.int64, device)
        own = padded[:, 1:] if columns is None else pad(columns, (1, 0))
        label = torch.addcmul(shift.add(across, alpha=width + 1), own[:, :, None, None], scale)
        states = (width + 1) * period
        is_start = torch.arange(skipped, states, device=device)[None] == period - 1
        if pending_weight != 0:
            weight = weight.add((counts[:, None] - place).view(-1, 1), alpha=pending_weight)
        weight = weight.view(size, states, len(self.offsets))[:, skipped:]
        band = Band(self.offsets, label.flatten(1, 2)[:, skipped:], weight, self.by_state)
        num_states = counts * period + (period - skipped)
        return GraphTensors(
            num_states, is_start.double().log(), final.view(size, states)[:, skipped:], band
        )


def _tables(weight: Any, final: Any, label: Any, device: torch.device) -> PeriodTables:
    weights = [tensor_on(each, torch.float64, device) for each in (weight, final)]
    return PeriodTables(weights[0], weights[1], tensor_on(label, torch.int64, device))


class Periodic(Structure):
    """A `Period` with constant weights. A batch's labels are units, and its sizes their counts."""

    kind = "periodic"

    def __init__(self, period: Period, width: int, pending_weight: float = 0.0) -> None:
        self._period, self._width, self._pending_weight = period, width, pending_weight
        self.most_states = (width + 1) * period.states - period.skipped
        self.most_arcs = self.most_states * len(period.offsets)
        self.most_labels = width * period.labels_a_place + period.first_labels

    def describe(self) -> tuple[list[int], Tensor | None]:
        return [self._width, *struct.pack("d", self._pending_weight)], self._period.handle

    @classmethod
    def described(cls, numbers: list[int], key: Tensor, size: int) -> "Periodic":
        return Periodic(owners_of(key)[0], numbers[0], *struct.unpack("d", bytes(numbers[1:])))

    def compile(self, batch: Any, weights: Any, target: Target) -> tuple[CompiledBatch, ArcMap]:
        units, counts, device = batch.labels, batch.sizes, target.device
        if counts.device != device:
            units, counts = None if units is None else moved(units, device), moved(counts, device)
        graphs = target.expand(
            self._period, units, counts, self._width, self._pending_weight, batch.cache is not None
        )
        if target.leaks or target.counts:
            graphs = as_compiled(graphs.tensors, self.most_labels, target)
        return graphs, BAND_MAP

    def largest_labels(self, batch: Any, weights: Any, classes: int) -> Tensor | list[int]:
        units, places = batch.labels, self._width + 1
        if units is None or units.is_cpu:  # A bound is much quicker than a listing.
            unit = self._width if units is None else units.numpy().max(initial=0).item()
            if all(a * unit + b * places + c < classes for a, b, c in self._period.label_terms):
                return [-1]
        return super().largest_labels(batch, weights, classes)

    def listing(self, batch: Any, weights: Tensor | None) -> Listing:
        return listing_of_band(
            self._period.tensors(batch.labels, batch.sizes, self._width, self._pending_weight)
        )


def period_of(unit: Unit) -> Period:
    """Return the period of a topology: the unit's own states, and then its blank if it has one."""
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
    offsets = tuple(sorted({j - i for table in by_context for i, j in table})) or (0,)
    slots = [(j - offset, j) for j in range(period) for offset in offsets]
    arcs = [tuple(table.get(arc, (NEVER, CERTAIN)) for arc in slots) for table in by_context]
    never = (NEVER,) * period
    last_unit = tuple(unit.leave.get(i, NEVER) for i in range(size)) + (CERTAIN,) * len(blanks)
    finals = [never] * LAST + [(*never[1:], CERTAIN)] * 2 + [last_unit] * 4
    terms = tuple(arcs + arcs), tuple(tuple((at, CERTAIN) for at in row) for row in finals)
    by_state = unit.scale + (0,) * len(blanks), (0,) * period, unit.shift + blanks
    label = tuple(tuple((each,) for each in row) for row in by_state)
    return Period(offsets, period - 1, label, terms, None if unit.tensors() else unit.weights)

"""A `CompiledBatch` as the CPU's sweep reads it.

One sweep serves every layout, because each becomes the same thing: blocks of rows, each with a
list of slots that say which vector to fetch from the previous step.

| Layout | Lanes are | A slot fetches |
|---|---|---|
| band | neighbouring states | a shifted run of them |
| sparse | states of like degree | a gather |
| shared | sequences | one state of each, with one load |

A stored row of alpha has a margin on both sides, so that a run may begin or end outside it.
"""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.compiled import CompiledBatch
from lattice.graphs.layouts.sparse import Sparse
from lattice.kernels.cpu import slots
from lattice.kernels.cpu.arrays import Array, aligned, packed
from lattice.kernels.cpu.indices import Columns, Index, make_columns, make_index

Values = tuple[Array, ...]
"""Numbers in the format of `split.py`, or of one of its kind."""

_NO_INDEX = Index(np.zeros(0, np.int32), np.zeros(0, np.int32))
NO_VALUES: Values = (np.zeros(0), np.zeros(0))
_NO_LABELS = np.zeros((0, 0), np.int64)

_FEWEST_PLAIN = 5
"""The arcs for each state from which on converting a row to plain numbers pays."""

_LARGEST_PLAIN = 200
"""A weight's exponent, at most."""


class Arcs(NamedTuple):
    """Both directions of G graphs, numbered as in `slots.py`."""

    first: Array  # [blocks + 1]
    source: Index  # by slot, into the previous step's row; empty for a band
    offsets: Array  # [K] a band's, rising
    weight: Values  # [slots * span]
    plain: Values  # the same as plain numbers, and their derivatives; empty if not worth having
    neighbours: int  # K, if the offsets are 0 to K - 1; else 0


class Plan(NamedTuple):
    """Everything about G graphs that depends on neither the scores nor their strides."""

    arcs: Arcs
    columns: Columns
    state: Array  # [rows]
    leak: Values  # [rows]
    support: int  # the rows of any graph from which on its leak is zero
    twin: Index  # by graph and backward block: the same states in a forward row; empty for a band
    num_states: Array  # [G] not yet clipped
    blocks: int  # for each graph and direction
    margin: int
    by_state: bool


def regroup(layout: Band | Sparse, num_states: Array, span: int, classes: int) -> slots.Slots:
    """Return the arcs in the order in which a sweep reads them."""
    if isinstance(layout, Band):
        band = np.array(layout.offsets), packed(layout.label), packed(layout.weight)
        return slots.from_band(num_states, *band, layout.by_state, span, classes)
    both = tuple(tuple(map(packed, rows)) for rows in (layout.incoming, layout.outgoing))
    labels = _NO_LABELS if layout.state_label is None else packed(layout.state_label)
    return slots.from_slices(both, labels, span, classes)


def plain_weights(weight: Values, size: int) -> Values:
    """Return `Arcs.plain` for the first `size` weights, in the split or the dual format."""
    exponent = weight[1][:size]
    if (exponent > _LARGEST_PLAIN).any():
        return NO_VALUES
    scale = np.exp2(exponent)
    return weight[0][:size] * scale, weight[2][:size] * scale if len(weight) > 2 else scale[:0]


def make_plan(
    graphs: CompiledBatch, classes: int, width: int, leaky: bool, sweep: ModuleType
) -> Plan:
    """Plan for `classes` columns, and for a variant of `sweep.py`."""
    layout, lanes, span = graphs.tensors.arcs, sweep.LANES, sweep.SPAN
    num_states = packed(graphs.tensors.num_states)
    offsets = layout.offsets if isinstance(layout, Band) else (0,)
    margin = lanes * (2 + max(-offsets[0], offsets[-1], 0) // lanes)
    found = regroup(layout, num_states, span, classes)
    source = twin = _NO_INDEX
    if not isinstance(layout, Band):
        source, twin = (make_index(rows, span, margin, lanes // span) for rows in found[2:4])

    def encode(logs: Array) -> Values:
        values = aligned(sweep.numbers.PARTS, len(logs) + lanes, sweep.numbers.DTYPE)
        sweep.encode(logs, values)
        return values

    count, weight = len(num_states), encode(found.weight)
    leak, support = weight, 0  # Never read without a leak.
    if leaky:
        state = found.state.reshape(2, count, -1)
        shares = np.take_along_axis(packed(graphs.leak())[None], state, 2)
        shares = shares * (state >= 0)
        support = int(shares.any((0, 1)).nonzero()[0].max(initial=-1)) + 1
        with np.errstate(divide="ignore"):
            leak = encode(np.log(shares).ravel())
    is_dense = layout.by_state and found.first[-1] >= _FEWEST_PLAIN * len(found.first)
    plain = plain_weights(weight, len(found.weight)) if sweep.HAS_PLAIN and is_dense else NO_VALUES
    neighbours = len(offsets) if offsets == tuple(range(len(offsets))) else 0
    return Plan(
        Arcs(found.first, source, np.array(offsets), weight, plain, neighbours),
        make_columns(found, count, layout.by_state, classes, width, lanes, span),
        found.state,
        leak,
        support,
        twin,
        num_states,
        (len(found.first) - 1) // (2 * count),
        margin,
        layout.by_state,
    )

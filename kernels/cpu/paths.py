"""The arcs that a best path is traced back along, and what is read from those that it took."""

import math
from typing import Any

import numpy as np
import torch

from lattice.graphs.layouts.layout import Incoming
from lattice.kernels.cpu.arrays import Array, as_tensor, constant, filled, packed
from lattice.kernels.cpu.jit import Launcher, kernel
from lattice.kernels.cpu.plan.band import SPARE
from lattice.kernels.cpu.simd.memory import read, write
from lattice.kernels.cpu.sweep.task import TraceTask
from lattice.kernels.interface.sweeps import Backtrace, Sweep

_NO_RANKS = np.zeros((0, 0), np.int64)


def make_trace(sweep: Sweep, incoming: Incoming | None) -> tuple[TraceTask, tuple[Array, ...]]:
    """Return the task, and the fields of `Incoming` that a `Backtrace` reports."""
    graphs, (size, steps, classes) = sweep.graphs, sweep.scores.shape
    if incoming is not None:
        arrays = tuple(map(packed, incoming))
    elif not (arrays := graphs.arcs_cache.get(Incoming, ())):
        memory = graphs.cache if SPARE in graphs.cache else {}
        given, arrays = memory.get(Incoming) or memory.setdefault(
            Incoming, _unlisted(graphs.tensors)
        )
        _list_band[None](*given)
        graphs.arcs_cache[Incoming] = arrays
    first, src, dst, label, number, weight = arrays
    taken = filled(size * (steps + 1), -1, np.int64)
    ends = classes, sweep.scores.stride()[2], taken[size:].reshape(size, steps), taken[:size]
    return TraceTask(first, src, label, weight, _NO_RANKS, *ends), (label, dst, number)


def _unlisted(tensors: Any) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """Return the arguments of `_list_band`, and the fields of `Incoming` that it will fill."""
    (num_states, _, _, band), (_, states, slots) = tensors, tensors.arcs.weight.shape
    first = np.empty((len(num_states), states + 1), np.int64)
    weights = np.empty((len(num_states), states * slots))
    fields = np.empty((4, *weights.shape), np.int64)
    given = packed(num_states), constant(band.offsets), packed(band.label), packed(band.weight)
    return (*given, first, fields, weights), (first, *fields, weights)


@Launcher
@kernel
def _list_band(
    num_states: Array,  # [G]
    offsets: Array,  # [K]
    label: Array,  # [G or 1, S, K or 1]
    weight: Array,  # [G or 1, S, K]
    first: Array,  # [G, S + 1]: this and the rest are `Incoming`
    fields: Array,  # [4, G, S * K]: `src`, `dst`, `label` and `number`
    weights: Array,  # [G, S * K]
) -> None:
    (_, states, slots), labels = weight.shape, label.shape[2]
    for graph in range(len(num_states)):
        size = min(read(num_states, graph), states)
        own_label, own_weight = graph % len(label) * states, graph % len(weight) * states * slots
        write(first, graph * (states + 1) + states, states * slots)
        for dst in range(states):
            write(first, graph * (states + 1) + dst, dst * slots)
            for k in range(slots):
                src, slot = dst - read(offsets, k), dst * slots + k
                is_arc, at = (src >= 0) & (src < size) & (dst < size), graph * states * slots + slot
                write(fields, at, src if is_arc else 0)
                write(fields, weights.size + at, dst)
                write(
                    fields,
                    2 * weights.size + at,
                    read(label, (own_label + dst) * labels + min(k, labels - 1)),
                )
                write(fields, 3 * weights.size + at, slot)
                write(weights, at, read(weight, own_weight + slot) if is_arc else -math.inf)


def read_out(totals: Array, trace: TraceTask, fields: tuple[Array, ...]) -> Backtrace:
    """Return the paths, once `trace` is filled."""
    arcs = trace.arcs
    labels, states = np.empty_like(arcs), np.empty_like(arcs)
    _read_out[None](*fields, labels, states, arcs)
    wrap: Any = torch.from_numpy if arcs.size else lambda each: as_tensor(each, torch.int64)
    return Backtrace(
        torch.from_numpy(totals), wrap(trace.first), wrap(labels), wrap(states), wrap(arcs)
    )


@Launcher
@kernel
def _read_out(
    label: Array, dst: Array, number: Array, labels: Array, states: Array, arcs: Array
) -> None:
    """Replace each of `arcs` [B, T] by its number, and write its label and state. -1 stays."""
    size, steps = arcs.shape
    for sequence in range(size):
        begin = sequence % len(label) * label.shape[1]
        for at in range(sequence * steps, (sequence + 1) * steps):
            arc = read(arcs, at)
            write(labels, at, -1 if arc < 0 else read(label, begin + arc))
            write(states, at, -1 if arc < 0 else read(dst, begin + arc))
            write(arcs, at, -1 if arc < 0 else read(number, begin + arc))

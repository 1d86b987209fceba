"""The back ends' small jobs as operators, for the losses. `Jobs` says what each returns."""

from typing import NamedTuple

import torch
from torch import Tensor

from lattice._tensors import moved
from lattice.engine.backends import kernels
from lattice.engine.call import backend_for
from lattice.engine.operators.operator import operator
from lattice.engine.operators.vmap import one_by_one
from lattice.kernels.interface.jobs import Transcripts
from lattice.kernels.reference import jobs as plain


def beside(scores: Tensor, given: Transcripts, width: int) -> Transcripts:
    """Return `given` as padded int64 on the device of `scores`, in few operations there."""
    lengths, targets, counts = given
    if targets.is_cpu and counts.is_cpu:
        given = plain.pad(given, width)._replace(lengths=lengths)
    on_host = {name: each for name, each in given._asdict().items() if each.is_cpu}
    if len(on_host) > 1 and not scores.is_cpu:  # They cross in one copy.
        joined = moved(torch.cat([each.flatten() for each in on_host.values()]), scores.device)
        parts = joined.split([each.numel() for each in on_host.values()])
        pairs = zip(on_host.items(), parts, strict=True)
        given = given._replace(**{name: part.view(each.shape) for (name, each), part in pairs})
    given = Transcripts(*[moved(each, scores.device) for each in given])
    if given.targets.dim() == 2 and all(each.dtype == torch.int64 for each in given):
        return given
    return _pad(*given, width, backend_for(scores))


def _empty_padded(
    lengths: Tensor, targets: Tensor, counts: Tensor, width: int, _: str
) -> Transcripts:
    shapes = lengths.shape, (lengths.shape[0], width), lengths.shape
    return Transcripts(*(lengths.new_empty(each, dtype=torch.int64) for each in shapes))


@operator(_empty_padded, vmap=one_by_one)
def _pad(lengths: Tensor, targets: Tensor, counts: Tensor, width: int, backend: str) -> Transcripts:
    given = Transcripts(lengths, targets, counts)
    pairs = zip(kernels(backend).pad(given, width), given, strict=True)
    return Transcripts(*[new.clone() if new is old else new.contiguous() for new, old in pairs])


class _Nodes(NamedTuple):
    columns: Tensor
    steps: Tensor


def node_columns(batch: Transcripts, blank: int, positions: int, skew: bool) -> _Nodes:
    return _node_columns(*batch, blank, positions, skew, backend_for(batch.lengths))


@operator(
    lambda x, _, __, blank, positions, *___: _Nodes(
        x.new_empty(x.shape[0], positions, 2), x.new_empty(x.shape)
    )
)
def _node_columns(
    lengths: Tensor,
    targets: Tensor,
    counts: Tensor,
    blank: int,
    positions: int,
    skew: bool,
    backend: str,
) -> _Nodes:
    batch = Transcripts(lengths, targets, counts)
    return _Nodes(*kernels(backend).node_columns(batch, blank, positions, skew))


class NodePlaces(NamedTuple):
    """Where the arcs of node (t, u) lie among a sequence's flattened scores."""

    frames: int
    positions: int
    frame_stride: int
    position_stride: int
    stays: int  # that of node (0, 0) which keeps the position
    leaves: int  # and that which advances it


def windows(
    posteriors: Tensor, places: NodePlaces, batch: Transcripts, width: int, rise: int
) -> Tensor:
    """The `posteriors` [B, steps, columns] are those of the arcs."""
    return _windows(posteriors, places, batch, width, rise, backend_for(posteriors))


@operator(
    lambda x, places, batch, width, *_: batch.lengths.new_empty(x.shape[0], places.frames, width)
)
def _windows(
    posteriors: Tensor, places: NodePlaces, batch: Transcripts, width: int, rise: int, backend: str
) -> Tensor:
    (size, steps, columns), flat = posteriors.shape, posteriors.contiguous()
    shape, strides = (size, *places[:2]), (steps * columns, *places[2:4])
    arcs = [flat.as_strided(shape, strides, flat.storage_offset() + at) for at in places[4:]]
    return kernels(backend).windows(arcs[0], arcs[1], batch, width, rise)

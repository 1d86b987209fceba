"""A batch of graphs as the argument of a traced operator, which takes only tensors and numbers."""

from typing import NamedTuple

import torch

from lattice.graphs.structure.base import KINDS, Batch


class PackedBatch(NamedTuple):
    """A `Batch` whose structure is described by its `kind`, some `numbers` and a `key`."""

    kind: str
    numbers: list[int]
    key: torch.Tensor | None
    labels: torch.Tensor | None
    sizes: torch.Tensor | None


AnyBatch = Batch | PackedBatch


def pack(batch: Batch) -> PackedBatch:
    numbers, key = batch.structure.describe()
    return PackedBatch(batch.structure.kind, numbers, key, batch.labels, batch.sizes)


def unpack(batch: AnyBatch, size: int) -> Batch:
    """Return the graphs of `size` sequences, from inside an operator."""
    if isinstance(batch, Batch):
        return batch
    return Batch(KINDS[batch.kind].described(batch.numbers, batch.key, size), *batch[3:])

"""Checks of values, which `validate=False` skips.

Each is an operator that returns the lengths. Using those keeps `torch.compile` from dropping the
check. All the values of one call cross to the host together, so a GPU is waited for once.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from lattice.engine.library import operator
from lattice.engine.packing import Packed, unpack
from lattice.errors import InputError
from lattice.graphs.batch import GraphBatch

Array = NDArray[Any]


def same_lengths(lengths: torch.Tensor, *_: object) -> torch.Tensor:
    """The result's shape, for any of these operators."""
    return lengths.new_empty(lengths.shape)


def on_host(*tensors: torch.Tensor) -> list[Array]:
    """Return integer or floating-point tensors as arrays, after one wait for their device."""
    wide = [each.double() if each.is_floating_point() else each for each in tensors]
    copies = [each.to("cpu", non_blocking=each.is_cuda) for each in wide]
    for device in {each.device for each in tensors if each.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return [each.numpy(force=True) for each in copies]


def require_lengths(lengths: Array, name: str, most: int, because: str) -> None:
    """Refuse lengths outside 0 to `most`."""
    if lengths.size and (lengths.min() < 0 or lengths.max() > most):
        at = int(((lengths < 0) | (lengths > most)).argmax())
        reason = "a length cannot be negative" if lengths[at] < 0 else because
        raise InputError(f"{name}[{at}] is {lengths[at]}, but {reason}")


def require_labels(largest: Sequence[int], name: str, of: str, classes: int) -> None:
    """Refuse graphs whose `largest` labels are no columns of the tensor called `of`."""
    for at, label in enumerate(largest):
        if label >= classes:
            which = f"{name}[{at}]" if len(largest) > 1 else name
            raise InputError(
                f"{which} has label {label}, but {of} has {classes} columns (0 to {classes - 1})"
            )


def unaligned(at: int, total: float, of: str) -> InputError:
    """Return the error for a transcript that fits, but whose best path's `total` is not finite."""
    cause = "NaN or +inf" if math.isnan(total) else "-inf on every path"
    return InputError(f"targets[{at}] cannot be aligned, because {of}[{at}] has {cause}")


def fetch_with_labels(graphs: GraphBatch, *tensors: torch.Tensor) -> list[Any]:
    """Return each graph's largest label, and then `tensors` on the host."""
    if graphs._graphs is not None:
        return [[labels.max(initial=-1) for labels in graphs._labels()], *on_host(*tensors)]
    return on_host(graphs._arc_list()[2].amax(1), *tensors)


@operator(same_lengths)
def _check_sweep(
    lengths: torch.Tensor,
    graphs: list[torch.Tensor],
    offsets: list[int] | None,
    steps: int,
    classes: int,
    tropical: bool,
) -> torch.Tensor:
    largest, values = fetch_with_labels(unpack(graphs, offsets, tropical), lengths)
    require_lengths(values, "lengths", steps, f"scores has {steps} steps")
    require_labels(largest, "graphs", "scores", classes)
    return lengths.clone()


def check_sweep(scores: torch.Tensor, graphs: Packed, lengths: torch.Tensor) -> torch.Tensor:
    """Check a query's lengths and labels."""
    sizes = scores.shape[1], scores.shape[2]
    return _check_sweep(lengths, graphs.tensors, graphs.offsets, *sizes, graphs.tropical)

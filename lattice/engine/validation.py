"""Checks of values, which `validate=False` skips.

Each check is an operator that returns a copy of its first argument. The caller goes on with that
copy, so `torch.compile` cannot drop the check as unused. All the values of one call cross to the
host together, so that a GPU is synchronised once.
"""

import math
from typing import Any

import torch
from numpy.typing import NDArray

from lattice.engine.operator import Function, operator
from lattice.engine.packing import OperatorGraphs, unpack
from lattice.engine.vmap import one_by_one
from lattice.errors import InputError
from lattice.semirings import Semiring

Array = NDArray[Any]


def check_operator(check: Function) -> Function:
    """Register `check`, which returns a copy of its first argument, as an operator."""
    first = next(iter(check.__annotations__))
    return operator(lambda **given: given[first].new_empty(given[first].shape), vmap=one_by_one)(
        check
    )


def on_host(*tensors: torch.Tensor) -> list[Array]:
    """Return integer or floating-point tensors as arrays, synchronising each device once."""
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


def require_labels(largest: Array, name: str, of: str, classes: int) -> None:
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


def checked_lengths(
    scores: torch.Tensor, graphs: OperatorGraphs, lengths: torch.Tensor, semiring: Semiring
) -> torch.Tensor:
    """Return a query's `lengths`, after checking them and its graphs' labels."""
    _, steps, classes = scores.shape
    return _check_sweep(lengths, graphs, semiring, steps, classes)


@check_operator
def _check_sweep(
    lengths: torch.Tensor, graphs: OperatorGraphs, semiring: Semiring, steps: int, classes: int
) -> torch.Tensor:
    largest, values = on_host(unpack(graphs, semiring).largest_labels(), lengths)
    require_lengths(values, "lengths", steps, f"scores has {steps} steps")
    require_labels(largest, "graphs", "scores", classes)
    return lengths.clone()

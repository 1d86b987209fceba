"""Checks of values, which `validate=False` skips.

Each check is an operator that returns its first argument. The caller goes on with that
result, so `torch.compile` cannot drop the check as unused. All the values of one call cross to the
host together, so that a GPU is synchronised once.
"""

import functools
import math
from typing import Any, cast

import torch
from numpy.typing import NDArray

from lattice.engine.operator import Function, operator
from lattice.engine.packing import OperatorGraphs, unpack
from lattice.engine.vmap import one_by_one
from lattice.errors import InputError, warn
from lattice.graphs.layouts.dense import Dense
from lattice.semirings import Semiring

Array = NDArray[Any]


def check_operator(check: Function) -> Function:
    """Register `check`, which returns its first argument or a copy of it, as an operator."""
    first = next(iter(check.__annotations__))

    @functools.wraps(check)
    def copying(**given: Any) -> torch.Tensor:
        result: torch.Tensor = check(**given)
        return result.clone() if result is given[first] else result

    def fake(**given: Any) -> torch.Tensor:
        result: torch.Tensor = given[first].new_empty(given[first].shape)
        return result

    return cast(Function, operator(fake, vmap=one_by_one, eager=check)(copying))


def on_host(*tensors: torch.Tensor) -> list[Array]:
    """Return integer or floating-point tensors as arrays, synchronising each device once."""
    copies, devices = [], set()
    for each in tensors:
        copy = each.double() if each.is_floating_point() else each
        if each.is_cuda:
            copy = copy.to("cpu", non_blocking=True)
            devices.add(each.device)
        copies.append(copy)
    for device in devices:
        torch.cuda.current_stream(device).synchronize()
    return [each.numpy(force=True) for each in copies]


def require_lengths(lengths: Array, name: str, most: int, because: str) -> None:
    """Refuse lengths outside 0 to `most`."""
    listed = lengths.tolist()  # For a batch's worth, Python is faster than NumPy.
    if listed and (min(listed) < 0 or max(listed) > most):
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
    batch = unpack(graphs, semiring)
    largest, values = on_host(batch.largest_labels(), lengths)
    require_lengths(values, "lengths", steps, f"scores has {steps} steps")
    require_labels(largest, "graphs", "scores", classes)
    is_chain = batch.graphs is None and isinstance(batch.tensors.arcs, Dense)
    if is_chain and classes > batch.most_labels():
        warn(
            f"scores has {classes} columns, but the Markov chain has {batch.most_labels()} states "
            "and ignores the rest: if scores is [B, S, T], transpose it, and otherwise slice it"
        )
    return lengths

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
from torch import Tensor

from lattice._checks import length_vector
from lattice._tensors import moved
from lattice.engine.operators.operator import Function, operator
from lattice.engine.operators.packing import AnyBatch, unpack
from lattice.engine.operators.vmap import one_by_one
from lattice.errors import InputError
from lattice.graphs.batch import Graphs, read_graphs
from lattice.graphs.core.building import require_values
from lattice.graphs.core.handles import owners_of
from lattice.graphs.structure.base import Batch
from lattice.graphs.weights import Watch

Array = NDArray[Any]


def check_operator(check: Function) -> Function:
    """Register `check`, which returns its first argument or a copy of it, as an operator."""

    @functools.wraps(check)
    def copying(first: Tensor, *others: Any) -> Tensor:
        result: Tensor = check(first, *others)
        return result.clone(memory_format=torch.contiguous_format) if result is first else result

    def fake(first: Tensor, *_: Any) -> Tensor:
        return first.new_empty(first.shape)

    return cast(Function, operator(fake, vmap=one_by_one, eager=check)(copying))


def on_host(*tensors: Any) -> list[Any]:
    """Return tensors on the host, synchronising each device once. Anything else stays as it is."""
    copies, devices = [], set()
    for each in tensors:
        if isinstance(each, Tensor) and not each.is_cpu:
            devices |= {each.device} if each.is_cuda else set()
            copies.append(each.to("cpu", non_blocking=each.is_cuda))
        else:
            copies.append(each)
    for device in devices:
        torch.cuda.current_stream(device).synchronize()
    return copies


def arrays_on_host(*tensors: Tensor) -> list[Array]:
    """As `on_host`, with any floats in float64."""
    copies = on_host(*tensors)
    return [
        (each.double() if each.is_floating_point() else each).numpy(force=True) for each in copies
    ]


def require_lengths(lengths: Tensor | Array, name: str, most: int, because: str) -> None:
    """Refuse lengths outside 0 to `most`. `because` has `{}` where it names that."""
    listed = lengths.tolist()  # For a batch's worth, Python is faster than NumPy.
    if listed and (min(listed) < 0 or max(listed) > most):
        at, length = next(each for each in enumerate(listed) if not 0 <= each[1] <= most)
        reason = "a length cannot be negative" if length < 0 else because.replace("{}", str(most))
        raise InputError(f"{name}[{at}] is {length}, but {reason}")


def read_lengths(given: Any, name: str, of: Tensor, axis: int, room: str, validate: bool) -> Tensor:
    """Return [B] lengths along an `axis`, all of it by default. `room` is as `because` above."""
    if given is None:
        return of.new_full(of.shape[:1], of.shape[axis], dtype=torch.int64)
    lengths = length_vector(given, name, of.shape[0], meta=of.is_meta)
    lengths = _check_room(lengths, name, of.shape[axis], room) if validate else lengths
    return moved(lengths.clamp(0, of.shape[axis]), of.device)


@check_operator
def _check_room(lengths: Tensor, name: str, most: int, room: str) -> Tensor:
    require_lengths(on_host(lengths)[0], name, most, room)
    return lengths


def require_labels(largest: Tensor | list[int], name: str, of: str, classes: int) -> None:
    """Refuse graphs whose `largest` labels are no columns of the tensor called `of`."""
    for at, label in enumerate(largest if isinstance(largest, list) else largest.tolist()):
        if label >= classes:
            which = f"{name}[{at}]" if len(largest) > 1 else name
            raise InputError(
                f"{which} has label {label}, but {of} has {classes} columns (0 to {classes - 1})"
            )


def unaligned(at: int, total: float, of: str) -> InputError:
    """Return the error for a transcript that fits, but whose best path's `total` is not finite."""
    cause = "NaN or +inf" if math.isnan(total) else "-inf on every path"
    return InputError(f"targets[{at}] cannot be aligned, because {of}[{at}] has {cause}")


def checked_graphs(graphs: Graphs, name: str, scores: Tensor) -> tuple[Batch, Tensor | None]:
    """Return a user's graphs for `scores`. Weights that are out of date are always refused."""
    batch, weights, watches = read_graphs(graphs, name, scores.shape[0])
    batch.structure.check_columns(scores.shape[2])
    if (tensor := batch.sizes if weights is None else weights) is not None and not scores.is_meta:
        require_values(tensor, "weight")
    return batch, None if weights is None else watched(weights, watches)


def watched(weights: Tensor, watches: list[Watch]) -> Tensor:
    """Return `weights`. A traced program checks their `watches` each time that it runs."""
    if not (watches and torch.compiler.is_compiling()):
        return weights
    if torch.compiler.is_exporting():
        raise InputError(
            "torch.export would freeze a parameter that a graph or a topology was built from: "
            "build that in `forward`, or keep it in a loss module"
        )
    handles = torch.stack([watch.handle for watch in watches])
    return weights + _check_watches(handles, torch.is_grad_enabled())[0]


@check_operator
def _check_watches(handles: Tensor, is_recording: bool) -> Tensor:
    for watch in owners_of(handles):
        watch.check(is_recording)
    return torch.zeros_like(handles)


def checked_lengths(scores: Tensor, graphs: tuple[Batch, Tensor | None], lengths: Tensor) -> Tensor:
    """Return a query's `lengths`, after checking them and its graphs' labels."""
    (_, steps, classes), (batch, weights) = scores.shape, graphs
    return _check_sweep(
        lengths, None if weights is None else weights.detach(), batch, steps, classes
    )


@check_operator
def _check_sweep(
    lengths: Tensor, weights: Tensor | None, graphs: AnyBatch, steps: int, classes: int
) -> Tensor:
    batch = unpack(graphs, len(lengths))
    largest, values = on_host(batch.structure.largest_labels(batch, weights, classes), lengths)
    require_lengths(values, "lengths", steps, "scores has {} steps")
    require_labels(largest, "graphs", "scores", classes)
    return lengths

"""Checks of types, shapes and options. They read no tensor's values, so they always run."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, cast

import numpy as np
import torch

from lattice._tensors import near_float64
from lattice._torch import refuse_tangent
from lattice.errors import InputError

Integers = torch.Tensor | Sequence[Any] | int
"""A tensor of any integer type on any device, or lists."""

_FLOATING = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_REDUCTIONS = ("none", "mean", "sum")


def instance(value: object, kind: Any, name: str, what: str | None = None) -> Any:
    """Return `value` if it is of that `kind`, which an error calls `what`, or else by its name."""
    if not isinstance(value, kind):
        raise InputError(f"{name} must be a {what or kind.__name__}, but is {type(value).__name__}")
    return value


def floating(value: object, name: str, *axes: str) -> torch.Tensor:
    """Return a floating-point tensor that has one of two shapes `axes`, such as "B, T, C"."""
    if not isinstance(value, torch.Tensor):
        raise InputError(f"{name} must be a tensor, but is {type(value).__name__}")
    if value.dtype not in _FLOATING or value.layout != torch.strided:
        raise InputError(
            f"{name} must be a dense float32, float64, float16 or bfloat16 tensor, "
            f"but is {value.dtype} with layout {value.layout}"
        )
    commas = value.dim() - 1
    if commas != axes[0].count(",") and commas not in [each.count(",") for each in axes]:
        expected = " or ".join(f"[{each}]" for each in axes)
        raise InputError(f"{name} must have shape {expected}, but has {list(value.shape)}")
    refuse_tangent(value, name)
    return value


def scores_tensor(value: object, name: str, *axes: str) -> torch.Tensor:
    """As `floating`, where the last axis is classes."""
    scores = floating(value, name, *axes)
    if scores.shape[-1] == 0:
        raise InputError(f"{name} has shape {list(scores.shape)}, but needs at least one class")
    return scores


def companion(value: object, name: str, axes: str, scores: torch.Tensor) -> torch.Tensor:
    """As `floating`, for a tensor that must be on the device of `scores`."""
    tensor = floating(value, name, axes)
    if tensor.device != scores.device:
        raise InputError(f"{name} is on {tensor.device}, but the scores are on {scores.device}")
    return tensor


def require_like_scores(value: object, name: str, axes: str, scores: torch.Tensor) -> None:
    """As `companion`, for a tensor that must have the shape of `scores` too."""
    shape = companion(value, name, axes, scores).shape
    if shape != scores.shape:
        raise InputError(
            f"{name} must have the shape of scores, {list(scores.shape)}, but has {list(shape)}"
        )


def _as_tensor(value: object, name: str) -> torch.Tensor:
    try:
        return value if isinstance(value, torch.Tensor) else torch.tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InputError(
            f"{name} must be a tensor or a rectangular list of integers, "
            f"but is {type(value).__name__}: {error}"
        ) from None


def _holds_integers(tensor: torch.Tensor) -> bool:
    is_other = tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool
    return not is_other or tensor.numel() == 0


def integers(
    value: object, name: str, *, floats: bool = False, meta: bool = False, int32: bool = False
) -> torch.Tensor:
    """Return an int64 tensor on its own device.

    With `floats`, floating types pass unchanged. With `meta`, the tensor need not have values.
    With `int32`, that type passes unchanged on a GPU, where converting it would take a launch.
    """
    tensor = value if isinstance(value, torch.Tensor) else _as_tensor(value, name)
    if tensor.is_meta and not meta:
        raise InputError(f"{name} is on the meta device, but its values are needed")
    if tensor.dtype == torch.int64:
        return tensor
    if tensor.dtype == torch.int32:
        return tensor if int32 and tensor.is_cuda else tensor.long()
    if tensor.is_floating_point() and floats:
        return tensor.detach()
    if not _holds_integers(tensor):
        raise InputError(f"{name} must hold integers, but is {tensor.dtype}")
    return tensor.long()


def shaped_integers(value: object, name: str, axes: str) -> torch.Tensor:
    """Return an int64 tensor of the shape `axes`, such as "B, U". An empty list has any shape."""
    tensor, dimensions = _as_tensor(value, name), axes.count(",") + 1
    if tensor.dim() < dimensions and tensor.numel() == 0:
        tensor = tensor.reshape((0,) * dimensions)
    if tensor.dim() != dimensions or not _holds_integers(tensor):
        raise InputError(
            f"{name} must be integers of shape [{axes}], but is {tensor.dtype} {list(tensor.shape)}"
        )
    return tensor.long()


def length_vector(
    value: object, name: str, size: int, *, meta: bool = False, int32: bool = False
) -> torch.Tensor:
    """Return [size] int64, on its own device. The options are those of `integers`."""
    lengths = integers(value, name, meta=meta, int32=int32)
    if lengths.shape == (size,):
        return lengths
    if lengths.numel() != size or (lengths.dim() > 1 and lengths.shape[0] != size):
        raise InputError(
            f"{name} must have shape [{size}], a length for each sequence, "
            f"but has {list(lengths.shape)}"
        )
    return lengths.reshape(size)


def _scalar(value: Any) -> Any:
    """Unwrap a constant that came as a tensor or an array."""
    is_wrapped = isinstance(value, (torch.Tensor, np.ndarray)) and value.ndim == 0
    return value.item() if is_wrapped and not getattr(value, "requires_grad", False) else value


def number(value: Any, name: str, *, least: float = -math.inf, finite: bool = True) -> float:
    """Return an option as a float."""
    if type(value) is float and least <= value and -math.inf < value < math.inf:
        return value
    value = _scalar(value)
    is_number = isinstance(value, (int, float, np.number, torch.SymFloat))
    if not is_number or not value >= least or (finite and not -math.inf < value < math.inf):
        bound = "" if least == -math.inf else f", {least} or more"
        raise InputError(f"{name} is {value!r}, but must be a {'finite ' * finite}number{bound}")
    return float(value)


def refuse_probabilities(frames: torch.Tensor, name: str) -> None:
    """Refuse [T, C] scores whose first frames are each a distribution, and so are no logs."""
    first = near_float64(frames[:8]).double()
    # A few logits may add up to about 1 by chance. Many that do may be rounded probabilities.
    slack = 0.02 if first.numel() >= 16 else 2 * max(torch.finfo(frames.dtype).eps, 1e-7)
    is_positive = len(first) and first.shape[1] > 1 and first.min() >= 0
    if is_positive and (first.sum(1) - 1).abs().max() < slack:
        raise InputError(f"{name} holds probabilities, but must hold their logs: take `.log()`")


def class_index(value: Any, name: str, classes: int, of: str, *, from_end: bool = False) -> int:
    """Return an option that names one of the `classes` of the tensor called `of`."""
    value = value if type(value) is int else _scalar(value)
    if isinstance(value, bool) or not isinstance(value, (int, np.integer, torch.SymInt)):
        raise InputError(f"{name} is {value!r}, but must be an integer")
    low = -classes if from_end else 0
    if not low <= value < classes:
        raise InputError(
            f"{name} is {value}, but {of} has {classes} classes ({low} to {classes - 1})"
        )
    return int(value + classes if value < 0 else value)


def whole(value: Any, name: str, *, least: int = 0, most: int | None = None) -> int:
    """Return an option that is an integer from `least` to `most`."""
    is_integer = isinstance(value, (int, Integral, torch.SymInt)) and not isinstance(value, bool)
    if not is_integer or value < least or (most is not None and value > most):
        bounds = f", {least} or more" if most is None else f" from {least} to {most}"
        raise InputError(f"{name} is {value!r}, but must be an integer{bounds}")
    return cast(int, value) if isinstance(value, torch.SymInt) else int(value)


def flag(value: Any, name: str) -> bool:
    """Return an option that is true or false."""
    if type(value) is not bool and (not isinstance(value, (int, np.bool_)) or value not in (0, 1)):
        raise InputError(f"{name} is {value!r}, but must be True or False")
    return bool(value)


def one_of(value: object, name: str, choices: tuple[str, ...]) -> str:
    """Return an option that is one of a few words."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")
    return value


def word_list(words: object) -> list[str]:
    """Return a list of words, given that or a string with spaces between them."""
    given = words.split() if isinstance(words, str) else words
    listed = list(instance(given, Iterable, "words", "string or a list"))
    for word in listed:
        if not isinstance(word, str):
            instance(word, str, f"the word {word!r}", "string")
    return listed


def read_reduction(reduction: object) -> str:
    """Return the reduction's name. As in torch's C++ operators, it may be given as 0, 1 or 2."""
    if type(reduction) is str and reduction in _REDUCTIONS:
        return reduction
    is_number = type(reduction) is int and 0 <= reduction < len(_REDUCTIONS)
    return (
        _REDUCTIONS[cast(int, reduction)]
        if is_number
        else one_of(reduction, "reduction", _REDUCTIONS)
    )


def require_known_format(state: dict[str, Any], what: str, newest: int) -> None:
    """Refuse a pickle's `state` that a later release wrote."""
    if state["version"] > newest:
        raise InputError(
            f"this {what} was saved in format {state['version']}, but this release of lattice "
            f"reads up to format {newest}: upgrade lattice"
        )

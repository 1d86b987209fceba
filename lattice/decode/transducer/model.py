"""Calling a user's predictor and joiner on rows from many hypotheses at once."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lattice._tensors import moved, widened
from lattice.engine.validation import Array, on_host
from lattice.errors import InputError

Predictor = Callable[[Tensor, Any], tuple[Tensor, Any]]
Joiner = Callable[[Tensor, Tensor], Tensor]

_FIRST_ROWS = 7
"""The first call has so many, so that an axis of layers is not taken for that of hypotheses."""


class Prediction(NamedTuple):
    """One hypothesis's row of what the predictor returned."""

    output: Tensor
    state: tuple[Tensor, ...]  # the tensors of the nest
    nest: Any  # the state, with a shape in place of each tensor


class Choices(NamedTuple):
    """The log-probabilities at one node."""

    tokens: Array  # the likely ones, in rising order, without the blank
    scores: Array  # theirs
    blank: float
    durations: list[float]


def predict(
    predictor: Predictor, before: list[Any], tokens: list[int], device: torch.device
) -> list[Prediction]:
    """Return the predictions after one more token each, or if all `before` are None the first.

    States of like shapes share a call.
    """
    if before and before[0] is None:
        blanks = torch.full((_FIRST_ROWS,), tokens[0], device=device)
        return _rows(predictor(blanks, None), _FIRST_ROWS)[:1] * len(before)
    found, waiting = list(before), list(range(len(before)))
    while waiting:
        nest = before[waiting[0]].nest
        alike = [at for at in waiting if before[at].nest == nest]
        waiting = [at for at in waiting if before[at].nest != nest]
        stacked = map(torch.stack, zip(*[before[at].state for at in alike], strict=True))
        given = indices([tokens[at] for at in alike], device)
        result = predictor(given, _mapped(nest, lambda _: next(stacked)))  # noqa: B023
        for at, row in zip(alike, _rows(result, len(alike)), strict=True):
            found[at] = row
    return found


def _rows(result: Any, count: int) -> list[Prediction]:
    if not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise InputError(
            f"predictor must return a pair of its output and its state, but returned a "
            f"{type(result).__name__}"
        )
    parts: list[tuple[Tensor, ...]] = []

    def split(value: object, name: str = "state") -> torch.Size:
        if not isinstance(value, Tensor):
            raise InputError(
                f"predictor's {name} holds a {type(value).__name__}, but must be made of tensors"
            )
        if value.shape[:1] != (count,):
            raise InputError(
                f"predictor's {name} has a tensor of shape {list(value.shape)} for {count} tokens, "
                "but its axis 0 must be the batch of hypotheses"
                + ": transpose an LSTM's [layers, N, H]"
                * (value.shape[1:2] == (count,))
            )
        parts.append(value.unbind())
        return value.shape[1:]

    split(result[0], "output")
    nest = _mapped(result[1], split)
    return [Prediction(row[0], row[1:], nest) for row in zip(*parts, strict=True)]


def _mapped(nest: Any, change: Callable[[Any], Any]) -> Any:
    """Return tuples, lists and dicts like `nest`, with each leaf changed unless it is None."""
    if isinstance(nest, dict):
        return {key: _mapped(each, change) for key, each in nest.items()}
    if isinstance(nest, (tuple, list)) and not isinstance(nest, torch.Size):
        return getattr(nest, "_make", type(nest))([_mapped(each, change) for each in nest])
    return None if nest is None else change(nest)


def indices(values: list[int], device: torch.device) -> Tensor:
    return moved(torch.from_numpy(np.array(values, np.int64)), device)


def read_choices(logits: Tensor, durations: int, blank: int, reach: float) -> list[Choices]:
    """Return each row's tokens within `reach` of its best class. Only those leave the device.

    A row that cannot be normalised has NaN as its blank.
    """
    logits, classes = widened(logits), logits.shape[1] - durations
    tokens = logits[:, :classes].log_softmax(1)
    others = [tokens.amax(1, keepdim=True), tokens[:, blank, None]]
    if durations:
        others.append(logits[:, classes:].log_softmax(1))
    summary = torch.cat(others, 1)
    floors = (others[0] - reach).clamp_(min=torch.finfo(tokens.dtype).min)
    tokens[:, blank] = -math.inf
    if tokens.is_cpu:  # NumPy finds them several times as fast.
        places = torch.from_numpy(np.flatnonzero(tokens.numpy() >= floors.numpy()))
    else:
        places = (tokens >= floors).flatten().nonzero()[:, 0]
    listed, scores, rows = (each.numpy() for each in on_host(places, tokens.take(places), summary))
    rows[np.isnan(rows).any(1), 1] = math.nan
    ends = listed.searchsorted(np.arange(len(rows) + 1) * classes).tolist()
    listed = listed % classes
    return [
        Choices(listed[first:end], scores[first:end], row[1], row[2:])
        for (first, end), row in zip(itertools.pairwise(ends), rows.tolist(), strict=True)
    ]

"""Serving a batch's searches with few calls of the predictor and the joiner.

A call costs much the same for a few rows as for one. So each call also serves the nodes that are
likely to be needed later, and the predictor, whose calls cost most, waits for as long as the
sequence with the most frames left can go on without it.
"""

import math

import torch
from torch import Tensor

from lattice.decode.transducer.model import Model, indices
from lattice.decode.transducer.nodes import Prefix
from lattice.decode.transducer.search import BeamSearch
from lattice.errors import InputError

_Row = tuple[int, int, Prefix]
"""A sequence, and a node's frame and prefix."""

_FEW_ROWS, _MOST_ROWS, _MOST_AHEAD = 32, 2048, 8
"""Of one call of the joiner. With few, it also gets up to so many frames that blanks lead to."""


@torch.no_grad()
def search_batch(
    model: Model, searches: list[BeamSearch], encoded: Tensor, first: int, ends: list[int]
) -> None:
    """Advance each search to its frame in `ends`. `encoded` [B, T, H] begins at frame `first`."""
    frames, stride = encoded.flatten(0, 1), encoded.shape[1]
    active = ready = list(range(len(searches)))
    while True:
        for at in ready:
            searches[at].advance(ends[at])
        if not (active := [at for at in active if searches[at].needed]):
            return
        last = max(active, key=lambda at: ends[at] - searches[at].needed[0].frame)
        predicts = not searches[last].is_predicted()
        ready = active if predicts else [at for at in active if searches[at].is_predicted()]
        rows = [
            (at, each.frame, each.prefix)
            for at in ready
            for each in searches[at].likely
            if each.frame < ends[at] and each.frame not in each.prefix.choices
        ]
        if predicts:
            _predict(model, rows, frames.device)
        else:
            rows = [each for each in rows if each[2].prediction]
        if not model.durations and (ahead := min(_FEW_ROWS // len(rows), _MOST_AHEAD)) > 1:
            rows = _with_later_frames(rows, ahead, ends)
        for begin in range(0, len(rows), _MOST_ROWS):
            some = rows[begin : begin + _MOST_ROWS]
            places = indices([at * stride + frame - first for at, frame, _ in some], frames.device)
            _join(model, searches, some, frames.index_select(0, places))


def _predict(model: Model, rows: list[_Row], device: torch.device) -> None:
    new = list({prefix: None for _, _, prefix in rows if not prefix.prediction})
    found = model.predict([each.before for each in new], [each.token for each in new], device)
    for prefix, prediction in zip(new, found, strict=True):
        prefix.prediction, prefix.before = prediction, None


def _with_later_frames(rows: list[_Row], count: int, ends: list[int]) -> list[_Row]:
    return list({
        (at, later, prefix): None
        for at, frame, prefix in rows
        for later in range(frame, min(frame + count, ends[at]))
        if later not in prefix.choices
    })  # fmt: skip


def _join(model: Model, searches: list[BeamSearch], rows: list[_Row], frames: Tensor) -> None:
    logits = model.join(frames, [prefix.prediction for _, _, prefix in rows])
    # Searches with hotwords and without them want other classes.
    wanted = [searches[at].classes for at, _, _ in rows]
    for classes in set(wanted):
        found = model.choices(logits, *classes)
        for (at, frame, prefix), choices, own in zip(rows, found, wanted, strict=True):
            if math.isnan(choices[1]):
                cause = "joiner(...) has NaN or +inf, or is -inf throughout,"
                if not prefix.prediction[0].isfinite().all():
                    cause = "predictor's output has NaN or an infinity"
                where = f"at frame {frame} of sequence {at}, after {prefix.length} tokens"
                raise InputError(f"{cause} {where}")
            if own == classes:
                prefix.choices[frame] = choices

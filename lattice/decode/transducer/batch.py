"""Serving a batch's searches with few calls of the predictor and the joiner."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lattice._checks import floating
from lattice.decode.tokens import Tokens
from lattice.decode.transducer.model import Joiner, Predictor, indices, predict, read_choices
from lattice.decode.transducer.search import BeamSearch, Prefix
from lattice.errors import InputError

_MOST_ROWS = 2048
"""Of one call of the joiner."""


class Model(NamedTuple):
    predictor: Predictor
    joiner: Joiner
    tokens: Tokens
    durations: int


@torch.no_grad()
def search_batch(
    model: Model, searches: list[BeamSearch], encoded: Tensor, first: int, ends: list[int]
) -> None:
    """Advance each search to its frame in `ends`. `encoded` [B, T, ...] begins at frame `first`.

    A call costs much the same for few rows as for many, the predictor's most of all. So each call
    also serves the nodes that are likely to be needed later, and the predictor waits while the
    sequence with the most frames left can go on without it.
    """
    reach, encoded = max([each.reach for each in searches], default=0), encoded.contiguous()
    active = ready = list(range(len(searches)))
    while True:
        for at in ready:
            searches[at].advance(ends[at])
        if not (active := [at for at in active if searches[at].needed]):
            return
        ready = [at for at in active if all(each.prefix.prediction for each in searches[at].needed)]
        if max(active, key=lambda at: ends[at] - searches[at].needed[0].frame) not in ready:
            ready = active
        wanted = [
            (at, each.frame, each.prefix)
            for at in ready
            for each in searches[at].likely
            if each.frame < ends[at] and each.frame not in each.prefix.choices
        ]
        if ready is active:
            new = list(dict.fromkeys([prefix for _, _, prefix in wanted if not prefix.prediction]))
            found = predict(
                model.predictor,
                [each.before for each in new],
                [each.token for each in new],
                encoded.device,
            )
            for prefix, prediction in zip(new, found, strict=True):
                prefix.prediction, prefix.before = prediction, None
        rows = [each for each in wanted if each[2].prediction]
        for begin in range(0, len(rows), _MOST_ROWS):
            _join(model, rows[begin : begin + _MOST_ROWS], encoded, first, reach)


def _join(
    model: Model, rows: list[tuple[int, int, Prefix]], encoded: Tensor, first: int, reach: float
) -> None:
    places = indices(
        [at * encoded.shape[1] + frame - first for at, frame, _ in rows], encoded.device
    )
    outputs = torch.stack([prefix.prediction.output for _, _, prefix in rows])
    logits = floating(
        model.joiner(encoded.flatten(0, 1).index_select(0, places), outputs), "joiner(...)", "N, V"
    )
    if len(logits) != len(rows):
        raise InputError(
            f"joiner(...) has shape {list(logits.shape)}, but was given {len(rows)} rows"
        )
    name = "joiner(...)" + f"[:, :-{model.durations}]" * (model.durations > 0)
    model.tokens.require_width(logits.shape[1] - model.durations, name)
    found = read_choices(logits, model.durations, model.tokens.blank, reach)
    for (at, frame, prefix), choices in zip(rows, found, strict=True):
        if math.isnan(choices.blank):
            cause = "joiner(...) has NaN or +inf, or is -inf throughout,"
            if not prefix.prediction.output.isfinite().all():
                cause = "predictor's output has NaN or an infinity"
            raise InputError(
                f"{cause} at frame {frame} of sequence {at}, after {prefix.length} tokens"
            )
        prefix.choices[frame] = choices

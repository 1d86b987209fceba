"""Checks that the transducers share."""

import numpy as np
from torch import Tensor

from lattice._checks import companion, floating, number, one_of, scores_tensor
from lattice.engine.call import to_working_device
from lattice.engine.transcripts import Names
from lattice.engine.validation import check_operator, on_host
from lattice.errors import InputError

NAMES = Names("logits", "logit_lengths")


def read_grid(logits: object, name: str) -> Tensor:
    """Check a transducer's scores, and return them on the working device."""
    scores = scores_tensor(logits, name, "B, T, U + 1, V")
    if scores.shape[2] == 0:
        raise InputError(f"{name} has shape {list(scores.shape)}, but needs a row for u = 0")
    return to_working_device(scores)


def read_variant(variant: object) -> str:
    return one_of(variant, "variant", ("regular", "modified", "constrained"))


@check_operator
def check_positions(ranges: Tensor, positions: int) -> Tensor:
    """Return `ranges`, if none is past the positions of `predicted`."""
    values = on_host(ranges)[0].numpy()
    if values.max(initial=0) >= positions:
        at = np.argwhere(values >= positions)[0].tolist()
        raise InputError(
            f"ranges{at} is {values[tuple(at)]}, "
            f"but predicted has {positions} rows (0 to {positions - 1})"
        )
    return ranges


def fraction(value: object, name: str) -> float:
    """Return an option that is a number from 0 to 1."""
    share = number(value, name, least=0)
    if share > 1:
        raise InputError(f"{name} is {share}, but must be from 0 to 1")
    return share


def require_pair(frames: Tensor, positions: Tensor, of_frames: str, of_positions: str) -> None:
    """Refuse an encoder's [B, T, ...] and a predictor's [B, U + 1, ...] that do not go together."""
    if positions.shape[0] != frames.shape[0] or positions.shape[1] == 0:
        raise InputError(
            f"{of_positions} has shape {list(positions.shape)}, but needs a row for u = 0, "
            f"and the {frames.shape[0]} sequences of {of_frames}"
        )


def read_joiner_inputs(encoded: Tensor, predicted: Tensor) -> tuple[int, int, int]:
    """Return B, T and U + 1. The features of each may have several axes."""
    left, right = (", ..." * (getattr(each, "ndim", 0) - 3) for each in (encoded, predicted))
    floating(encoded, "encoded", "B, T, E" + left)
    companion(predicted, "predicted", "B, U + 1, P" + right, encoded)
    require_pair(encoded, predicted, "encoded", "predicted")
    return encoded.shape[0], encoded.shape[1], predicted.shape[1]

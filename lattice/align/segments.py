"""Aligning a transcript that may miss some of the speech, and hold text that is not spoken."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from lattice._checks import (
    class_index,
    number,
    refuse_probabilities,
    scores_tensor,
    shaped_integers,
)
from lattice._tensors import widened
from lattice.align.ctc import TokenSpan
from lattice.align.pieces import frames_by_pieces
from lattice.align.segment_graph import Recording
from lattice.engine.call import to_working_device
from lattice.errors import InputError
from lattice.graphs.core.arcs import IntArray
from lattice.graphs.core.building import untraced

_LARGEST_PENALTY = 1e9
"""Beside a larger one, float64 would round away the scores of the frames after a skip."""


@untraced
def align_segments(
    log_probs: torch.Tensor,
    segments: Iterable[Sequence[int] | torch.Tensor],
    blank: int = 0,
    *,
    gap_penalty: float = 2.5,
    skip_penalty: float = 10.0,
) -> list[list[TokenSpan] | None]:
    """Return the CTC alignment of each segment of a transcript, or None where it is not spoken.

    Speech that no segment covers may stand before, between and after the segments, and each is
    either aligned whole or skipped. A span's `score` is its token's mean probability.

    Args:
        log_probs: [T, C], of one recording. Each frame is normalised, so logits serve too.
        segments: the tokens of each sentence or line, in order.
        blank: the blank's class.
        gap_penalty: outside the segments, a frame scores the blank or, at this cost, its likeliest
            class. `math.inf` allows only blanks there.
        skip_penalty: the cost of skipping a segment. `math.inf` forbids that.

    >>> log_probs = (20 * torch.eye(5)[[4, 4, 0, 1, 2, 2]]).log_softmax(1)
    >>> skipped, spans = align_segments(log_probs, [[3], [1, 2]])
    >>> skipped, [(span.token, span.start, span.end) for span in spans]
    (None, [(1, 3, 4), (2, 4, 6)])
    """
    scores = to_working_device(scores_tensor(log_probs, "log_probs", "T, C")).detach()
    blank = class_index(blank, "blank", scores.shape[1], "log_probs")
    gap_penalty = number(gap_penalty, "gap_penalty", least=0, finite=False)
    skip_penalty = number(skip_penalty, "skip_penalty", least=0, finite=False)
    if skip_penalty < math.inf:
        skip_penalty = min(skip_penalty, _LARGEST_PENALTY)
    rows = _read_segments(segments, scores.shape[1], blank)
    refuse_probabilities(scores, "log_probs")
    best = widened(scores.amax(1))
    for frame in (~(best < math.inf)).nonzero()[:1, 0].tolist():
        raise InputError(f"log_probs[{frame}] has NaN or +inf, so it cannot be aligned")
    with_tokens = [row for row in rows if len(row)]
    if not with_tokens:
        return [[] for _ in rows]

    gap = torch.maximum(widened(scores[:, blank]), best - gap_penalty)
    frames = frames_by_pieces(Recording(scores, gap, blank), with_tokens, skip_penalty)
    if frames is None:
        raise _no_path(np.concatenate(with_tokens), len(scores), skip_penalty)
    spans, results = iter(_spans(scores, np.concatenate(with_tokens), frames)), []
    for row in rows:
        own = [next(spans) for _ in row]
        results.append(None if own and own[0].start < 0 else own)
    return results


def _read_segments(segments: object, classes: int, blank: int) -> list[IntArray]:
    if not isinstance(segments, Iterable):
        raise InputError(
            f"segments must be a list of lists of tokens, but is {type(segments).__name__}"
        )
    rows = []
    for at, segment in enumerate(segments):
        row = shaped_integers(segment, f"segments[{at}]", "U").numpy(force=True)
        for place in np.flatnonzero((row < 0) | (row >= classes) | (row == blank))[:1]:
            reason = f"log_probs has {classes} classes (0 to {classes - 1})"
            if row[place] == blank:
                reason = "that is the blank, which cannot be a token"
            raise InputError(f"segments[{at}][{place}] is {row[place]}, but {reason}")
        rows.append(row)
    return rows


def _no_path(tokens: IntArray, frames: int, skip_penalty: float) -> InputError:
    needed = len(tokens) + int((np.diff(tokens) == 0).sum())
    if skip_penalty == math.inf and needed > frames:
        return InputError(
            f"skip_penalty is inf, but the segments cannot all fit: they need {needed} frames, "
            f"and log_probs has {frames}"
        )
    return InputError("the segments cannot be aligned, because log_probs has -inf on every path")


def _spans(log_probs: torch.Tensor, tokens: IntArray, frames: IntArray) -> list[TokenSpan]:
    """Return a span for each token, given its [U, 2] `frames`. A skipped one's is empty."""
    lengths = frames[:, 1] - frames[:, 0]
    owner = np.repeat(np.arange(len(tokens)), lengths)
    frame = np.arange(len(owner)) + (frames[:, 1] - lengths.cumsum())[owner]
    heard = log_probs[torch.from_numpy(frame), torch.from_numpy(tokens[owner])]
    pieces = torch.from_numpy(frame).split(max(2**20 // log_probs.shape[1], 1))
    heard = heard - torch.cat([log_probs[each].double().logsumexp(1) for each in pieces])
    sums = np.bincount(owner, heard.double().exp().numpy(force=True), len(tokens))
    fields = tokens, frames[:, 0], frames[:, 1], sums / np.maximum(lengths, 1)
    return list(map(TokenSpan, *(each.tolist() for each in fields)))

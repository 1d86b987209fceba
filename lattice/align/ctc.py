"""Which frames each token of a transcript takes, in a CTC model."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch

from lattice._checks import Integers, class_index, flag, floating, integers, scores_tensor
from lattice._tensors import repeated
from lattice.engine.call import make_query, to_working_device
from lattice.engine.queries.best_path import viterbi
from lattice.engine.transcripts import Names, Room, Transcripts, read_transcripts
from lattice.engine.validation import arrays_on_host, check_operator, unaligned
from lattice.errors import InputError
from lattice.graphs.topologies import ctc_period
from lattice.semirings import TROPICAL

_NAMES = Names("log_probs", "input_lengths")


def forced_align(
    log_probs: torch.Tensor,
    targets: Integers,
    input_lengths: Integers | None = None,
    target_lengths: Integers | None = None,
    blank: int = 0,
    *,
    validate: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the best CTC alignment: each frame's class, and that class's log-probability.

    The signature is that of `torchaudio.functional.forced_align`, but a batch may have any size and
    padding. Both results are [B, T]. In padding the class is `blank` and the log-probability 0, so
    a padded row can go straight to `merge_tokens`. Memory stays within `memory_budget`.

    Args:
        log_probs: [B, T, C].
        targets: [B, U], with any padding.
        input_lengths: [B] frames of each sequence; T by default.
        target_lengths: [B] targets of each sequence; U by default.
        blank: the blank's class.
        validate: whether to check the values, and to refuse a transcript that cannot fit. Without
            that, its row is like padding. Checking synchronises a GPU.

    >>> log_probs = torch.tensor([[[0.0, -1, -1], [-1, 0, -1], [-1, 0, -1], [-1, -1, 0]]])
    >>> forced_align(log_probs, [[1, 2]])[0]
    tensor([[0, 1, 1, 2]])
    """
    scores = to_working_device(scores_tensor(log_probs, "log_probs", "B, T, C"))
    size, steps, classes = scores.shape
    blank = class_index(blank, "blank", classes, "log_probs")
    dtype = targets.dtype if isinstance(targets, torch.Tensor) else torch.int64
    targets = integers(targets, "targets")
    # Unless a sequence is cut short or left without a path, there is no padding.
    has_padding = input_lengths is not None or not flag(validate, "validate")
    width = targets.shape[-1] if targets.dim() else 0
    if input_lengths is None:
        input_lengths = repeated(steps, size)
    if target_lengths is None:
        target_lengths = repeated(width, size)
    room = Room(steps, 0, classes, classes, [blank], _NAMES)
    batch, _ = read_transcripts(scores, input_lengths, targets, target_lengths, room, validate)
    graphs = ctc_period(blank).expand(batch.targets, batch.target_lengths, batch.targets.shape[1])
    constant = scores.detach() if scores.requires_grad else scores
    path = viterbi(
        make_query(constant, graphs, batch.lengths, TROPICAL, scores.dtype == torch.float64)
    )
    frames = labels = _check_alignment(path.labels, path.total, batch) if validate else path.labels
    if has_padding:
        is_padding = labels < 0
        frames = labels.masked_fill(is_padding, blank)
    along = scores.gather(2, frames.unsqueeze(2)).squeeze(2)
    along = along.masked_fill(is_padding, 0.0) if has_padding else along
    frames = frames.int() if dtype == torch.int32 else frames
    return (
        (frames, along)
        if scores is log_probs
        else (frames.to(log_probs.device), along.to(log_probs.device))
    )


@check_operator
def _check_alignment(labels: torch.Tensor, total: torch.Tensor, batch: Transcripts) -> torch.Tensor:
    if not all(map(math.isfinite, totals := total.tolist())):
        at = int(total.isfinite().int().argmin())
        frames, tokens, counts = arrays_on_host(*batch)
        repeats = int((np.diff(tokens[at, : counts[at]]) == 0).sum())
        if counts[at] + repeats > frames[at]:
            raise InputError(
                f"targets[{at}] cannot fit: its {counts[at]} tokens, {repeats} of them repeats, "
                f"need {counts[at] + repeats} frames, but sequence {at} has {frames[at]}"
            )
        raise unaligned(at, totals[at], "log_probs")
    return labels


@dataclass
class TokenSpan:
    """A token, its frames from `start` up to but not including `end`, and their mean score.

    >>> len(TokenSpan(token=7, start=2, end=5, score=0.9))
    3
    """

    token: int
    start: int
    end: int
    score: float

    def __len__(self) -> int:
        return self.end - self.start


def merge_tokens(tokens: torch.Tensor, scores: torch.Tensor, blank: int = 0) -> list[TokenSpan]:
    """Return the runs of equal tokens in one row of `forced_align`'s results, without the blanks.

    The signature is that of `torchaudio.functional.merge_tokens`. `best_path`'s padding, -1, is
    dropped too.

    >>> merge_tokens(torch.tensor([0, 1, 1, 2]), torch.tensor([1.0, 0.5, 1.0, 0.25]))
    [TokenSpan(token=1, start=1, end=3, score=0.75), TokenSpan(token=2, start=3, end=4, score=0.25)]
    """
    row, values = integers(tokens, "tokens"), floating(scores, "scores", "T")
    if row.shape != values.shape:
        raise InputError(
            f"tokens must be one row, shaped like scores, {list(values.shape)}, "
            f"but has shape {list(row.shape)}"
        )
    classes, frames = arrays_on_host(row, values)
    edges = np.flatnonzero(np.diff(classes, prepend=-1, append=-1)).tolist()
    return [
        TokenSpan(int(classes[start]), start, end, float(frames[start:end].mean()))
        for start, end in itertools.pairwise(edges)
        if classes[start] != blank and classes[start] >= 0
    ]

"""The interface of warp-rnnt: `from lattice.compat import warp_rnnt`."""

import math

import torch

from lattice._checks import (
    Integers,
    class_index,
    flag,
    integers,
    length_vector,
    number,
    read_reduction,
    scores_tensor,
)
from lattice.engine.call import result_for, result_type, to_working_device
from lattice.engine.transcripts import Names, Room, Transcripts, read_transcripts
from lattice.engine.validation import arrays_on_host, require_lengths
from lattice.errors import InputError
from lattice.kernels.interface.jobs import Reduction
from lattice.losses.transducer.checks import read_grid
from lattice.losses.transducer.grid import make_grid
from lattice.losses.transducer.rnnt import grid_loss

__all__ = ["rnnt_loss"]

_NAMES = Names("log_probs", "frames_lengths", "labels", "labels_lengths")


def rnnt_loss(
    log_probs: torch.Tensor,
    labels: Integers,
    frames_lengths: Integers,
    labels_lengths: Integers,
    average_frames: bool = False,
    reduction: str | None = "none",
    blank: int = 0,
    gather: bool = False,
    fastemit_lambda: float = 0.0,
    compact: bool = False,
    *,
    validate: bool = True,
) -> torch.Tensor:
    """Return the RNN-T loss of log-probabilities, on any device.

    Args:
        log_probs: [B, T, U + 1, V].
        labels: [B, U], with any padding.
        frames_lengths: [B] frames of each sequence.
        labels_lengths: [B] labels of each sequence.
        average_frames: whether to divide each loss by its frames.
        reduction: "none" or `None`, "sum", or "mean" over the batch.
        blank: the blank's class; -1 if `log_probs` is gathered already, with V = 2 columns: the
            blank and the next label.
        gather: changes nothing, since only those two columns are ever read.
        fastemit_lambda: multiplies each label's gradient by `1 + fastemit_lambda`.
        compact: whether `log_probs` is [sum of T * (U + 1), V] without padding, with u running
            fastest, and `labels` is concatenated. This form always reads the lengths on the host.
        validate: whether to check lengths and labels, which synchronises a GPU.

    >>> rnnt_loss(torch.zeros(1, 2, 2, 3).log_softmax(3), [[1]], [2], [1])
    tensor([2.6027])
    """
    reduction = read_reduction("none" if reduction is None else reduction)
    flag(gather, "gather")
    if flag(compact, "compact"):
        rows = to_working_device(scores_tensor(log_probs, "log_probs", "rows, V"))
        scores = _grid_for(rows, frames_lengths, labels_lengths)
    else:
        scores = read_grid(log_probs, "log_probs")
    if isinstance(blank, int) and blank == -1:
        if scores.shape[3] != 2:
            raise InputError(
                f"blank is -1, which means gathered log_probs with 2 columns, but they have "
                f"{scores.shape[3]}; for the last class, pass blank={scores.shape[3] - 1}"
            )
        # The labels' values were used up in gathering. Now the blank is 0 and every label is 1.
        blank, labels = 0, torch.ones_like(integers(labels, "labels", floats=True))
    blank = class_index(blank, "blank", scores.shape[3], "log_probs")
    _, frames, positions, classes = scores.shape
    room = Room(frames, positions, classes, classes, [blank], _NAMES)
    batch, _ = read_transcripts(
        scores, frames_lengths, labels, labels_lengths, room, validate, compact
    )
    if compact:
        scores = _gather(rows, scores.shape[1], scores.shape[2], batch, blank)
        blank, batch = 0, batch._replace(targets=torch.ones_like(batch.targets))
    fastemit = number(fastemit_lambda, "fastemit_lambda", least=0)
    per = batch.lengths if flag(average_frames, "average_frames") else None
    how = Reduction(reduction, False, per, result_type(scores))
    grid = make_grid(frames, positions, "regular", 0.0, fastemit)
    return result_for(log_probs, grid_loss(scores, batch, grid, blank, how, normalise=False))


def _grid_for(rows: torch.Tensor, lengths: Integers, target_lengths: Integers) -> torch.Tensor:
    """Return a tensor without storage that has the padded shape of the compact `rows`."""
    lengths = integers(lengths, "frames_lengths").reshape(-1)
    target_lengths = length_vector(target_lengths, "labels_lengths", len(lengths))
    frames, labels = arrays_on_host(lengths, target_lengths)
    because = f"log_probs has {len(rows)} rows"
    require_lengths(frames, "frames_lengths", len(rows), because)
    require_lengths(labels, "labels_lengths", 2**31, because)
    if (frames * (labels + 1)).sum() != len(rows):
        raise InputError(
            f"{because}, but frames_lengths * (labels_lengths + 1) add up to "
            f"{(frames * (labels + 1)).sum()}"
        )
    shape = len(frames), frames.max(initial=0), labels.max(initial=0) + 1, rows.shape[1]
    return rows.new_zeros(()).expand(shape)


def _gather(
    rows: torch.Tensor, steps: int, width: int, batch: Transcripts, blank: int
) -> torch.Tensor:
    """Return [B, steps, width, 2]: each node's blank and label, from the compact `rows`."""
    lengths, targets, target_lengths = batch
    t = torch.arange(steps, device=rows.device)[:, None]
    u = torch.arange(width, device=rows.device)
    sizes = lengths * (target_lengths + 1)
    row = (sizes.cumsum(0) - sizes)[:, None, None] + t * (target_lengths + 1)[:, None, None] + u
    labels = torch.nn.functional.pad(targets, (0, width - targets.shape[1]))
    columns = torch.stack([torch.full_like(labels, blank), labels], dim=2)[:, None]
    inside = columns.clamp(0, rows.shape[1] - 1)
    # Padding repeats real entries, but it is never read and its gradient is 0.
    picked = rows[row.clamp(max=len(rows) - 1)[..., None], inside]
    return picked.masked_fill(columns != inside, -math.inf)

"""The four functions of k2 that make a pruned transducer's loss: `from lattice.compat import k2`.

As in k2, S is the most symbols of a sequence, and a row of `boundary` is [0, 0, symbols, frames].
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lattice._checks import (
    Integers,
    companion,
    flag,
    floating,
    integers,
    scores_tensor,
    shaped_integers,
    whole,
)
from lattice.engine.call import result_for, to_working_device
from lattice.engine.jobs import beside, windows
from lattice.engine.queries.totals import totals
from lattice.engine.transcripts import Transcripts
from lattice.errors import InputError
from lattice.losses.transducer.grid import Grid, reduction_for
from lattice.losses.transducer.pruned import pruned_rnnt_loss
from lattice.losses.transducer.ranges import gather_ranges, range_width
from lattice.losses.transducer.simple import additive_arcs

__all__ = ["do_rnnt_pruning", "get_rnnt_prune_ranges", "rnnt_loss_pruned", "rnnt_loss_smoothed"]


def rnnt_loss_smoothed(
    lm: Tensor,
    am: Tensor,
    symbols: Integers,
    termination_symbol: int,
    lm_only_scale: float = 0.1,
    am_only_scale: float = 0.1,
    boundary: Integers | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str = "mean",
    return_grad: bool = False,
) -> Tensor | tuple[Tensor, tuple[Tensor, Tensor]]:
    """Return `simple_rnnt_loss` of `lm` [B, S + 1, V] and `am` [B, T, V].

    Args:
        symbols: [B, S] targets, with any padding.
        termination_symbol: the blank.
        am_only_scale: as in k2, its unigram is the mean over all rows of `lm`, the padded ones too.
        boundary: [B, 4], where a row is `[0, 0, symbols, frames]`. By default there is no padding.
        rnnt_type: the `variant`.
        return_grad: whether to return `(loss, (px_grad, py_grad))`. These are the posteriors of the
            symbols' arcs, [B, S, T + 1] or unless "regular" [B, S, T], and of the blanks',
            [B, S + 1, T].

    >>> lm, am = torch.zeros(1, 2, 3), torch.zeros(1, 2, 3)
    >>> rnnt_loss_smoothed(lm, am, [[1]], 0, return_grad=True)[1][0]
    tensor([[[0.5000, 0.5000, 0.0000]]])
    """
    size, frames, _ = scores_tensor(am, "am", "B, T, V").shape
    positions = floating(lm, "lm", "B, S + 1, V").shape[1]
    lengths, counts = _lengths(boundary, size, frames, positions - 1)
    options = termination_symbol, lm_only_scale, am_only_scale, rnnt_type, delay_penalty, True
    grid, scores, batch, _, steps, like = additive_arcs(
        am, lm, symbols, lengths, counts, *options, with_padding=True
    )
    how = reduction_for(like, reduction, False)
    if not flag(return_grad, "return_grad"):
        return result_for(like, grid.loss(scores, batch, steps, how))

    loss, posteriors = totals(grid.query(scores, batch, steps, True), how, with_posteriors=True)
    flat = posteriors.detach().flatten(1).to(loss.dtype)
    u, t = (torch.arange(each, device=flat.device) for each in (positions, frames))
    blanks, labels = (flat[:, at].to(like.device) for at in grid.places_of(t, u[:, None]))
    return result_for(like, loss), (pad(labels[:, :-1], (0, int(grid.skew))), blanks)


def get_rnnt_prune_ranges(
    px_grad: Tensor, py_grad: Tensor, boundary: Integers | None, s_range: int
) -> Tensor:
    """Return the [B, T, R] positions to keep, as `simple_rnnt_loss` does with `window=s_range`.

    >>> lm, am = torch.zeros(1, 3, 3), torch.zeros(1, 2, 3)
    >>> _, (px_grad, py_grad) = rnnt_loss_smoothed(lm, am, [[1, 2]], 0, return_grad=True)
    >>> get_rnnt_prune_ranges(px_grad, py_grad, [[0, 0, 2, 2]], 2).tolist()
    [[[0, 1], [1, 2]]]
    """
    size, positions, frames = floating(py_grad, "py_grad", "B, S + 1, T").shape
    shape = list(companion(px_grad, "px_grad", "B, S, T", py_grad).shape)
    if shape[:2] != [size, positions - 1] or shape[2] not in (frames, frames + 1):
        raise InputError(
            f"px_grad has shape {shape}, but py_grad calls for [{size}, {positions - 1}, "
            f"{frames + 1}], or {frames} frames unless rnnt_type is 'regular'"
        )
    lengths, counts = _lengths(boundary, size, frames, positions - 1)
    grid = Grid(frames, positions, "regular" if shape[2] > frames else "modified")
    width = range_width(whole(s_range, "s_range", least=1), grid, lengths, counts)

    # Each frame's blanks and then its symbols, which is how a modified grid has them.
    arcs = torch.cat([py_grad, pad(px_grad[:, :, :frames], (0, 0, 0, 1))], 1).mT
    arcs = to_working_device(arcs.detach()).double()
    batch = beside(arcs, Transcripts(lengths, lengths.new_empty(size, 0), counts), 0)
    places = grid._replace(variant="modified").places
    return windows(arcs, places, batch, width, width - 1 if grid.skew else 1).to(py_grad.device)


def do_rnnt_pruning(am: Tensor, lm: Tensor, ranges: Integers) -> tuple[Tensor, Tensor]:
    """Return `gather_ranges`: `am` [B, T, E] and `lm` [B, S + 1, P] at the nodes in `ranges`.

    >>> do_rnnt_pruning(torch.zeros(1, 2, 8), torch.zeros(1, 3, 8), [[[0, 1], [1, 2]]])[1].shape
    torch.Size([1, 2, 2, 8])
    """
    return gather_ranges(am, lm, ranges)


def rnnt_loss_pruned(
    logits: Tensor,
    symbols: Integers,
    ranges: Integers,
    termination_symbol: int,
    boundary: Integers | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str = "mean",
    use_hat_loss: bool = False,
) -> Tensor:
    """Return `pruned_rnnt_loss` of `logits` [B, T, R, V]. See `rnnt_loss_smoothed` for the rest.

    >>> rnnt_loss_pruned(torch.zeros(1, 2, 2, 3), [[1, 2]], [[[0, 1], [1, 2]]], 0)  # ln 81
    tensor(4.3944)
    """
    size, frames, *_ = scores_tensor(logits, "logits", "B, T, R, V").shape
    symbols = shaped_integers(symbols, "symbols", "B, S")
    return pruned_rnnt_loss(
        logits,
        symbols,
        ranges,
        *_lengths(boundary, size, frames, symbols.shape[1]),
        termination_symbol,
        reduction,
        variant=rnnt_type,
        delay_penalty=delay_penalty,
        hat=use_hat_loss,
    )


def _lengths(
    boundary: Integers | None, size: int, frames: int, symbols: int
) -> tuple[Tensor, Tensor]:
    """Return each sequence's frames and symbols, on the host."""
    most = torch.tensor([0, 0, symbols, frames], device="cpu")
    rows = most.expand(size, 4) if boundary is None else integers(boundary, "boundary").cpu()
    if rows.shape != (size, 4):
        raise InputError(f"boundary must have shape [{size}, 4], but has {list(rows.shape)}")
    if len(wrong := ((rows < 0) | (rows > most)).nonzero()):
        raise InputError(
            f"boundary[{wrong[0, 0]}] is {rows[wrong[0, 0]].tolist()}, but must be "
            f"[0, 0, symbols, frames], with at most {symbols} symbols and {frames} frames"
        )
    return rows[:, 3], rows[:, 2]

"""The picks of `log_softmax(left[t] + right[u])`, from one float64 product of exponentials.

Where that product underflows, a node is *lost*, and gets a softmax of its own.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lattice._tensors import columns_at
from lattice.kernels.interface.jobs import LEAST_MASS, Sums, Transcripts

_CHUNK = 2**20
"""The most logits that exist at once."""


def pick_sums(left: Tensor, right: Tensor, columns: Tensor, batch: Transcripts) -> Sums:
    """See `Jobs.pick_sums`. A normaliser is a node's mass, or `inf` if that is 0 or lost."""
    found, is_lost = product_picks(left, right, columns, batch)
    if is_lost is not None:
        for b, t, u, log_probs in _lost_nodes(left, right, is_lost):
            found.picks[b, t, u] = log_probs.gather(1, columns[b, u].clamp(0, left.shape[2] - 1))
        found.normalisers[..., 1] = is_lost
    return found


def product_picks(
    left: Tensor, right: Tensor, columns: Tensor, batch: Transcripts
) -> tuple[Sums, Tensor | None]:
    """Return what the product alone gives, differentiably, and [B, T, U] the lost nodes, if any."""
    (size, frames, classes), positions = left.shape, right.shape[1]
    rows = torch.cat([left, right], 1).double()
    tops, are_bad = rows.detach().amax(2, True), None
    # Masks cost more than all else in a small call. A derivative's tensors may not be readable.
    may_skip = not torch.is_grad_enabled()
    if not (may_skip and math.isfinite(tops.sum())):
        # Padding may hold anything. NaN and +inf count in the value, but stay out of its gradient.
        is_real = torch.cat(_real_rows(frames, positions, batch), 1)[..., None]
        are_bad, is_clean = is_real & ~(tops < math.inf), is_real & (tops < math.inf)
        rows, tops = rows.where(is_clean, 0.0), tops.where(is_clean & (tops > -math.inf), 0.0)
    rows = rows - tops
    left, right = rows.split_with_sizes([frames, positions], 1)
    left_exp, right_exp = left.exp(), right.exp()
    columns = columns.clamp(0, classes - 1)
    picks = columns_at(left, columns.flatten(1)).reshape(size, frames, positions, 2)
    picks = picks + right.gather(2, columns).unsqueeze(1)
    mass, is_lost = torch.bmm(left_exp, right_exp.mT).unsqueeze(3), None
    if may_skip and (frames == 0 or float(mass.min()) >= LEAST_MASS):
        picks = picks.sub_(mass.log())
    else:
        is_frame, is_position = _real_rows(frames, positions, batch)
        is_small = mass < LEAST_MASS
        is_lost = is_small[..., 0] & is_frame[:, :, None] & is_position[:, None]
        is_lost = is_lost & (picks.amax(3) > -math.inf)
        picks = picks - mass.masked_fill(is_small, 1.0).log()
        mass = mass.masked_fill(is_small, math.inf)
    if are_bad is not None:
        is_bad = are_bad[:, :frames, None] | are_bad[:, None, frames:]
        picks = picks + torch.where(is_bad, math.nan, 0.0)
        is_lost = None if is_lost is None else is_lost & ~is_bad[..., 0]
    return Sums(picks, torch.nn.functional.pad(mass, (0, 2)), left_exp, right_exp), is_lost


def unpick_sums(
    left: Tensor, right: Tensor, columns: Tensor, batch: Transcripts, sums: Sums
) -> tuple[Tensor, Tensor]:
    by_picks, normalisers, left_exp, right_exp = sums
    (size, frames, classes), (mass, is_lost, _) = left.shape, normalisers.unbind(3)
    columns, by_node = columns.clamp(0, classes - 1), by_picks.sum(3).neg_()
    shares = by_node / mass
    by_left = torch.bmm(shares, right_exp).mul_(left_exp)
    by_right = torch.bmm(shares.mT, left_exp).mul_(right_exp)
    by_left.scatter_add_(2, columns.view(size, 1, -1).expand(-1, frames, -1), by_picks.flatten(2))
    by_right.scatter_add_(2, columns, by_picks.sum(1))
    for b, t, u, log_probs in _lost_nodes(left, right, is_lost) if is_lost.any() else ():
        by_logit = log_probs.exp() * by_node[b, t, u, None]
        for gradient, row in (by_left, t), (by_right, u):
            gradient.flatten(0, 1).index_add_(0, b * gradient.shape[1] + row, by_logit)
    return by_left.to(left.dtype), by_right.to(right.dtype)


def _real_rows(frames: int, positions: int, batch: Transcripts) -> list[Tensor]:
    t, u = (torch.arange(each, device=batch.lengths.device) for each in (frames, positions))
    return [t < batch.lengths[:, None], u <= batch.target_lengths[:, None]]


def _lost_nodes(left: Tensor, right: Tensor, is_lost: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield b, t, u and the [N, V] log-probabilities of a few of the lost nodes at a time."""
    for nodes in is_lost.nonzero().split(max(_CHUNK // left.shape[2], 1)):
        b, t, u = nodes.unbind(1)
        yield b, t, u, (left[b, t].double() + right[b, u].double()).log_softmax(1)

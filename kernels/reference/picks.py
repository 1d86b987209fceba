"""Log-softmax and pick, with nothing done for speed or memory."""

import math

import torch

from lattice.kernels.interface import TOP_LOGIT, Pick


class _Rows:
    def __init__(self, pick: Pick) -> None:
        size, steps, rows, classes = pick.logits.shape
        t = torch.arange(steps, device=pick.logits.device)[:, None, None]
        u = torch.arange(rows, device=pick.logits.device)[:, None]
        k = torch.arange(pick.columns.shape[2], device=pick.logits.device)
        real = (t < pick.lengths.view(-1, 1, 1, 1)) & (u <= pick.last_rows.view(-1, 1, 1, 1))
        columns = pick.columns[:, None].expand(size, steps, -1, -1)  # [B, T, U, K]
        self.logits = torch.where(real, pick.logits.double(), 0.0)
        self.is_column = real & (columns >= 0) & (columns < classes)
        self.is_picked = self.is_column | (real & (columns == TOP_LOGIT))
        self.columns = columns * self.is_column
        self.place = slice(None), t + u * pick.skew, k * rows + u


def pick(pick: Pick) -> tuple[torch.Tensor, torch.Tensor]:
    """See `Backend.pick`."""
    rows = _Rows(pick)
    top = torch.zeros_like(rows.logits[..., :1])
    mass = torch.ones_like(top)
    if pick.normalise:
        top = rows.logits.amax(3, keepdim=True)
        top = torch.where(top == -math.inf, 0.0, top)
        mass = (rows.logits - top).exp().sum(3, keepdim=True)
        mass = torch.where(mass == 0, 1.0, mass)  # A row that is all -inf stays so.
    chosen = torch.where(rows.is_column, rows.logits.gather(3, rows.columns), top)
    picked = rows.logits.new_full(pick.picked_shape(), -math.inf)
    picked[rows.place] = torch.where(rows.is_picked, chosen - top - mass.log(), -math.inf)
    return picked, torch.cat([top, mass], dim=3)


def unpick(
    pick: Pick, normalisers: torch.Tensor, gradient: torch.Tensor, limit: torch.Tensor
) -> torch.Tensor:
    """See `Backend.unpick`. This one is differentiable."""
    rows = _Rows(pick)
    by_pick = torch.where(rows.is_picked, gradient[rows.place], 0.0)
    result = rows.logits.new_zeros(rows.logits.shape)
    result = result.scatter_add(3, rows.columns, torch.where(rows.is_column, by_pick, 0.0))
    if pick.normalise:
        by_row = by_pick.sum(3, keepdim=True)
        is_void = (by_row == 0) & ~rows.logits.amax(3, keepdim=True).isfinite()
        result = result - by_row * torch.where(is_void, 0.0, rows.logits).softmax(3)
    bound = limit.view(-1, 1, 1, 1)
    return result.clamp(-bound, bound).to(pick.logits.dtype)

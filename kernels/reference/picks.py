"""Log-softmax and pick, with nothing done for speed or memory."""

import math

import torch

from lattice.kernels.interface.sweeps import TOP_LOGIT, Pick


class _Nodes:
    """The logits in float64, with 0 in padding, and where each node's picks come from and go."""

    def __init__(self, logits: torch.Tensor, pick: Pick) -> None:
        (size, frames, width, classes), (_, positions, count) = logits.shape, pick.columns.shape
        b, t, u, k = (torch.arange(n, device=logits.device) for n in (size, frames, width, count))
        b, t, u = b.view(-1, 1, 1, 1), t.view(-1, 1, 1), u[:, None]
        if pick.firsts is not None:
            u = u + torch.where(pick.firsts < 0, positions, pick.firsts)[:, :, None, None]
        last = pick.last_positions.clamp(max=positions - 1).view(b.shape)
        real, u = (t < pick.lengths.view(b.shape)) & (u <= last), u.clamp(0, positions - 1)
        columns = pick.columns[b, u, k].expand(size, frames, -1, -1)  # [B, T, U, K]
        self.logits = self.in_softmax = torch.where(real, logits.double(), 0.0)
        self.is_apart = (columns >= pick.apart_begin) & (columns < pick.apart_end)
        if pick.apart_end:
            apart = torch.arange(pick.apart_begin, pick.apart_end, device=logits.device)
            self.in_softmax = self.logits.index_fill(3, apart, -math.inf)
        self.is_column = real & (columns >= 0) & (columns < classes)
        self.is_picked = self.is_column | (real & (columns == TOP_LOGIT))
        self.columns = columns * self.is_column
        self.place = b, t + u * pick.skew, k * positions + u


def pick(logits: torch.Tensor, pick: Pick) -> tuple[torch.Tensor, torch.Tensor]:
    nodes = _Nodes(logits, pick)
    top = torch.zeros_like(nodes.logits[..., :1])
    mass = torch.ones_like(top)
    if pick.normalise:
        top = nodes.in_softmax.amax(3, keepdim=True)
        top = torch.where(top == -math.inf, 0.0, top)
        mass = (nodes.in_softmax - top).exp().sum(3, keepdim=True)
        mass = torch.where(mass == 0, 1.0, mass)  # A node that is all -inf stays so.
    chosen = torch.where(nodes.is_column, nodes.logits.gather(3, nodes.columns), top)
    chosen = torch.where(nodes.is_apart, chosen, chosen - top - mass.log())
    picked = nodes.logits.new_full(pick.picked_shape(logits), -math.inf)
    places = torch.broadcast_tensors(*nodes.place)
    picked[tuple(each[nodes.is_picked] for each in places)] = chosen[nodes.is_picked]
    return picked, torch.cat([top, mass], dim=3)


def unpick(
    logits: torch.Tensor,
    pick: Pick,
    normalisers: torch.Tensor,
    gradient: torch.Tensor,
    limit: torch.Tensor | None,
) -> torch.Tensor:
    """See `Backend.unpick`. This one is differentiable."""
    nodes = _Nodes(logits, pick)
    by_pick = torch.where(nodes.is_picked, gradient[nodes.place], 0.0)
    result = nodes.logits.new_zeros(nodes.logits.shape)
    result = result.scatter_add(3, nodes.columns, torch.where(nodes.is_column, by_pick, 0.0))
    if pick.normalise:
        by_node = by_pick.masked_fill(nodes.is_apart, 0.0).sum(3, keepdim=True)
        is_void = (by_node == 0) & ~nodes.in_softmax.amax(3, keepdim=True).isfinite()
        result = result - by_node * torch.where(is_void, 0.0, nodes.in_softmax).softmax(3)
    if limit is not None:
        result = result.clamp(-limit.view(-1, 1, 1, 1), limit.view(-1, 1, 1, 1))
    return result.to(logits.dtype)

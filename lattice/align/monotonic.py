"""Which frames each token takes, in a speech synthesiser."""

import numpy as np
import torch
from torch import Tensor

from lattice._checks import flag, floating
from lattice._tensors import zeros_like
from lattice.engine.call import make_query, to_working_device
from lattice.engine.queries.best_path import viterbi
from lattice.engine.validation import arrays_on_host, check_operator
from lattice.errors import InputError
from lattice.graphs.topology import Topology, period_in
from lattice.semirings import TROPICAL

_STAY_OR_ADVANCE = Topology(labels=[0], arcs=[(0, 0)])


def maximum_path(value: Tensor, mask: Tensor, *, validate: bool = True) -> Tensor:
    """Return Glow-TTS's monotonic alignment: a 1 at one token of each real frame, and else 0.

    The path begins with the first token, ends with the last, and at each frame stays or advances by
    one. Of all such paths it has the highest summed `value`; of equals, it advances soonest. The
    result has the shape, type and device of `value`, and no gradient.

    Args:
        value: [B, tokens, frames] log-likelihoods.
        mask: the same shape, of any type: ones for a sequence's tokens and frames, then zeros.
        validate: whether to check the mask, and to refuse a sequence without a path, such as one
            with more tokens than frames. Without that, it is all 0. Checking synchronises a GPU.

    >>> value = torch.tensor([[[0.0, 0.0, -1.0], [-1.0, -1.0, 0.0]]])
    >>> maximum_path(value, torch.ones(1, 2, 3))
    tensor([[[1., 1., 0.],
             [0., 0., 1.]]])
    """
    value = floating(value, "value", "B, tokens, frames").detach()
    if not isinstance(mask, Tensor) or mask.shape != value.shape:
        found = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise InputError(f"mask must have the shape of value, {list(value.shape)}, but is {found}")
    size, width, steps = value.shape
    if width == 0 or steps == 0:
        return torch.zeros_like(value)
    mask = mask.detach().to(value.device)
    is_token, is_frame = mask[:, :, 0].bool(), mask[:, 0].bool()
    tokens, frames = is_token.sum(1), is_frame.sum(1)
    units = torch.arange(width, device=value.device).expand(size, -1)
    graphs = period_in(_STAY_OR_ADVANCE).expand(units, tokens, units.shape[1])
    scores = to_working_device(value).transpose(1, 2)
    path = viterbi(make_query(scores, graphs, frames, TROPICAL, value.dtype == torch.float64))
    token = path.labels.to(value.device)
    if flag(validate, "validate"):
        token = _check_monotonic(token, path.total, mask, is_token, is_frame)
    is_real = (token >= 0).to(value.dtype)
    sequence, frame = (torch.arange(count, device=value.device) for count in (size, steps))
    return zeros_like(value).index_put_((sequence[:, None], token.clamp(min=0), frame), is_real)


@check_operator
def _check_monotonic(
    token: Tensor, total: Tensor, mask: Tensor, is_token: Tensor, is_frame: Tensor
) -> Tensor:
    """A mask is the rectangle of its first row and column, if all rows and columns add up so."""
    kind = torch.float64 if mask.dtype == torch.float64 else torch.float32
    totals, column, row, by_token, by_frame = arrays_on_host(
        total, is_token, is_frame, mask.sum(2, dtype=kind), mask.sum(1, dtype=kind)
    )
    heights, widths = column.sum(1), row.sum(1)
    is_wrong = [line[:, 1:] > line[:, :-1] for line in (column, row)]
    is_wrong += [by_token != column * widths[:, None], by_frame != row * heights[:, None]]
    for at in np.flatnonzero(np.hstack(is_wrong).any(1) | (not heights.any()))[:1]:
        raise InputError(
            f"mask[{at}] must be a rectangle of ones that begins at the first token and the first "
            "frame, with zeros elsewhere. For a mask of 0 and -inf, pass `mask == 0`"
        )
    for at in np.flatnonzero(~np.isfinite(totals))[:1]:
        if heights[at] > widths[at]:
            raise InputError(
                f"mask[{at}] has {heights[at]} tokens and {widths[at]} frames, but each token "
                "needs a frame. Are the last two axes [tokens, frames]?"
            )
        cause = "NaN or +inf" if np.isnan(totals[at]) else "-inf on every path"
        raise InputError(f"sequence {at} cannot be aligned, because value[{at}] has {cause}")
    return token

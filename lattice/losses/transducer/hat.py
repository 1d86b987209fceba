"""The hybrid autoregressive transducer's probabilities (HAT; Variani et al., ICASSP 2020)."""

import math

import torch
from torch.nn.functional import logsigmoid

from lattice.engine.picks import Picked, pick_log_probs
from lattice.engine.picks_apart import Nodes, pick_apart
from lattice.kernels.interface import NO_COLUMN, Pick


def pick_arcs(
    logits: torch.Tensor, pick: Pick, hat_blank: int | None, clamp: float = -1.0
) -> Picked:
    """Return `pick_log_probs` of each node's blank and label, which `pick.columns` name.

    With `hat_blank`, that class has a sigmoid of its own, and the labels share what it leaves.
    """
    if hat_blank is None:
        return pick_log_probs(logits, pick, clamp)
    nodes = Nodes(pick.columns[:, :, 1:], pick.lengths, pick.last_positions, hat_blank)
    picked = pick_apart(logits, nodes, clamp)
    logit, among_labels = picked.log_probs.unbind(3)
    # What is not finite counts in the value, but stays out of the sigmoid's gradient.
    is_finite, is_masked = logit.isfinite(), logit == -math.inf
    finite = torch.where(is_finite, logit, 0.0)
    blank = torch.where(is_finite, logsigmoid(finite), torch.where(is_masked, -math.inf, math.nan))
    no_blank = torch.where(is_finite, logsigmoid(-finite), torch.where(is_masked, 0.0, math.nan))
    pairs = torch.stack([blank, no_blank + among_labels], dim=3)
    columns = torch.where(pick.columns < 0, NO_COLUMN, torch.arange(2, device=logits.device))
    laid_out = pick_log_probs(pairs, pick._replace(columns=columns, normalise=False))
    return picked._replace(log_probs=laid_out.log_probs)

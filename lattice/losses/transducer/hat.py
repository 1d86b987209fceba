"""The hybrid autoregressive transducer's probabilities (HAT; Variani et al., ICASSP 2020)."""

import math

import torch
from torch.nn.functional import logsigmoid

from lattice.engine.picks import pick_log_probs
from lattice.kernels.interface.sweeps import Pick


def pick_hat(
    logits: torch.Tensor, pick: Pick, blank_class: int, clamp: float = -1.0
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return `pick_log_probs` of each node's blank and label, which `pick.columns` name.

    The blank has a sigmoid of its own, and the labels share what it leaves.
    """
    apart = pick._replace(apart_begin=blank_class, apart_end=blank_class + 1)
    picks, gate = pick_log_probs(logits, apart, clamp)
    logit, among_labels = picks.chunk(2, 2)
    # What is not finite counts in the value, but stays out of the sigmoid's gradient.
    is_finite, is_masked = logit.isfinite(), logit == -math.inf
    finite = torch.where(is_finite, logit, 0.0)
    blank = torch.where(is_finite, logsigmoid(finite), torch.where(is_masked, -math.inf, math.nan))
    no_blank = torch.where(is_finite, logsigmoid(-finite), torch.where(is_masked, 0.0, math.nan))
    return torch.cat([blank, no_blank + among_labels], 2), gate

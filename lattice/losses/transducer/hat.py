"""The hybrid autoregressive transducer's probabilities (HAT; Variani et al., ICASSP 2020)."""

import math

import torch
from torch.nn.functional import logsigmoid, pad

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
    # NaN and `+inf` count in the value, but stay out of the sigmoid's gradient.
    is_bad = ~(logit < math.inf)
    sound = logit.masked_fill(is_bad, 0.0)
    both = logsigmoid(torch.stack([sound, -sound], 2)).masked_fill(is_bad[:, :, None], math.nan)
    return both.flatten(2) + pad(among_labels, (logit.shape[2], 0)), gate

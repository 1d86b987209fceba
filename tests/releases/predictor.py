"""A user's predictor. Stored decoders name it, so it must stay where and as it is."""

import torch


def predictor(tokens, state):
    state = tokens if state is None else tokens + state
    return (state[:, None] * torch.arange(8.0, dtype=torch.float64)).sin(), state

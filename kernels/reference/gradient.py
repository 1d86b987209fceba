"""From posteriors to a gradient."""

import torch

from lattice.kernels.interface import GradientShape


def spread(
    values: torch.Tensor,
    columns: torch.Tensor,
    upstream: torch.Tensor,
    shape: GradientShape,
) -> torch.Tensor:
    """See `Backend.spread`."""
    scale = upstream[:, None, None]
    scaled = torch.where(scale == 0, 0.0, values * scale)
    return shape.empty(values).copy_(scaled)

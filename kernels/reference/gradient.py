"""From posteriors to a gradient."""

import torch

from lattice.kernels.interface.sweeps import GradientShape


def spread(
    values: torch.Tensor,
    columns: torch.Tensor | None,
    upstream: torch.Tensor,
    shape: GradientShape,
) -> torch.Tensor:
    scale = upstream[:, None, None]
    scaled = torch.where(scale == 0, 0.0, values * scale)
    return shape.empty(values).copy_(scaled)

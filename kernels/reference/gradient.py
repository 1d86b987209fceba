"""From posteriors to a gradient."""

import torch

from lattice.kernels.interface.sweeps import GradientShape, Upstream


def spread(
    values: torch.Tensor,
    columns: torch.Tensor | None,
    upstream: Upstream,
    shape: GradientShape,
) -> torch.Tensor:
    scale = upstream.whole()[:, None, None]
    scaled = torch.where(scale == 0, 0.0, values * scale)
    return shape.empty(values).copy_(scaled)

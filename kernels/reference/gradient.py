"""From posteriors to a gradient."""

import torch

from lattice.kernels.interface import empty_gradient


def spread(
    values: torch.Tensor,
    columns: torch.Tensor,
    upstream: torch.Tensor,
    shape: list[int],
    dtype: torch.dtype,
    time_major: bool,
) -> torch.Tensor:
    """See `Backend.spread`."""
    scale = upstream[:, None, None]
    scaled = torch.where(scale == 0, 0.0, values * scale)
    return empty_gradient(values, shape, dtype, time_major).copy_(scaled)

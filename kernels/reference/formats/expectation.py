"""The expectation semiring: `log.py`, with each log's derivative as its imaginary part.

Over a set of paths, that derivative is the mean of the direction's sum along them.
"""

import math

import torch

from lattice.kernels.interface.sweeps import LARGEST_CHANGE
from lattice.kernels.reference.formats import log
from lattice.semirings import Expectation

SEMIRINGS = (Expectation,)


def _pair(logs: torch.Tensor, derivative: torch.Tensor) -> torch.Tensor:
    return torch.complex(logs, torch.where(logs == log.ZERO, 0.0, derivative))


def from_log(logs: torch.Tensor, change: torch.Tensor | None) -> torch.Tensor:
    """See `log.from_log`."""
    change = torch.zeros_like(logs) if change is None else change
    logs = log.times(log.from_log(logs, None), torch.where(change.isfinite(), 0.0, math.nan))
    return _pair(logs, change.double().clamp(-LARGEST_CHANGE, LARGEST_CHANGE))


def times(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return _pair(log.times(a.real, b.real), a.imag + b.imag)


def plus_by(values: torch.Tensor, group: torch.Tensor, size: int) -> torch.Tensor:
    """See `log.plus_by`."""
    sums = log.plus_by(values.real, group, size)
    shares = log.share(values.real, sums.gather(1, group))
    # The shares add up to 1 only as precisely as the logs are known, which falls as those grow.
    mean, mass = (log.sums_by(each, group, size) for each in (shares * values.imag, shares))
    return _pair(sums, mean / mass)


def share(paths: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    """Return the derivative of the probability of `paths`."""
    return log.share(paths.real, total.real) * (paths.imag - total.imag)

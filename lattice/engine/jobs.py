"""From an operator's arguments to a back end's `Sweep`, and from its counts back to gradients.

Every sweep operator takes the scores, the learned weights if there are any, and then a `Setting`.
"""

import math
from typing import NamedTuple

import torch

from lattice.engine.backends import backend_for, kernels, widened
from lattice.engine.checkpoints import posteriors_within_budget
from lattice.engine.packing import Packed, unpack
from lattice.graphs.batch import GraphBatch
from lattice.graphs.constants import moved
from lattice.graphs.transforms import requires_grad
from lattice.graphs.weighing import Weighing
from lattice.kernels.interface import Posteriors, Sweep
from lattice.kernels.reference.sweeps import end_counts

Tensor = torch.Tensor


class Setting(NamedTuple):
    """The arguments that have no gradient."""

    lengths: Tensor
    graphs: list[Tensor]
    offsets: list[int] | None
    leak: float
    tropical: bool
    precise: bool
    backend: str


def arguments(
    scores: Tensor, graphs: Packed, lengths: Tensor, leak: float = 0.0, like: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Setting]:
    """Return an operator's leading arguments.

    If the scores are float64 only to keep their sums exact, `like` has the user's own type.
    """
    learned = None if graphs.learned is None else moved(graphs.learned, scores.device)
    precise = (scores if like is None else like).dtype == torch.float64
    options = leak, graphs.tropical, precise, backend_for(scores)
    setting = Setting(moved(lengths, scores.device), graphs.tensors, graphs.offsets, *options)
    return widened(scores), learned, setting


def needs_gradient(tensor: Tensor | None) -> bool:
    return requires_grad(tensor) and torch.is_grad_enabled()


def narrow_width(scores: Tensor, graphs: Packed) -> int | None:
    """Return how many columns of posteriors are enough, if that is fewer than all."""
    if graphs.most_labels is None or backend_for(scores) != "cpu":
        return None
    return graphs.most_labels if graphs.most_labels < scores.shape[2] else None


class Job:
    """One call's sweep, with the learned weights filled in."""

    def __init__(
        self, scores: Tensor, learned: Tensor | None, setting: Setting, *, counts: bool = False
    ) -> None:
        self.backend = kernels(setting.backend)
        self.given = unpack(setting.graphs, setting.offsets, setting.tropical)
        self.learned = None if learned is None else learned.detach()
        self.weighing = None if self.learned is None else Weighing(self.given, self.learned)
        batch: GraphBatch
        if self.weighing is None:
            assert self.given._numbered is None
            batch = self.given.to(scores.device)
        else:
            batch = self.weighing.batch(by_arc=counts)
        self.sweep = Sweep(
            scores.detach(), setting.lengths, batch, batch._compiled.start, batch._compiled.final,
            setting.leak, setting.precise, setting.tropical, counts=counts,
        )  # fmt: skip

    def posteriors(self, width: int | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the first three of `Posteriors`, and the counts of the learned weights."""
        sweep = self.sweep
        found = posteriors_within_budget(self.backend, sweep, width or sweep.scores.shape[2])
        if not sweep.counts:
            return *found[:3], sweep.scores.new_empty(len(found.total), 0, dtype=torch.float64)
        return *found[:3], self._counts(found)

    def _counts(self, found: Posteriors) -> Tensor:
        assert self.weighing is not None
        assert found.beta is not None
        assert found.counts is not None
        alpha = self.backend.advance(self.sweep, 0)
        ends = end_counts(self.sweep, found.total, alpha, found.beta)
        total = found.total[:, None]
        otherwise = torch.where(total.isnan(), math.nan, 0.0)
        return torch.where(total.isfinite(), self.weighing.counts(*ends, found.counts), otherwise)


def empty_posteriors(
    scores: Tensor, learned: Tensor | None, width: int | None, counts: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return tensors shaped like those of `Job.posteriors`."""
    size, steps, classes = scores.shape
    places = learned.shape[1] if counts and learned is not None else 0
    return (
        scores.new_empty(size, dtype=torch.float64),
        scores.new_empty(size, steps, classes if width is None else width),
        scores.new_empty(size, 0 if width is None else width, dtype=torch.int64),
        scores.new_empty(size, places, dtype=torch.float64),
    )

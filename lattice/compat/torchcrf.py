"""pytorch-crf's module. `from lattice.compat.torchcrf import CRF` replaces its import."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn.functional import pad

from lattice._checks import companion, flag, floating, integers, one_of, whole
from lattice._tensors import moved, rows_at, widened
from lattice.engine.validation import check_operator, on_host
from lattice.errors import InputError
from lattice.graphs.markov import markov_chain
from lattice.queries import best_path, total_score

__all__ = ["CRF"]

Tensor = torch.Tensor


class CRF(nn.Module):
    """A linear-chain conditional random field, with pytorch-crf's calls and `state_dict`.

    Emissions are [T, B, num_tags], or [B, T, num_tags] if `batch_first`. Tags and masks have their
    first two axes. A sequence's mask is one or more ones, and then zeros. Where it is 0, emissions
    and tags may hold anything, such as -100. A parameter of `-inf` forbids its start, end or move.

    Attributes:
        start_transitions: [num_tags], the score of each first tag.
        end_transitions: [num_tags], the score of each last tag.
        transitions: [num_tags, num_tags], from a row's tag to a column's.

    >>> crf = CRF(3, batch_first=True)
    >>> emissions = 50 * torch.eye(3)[None, [2, 0, 1]]
    >>> crf.decode(emissions), crf(emissions, torch.tensor([[2, 0, 1]])).exp().item()
    ([[2, 0, 1]], 1.0)
    """

    def __init__(self, num_tags: int, batch_first: bool = False) -> None:
        super().__init__()
        self.num_tags = whole(num_tags, "num_tags", least=1)
        self.batch_first = flag(batch_first, "batch_first")
        self.start_transitions = nn.Parameter(torch.empty(self.num_tags))
        self.end_transitions = nn.Parameter(torch.empty(self.num_tags))
        self.transitions = nn.Parameter(torch.empty(self.num_tags, self.num_tags))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw every parameter uniformly from -0.1 to 0.1."""
        for parameter in self.start_transitions, self.end_transitions, self.transitions:
            nn.init.uniform_(parameter, -0.1, 0.1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_tags={self.num_tags})"

    def forward(
        self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None, reduction: str = "sum"
    ) -> Tensor:
        """Return the log-likelihood of `tags`, which is minus the loss.

        `reduction` is "none", "sum", "mean" over the sequences, or "token_mean" over their steps.
        Tags that are impossible give their sequence `-inf`, and gradient 0.
        """
        one_of(reduction, "reduction", ("none", "sum", "mean", "token_mean"))
        scores = self._scores(emissions)
        tags = integers(tags, "tags", meta=scores.is_meta)
        tags = moved(self._by_sequence(tags, "tags", emissions), scores.device)
        lengths = self._lengths(emissions, mask, tags)
        transitions, start, end = self._weights()
        chain = markov_chain(transitions, start, end)
        total = total_score(scores, chain, lengths, validate=False, dtype=torch.float64)

        is_real = torch.arange(tags.shape[1], device=tags.device) < lengths[:, None]
        tags = tags * is_real
        before = pad(tags[:, :-1], (1, 0), value=self.num_tags)  # That row of `moves` is the start.
        moves = torch.cat([transitions, start[None]]).flatten()
        steps = rows_at(moves, (before * self.num_tags + tags).flatten()).view(tags.shape)
        steps = steps + scores.gather(2, tags[:, :, None]).squeeze(2)
        last = tags.gather(1, lengths[:, None] - 1).squeeze(1)
        own = torch.where(is_real, steps, 0.0).sum(1) + rows_at(end, last)
        likelihood = torch.where((own == -math.inf) & ~total.isnan(), -math.inf, own - total)

        if reduction == "mean":
            likelihood = likelihood / tags.shape[0]
        if reduction == "token_mean":
            likelihood = likelihood / lengths.sum()
        likelihood = likelihood if reduction == "none" else likelihood.sum()
        return likelihood.to(torch.promote_types(scores.dtype, self.transitions.dtype))

    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> list[list[int]]:
        """Return each sequence's likeliest tags. They are -1 if no tags are possible, or on NaN."""
        scores, lengths = self._scores(emissions), self._lengths(emissions, mask, None)
        with torch.no_grad():
            path = best_path(scores, markov_chain(*self._weights()), lengths, validate=False)
        rows = zip(path.labels.tolist(), lengths.tolist(), strict=True)
        return [tags[:length] for tags, length in rows]

    def _weights(self) -> tuple[Tensor, Tensor, Tensor]:
        """In float64, the gradients of the tags' score and of the total cancel without rounding."""
        start, end = self.start_transitions.double(), self.end_transitions.double()
        return self.transitions.double(), start, end

    def _scores(self, emissions: Tensor) -> Tensor:
        """Return [B, T, num_tags]."""
        axes = "B, T, num_tags" if self.batch_first else "T, B, num_tags"
        scores = widened(floating(emissions, "emissions", axes))
        companion(self.transitions, "transitions", "num_tags, num_tags", emissions)
        scores = scores if self.batch_first else scores.transpose(0, 1)
        if scores.shape[2] != self.num_tags or scores.shape[1] == 0:
            raise InputError(
                f"emissions has shape {list(emissions.shape)}, but must be [{axes}] "
                f"with {self.num_tags} tags and one step or more"
            )
        return scores

    def _by_sequence(self, given: Tensor, name: str, emissions: Tensor) -> Tensor:
        """Return [B, T]."""
        if not isinstance(given, Tensor):
            raise InputError(f"{name} must be a tensor, but is {type(given).__name__}")
        if given.shape != emissions.shape[:2]:
            raise InputError(
                f"{name} has shape {list(given.shape)}, but must have the first two axes "
                f"of emissions, {list(emissions.shape[:2])}"
            )
        return given if self.batch_first else given.T

    def _lengths(self, emissions: Tensor, mask: Tensor | None, tags: Tensor | None) -> Tensor:
        """Return [B], after checking the values of `mask` and of [B, T] `tags`."""
        if mask is None:
            mask = emissions.new_ones(emissions.shape[:2], dtype=torch.bool)
        mask = moved(self._by_sequence(mask, "mask", emissions).bool(), emissions.device)
        return _check_tagging(mask.sum(1), mask, tags, self.num_tags, self.batch_first)


@check_operator
def _check_tagging(
    lengths: Tensor, mask: Tensor, tags: Tensor | None, num_tags: int, batch_first: bool
) -> Tensor:
    counts, is_on, *given = on_host(lengths, mask, *([] if tags is None else [tags]))

    def first(is_wrong: np.ndarray) -> tuple[tuple[int, int], str]:
        sequence, step = np.argwhere(is_wrong)[0]
        return (sequence, step), f"{sequence}, {step}" if batch_first else f"{step}, {sequence}"

    is_hole = ~is_on & (np.arange(is_on.shape[1]) < np.maximum(counts, 1)[:, None])
    if is_hole.any():
        raise InputError(
            f"mask[{first(is_hole)[1]}] is 0, but a sequence's mask must be one or more ones and "
            "then zeros: move the steps that count to its front"
        )
    for values in given:
        if (is_unknown := is_on & ((values < 0) | (values >= num_tags))).any():
            place, index = first(is_unknown)
            raise InputError(
                f"tags[{index}] is {values[place]}, but there are {num_tags} tags "
                f"(0 to {num_tags - 1}), and the mask does not leave that step out"
            )
    return lengths

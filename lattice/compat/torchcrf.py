"""pytorch-crf's module. `from lattice.compat.torchcrf import CRF` replaces its import."""

import math
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from lattice._checks import companion, flag, floating, instance, integers, one_of, whole
from lattice._tensors import moved, rows_at, widened
from lattice._torch import is_eager
from lattice.engine.call import Query, make_query, result_for, to_working_device
from lattice.engine.operators.operator import operator
from lattice.engine.operators.vmap import one_by_one
from lattice.engine.queries.best_path import viterbi
from lattice.engine.queries.totals import totals
from lattice.engine.validation import on_host
from lattice.errors import InputError
from lattice.graphs.batch import GraphBatch
from lattice.graphs.markov import chain_unchecked, markov_chain, places_on_chain
from lattice.semirings import LOG, TROPICAL, Semiring

__all__ = ["CRF"]

_PARAMETERS = "transitions", "start_transitions", "end_transitions"


class CRF(nn.Module):
    """A linear-chain conditional random field, with pytorch-crf's calls and `state_dict`.

    Emissions are [T, B, num_tags], or [B, T, num_tags] if `batch_first`. Tags and masks have their
    first two axes. A sequence's mask is one or more ones, and then zeros. Where it is 0, emissions
    and tags may hold anything, such as -100.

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

    def forbid(self, transitions: Any = None, *, start: Any = None, end: Any = None) -> None:
        """Rule out moves, first tags and last tags, given masks shaped like the parameters.

        Each mask that is given replaces its earlier one. They are no part of the `state_dict`. A
        parameter of `-inf` forbids too, but weight decay turns that into NaN.
        """
        for (name, parameter), mask in zip(self._named(), (transitions, start, end), strict=True):
            if mask is None:
                continue
            given = torch.as_tensor(mask, device=parameter.device).clone()
            if (given.dtype, given.shape) != (torch.bool, parameter.shape):
                raise InputError(
                    f"the mask of {name} must be booleans of shape {list(parameter.shape)}"
                )
            self.register_buffer(f"forbidden_{name}", given, persistent=False)

    def chain(self) -> GraphBatch:
        """Return the CRF's `markov_chain`, for other queries such as `lattice.posteriors`."""
        return markov_chain(*self._weights())

    def _named(self) -> list[tuple[str, Tensor]]:
        return [(name, getattr(self, name)) for name in _PARAMETERS]

    def _weights(self) -> list[Tensor]:
        weights = []
        for name, each in self._named():
            mask = getattr(self, f"forbidden_{name}", None)
            weights.append(each if mask is None else each.masked_fill(mask, -math.inf))
        return weights

    def _refuse_nan(self) -> None:
        for name, each in zip(_PARAMETERS, self._weights(), strict=True):
            if each.isnan().any():
                raise InputError(
                    f"the CRF's {name} has NaN. If weight decay made that of -inf, use `forbid`"
                )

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
        tags = self._by_sequence(integers(tags, "tags", meta=scores.is_meta), "tags", emissions)
        query, (_, tags, places) = self._query(scores, emissions, mask, tags, LOG)
        # In float64, the gradients of the tags' score and of the total cancel without rounding.
        weights = cast(Tensor, query.weights)
        terms = torch.cat([weights.view(-1), query.scores.gather(2, tags).view(-1)])
        own, total = rows_at(terms, places.view(-1)).view(places.shape).sum(1), totals(query)[0]
        likelihood = own - total
        may_read = own.is_cpu and is_eager(own)
        if not (may_read and math.isfinite(sum(likelihood.tolist()))):
            if may_read:
                self._refuse_nan()
            likelihood = torch.where((own == -math.inf) & ~total.isnan(), -math.inf, likelihood)

        likelihood = likelihood if reduction == "none" else likelihood.sum()
        if reduction == "mean":
            likelihood = likelihood / max(tags.shape[0], 1)
        elif reduction == "token_mean":
            likelihood = likelihood / query.call.lengths.sum().clamp(min=1)
        dtype = torch.promote_types(scores.dtype, self.transitions.dtype)
        return result_for(scores, likelihood, dtype)

    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> list[list[int]]:
        """Return each sequence's likeliest tags: -1 if none are possible, or on NaN emissions."""
        with torch.no_grad():
            query, _ = self._query(self._scores(emissions), emissions, mask, None, TROPICAL)
            rows = zip(viterbi(query).labels.tolist(), query.call.lengths.tolist(), strict=True)
        paths = [tags[:length] for tags, length in rows]
        if any(path[0] < 0 for path in paths):
            self._refuse_nan()
        return paths

    def _query(
        self,
        scores: Tensor,
        emissions: Tensor,
        mask: Tensor | None,
        tags: Tensor | None,
        semiring: Semiring,
    ) -> tuple[Query, "_Tagging"]:
        x = to_working_device(scores)
        if mask is not None:
            mask = self._by_sequence(mask, "mask", emissions)
        tagging = _read_tagging(x.detach(), mask, tags, self.batch_first)
        moves, start, end = self._weights()
        if (shapes := (*moves.shape, *start.shape, *end.shape)) != (self.num_tags,) * 4:
            raise InputError(f"the CRF's parameters have sizes {shapes} for {self.num_tags} tags")
        chain = chain_unchecked(moves, start, end)
        return make_query(x, chain, tagging.lengths, semiring, x.dtype == torch.float64), tagging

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
        instance(given, Tensor, name, "tensor")
        if given.shape != emissions.shape[:2]:
            raise InputError(
                f"{name} has shape {list(given.shape)}, but must have the first two axes "
                f"of emissions, {list(emissions.shape[:2])}"
            )
        return given if self.batch_first else given.T


class _Tagging(NamedTuple):
    lengths: Tensor  # [B]
    tags: Tensor  # [B, T, 1], with 0 for padding
    places: Tensor  # [B, 2 T + 1]: see `places_on_chain`


def _empty_tagging(scores: Tensor, *_: object) -> _Tagging:
    size, steps = scores.shape[:2]
    shapes = (size,), (size, steps, 1), (size, 2 * steps + 1)
    return _Tagging(*[scores.new_empty(each, dtype=torch.int64) for each in shapes])


@operator(_empty_tagging, vmap=one_by_one)
def _read_tagging(
    scores: Tensor, mask: Tensor | None, tags: Tensor | None, batch_first: bool
) -> _Tagging:
    """Check the values of [B, T] `mask` and `tags`."""
    (size, steps, count), (mask, tags) = scores.shape, on_host(mask, tags)
    is_on = np.ones((size, steps), bool) if mask is None else mask.bool().numpy()
    lengths, given = is_on.sum(1), is_on * (0 if tags is None else tags.numpy())

    ends = lengths.clip(1)[:, None]

    def first(is_wrong: np.ndarray) -> str:
        return ", ".join(map(str, np.argwhere(is_wrong)[0][:: 1 if batch_first else -1]))

    if mask is not None and (is_hole := ~is_on & (np.arange(steps) < ends)).any():
        raise InputError(
            f"mask[{first(is_hole)}] is 0, but a sequence's mask must be one or more ones and "
            "then zeros: move the steps that count to its front"
        )
    if (is_unknown := given.view(np.uint64) >= count).any():  # Or negative.
        raise InputError(
            f"tags[{first(is_unknown)}] is {given[is_unknown][0]}, but there are {count} tags "
            f"(0 to {count - 1}), and the mask does not leave that step out"
        )
    found = lengths, given[..., None].copy(), places_on_chain(given, lengths, count)
    return _Tagging(*[moved(torch.from_numpy(each), scores.device) for each in found])

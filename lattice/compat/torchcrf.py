"""pytorch-crf's module. `from lattice.compat.torchcrf import CRF` replaces its import."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lattice._checks import companion, flag, floating, instance, integers, one_of, whole
from lattice._tensors import moved, widened
from lattice._torch import is_eager
from lattice.engine.call import Query, make_query, result_for, to_working_device
from lattice.engine.queries.best_path import viterbi
from lattice.engine.queries.totals import totals
from lattice.engine.validation import arrays_on_host, check_operator, on_host
from lattice.errors import InputError
from lattice.graphs.batch import GraphBatch
from lattice.graphs.markov import chain_unchecked, markov_chain
from lattice.kernels.interface.jobs import Reduction
from lattice.semirings import LOG, TROPICAL, Semiring

__all__ = ["CRF"]

_PARAMETERS = "transitions", "start_transitions", "end_transitions"


class CRF(nn.Module):
    """A linear-chain conditional random field, with pytorch-crf's calls and `state_dict`.

    Emissions are [T, B, num_tags], or [B, T, num_tags] if `batch_first`. Tags and masks have their
    first two axes. A mask is 1 at the steps that count, and 0 at padding or in holes, such as the
    later pieces of a word. There, emissions and tags may hold anything, such as -100, and a move
    leads from each step that counts straight to the next.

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
        for name in _PARAMETERS:
            self.register_buffer(f"forbidden_{name}", None, persistent=False)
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
        self,
        emissions: Tensor,
        tags: Tensor,
        mask: Tensor | None = None,
        reduction: str = "sum",
        *,
        validate: bool = True,
    ) -> Tensor:
        """Return the log-likelihood of `tags`, which is minus the loss.

        `reduction` is "none", "sum", "mean" over the sequences, or "token_mean" over their steps.
        Tags that are impossible give their sequence `-inf`, and gradient 0. `validate` says whether
        to check the values of the tags and the mask, which synchronises a GPU.
        """
        one_of(reduction, "reduction", ("none", "sum", "mean", "token_mean"))
        scores = self._scores(emissions)
        tags = self._by_sequence(integers(tags, "tags", meta=scores.is_meta), "tags", emissions)
        query, tags, _ = self._query(scores, emissions, mask, tags, LOG, validate)
        dtype = torch.promote_types(scores.dtype, self.transitions.dtype)
        how = Reduction(reduction, False, None, dtype)
        if reduction == "token_mean":
            lengths = query.call.lengths
            how = Reduction("sum", False, lengths.sum().expand_as(lengths), dtype)
        likelihood = totals(query, how, tags=tags)[0]
        may_read = likelihood.is_cpu and is_eager(likelihood)
        if may_read and np.isnan(likelihood.numpy(force=True)).any():
            self._refuse_nan()
        return result_for(scores, likelihood, dtype)

    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> list[list[int]]:
        """Return the likeliest tags of the steps that count: -1 if none are possible, or on NaN."""
        with torch.no_grad():
            query, _, _ = self._query(self._scores(emissions), emissions, mask, None, TROPICAL)
            rows = zip(viterbi(query).labels.tolist(), query.call.lengths.tolist(), strict=True)
        paths = [tags[:length] for tags, length in rows]
        if any(-1 in path[:1] for path in paths):
            self._refuse_nan()
        return paths

    def marginals(self, emissions: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return each tag's probability at each step, shaped like `emissions`, and 0 where masked.

        >>> CRF(3).marginals(torch.zeros(2, 1, 3), torch.tensor([[False], [True]])).sum(2)
        tensor([[0.],
                [1.]], grad_fn=<SumBackward1>)
        """
        scores = self._scores(emissions)
        query, _, places = self._query(scores, emissions, mask, None, LOG)
        found = totals(query, with_posteriors=True)[1]
        if places is not None:
            found = pad(found, (0, 0, 1, 0)).gather(1, places[..., None].expand_as(found))
        return result_for(scores, found if self.batch_first else found.transpose(0, 1))

    def _query(
        self,
        scores: Tensor,
        emissions: Tensor,
        mask: Tensor | None,
        tags: Tensor | None,
        semiring: Semiring,
        validate: bool = True,
    ) -> tuple[Query, Any, Tensor | None]:
        """Return the query and the tags, with the steps that count moved to their `places`."""
        x = to_working_device(scores)
        mask = None if mask is None else self._by_sequence(mask, "mask", emissions)
        if flag(validate, "validate") and tags is not None:
            tags = _check_tags(tags, mask, self.num_tags, self.batch_first)
        elif validate and mask is not None and mask.dtype != torch.bool:
            mask = _check_mask(mask, self.batch_first)
        lengths, places = _counted_steps(x, mask)
        tags = None if tags is None else moved(tags, x.device)
        if places is not None:
            x = _moved_to(places.unsqueeze(2).expand_as(x), x)
            tags = None if tags is None else _moved_to(places, tags)
        moves, start, end = self._weights()
        if (shapes := (*moves.shape, *start.shape, *end.shape)) != (self.num_tags,) * 4:
            raise InputError(f"the CRF's parameters have sizes {shapes} for {self.num_tags} tags")
        chain = chain_unchecked(moves, start, end)
        return make_query(x, chain, lengths, semiring, x.dtype == torch.float64), tags, places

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


def _counted_steps(scores: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return how many steps count, and their [B, T] places from 1 unless they come first."""
    size, steps, _ = scores.shape
    if mask is None:
        return torch.full((size,), steps, device=scores.device), None
    is_on = moved(mask, scores.device).bool()
    if is_on.is_cpu and is_eager(is_on) and not ((on := is_on.numpy())[:, 1:] > on[:, :-1]).any():
        return is_on.sum(1), None
    return is_on.sum(1), is_on.cumsum(1) * is_on


def _moved_to(places: Tensor, steps: Tensor) -> Tensor:
    """Steps whose place is 0 all go to a spare one, which is cut off. The rest is padding."""
    size, count, *rest = steps.shape
    return steps.new_empty(size, count + 1, *rest).scatter(1, places, steps).narrow(1, 1, count)


def _first(is_wrong: np.ndarray, batch_first: bool) -> str:
    return ", ".join(map(str, np.argwhere(is_wrong)[0][:: 1 if batch_first else -1]))


@check_operator
def _check_mask(mask: Tensor, batch_first: bool) -> Tensor:
    (values,) = arrays_on_host(mask)
    if (is_wrong := (values != 0) & (values != 1)).any():
        raise InputError(
            f"mask[{_first(is_wrong, batch_first)}] is {values[is_wrong][0]}, but must be 1 for a "
            "step that counts, and 0 for any other"
        )
    return mask


@check_operator
def _check_tags(tags: Tensor, mask: Tensor | None, count: int, batch_first: bool) -> Tensor:
    """Check the mask too."""
    known, mask = on_host(tags, mask)
    if mask is not None and mask.dtype != torch.bool:
        mask = _check_mask(mask, batch_first).bool()
    given = known.numpy() if mask is None else known.numpy() * mask.numpy()
    if (is_unknown := given.view(np.uint64) >= count).any():  # Or negative.
        raise InputError(
            f"tags[{_first(is_unknown, batch_first)}] is {given[is_unknown][0]}, but there are "
            f"{count} tags (0 to {count - 1}), and the mask does not leave that step out"
        )
    return tags

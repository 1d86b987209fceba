"""What the chains have in common: a value is a path through a graph, and each method a query."""

import copy
import math
import mmap
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import pad

from lattice._checks import Integers, flag, floating, instance, scores_tensor
from lattice._tensors import moved, rows_at
from lattice._torch import is_eager
from lattice.engine.call import result_for, result_type, to_working_device
from lattice.engine.validation import check_operator, on_host, read_lengths
from lattice.errors import InputError
from lattice.queries import best_path, entropy, posteriors, sample_paths, total_score

_WORTH_GROUPING = 2**18  # With fewer numbers in a padded batch, one sweep is quicker than several.


class Potentials(NamedTuple):
    """A distribution's tensors on their working device. G is B, or 1 for one that all share."""

    scores: Tensor  # [B, T, ..., S]
    transitions: Tensor  # [G, S, S] or [G, T - 1, S, S]
    start: Tensor  # [G, S]
    final: Tensor  # [G, S]
    lengths: Tensor  # [B] from 0 to T


class PathDistribution(Distribution):
    """It keeps the tensors that it is given, and computes nothing until it is asked."""

    arg_constraints: Any = {}  # noqa: RUF012
    _padding: int  # of a value
    _axes: tuple[str, ...]  # those of the scores, and then all that the transitions may have
    _paths: Callable[..., Any]  # `Potentials` -> scores and graphs
    _marginals: Callable[..., Tensor]  # from the posteriors of those scores
    _value: Callable[..., Tensor]  # from a path's [..., T] labels
    _columns: Callable[..., Tensor]  # from a value: the score of each step, -1 for none, -2 if bad

    def __init__(
        self,
        scores: Tensor,
        transitions: Tensor,
        start: Tensor | None = None,
        final: Tensor | None = None,
        lengths: Integers | None = None,
        *,
        validate: bool = True,
    ) -> None:
        if scores_tensor(scores, "scores", self._axes[0]).shape[2] == 0:
            raise InputError(f"scores has shape {list(scores.shape)}, but needs a duration")
        self.transitions = floating(transitions, "transitions", *self._axes[1:])
        self.scores, self.start, self.final = scores, start, final
        states, self.validate = scores.shape[-1], flag(validate, "validate")
        self._require("transitions", *self.transitions.shape[1:-2], states, states)
        self._require("start", states)
        self._require("final", states)
        self.lengths = read_lengths(lengths, "lengths", scores, 1, "scores has {} steps", validate)
        super().__init__(scores.shape[:1], scores.shape[1 : 2 if self._padding else 4], False)

    def _require(self, name: str, *own: int) -> None:
        """Refuse an attribute unless it has the shape `own`, perhaps after an axis of B or of 1."""
        if (tensor := getattr(self, name)) is None:
            return
        shape = (floating(tensor, name, "S", "B, S") if len(own) == 1 else tensor).shape
        if not any(shape == (*batch, *own) for batch in [(), (1,), self.scores.shape[:1]]):
            need = f"{[*self.scores.shape]} need {[*own]} or {[len(self.scores), *own]}"
            raise InputError(f"{name} has shape {[*shape]}, but scores of shape {need}")

    def _potentials(self) -> Potentials:
        scores = to_working_device(self.scores)
        device, nothing = scores.device, scores.new_zeros(scores.shape[-1])
        ends = [nothing if end is None else moved(end, device) for end in (self.start, self.final)]
        moves, lengths = moved(self.transitions, device), moved(self.lengths, device)
        weights = moves[None] if moves.dim() == 2 else moves, *torch.atleast_2d(*ends)
        return Potentials._make([scores, *weights, lengths])

    def _query(self, query: Callable[..., Any], given: Potentials, **options: Any) -> Any:
        return query(*self._paths(given), given.lengths, validate=False, **options)

    def _sum(self, given: Potentials, marginals: bool = False) -> Any:
        """Return the float64 totals, or else the marginals."""
        if marginals:
            return self._marginals(self._query(posteriors, given))
        return self._query(total_score, given, dtype=torch.float64)

    def _ask(self, ask: Callable[[Potentials], Any], padding: int | None = None) -> Tensor:
        dtype = torch.int64 if padding == -1 else result_type(self.scores)
        found = _grouped(lambda given: ask(given).to(dtype), self._potentials(), padding)
        return found.to(self.scores.device).expand(*self.batch_shape, *found.shape[1:])

    @property
    def log_partition(self) -> Tensor:
        return self._ask(self._sum)

    @property
    def marginals(self) -> Tensor:
        return self._ask(lambda given: self._sum(given, marginals=True), 0)

    @property
    def mode(self) -> Tensor:
        return self._ask(lambda x: self._value(self._query(best_path, x).labels), self._padding)

    def entropy(self) -> Tensor:
        return self._ask(lambda given: self._query(entropy, given))

    def _each(self, shape: Sequence[int]) -> int:
        """Return how many values each sequence has in a batch of this shape."""
        return math.prod(shape if self.scores.shape[0] == 1 else shape[:-1])

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = *sample_shape, *self.batch_shape

        def drawn(given: Potentials) -> Tensor:
            paths = self._query(sample_paths, given, samples=self._each(shape))
            return self._value(paths.labels).transpose(1, 2)

        found = _grouped(drawn, self._potentials(), self._padding).movedim(2, 0)
        return found.contiguous().view(*shape, *self.event_shape).to(self.scores.device)

    def log_prob(self, value: Tensor) -> Tensor:
        given, event, size = self._potentials(), self.event_shape, self.scores.shape[0]
        outer = instance(value, Tensor, "value", "tensor").shape[: -len(event)]
        if value.shape[len(outer) :] != event or (size != 1 and (1, *outer)[-1] not in (1, size)):
            wanted = ", ".join(map(str, (size, *event)))
            raise InputError(f"value must have shape [..., {wanted}], but has {list(value.shape)}")
        shape = torch.broadcast_shapes(outer, self.batch_shape)
        values = moved(value.detach(), given.scores.device).expand(*shape, *event)
        values = values.reshape(self._each(shape), size, *event).movedim(0, 2)
        found, is_wrong = _grouped(self._log_probs, given, None, values).unbind(2)
        found = found + _check_values(is_wrong.detach()) if self.validate else found
        return result_for(self.scores, found.T.reshape(shape))

    def _log_probs(self, given: Potentials, values: Tensor) -> Tensor:
        """Return [B, N, 2]: that of each of the [B, T, N, ...] `values`, and 1 if it is none."""
        own, is_value = _score(self._columns(values), given)
        total = self._sum(given)[:, None]
        is_possible = is_value & (own != -math.inf) | total.isnan()
        is_wrong = ~is_value & total.isfinite()  # Without a path, a sample is no value either.
        return torch.stack([(own - total).where(is_possible, -math.inf), is_wrong.double()], 2)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> Any:
        new, shape = copy.copy(self), torch.empty(self.batch_shape).expand(batch_shape).shape
        Distribution.__init__(new, shape, self.event_shape, validate_args=False)
        return new

    __call__ = sample  # This and the next are how Pyro uses a site.

    def score_parts(self, value: Tensor) -> Any:
        return import_module("pyro.distributions").Distribution.score_parts(self, value)


def _score(columns: Tensor, given: Potentials) -> tuple[Tensor, Tensor]:
    """Return [B, N] twice: the float64 scores of [B, T, N] `_columns`, and which are values."""
    scores, transitions, start, final, lengths = given
    states, step = scores.shape[-1], torch.arange(scores.shape[1], device=scores.device)[:, None]
    is_real, state = step < lengths[:, None, None], columns % states
    begins = is_real & (columns >= 0)
    # Before each step, and after all: where the latest segment ends, and its state.
    latest = pad((columns + (step + 1) * states) * begins, (0, 0, 1, 0)).cummax(1).values
    end, before = latest // states, latest % states
    is_sound = (begins == (end[:, :-1] == step)) & (columns >= -1) | ~is_real

    def taken(table: Tensor, places: Tensor, counts: Tensor) -> Tensor:
        row = math.prod(table.shape[1:]) * torch.arange(len(table), device=table.device)
        flat = table.flatten()  # If steps share entries, their gradients are added up in float64.
        flat = flat if table is scores or table.dim() == 4 else flat.double()
        found = rows_at(flat, (places * counts + row[:, None, None]).flatten()).view(places.shape)
        return found.double().where(counts, 0.0).sum(1)

    moves = (before[:, :-1] + (step - 1) * states * (transitions.dim() == 4)) * states + state
    total = taken(scores, columns + step * math.prod(scores.shape[2:]), begins)
    total = total + taken(start, state[:, :1], begins[:, :1])
    total = total + taken(transitions, moves[:, 1:], begins[:, 1:])
    total = total + taken(final, before[:, -1:], end[:, -1:] > 0)
    return total, is_sound.all(1) & (end[:, -1] == lengths[:, None])


@check_operator
def _check_values(is_wrong: Tensor) -> Tensor:
    for at, _ in on_host(is_wrong)[0].nonzero()[:1].tolist():
        what = "one of the states, or one segment, at each step of its length"
        raise InputError(f"the value of sequence {at} must have {what}. Are `lengths` missing?")
    return is_wrong


def _grouped(ask: Callable[..., Tensor], whole: Potentials, padding: Any, *more: Tensor) -> Tensor:
    """Return `ask(whole, *more)`. The kernels skip padding, but tensor operations do not.

    `more` are [B, T, ...]. So is the result, unless its `padding` is None.
    """
    scores, transitions, *_, lengths = whole
    size, steps = scores.shape[:2]
    may_read = scores.is_cpu and is_eager(*whole, *more)
    is_large = may_read and max(scores.numel(), transitions.numel()) >= _WORTH_GROUPING
    if not is_large or 4 * int(lengths.sum()) >= size * steps:
        return ask(whole, *more)
    kinds = lengths.clamp(min=8).log2().floor()
    groups = [(kinds == kind).nonzero()[:, 0] for kind in kinds.unique()]
    longest = [max(int(lengths[rows].max()), 1) for rows in groups]

    def cut(tensor: Tensor) -> Any:
        if tensor.dim() < 4 and not any(tensor is each for each in (scores, *more)):
            return [tensor[rows] if len(tensor) > 1 else tensor for rows in groups]
        own = [each + tensor.shape[1] - steps for each in longest]
        return _Cut.apply(tensor.expand(size, *tensor.shape[1:]), groups, own)

    parts = zip(*map(cut, (*whole, *more)), strict=True)
    found = [ask(Potentials(*part[:5]), *part[5:]) for part in parts]
    if padding is None:
        return torch.cat(found)[torch.cat(groups).argsort()]
    return _pasted(found, groups, (size, steps, *found[0].shape[2:]), padding)


def _pasted(parts: Sequence[Tensor], groups: list[Tensor], shape: Any, padding: int) -> Tensor:
    """Undo `_Cut`. Zeros are fresh pages, which cost nothing until something is put there."""
    memory = mmap.mmap(-1, parts[0].itemsize * math.prod(shape) + 8, access=mmap.ACCESS_COPY)
    whole = torch.frombuffer(memory, dtype=parts[0].dtype)[: math.prod(shape)].view(shape).detach()
    whole = whole.fill_(padding) if padding else whole
    for part, rows in zip(parts, groups, strict=True):
        whole[:, : part.shape[1]].index_copy_(0, rows, part)
    return whole


class _Cut(torch.autograd.Function):
    """Takes each group's first steps. Plain indexing would fill a padded gradient for each."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, groups: list[Tensor], steps: list[int]) -> Any:
        ctx.groups, ctx.shape = groups, tensor.shape
        return tuple(tensor[:, :n].index_select(0, at) for at, n in zip(groups, steps, strict=True))

    @staticmethod
    def backward(ctx: Any, *parts: Tensor) -> tuple[Tensor, None, None]:
        return _pasted(parts, ctx.groups, ctx.shape, 0), None, None

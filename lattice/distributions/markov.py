"""The distribution over the states of an HMM or a linear-chain CRF."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions.constraints import independent, integer_interval
from torch.nn.functional import pad

from lattice._checks import Integers, floating, integers, scores_tensor
from lattice._tensors import moved, remembered, widened, zeros_like
from lattice.distributions.base import PathDistribution
from lattice.distributions.groups import Potentials
from lattice.engine.call import needs_gradient, result_type
from lattice.engine.operators.operator import operator
from lattice.errors import InputError
from lattice.graphs.batch import GraphBatch
from lattice.graphs.markov import markov_chain
from lattice.queries import forward_scores, posteriors


class MarkovChain(PathDistribution):
    """A `torch.distributions.Distribution` over sequences of S states, from log weights.

    The states z_1 to z_T score `start[z_1]`, each `scores[t, z_t]`, each transition and
    `final[z_T]`, and `-inf` forbids. A value is [..., B, T] states, with -1 as padding. There are
    `sample(shape)`, `log_prob(value)`, `entropy()` and the attributes below, which are computed
    each time that they are read. All but the values have gradients.

    Args:
        scores: [B, T, S].
        transitions: [S, S] or [B, S, S], from a row's state to a column's. Or [B, T - 1, S, S],
            where `[b, t]` leads from step t to the next.
        start: [S] or [B, S]; zeros by default.
        final: likewise.
        lengths: [B] steps of each sequence; T by default.
        previous: in place of `start`, [B, S] probabilities of the step before the first, such as
            the last row of `filtered`. Transitions by step are then [B, T, S, S].
        validate: whether to check the lengths and values, which synchronises a GPU.

    Attributes:
        log_partition: [B] the log of the sum over all values: an HMM's log-likelihood.
        marginals: [B, T, S] each state's probability at each step.
        mode: [B, T] Viterbi's path. Like a sample, it is all -1 where there is no path.

    >>> chain = MarkovChain(torch.zeros(1, 2, 2), torch.tensor([[3.0, 1.0], [0.0, 1.0]]).log())
    >>> chain.mode, chain.log_prob(chain.mode).exp(), chain.marginals[0, 0]
    (tensor([[0, 0]]), tensor([0.6000]), tensor([0.8000, 0.2000]))
    """

    _padding = -1

    def __init__(
        self,
        scores: Tensor,
        transitions: Tensor,
        start: Tensor | None = None,
        final: Tensor | None = None,
        lengths: Integers | None = None,
        *,
        previous: Tensor | None = None,
        validate: bool = True,
    ) -> None:
        steps, states = scores_tensor(scores, "scores", "B, T, S").shape[1:]
        floating(transitions, "transitions", "S, S", "B, S, S", "B, T - 1, S, S")
        super().__init__(scores, (transitions, start, final), lengths, validate)
        self.previous = previous
        self._require("previous", states)
        if transitions.dim() == 4:
            self._require("transitions", max(steps - (previous is None), 0), states, states)
        if start is not None and previous is not None:
            raise InputError("start and previous both say how the chain begins: give one")

    @property
    def support(self) -> Any:
        """The constraint on a value: integers from -1 to S - 1."""
        return independent(integer_interval(-1, self.scores.shape[2] - 1), 1)

    @property
    def filtered(self) -> Tensor:
        """[B, T, S]: each state's probability, given the steps up to that one, without `final`."""
        return self._ask(self._filter, 0)

    def _potentials(self) -> Potentials:
        given = super()._potentials()
        if self.previous is None or given.scores.shape[1] == 0:
            return given
        moves = given.transitions
        first, later = (moves[:, 0], moves[:, 1:]) if moves.dim() == 4 else (moves, moves)
        top = first.detach().amax(1, keepdim=True).double().nan_to_num(0.0, 0.0, 0.0)
        mass = moved(self.previous, top.device).double().unsqueeze(-2) @ (first - top).exp()
        start = (mass.where(mass != 0, 1.0).log() + top).where(mass != 0, -math.inf)
        return given._replace(transitions=later, start=start[:, 0])

    def _paths(self, given: Potentials) -> tuple[Tensor, GraphBatch, Any]:
        """Transitions by step become columns. So that graphs are shared, scores take the ends."""
        scores, transitions, start, final, lengths = given
        if transitions.dim() == 3 and len(start) == len(final) == 1:
            return scores, markov_chain(transitions.squeeze(0), start[0], final[0]), 0
        step, last = torch.arange(scores.shape[1], device=scores.device), lengths[:, None] - 1
        own, dtype = scores, torch.promote_types(result_type(scores), transitions.dtype)
        if not (self.start is None and self.final is None and self.previous is None):
            own = own.double() + start[:, None].where((step == 0)[:, None], 0)
            own = own + final[:, None].where((step == last)[:, :, None], 0)
        if transitions.dim() == 3:
            return own, markov_chain(transitions.squeeze(0)), 0
        # Each step's largest score is taken out, lest it round the transitions away.
        top = widened(own.detach().amax(2)).nan_to_num(0.0, 0.0, 0.0) * (step <= last)
        arcs = _by_arc((own - top[:, :, None]).to(dtype), transitions.expand(len(own), -1, -1, -1))
        return arcs, _complete(own.shape[2], own.device), top.sum(1, dtype=torch.float64)

    def _marginals(self, shares: Tensor) -> Tensor:
        states = self.scores.shape[2]
        return shares.unflatten(2, (-1, states)).sum(2) if shares.shape[2] > states else shares

    def _value(self, labels: Tensor) -> Tensor:
        return labels.fmod(self.scores.shape[2])

    def _columns(self, value: Tensor) -> Tensor:
        return (own := integers(value, "value", meta=True)).where(own < self.scores.shape[2], -1)

    def _filter(self, given: Potentials) -> Tensor:
        scores, transitions, start, _, lengths = given
        own = scores.double() + pad(start[:, None], (0, 0, 0, scores.shape[1] - 1))
        own = own - own.detach().amax(2, keepdim=True).nan_to_num(0.0, 0.0, 0.0)
        nothing = torch.zeros_like(start[:1])
        plain = Potentials(own.detach(), transitions.detach(), nothing, nothing, lengths)
        alpha = self._query(forward_scores, plain)[:, 1:, : own.shape[2]]
        shares: Tensor = alpha.softmax(2).where(alpha.amax(2, keepdim=True) != -math.inf, 0.0)
        if not (own.shape[1] and (needs_gradient(own) or needs_gradient(transitions))):
            return shares
        change = _stops(own, transitions.double(), alpha.logsumexp(2, keepdim=True))
        change = change - change.detach()
        return shares + change - shares.nan_to_num(0.0) * change.sum(2, keepdim=True)


def _by_arc_backward(_: object, by_arc: Tensor) -> tuple[Tensor, Tensor]:
    matrices = by_arc.unflatten(2, (-1, math.isqrt(by_arc.shape[2])))
    return matrices.sum(2), matrices[:, 1:]


@operator(lambda x, _: x.new_empty(*x.shape[:2], x.shape[2] ** 2), _by_arc_backward)
def _by_arc(scores: Tensor, transitions: Tensor) -> Tensor:
    """Return [B, T, S * S]: each transition plus the score of the state that it enters."""
    entered = scores[:, :, None].expand(-1, -1, scores.shape[2], -1)
    joined = zeros_like(entered)
    joined[:, :1] = entered[:, :1]
    torch.add(transitions, entered[:, 1:], out=joined[:, 1:])
    return joined.flatten(2)


@remembered
def _complete(states: int, device: torch.device) -> GraphBatch:
    pair, zeros = torch.arange(states**2, device="cpu"), torch.zeros(states, device=device)
    return GraphBatch.from_arcs(pair // states, pair % states, pair, start=0, final=zeros)


def _stops(scores: Tensor, transitions: Tensor, totals: Tensor) -> Tensor:
    """Return the filter as posteriors, which are differentiable, given [B, T, 1] each step's total.

    Paths may stop after any step, in a last state, at a price that makes all steps equally likely.
    """
    (size, _, states), is_alive = scores.shape, totals.isfinite()
    pair, state = (torch.arange(each, device="cpu") for each in (states**2, states + 1))
    src, dst = torch.cat([pair // states, state]), pad(pair % states, (0, states + 1), value=states)
    if transitions.dim() == 4:
        moves, weight = (transitions + scores[:, 1:, None]).flatten(2), None
    else:
        moves, weight = scores[:, 1:], pad(transitions.flatten(1), (0, states + 1)).expand(size, -1)
    label = torch.cat([pair % moves.shape[2], state + moves.shape[2]])
    start = pad(scores[:, 0].where(is_alive[:, 0], -math.inf), (0, 1), value=-math.inf)
    ends = {"start": start, "final": [states]}
    graphs = GraphBatch.from_arcs(src, dst, label, weight, **ends, validate=False)
    moves = pad(moves.where(is_alive[:, 1:], -math.inf), (0, 0, 0, 1), value=-math.inf)
    columns = pad(torch.cat([moves, -totals.expand(-1, -1, states)], 2), (0, 1))
    found = posteriors(columns, graphs, is_alive.sum((1, 2)), validate=False)
    return found[:, :, -states - 1 : -1] * is_alive.sum(1, keepdim=True)

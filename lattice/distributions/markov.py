"""The distribution over the states of an HMM or a linear-chain CRF."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions.constraints import independent, integer_interval
from torch.nn.functional import pad

from lattice._checks import Integers, integers
from lattice._tensors import moved, remembered
from lattice.distributions.base import PathDistribution, Potentials
from lattice.engine.call import by_step_kernel, needs_gradient, result_type
from lattice.engine.queries.totals import Shortcut
from lattice.errors import InputError
from lattice.graphs.batch import GraphBatch
from lattice.graphs.markov import markov_chain
from lattice.queries import forward_scores, posteriors, total_score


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

    _padding, _axes = -1, ("B, T, S", "S, S", "B, S, S", "B, T - 1, S, S")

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
        super().__init__(scores, transitions, start, final, lengths, validate=validate)
        self.previous, (_, steps, states) = previous, scores.shape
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
        if (moves := given.transitions).dim() == 4:
            dtype = torch.promote_types(result_type(given.scores), moves.dtype)
            moves = moves.to(dtype).expand(len(given.scores), -1, -1, -1)
        if self.previous is None or given.scores.shape[1] == 0:
            return given._replace(transitions=moves)
        first, later = (moves[:, 0], moves[:, 1:]) if moves.dim() == 4 else (moves, moves)
        previous = moved(self.previous, moves.device).double()
        logs = previous.where(previous > 0, 1.0).log().where(previous > 0, previous.detach().log())
        logs = (logs[..., None] + first).where(given.lengths[:, None, None] > 0, 0.0)
        start = logs.detach().logsumexp(1)  # Where it is not finite, its gradient would be NaN.
        start = logs.where(start.isfinite()[:, None], 0).logsumexp(1).where(start.isfinite(), start)
        return given._replace(transitions=later, start=start)

    def _with_ends(self, given: Potentials) -> Tensor:
        """Return the scores plus `start` and `final`, so that sequences can share a graph."""
        scores, _, start, final, lengths = given
        step = torch.arange(scores.shape[1], device=scores.device)[:, None]
        own = scores.double() + start[:, None].where(step == 0, 0)
        return own + final[:, None].where(step == lengths[:, None, None] - 1, 0)

    def _paths(self, given: Potentials) -> tuple[Tensor, GraphBatch]:
        scores, transitions, start, final, _ = given
        if transitions.dim() == 3 and len(start) == len(final) == 1:
            return scores, markov_chain(transitions.squeeze(0), start[0], final[0])
        return _without_ends(self._with_ends(given), transitions)

    def _sum(self, given: Potentials, marginals: bool = False) -> Any:
        if not (kernel := given.transitions.dim() == 4 and by_step_kernel(*given)):
            return super()._sum(given, marginals)

        def slow(scores: Tensor, moves: Tensor, at: Any = ...) -> Any:
            query = *_without_ends(scores[at], moves[at]), given.lengths[at]
            return self._marginals(posteriors(*query)) if marginals else total_score(*query)

        own, moves = self._with_ends(given), given.transitions
        pairs = not marginals and (needs_gradient(own) or needs_gradient(moves))
        known = kernel(own, moves, given.lengths, pairs, None)
        found = Shortcut.apply(slow, None, known[1:2] if marginals else known[:3], own, moves)
        failed = known[0].isnan()
        return found.index_put((failed,), slow(own, moves, failed)) if failed.any() else found

    def _marginals(self, shares: Tensor) -> Tensor:
        states = self.scores.shape[2]
        return shares.unflatten(2, (-1, states)).sum(2) if shares.shape[2] > states else shares

    def _value(self, labels: Tensor) -> Tensor:
        return labels.fmod(self.scores.shape[2])

    def _columns(self, value: Tensor) -> Tensor:
        return (own := integers(value, "value", meta=True)).where(own < self.scores.shape[2], -1)

    def _filter(self, given: Potentials) -> Any:
        own = self._with_ends(given._replace(final=given.scores.new_zeros(1, 1)))
        moves, lengths = given.transitions, given.lengths
        if kernel := moves.dim() == 4 and by_step_kernel(*given):
            totals, *_, rows = kernel(own, moves, lengths, False, torch.ones_like(own))

            def quick(by_rows: Tensor, *inputs: Tensor) -> Any:
                return kernel(*inputs, lengths, True, by_rows - (by_rows * rows).sum(2, True))[1:3]

            if not totals.isnan().any():
                return Shortcut.apply(partial(_filter, lengths), quick, [rows.clone()], own, moves)
        return _filter(lengths, own, moves)


def _without_ends(scores: Tensor, moves: Tensor) -> tuple[Tensor, GraphBatch]:
    """Transitions by step become columns: each plus the float64 score of the state it enters."""
    if moves.dim() == 3:
        return scores, markov_chain(moves.squeeze(0))
    joined = pad(moves, (0, 0, 0, 0, 1, 0))[:, : scores.shape[1]] + scores[:, :, None]
    return joined.flatten(2), _complete(scores.shape[2], scores.device)


@remembered
def _complete(states: int, device: torch.device) -> GraphBatch:
    pair, zeros = torch.arange(states**2, device="cpu"), torch.zeros(states, device=device)
    return GraphBatch.from_arcs(pair // states, pair % states, pair, start=0, final=zeros)


def _filter(lengths: Tensor, scores: Tensor, transitions: Tensor) -> Tensor:
    """Normalise alpha. That has no gradient, so one comes from posteriors that equal the filter:
    paths may stop after any step, in a last state, at a price that makes all steps equally likely.
    """
    scores = scores - scores.detach().amax(2, keepdim=True).nan_to_num(0.0, 0.0, 0.0)
    (size, steps, states), plain = scores.shape, (scores.detach(), transitions.detach())
    alpha = forward_scores(*_without_ends(*plain), lengths, validate=False)[:, 1:, :states]
    shares: Tensor = alpha.softmax(2).where(alpha.amax(2, keepdim=True) != -math.inf, 0.0)
    if not (steps and (needs_gradient(scores) or needs_gradient(transitions))):
        return shares
    is_alive, transitions = (totals := alpha.logsumexp(2, True)).isfinite(), transitions.double()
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
    change = (found - found.detach())[:, :, -states - 1 : -1] * is_alive.sum(1, keepdim=True)
    return shares + change - shares.nan_to_num(0.0) * change.sum(2, keepdim=True)

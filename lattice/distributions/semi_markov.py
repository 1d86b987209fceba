"""The distribution over the segments of a semi-Markov CRF, or of an HMM with durations."""

import math

import torch
from torch import Tensor
from torch.distributions.constraints import boolean, independent
from torch.nn.functional import pad

from lattice._tensors import zeros_like
from lattice.distributions.base import PathDistribution, Potentials
from lattice.engine.call import result_type
from lattice.engine.operators.operator import operator
from lattice.graphs.batch import GraphBatch


class SemiMarkovChain(PathDistribution):
    """A `torch.distributions.Distribution` over the ways to cut T steps into segments with states.

    A way scores `start` of its first state, its segments, `transitions` between neighbours, which
    may share a state, and `final` of its last. It ends exactly at the length. A value is a mask of
    the chosen segments, [..., B, T, K, S]. All else is as in `MarkovChain`.

    Args:
        scores: [B, T, K, S], where `[b, t, k, s]` is the segment in state s that begins at step t
            and lasts k + 1 steps. One that would pass the length is padding.
        transitions: [S, S] or [B, S, S], from a row's state to a column's.

    Attributes:
        log_partition: [B] the log of the sum over all values.
        marginals: [B, T, K, S] each segment's probability.
        mode: [B, T, K, S] the best value. Like a sample, it is all 0 where there is none.

    >>> scores = torch.tensor([[0.0], [1.0]]).expand(1, 4, 2, 1)
    >>> SemiMarkovChain(scores, torch.zeros(1, 1)).mode[0].nonzero().tolist()  # Each t, k and s
    [[0, 1, 0], [2, 1, 0]]
    """

    _padding, _axes, support = 0, ("B, T, K, S", "S, S", "B, S, S"), independent(boolean, 3)
    mean = property(lambda self: self.marginals, doc="The same as `marginals`.")

    def _paths(self, given: Potentials) -> tuple[Tensor, GraphBatch]:
        """State `k * S + s` has k steps left of a segment in s, or for k = 0 is about to begin one.

        A segment's first step scores it, and its others score zeros. Its last step *exits*, into
        the next segment's state or into one more, where all paths end.
        """
        scores, transitions, start, final, lengths = given
        size, steps, durations, states = scores.shape
        end, rows = durations * states, size
        if len(transitions) == len(start) == len(final) == 1 and steps * end < 2**20:
            rows = 1  # Sequences that share a graph are swept together, with all their alphas held.
        longer = torch.arange(states, end, device="cpu")
        pair, waiting = torch.arange(states * (states + 1), device="cpu"), longer[states:]
        left, entered = pair % states, (pair // states).where(pair < states**2, end)
        arcs = [
            (longer % states, longer, longer),
            (waiting, waiting - states, waiting % states + end),
            (left, entered, left),
            (left + states, entered, left + end),
        ]
        src, dst, label = torch.cat([torch.stack(each) for each in arcs[: 3 + (durations > 1)]], 1)
        exits = [each.expand(rows, -1) for each in (transitions.mT.flatten(1), final)]
        weight = pad(torch.cat(exits * min(durations, 2), 1), (len(longer) + len(waiting), 0))
        start = pad(start, (0, end - states), value=-math.inf).squeeze(0)
        ends = {"start": pad(start, (0, 1)), "final": [end]}  # A length of 0 starts at the end.
        graphs = GraphBatch.from_arcs(src, dst, label, weight.squeeze(0), **ends, validate=False)
        return _with_zeros(scores, lengths), graphs

    def _marginals(self, shares: Tensor) -> Tensor:
        return torch.unflatten(shares, 2, (-1, self.scores.shape[3]))[:, :, :-1].contiguous()

    def _value(self, labels: Tensor) -> Tensor:
        columns = torch.arange(math.prod(shape := self.scores.shape[2:]), device=labels.device)
        return (labels[..., None, None] == columns.view(shape)).to(result_type(self.scores))

    def _columns(self, value: Tensor) -> Tensor:
        flat = value.flatten(3).float()
        largest, columns = flat.max(3)
        is_sound = (flat.sum(3) == largest) & (flat.amin(3) >= 0) & (largest * largest == largest)
        return columns.where(largest > 0, -1).where(is_sound, -2)


@operator(
    lambda x, _: x.new_empty(*x.shape[:2], (x.shape[2] + 1) * x.shape[3]),
    lambda ctx, by_column: (by_column[:, :, : math.prod(ctx.step)].unflatten(2, ctx.step),),
    lambda ctx, _, scores, lengths: setattr(ctx, "step", scores.shape[2:]),
)
def _with_zeros(scores: Tensor, lengths: Tensor) -> Tensor:
    """Return [B, T, (K + 1) * S]: the scores, `-inf` for segments past the length, and S zeros."""
    step, more = (torch.arange(count, device=scores.device) for count in scores.shape[1:3])
    columns = zeros_like(scores[:, :, :1].expand(-1, -1, len(more) + 1, -1))
    fits = (step[:, None] + more < lengths[:, None, None])[..., None]
    torch.where(fits, scores, scores.new_full((), -math.inf), out=columns[:, :, :-1])
    return columns.flatten(2)

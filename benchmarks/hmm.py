"""A CRF beside pytorch-crf, and an HMM's E-step beside hmmlearn, in CPU time on one thread.

Run it as `python -m benchmarks.hmm`, after `pip install pytorch-crf hmmlearn`. It fails if a target
is missed. Each timed call builds its graph and computes every gradient, or every statistic.
"""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torchcrf
from hmmlearn.base import BaseHMM

import lattice
from benchmarks.measure import best_times, header, milliseconds, row
from lattice.compat.torchcrf import CRF
from lattice.graphs import markov_chain

Tensor = torch.Tensor
ROUNDS, SIZE, STEPS = 3, 32, 100


class Contest(NamedTuple):
    name: str
    peer: str
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    least_speed: float = 0.0  # the target: the peer's time over ours
    rounds: int = ROUNDS


def gradients(crf: Any, likelihood: Callable[[], Tensor], emissions: Tensor) -> list[Tensor]:
    value = likelihood()
    return [value.detach(), *torch.autograd.grad(value, [emissions, *crf.parameters()])]


def looped(crf: CRF, emissions: Tensor, tags: Tensor) -> Tensor:
    """The log-likelihood, by a loop of float32 products that are rescaled at each step."""
    matrix, (first, *later) = crf.transitions.exp(), emissions.exp().unbind()
    alpha, total = first * crf.start_transitions.exp(), emissions.new_zeros(())
    for frame in later:
        mass = alpha.sum(1, keepdim=True)
        alpha, total = (alpha / mass) @ matrix * frame, total + mass.log().sum()
    total = total + (alpha @ crf.end_transitions.exp()).log().sum()
    ends = crf.start_transitions[tags[0]].sum() + crf.end_transitions[tags[-1]].sum()
    moves = crf.transitions[tags[:-1], tags[1:]].sum()
    return ends + moves + emissions.gather(2, tags[:, :, None]).sum() - total


def tagging(num_tags: int) -> Iterator[Contest]:
    ours, theirs = CRF(num_tags), torchcrf.CRF(num_tags)
    theirs.load_state_dict(ours.state_dict())
    emissions = torch.randn(STEPS, SIZE, num_tags, requires_grad=True)
    tags, mask = torch.randint(num_tags, (STEPS, SIZE)), torch.ones(STEPS, SIZE, dtype=torch.bool)
    name, is_large = f"B={SIZE} T={STEPS}, {num_tags} tags", num_tags > 100
    rounds = 2 if is_large else ROUNDS

    def training(crf: Any) -> Callable[[], list[Tensor]]:
        return partial(gradients, crf, lambda: crf(emissions, tags, mask), emissions)

    yield Contest(f"CRF, {name}", "pytorch-crf", training(ours), training(theirs), 10, rounds)
    if is_large:
        loop = partial(gradients, ours, lambda: looped(ours, emissions, tags), emissions)
        yield Contest(f"CRF, {name}", "a float32 loop", training(ours), loop, 1 / 1.5)
    decoding = [partial(torch.no_grad()(crf.decode), emissions, mask) for crf in (ours, theirs)]
    yield Contest(f"Viterbi, {name}", "pytorch-crf", decoding[0], decoding[1], 0, rounds)


class GivenScores(BaseHMM):  # type: ignore[misc]
    """hmmlearn's model, whose observations are each state's log-likelihood."""

    def _compute_log_likelihood(self, scores: Any) -> Any:
        return scores

    def _accumulate_sufficient_statistics(self, stats: Any, *found: Any) -> None:
        super()._accumulate_sufficient_statistics(stats, *found)
        stats["posteriors"] = found[2]


def e_step(steps: int, states: int, least_speed: float) -> Contest:
    scores = torch.randn(1, steps, states, dtype=torch.float64)
    matrix = torch.randn(states, states, dtype=torch.float64).softmax(1)
    start = torch.randn(states, dtype=torch.float64).softmax(0)
    model = GivenScores(states, implementation="scaling")
    model.startprob_, model.transmat_ = start.numpy(), matrix.numpy()

    def ours() -> list[Tensor]:
        weights = matrix.log().requires_grad_()
        total, shares = lattice.total_and_posteriors(scores, markov_chain(weights, start.log()))
        return [total[0].detach(), shares[0].detach(), *torch.autograd.grad(total, weights)]

    def theirs() -> list[Tensor]:
        stats, total = model._do_estep(scores[0].numpy(), None)
        found = np.array(total), stats["posteriors"], stats["trans"]
        return [torch.from_numpy(each) for each in found]

    name = f"E-step, B=1 T={steps:,}, {states} states"
    return Contest(name, "hmmlearn, `scaling`", ours, theirs, least_speed)


def contests() -> Iterator[Contest]:
    for num_tags in 9, 50, 400:
        yield from tagging(num_tags)
    yield e_step(1000, 100, 4)
    yield e_step(1000, 500, 4)
    yield e_step(100_000, 10, 2)


def check(contest: Contest) -> None:
    """The peers' float32 rounds far more than lattice does, and can change a close best path."""
    for found, expected in zip(contest.ours(), contest.theirs(), strict=True):
        if isinstance(found, list):
            assert np.mean(np.equal(found, expected)) > 0.9
        else:
            tolerance = 1e-8 if found.dtype == torch.float64 else 1e-2
            torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="torchcrf")
    print(header("Work", "lattice, ms", "Peer", "Its ms", "Its time over lattice's"))
    short = []
    for contest in contests():
        check(contest)
        ours, theirs = best_times(
            [contest.ours, contest.theirs], contest.rounds, 0.6, time.process_time
        )
        times = milliseconds(ours), contest.peer, milliseconds(theirs)
        print(row(contest.name, *times, f"{theirs / ours:.3g}"), flush=True)
        if theirs / ours < contest.least_speed:
            short.append(f"{contest.name}, beside {contest.peer}")
    if short:
        sys.exit(f"Too slow: {'; '.join(short)}")


if __name__ == "__main__":
    main()

"""Chains, segment models and time warping beside their peers, in CPU time on one thread.

Run it as `python -m benchmarks.structures`, after `pip install torch-struct pysdtw hmmlearn`. An
argument picks the rows that contain it. It fails if a target is missed. Each timed call starts from
the tensors of log weights or costs, and computes every gradient.
"""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numba
import numpy as np
import torch
import torch_struct
from pysdtw.sdtw_cpu import SoftDTWcpu

from benchmarks.hmm import Contest, GivenScores
from benchmarks.measure import best_times, header, megabytes, milliseconds, peak_bytes, row
from lattice.distributions import MarkovChain, SemiMarkovChain
from lattice.losses import soft_dtw

Tensor = torch.Tensor
Work = Callable[[], list[Tensor]]


def with_gradients(totals: Callable[..., Tensor], *inputs: Tensor) -> Work:
    def work() -> list[Tensor]:
        found = totals(*inputs)
        return [found.detach(), *torch.autograd.grad(found.mean(), inputs)]

    return work


def weights(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.randn(each, requires_grad=True) for each in shapes]


def chain_by_torch_struct(scores: Tensor, transitions: Tensor) -> Tensor:
    edges = transitions + scores[:, 1:, None]
    edges = torch.cat([edges[:, :1] + scores[:, :1, :, None], edges[:, 1:]], 1)
    total: Tensor = torch_struct.LinearChainCRF(edges.mT).partition
    return total


def chain_by_loop(scores: Tensor, transitions: Tensor) -> Tensor:
    alpha, *later = scores.unbind(1)
    for matrix, frame in zip(transitions.unbind(1), later, strict=True):
        alpha = (alpha[:, :, None] + matrix).logsumexp(1) + frame
    return alpha.logsumexp(1)


def segments_by_loop(scores: Tensor, transitions: Tensor) -> Tensor:
    """`pending[:, k]` totals the paths whose last segment ends k steps from now."""
    pending, ready = torch.full_like(scores[:, 0], -1e30), torch.zeros_like(scores[:, 0, 0])
    nothing = pending[:, :1]
    for frame in scores.unbind(1):
        ended, rest = pending.logaddexp(ready[:, None] + frame).tensor_split([1], 1)
        pending, ready = torch.cat([rest, nothing], 1), (ended.mT + transitions).logsumexp(1)
    return ended[:, 0].logsumexp(1)


def by_step(states: int, peer: str, theirs: Callable[..., Tensor], least: float) -> Contest:
    inputs = weights((16, 100, states), (16, 99, states, states))
    ours = with_gradients(lambda *each: MarkovChain(*each).log_partition, *inputs)
    name = f"Transitions by step, B=16 T=100, {states} states"
    return Contest(name, peer, ours, with_gradients(theirs, *inputs), least)


def filter_by_loop(scores: Tensor, transitions: Tensor) -> Tensor:
    first, *later = scores.unbind(1)
    rows = [first.softmax(1)]
    for matrix, frame in zip(transitions.unbind(1), later, strict=True):
        rows.append(((rows[-1].log()[:, :, None] + matrix).logsumexp(1) + frame).softmax(1))
    return torch.stack(rows, 1)


def filtering(states: int) -> Contest:
    inputs = weights((16, 100, states), (16, 99, states, states))
    ours = with_gradients(lambda *each: MarkovChain(*each).filtered[..., 0], *inputs)
    theirs = with_gradients(lambda *each: filter_by_loop(*each)[..., 0], *inputs)
    name = f"The filter, transitions by step, B=16 T=100, {states} states"
    return Contest(name, "a loop", ours, theirs, 1)


def segments(size: int, steps: int, states: int, durations: int) -> Contest:
    inputs = weights((size, steps, durations, states), (states, states))
    ours = with_gradients(lambda *each: SemiMarkovChain(*each).log_partition, *inputs)
    name = f"Semi-Markov, B={size} T={steps}, {states} states, {durations} durations"
    return Contest(name, "a loop", ours, with_gradients(segments_by_loop, *inputs), 1.5)


def warping(size: int, rows: int, columns: int, gamma: float, band: int | None = None) -> Contest:
    """The costs are squared distances between points in 4 dimensions."""
    costs = torch.cdist(torch.randn(size, rows, 4), torch.randn(size, columns, 4)).square()
    lengths = torch.tensor([rows, columns]).expand(size, -1).contiguous()
    ours = with_gradients(partial(soft_dtw, gamma=gamma, band=band), costs.requires_grad_())
    theirs = with_gradients(lambda x: SoftDTWcpu.apply(x, lengths, gamma, band or 0), costs)
    name = f"Soft-DTW, {list(costs.shape)}, gamma {gamma:g}" + (f", band {band}" if band else "")
    return Contest(name, "pysdtw", ours, theirs, 5 if band else 3)


def e_step(states: int, sweeps: int) -> Contest:
    """The marginals are the gradient by the scores, or come from a second sweep."""
    lengths = torch.cat([torch.randint(1, 31, (2000,)), torch.tensor([3000])])
    is_real = torch.arange(3000) < lengths[:, None]
    scores = torch.zeros(len(lengths), 3000, states, dtype=torch.float64)
    scores[is_real] = packed = torch.randn(int(lengths.sum()), states, dtype=torch.float64)
    start, matrix = torch.randn(states + 1, states).double().softmax(1).tensor_split([1])
    model = GivenScores(states, implementation="scaling")
    model.startprob_, model.transmat_ = start[0].numpy(), matrix.numpy()

    def ours() -> list[Tensor]:
        logs = matrix.log().requires_grad_()
        given = [logs, scores.detach().requires_grad_(sweeps == 1)]
        chain = MarkovChain(given[1], logs, start[0].log(), lengths=lengths)
        total = chain.log_partition.sum()
        counts, *shares = torch.autograd.grad(total, given[: 3 - sweeps])
        with torch.no_grad():
            return [total.detach(), counts, (shares[0] if shares else chain.marginals)[-1]]

    def theirs() -> list[Tensor]:
        stats, total = model._do_estep(packed.numpy(), lengths.numpy())
        return [*map(torch.from_numpy, (np.array(total), stats["trans"], stats["posteriors"]))]

    name = f"E-step, 2,000 sequences of up to 30 steps and one of 3,000, {states} states"
    name += ", reading `marginals`" * (sweeps - 1)
    return Contest(name, "hmmlearn, `scaling`", ours, theirs, 2 if sweeps == 1 else 0)


def contests() -> Iterator[Contest]:
    yield by_step(9, "torch-struct", chain_by_torch_struct, 30)
    yield by_step(50, "torch-struct", chain_by_torch_struct, 30)
    yield by_step(200, "a loop", chain_by_loop, 1.5)
    yield filtering(50)
    yield segments(16, 100, 17, 16)
    yield segments(4, 500, 48, 200)
    for gamma in 1.0, 0.01:
        for shape in (32, 256, 256), (8, 2000, 100), (8, 100, 2000):
            yield warping(*shape, gamma)
        yield warping(2, 2000, 2000, gamma, 20)
    yield e_step(10, 1)
    yield e_step(10, 2)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    numba.set_num_threads(1)
    warnings.filterwarnings("ignore", module="torch")
    print(header("Work", "lattice, ms", "MB", "Peer", "Its ms", "MB", "Its time over lattice's"))
    short = []
    for name, peer, ours, theirs, least_speed, _ in contests():
        if sys.argv[1:] and sys.argv[1] not in name:
            continue
        found, expected = ours(), theirs()
        # pysdtw's float32 sums leave its gradient few digits.
        for pair in zip(found, expected[:1] if peer == "pysdtw" else expected, strict=False):
            torch.testing.assert_close(*pair, rtol=1e-3, atol=1e-3)
        del found, expected
        memory = [peak_bytes(ours), peak_bytes(theirs)]
        times = best_times([ours, theirs], 2, 0.4, time.process_time)
        cells = [(milliseconds(a), megabytes(b)) for a, b in zip(times, memory, strict=True)]
        print(row(name, *cells[0], peer, *cells[1], f"{times[1] / times[0]:.3g}"), flush=True)
        if times[1] / times[0] < least_speed or (peer == "pysdtw" and memory[0] > memory[1]):
            short.append(name)
    if short:
        sys.exit(f"Too slow or too large: {'; '.join(short)}")


if __name__ == "__main__":
    main()

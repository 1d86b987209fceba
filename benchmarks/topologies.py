"""Topologies written by a user, beside `CTCLoss`, on one CPU thread.

Run it as `python -m benchmarks.topologies`. It fails if a target is missed. Each timed call makes
its `Topology`, expands it, and runs forward and backward.
"""

import math
import sys
from collections.abc import Callable

import torch

from benchmarks.measure import best_times, header, milliseconds, row
from benchmarks.workloads import Workload
from lattice.graphs import Topology, topologies
from lattice.losses import CTCLoss, TopologyLoss

SHAPES = [
    (128, 64, 32, 45),
    (500, 32, 32, 150),
    (400, 32, 500, 80),
    (200, 32, 5000, 40),
    (4000, 4, 32, 1000),
]
MOST_FOR_CTC, MOST_FOR_HMM, ROUNDS = 1.2, 1.5, 5


def ctc_from_scratch() -> Topology:
    return Topology(labels=[0], arcs=[(0, 0)], blank=0, blank_between_repeats=True)


def hmm_from_scratch() -> Topology:
    half = math.log(0.5)
    arcs = [(0, 0, half), (0, 1, half), (1, 1, half), (1, 2, half), (2, 2, half)]
    return Topology(labels=[0, 1, 2], arcs=arcs, leave={2: half})


def workload(make: Callable[[], Topology] | None, x: torch.Tensor, y: torch.Tensor) -> Workload:
    """The loss of [B, T, C] scores `x` and [B, U] targets `y`. Without `make`, it is `CTCLoss`."""
    lengths, counts = (torch.full((len(x),), each.shape[1]) for each in (x, y))

    def loss(scores: torch.Tensor, which: slice) -> torch.Tensor:
        module = CTCLoss(0, "none") if make is None else TopologyLoss(make(), "none")
        value: torch.Tensor = module(scores, y[which], lengths[which], counts[which])
        return value

    if make is None:
        return Workload("", x.transpose(0, 1).contiguous(), 1, loss, {})
    return Workload("", x, 0, loss, {})


def arcs(topology: Topology, targets: torch.Tensor) -> int:
    return sum(graph.num_arcs for graph in topology.expand(targets))


def compare(steps: int, size: int, classes: int, width: int) -> tuple[float, float, float]:
    """Return `CTCLoss`'s time, CTC from scratch over that, and the HMM over that for each arc.

    The HMM has the same scores and as many states, so it has two units for every three tokens.
    """
    scores = torch.randn(size, steps, classes).log_softmax(2)
    tokens = torch.randint(1, classes, (size, width))
    phones = torch.randint(classes // 3, (size, 2 * width // 3))
    works = [
        workload(None, scores, tokens),
        workload(ctc_from_scratch, scores, tokens),
        workload(hmm_from_scratch, scores, phones),
    ]
    for work in works:
        work.check()
    torch.testing.assert_close(works[0].run()[0], works[1].run()[0])
    assert works[2].run()[0].isfinite().all()
    built_in, ctc, hmm = best_times([work.run for work in works], ROUNDS, 0.1)
    fewer = arcs(topologies.ctc(), tokens) / arcs(hmm_from_scratch(), phones)
    return built_in, ctc / built_in, hmm / built_in * fewer


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(header("Work", "`CTCLoss`, ms", "CTC from scratch", "3-state HMM, for each arc"))
    short = []
    for shape in SHAPES:
        name, (time, ctc, hmm) = "T={} B={} C={} U={}".format(*shape), compare(*shape)
        print(row(name, milliseconds(time), f"{ctc:.2f}", f"{hmm:.2f}"), flush=True)
        if ctc > MOST_FOR_CTC or hmm > MOST_FOR_HMM:
            short.append(name)
    if short:
        sys.exit(f"Over {MOST_FOR_CTC} for CTC or {MOST_FOR_HMM} for the HMM: {', '.join(short)}")


if __name__ == "__main__":
    main()

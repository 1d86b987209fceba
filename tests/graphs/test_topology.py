"""Each topology beside its definition in words, over every labelling of the frames."""

import itertools
import math

import pytest
import torch

from lattice import Leaky, total_score
from lattice.graphs import topologies
from lattice.graphs.topology import Topology
from tests.support.backends import assert_accurate, on, value_and_gradient
from tests.support.paths import enumerated_total, sum_paths

HALF = math.log(0.5)
TARGETS, COUNTS, LENGTHS = [[1, 1], [2, 1], [2, -100], [-100, -100]], [2, 2, 1, 0], [7, 6, 4, 0]


def splits(steps, parts, least=1):
    """Yield every way to share `steps` frames among `parts`."""
    return (
        each
        for each in itertools.product(range(least, steps + 1), repeat=parts)
        if sum(each) == steps
    )


def ctc_paths(self_loops, blank_between_repeats):
    def paths(targets, steps):
        for sizes in splits(steps, 2 * len(targets) + 1, least=0):
            tokens, gaps = sizes[1::2], sizes[2:-1:2]
            repeats = [a == b and blank_between_repeats for a, b in itertools.pairwise(targets)]
            if all(size == 1 or (size > 1 and self_loops) for size in tokens) and all(
                gap or not repeat for gap, repeat in zip(gaps, repeats, strict=True)
            ):
                labels = [targets[at // 2] if at % 2 else 0 for at in range(len(sizes))]
                yield (
                    [label for label, size in zip(labels, sizes, strict=True) for _ in range(size)],
                    0.0,
                )

    return paths


def chain_paths(targets, steps):
    for sizes in splits(steps, len(targets)):
        pairs = zip(targets, sizes, strict=True)
        yield (
            [2 * phone + (frame > 0) for phone, size in pairs for frame in range(size)],
            steps * HALF,
        )


def hmm_paths(targets, steps):
    columns = [3 * phone + state for phone in targets for state in range(3)]
    for sizes in splits(steps, len(columns)):
        yield [c for c, size in zip(columns, sizes, strict=True) for _ in range(size)], steps * HALF


def swing_paths(targets, steps):
    for sizes in splits(steps, len(targets)):
        pairs = zip(targets, sizes, strict=True)
        labels = [2 * unit + (frame + 1) % 2 for unit, size in pairs for frame in range(size)]
        yield labels, sum(-0.3 - 0.5 * ((size - 1) // 2) - 0.7 * (size % 2) for size in sizes)


SWING = Topology(
    labels=[0, 1],
    stride=2,
    arcs=[(1, 0), (0, 1, -0.5)],
    enter={1: -0.3},
    leave={0: 0.0, 1: -0.7},
)
CASES = {
    "standard": (topologies.ctc(), ctc_paths(True, True)),
    "compact": (topologies.ctc(blank_between_repeats=False), ctc_paths(True, False)),
    "selfless": (topologies.ctc(self_loops=False), ctc_paths(False, True)),
    "minimal": (
        topologies.ctc(self_loops=False, blank_between_repeats=False),
        ctc_paths(False, False),
    ),
    "chain": (topologies.chain(), chain_paths),
    "hmm": (topologies.hmm(3), hmm_paths),
    "backward arcs": (SWING, swing_paths),
}


@pytest.mark.parametrize("name", CASES)
def test_a_whole_batch_matches_the_definition(backend, name):
    topology, paths = CASES[name]
    scores = torch.randn(4, 7, 9)
    wide = scores.double().requires_grad_()
    rows = zip(wide, TARGETS, COUNTS, LENGTHS, strict=True)
    expected = torch.stack([sum_paths(x[:n], list(paths(y[:count], n))) for x, y, count, n in rows])
    assert expected.isfinite().all()
    batch = topology.expand(torch.tensor(TARGETS), torch.tensor(COUNTS))
    assert batch._layout == "band"
    truth = expected.detach(), torch.autograd.grad(expected.sum(), wide)[0]
    assert_accurate(value_and_gradient(backend, total_score, scores, batch, LENGTHS), truth)


def test_an_expanded_batch_leaks_as_its_graphs_do(backend):
    batch = topologies.chain().expand(torch.tensor(TARGETS), torch.tensor(COUNTS))
    scores = torch.randn(4, 2, 9)
    expected = torch.stack(
        [enumerated_total(x, graph, 0.1) for x, graph in zip(scores, batch, strict=True)]
    )
    torch.testing.assert_close(
        on(backend, total_score)(scores, batch, semiring=Leaky(0.1)), expected.float()
    )

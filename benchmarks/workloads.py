"""The work that is timed: forward plus backward, through the public API, on seeded inputs."""

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch

import lattice
from benchmarks.measure import Work
from lattice import Graph, GraphBatch, Leaky, Log
from lattice.align import forced_align
from lattice.graphs import read_fst, topologies
from lattice.losses import ctc_loss, rnnt_loss

Loss = Callable[[torch.Tensor, slice], torch.Tensor]
"""From some sequences' scores, and which they are, to a value for each."""

ALL = slice(None)


class Workload(NamedTuple):
    name: str
    scores: torch.Tensor
    batch_axis: int
    loss: Loss
    peers: dict[str, Work]
    arc_steps: int = 0  # arcs times steps, over the whole batch
    parameters: tuple[torch.Tensor, ...] = ()  # which get gradients too

    def run(self) -> tuple[torch.Tensor, torch.Tensor]:
        return differentiate(lambda x: self.loss(x, ALL), self.scores, *self.parameters)

    def check(self) -> None:
        """Hold the last sequence of the timed result to the contract, beside the reference."""
        value, gradient = self.run()
        with lattice.use_backend("reference"):
            last = self.scores.narrow(self.batch_axis, -1, 1).double()
            expected = differentiate(lambda x: self.loss(x, slice(-1, None)), last)
        torch.testing.assert_close(value[-1:].double(), expected[0], rtol=1e-6, atol=1e-5)
        found = gradient.narrow(self.batch_axis, -1, 1).double()
        torch.testing.assert_close(found, expected[1], rtol=0, atol=2e-5)


def differentiate(
    loss: Callable[[torch.Tensor], torch.Tensor], scores: torch.Tensor, *parameters: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    leaf = scores.detach().requires_grad_()
    value = loss(leaf)
    return value.detach(), torch.autograd.grad(value.sum(), (leaf, *parameters))[0]


def ctc(
    steps: int,
    size: int,
    classes: int,
    width: int,
    *,
    spread: float = 1,
    device: str = "cpu",
    fill: float = 1,
    fused: bool = False,
) -> Workload:
    """With `fill`, all sequences but the first are that much of the padded size.

    If `fused`, the scores are logits, and each peer's time includes its log-softmax.
    """
    scores = torch.randn(steps, size, classes, device=device) * spread
    scores = scores if fused else scores.log_softmax(2)
    targets = torch.randint(1, classes, (size, width), device=device)
    lengths, counts = (torch.tensor([n] + [int(n * fill)] * (size - 1)) for n in (steps, width))

    def peer(batch: tuple[torch.Tensor, torch.Tensor, torch.Tensor]) -> Work:
        def loss(x: torch.Tensor) -> torch.Tensor:
            log_probs = x.log_softmax(2) if fused else x
            return torch.nn.functional.ctc_loss(log_probs, *batch, reduction="none")

        return lambda: differentiate(loss, scores)

    peers = {"torch": peer((targets, lengths, counts))}
    if device == "cuda" and width < 256:  # torch picks cuDNN for concatenated int32 on the host.
        peers["cuDNN"] = peer((targets.flatten().int().cpu(), lengths.int(), counts.int()))

    whole = targets, lengths, counts

    def loss(x: torch.Tensor, which: slice) -> torch.Tensor:
        # The peers slice nothing, and on a tiny call three slices would show.
        batch = whole if which == ALL else (targets[which], lengths[which], counts[which])
        return ctc_loss(x, *batch, reduction="none", fused_log_softmax=fused)

    name = f"{'Fused ' * fused}CTC T={steps} B={size} C={classes} U={width}"
    return Workload(name, scores, 1, loss, peers, size * steps * 5 * width)


def rnnt(
    size: int, steps: int, width: int, classes: int, *, spread: float = 1, device: str = "cpu"
) -> Workload:
    logits = torch.randn(size, steps, width + 1, classes, device=device) * spread
    targets = torch.randint(classes - 1, (size, width), dtype=torch.int32, device=device)
    batch = targets, targets.new_full((size,), steps), targets.new_full((size,), width)
    peers: dict[str, Work] = {}
    try:
        from torchaudio.functional import rnnt_loss as theirs

        peers["torchaudio"] = lambda: differentiate(
            lambda x: theirs(x, *batch, reduction="none"), logits
        )
    except (ImportError, OSError):
        pass
    out = torch.empty_like(logits)
    peers["two reads, one write"] = lambda: (logits.amax(), torch.exp(logits, out=out))

    def loss(x: torch.Tensor, which: slice) -> torch.Tensor:
        return rnnt_loss(x, batch[0][which], batch[1][which], batch[2][which], reduction="none")

    name = f"RNN-T B={size} T={steps} U={width} V={classes}"
    return Workload(name, logits, 0, loss, peers, size * steps * (2 * width + 1))


def on_graph(
    name: str,
    graph: Graph,
    size: int,
    steps: int,
    leak: float,
    *,
    spread: float = 1,
    device: str = "cpu",
) -> Workload:
    scores = torch.randn(size, steps, int(graph.label.max()) + 1, device=device) * spread
    semiring = Leaky(leak) if leak else Log()
    name = f"{name}, {type(semiring).__name__}, B={size} T={steps}"
    peers = {"SciPy": bare_products(graph, size, steps)} if device == "cpu" else {}

    def loss(x: torch.Tensor, _: slice) -> torch.Tensor:
        return lattice.total_score(x, graph, semiring=semiring)

    return Workload(name, scores, 0, loss, peers, size * steps * graph.num_arcs)


def numerators(size: int, steps: int, *, spread: float = 1) -> Workload:
    """Each call gets new graphs, so compiling them counts."""
    (name, num), (_, den) = wsj("num"), wsj("den")
    scores = torch.randn(size, steps, 84) * spread

    def loss(x: torch.Tensor, _: slice) -> torch.Tensor:
        return lattice.total_score(x, [num.replace() for _ in range(len(x))])

    peers = {"SciPy": bare_products(den, 16, 150)}
    name = f"{size} copies of the {name}, Log, T={steps}"
    return Workload(name, scores, 0, loss, peers, size * steps * num.num_arcs)


Aligning = Callable[[], tuple[torch.Tensor, torch.Tensor]]


def alignment(steps: int, width: int, classes: int) -> tuple[Aligning, Aligning | None]:
    """Return `forced_align` of one recording, and torchaudio's if that is installed."""
    log_probs = torch.randn(1, steps, classes).log_softmax(2)
    targets = torch.randint(1, classes, (1, width), dtype=torch.int32)

    def work() -> tuple[torch.Tensor, torch.Tensor]:
        labels, scores = forced_align(log_probs, targets)
        spelled = labels[0].unique_consecutive()
        assert torch.equal(spelled[spelled != 0], targets[0])
        return labels, scores

    try:
        from torchaudio.functional import forced_align as theirs
    except (ImportError, OSError):
        return work, None
    return work, lambda: theirs(log_probs, targets)


def for_entropy() -> Iterator[tuple[str, torch.Tensor, Graph | GraphBatch]]:
    """Yield scores and graphs in each layout."""
    for steps, size, classes, width in (500, 32, 32, 150), (400, 32, 500, 80), (4000, 4, 32, 1000):
        graphs = topologies.ctc().expand(torch.randint(1, classes, (size, width)))
        name = f"CTC T={steps} B={size} C={classes} U={width}"
        yield name, torch.randn(size, steps, classes).log_softmax(2), graphs
    (den_name, den), (num_name, num) = wsj("den"), wsj("num")
    yield f"{den_name}, B=32 T=150", torch.randn(32, 150, 84), den
    copies = GraphBatch([num.replace() for _ in range(16)])
    yield f"16 copies of the {num_name}, T=700", torch.randn(16, 700, 84), copies


def bare_products(graph: Graph, size: int, steps: int) -> Work:
    """2T products of the transition matrix, as CSR, with a [states, B] float32 matrix."""
    entries = graph.weight.exp().float().numpy(), (graph.dst.numpy(), graph.src.numpy())
    matrix: Any = scipy.sparse.csr_matrix(entries, shape=(graph.num_states,) * 2)
    vectors = np.random.default_rng(0).random((graph.num_states, size), np.float32)

    def work() -> None:
        for _ in range(2 * steps):
            matrix @ vectors

    return work


def wsj(kind: str) -> tuple[str, Graph]:
    """Return the WSJ "den" or "num" if LATTICE_TEST_DATA has it, else a generated one as large."""
    name = {"den": "denominator", "num": "numerator"}[kind]
    if folder := os.environ.get("LATTICE_TEST_DATA"):
        return f"WSJ {name}", read_fst(Path(folder, f"wsj/{kind}_fsm_wsj.fst"))
    return f"generated {name}", generated(
        *{"den": (3033, 51022), "num": (455, 1038)}[kind], 84, True
    )


def generated(states: int, arcs: int, pdfs: int, by_state: bool) -> Graph:
    """A ring, and random arcs."""
    rng = np.random.default_rng(0)
    src, dst = rng.integers(states, size=(2, arcs))
    src[:states], dst[:states] = np.arange(states), np.roll(np.arange(states), -1)
    label = dst % pdfs if by_state else rng.permutation(arcs) % pdfs
    weight = np.log(rng.uniform(0.1, 1.9, arcs) * states / arcs)
    return Graph(
        src=src, dst=dst, label=label, weight=weight, start=np.zeros(states), final=np.zeros(states)
    )


def left_to_right(states: int) -> Graph:
    """Stay or advance with equal odds, with a column for each state."""
    arcs = [(s, s + move, s + move, math.log(0.5)) for s in range(states) for move in (0, 1)]
    return Graph.from_arcs(arcs[:-1], final=states - 1)

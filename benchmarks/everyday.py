"""Small batches beside torch, and options beside their plain forms. Also with peaked scores."""

import functools
from collections import Counter
from collections.abc import Iterator

import torch

import lattice
from benchmarks.language import english
from benchmarks.measure import (
    Work,
    best_times,
    header,
    milliseconds,
    on_threads,
    peak_bytes,
    row,
    verdict,
)
from benchmarks.small import ctc_beside_torch, trained
from benchmarks.workloads import ctc, on_graph
from lattice import Graph, losses
from lattice.graphs import Lexicon, LFMMIGraphs, markov_chain, topologies

Contest = tuple[str, Work, Work, float]
"""A name, the work, what it is set beside, and the most that their ratio of times may be."""

SMALL_CTC = [
    ((100, 4, 32, 20), 4),
    ((26, 256, 37, 8), 5),
    ((80, 16, 97, 25), 6),
    ((128, 64, 32, 45), 12),
    ((250, 8, 32, 70), 12),
    ((500, 32, 32, 150), 24),
]
"""Each (T, B, C, U), and how many times faster than torch it must be."""


def small_ctc(spread: float) -> Iterator[Contest]:
    for shape, least in SMALL_CTC:
        work = ctc(*shape, fused=True, spread=spread)
        work.check()
        yield f"{work.name}, over torch", *ctc_beside_torch(work.scores, shape[3]), 1 / least


def two_threads(spread: float) -> Iterator[Contest]:
    work = ctc_beside_torch(torch.randn(500, 32, 32) * spread, 150)[0]
    yield (
        "Fused CTC T=500 B=32 C=32 U=150, two threads over one",
        on_threads(2, work),
        work,
        1 / 1.8,
    )


def transducers(spread: float) -> Iterator[Contest]:
    logits, wider = (torch.randn(4, 150, 41, classes) * spread for classes in (500, 505))
    batch = torch.randint(499, (4, 40)), torch.full((4,), 150), torch.full((4,), 40)
    plain = trained(lambda x: losses.rnnt_loss(x, *batch), logits)
    for name, work, most in [
        ("TDT", trained(lambda x: losses.tdt_loss(x, *batch, range(5)), wider), 1.5),
        ("HAT", trained(lambda x: losses.rnnt_loss(x, *batch, hat=True), logits), 1.2),
        (
            "bfloat16",
            trained(lambda x: losses.rnnt_loss(x, *batch), logits.detach().bfloat16()),
            1.05,
        ),
    ]:
        yield f"{name}, over `rnnt_loss` B=4 T=150 U=40 V=500", work, plain, most


def simple(spread: float) -> Iterator[Contest]:
    terms = torch.randn(16, 400, 500), torch.randn(16, 101, 500)
    batch = torch.randint(499, (16, 100)), torch.full((16,), 400), torch.full((16,), 100)
    yield (
        "`simple_rnnt_loss` with a window, B=16 T=400 U=100 V=500, over its bare product",
        trained(
            lambda am, lm: losses.simple_rnnt_loss(am, lm, *batch, window=5)[0],
            *(each * spread for each in terms),
        ),
        trained(lambda am, lm: (am.exp() @ lm.exp().mT).log().sum(), *terms),
        2.5,
    )


def viterbi(spread: float) -> Iterator[Contest]:
    try:
        from hmmlearn._hmmc import viterbi as theirs
    except ImportError:
        return
    scores = torch.randn(1, 10**6, 4, dtype=torch.float64) * spread
    matrix, start = torch.randn(5, 4, dtype=torch.float64).softmax(1).split(4)

    def ours() -> torch.Tensor:
        return lattice.best_path(scores, markov_chain(matrix.log(), start[0].log())).labels[0]

    peer = functools.partial(theirs, start[0].numpy(), matrix.numpy(), scores[0].numpy())
    assert (ours().numpy() == peer()[1]).all()
    yield "Viterbi, a million steps of 4 states, over hmmlearn", ours, peer, 0.7


@functools.cache
def piece_trigrams() -> list[Graph]:
    """Return a trigram over 500 word pieces, and a smoothed one of 2,000 states, as CTC graphs."""
    if (data := english()) is None:
        return []
    words = Counter(word for line in data[1] for word in line.split())
    counts: Counter[str] = Counter()
    for word, count in words.items():
        for size in range(2, len(word) + 1):
            counts.update(
                {word[at : at + size]: count * size for at in range(len(word) - size + 1)}
            )
    pieces = set("".join(words))
    pieces.update(piece for piece, _ in counts.most_common(500 - len(pieces)))

    def spelled(word: str) -> list[str]:
        size = max(size for size in range(len(word) + 1) if word[:size] in pieces or not size)
        return [word[:size], *spelled(word[size:])] if word else []

    lexicon = Lexicon({word: " ".join(spelled(word)) for word in words})
    graphs = functools.partial(LFMMIGraphs, lexicon, data[1], topology=topologies.ctc())
    return [graphs().denominator, graphs(smooth=True, max_states=2000).denominator]


def trigram(spread: float) -> Iterator[Contest]:
    if graphs := piece_trigrams():
        sizes = " over ".join(
            f"{each.num_states:,} states and {each.num_arcs:,} arcs" for each in graphs
        )
        for leak in 0, 1e-5:
            large, small = (on_graph(sizes, each, 16, 50, leak, spread=spread) for each in graphs)
            yield (
                f"Trigrams, {large.name}",
                large.run,
                small.run,
                4 * large.arc_steps / small.arc_steps,
            )


def short_sequences(spread: float) -> float:
    """Return the peak MB of 5,000 sequences of 5 steps that learn one matrix of 100 states."""
    scores, matrix = torch.randn(5000, 5, 100) * spread, torch.randn(100, 100)
    work = trained(lambda x, m: lattice.total_score(x, markov_chain(m)).sum(), scores, matrix)
    work()
    return peak_bytes(work) / 1e6


def everyday(rounds: int) -> None:
    print(header("Work", "ms", "The other's ms", "Ratio", "Peaked", "At most"))
    for contests in small_ctc, two_threads, transducers, simple, viterbi, trigram:
        for (name, *plain, most), peaked in zip(contests(1), contests(20), strict=True):
            works: list[Work] = [*plain, peaked[1], peaked[2]]
            for work in works:
                work()
            ours, theirs, sharp, their_sharp = best_times(works, rounds)
            ratios = ours / theirs, sharp / their_sharp
            cells = *map(milliseconds, (ours, theirs)), *(f"{each:.3g}" for each in ratios)
            print(row(name, *cells, f"{most:.3g}, {verdict(max(ratios) <= most)}"), flush=True)
    peaks = short_sequences(1), short_sequences(20)
    name, sizes = (
        "5,000 sequences of 5 steps, 100 learned states: peak MB",
        [f"{each:.0f}" for each in peaks],
    )
    print(row(name, "", "", *sizes, f"60, {verdict(max(peaks) <= 60)}"))

"""lattice beside its peers on one CPU thread, and how it scales. Prints Markdown tables."""

import argparse
import platform
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import lattice
from benchmarks import floors, measure, workloads
from benchmarks.everyday import everyday
from benchmarks.first_use import first_use
from benchmarks.language import real_size
from benchmarks.logits import FUSED_CTC, logits
from benchmarks.measure import (
    best_times,
    header,
    limit,
    megabytes,
    milliseconds,
    on_threads,
    peak_bytes,
    row,
    verdict,
)
from benchmarks.small import small
from benchmarks.workloads import Workload, ctc, on_graph, rnnt

LONG_CTC = (4000, 4, 32, 1000)


def targets() -> Iterator[tuple[Callable[..., Workload], str, float]]:
    """Yield each workload, its peer, and how many times faster than that it must be."""
    for shape, least in FUSED_CTC:
        yield partial(ctc, *shape, fused=True), "torch", least
    for shape, least in [
        ((128, 64, 32, 45), 8),
        ((500, 32, 32, 150), 15),
        ((400, 32, 500, 80), 7),
        ((200, 32, 5000, 40), 6),
        (LONG_CTC, 10),
    ]:
        yield partial(ctc, *shape), "torch", least
    for shape, least in [
        ((16, 150, 40, 28), 12),
        ((128, 100, 89, 3), 12),
        ((8, 200, 50, 500), 20),
        ((4, 150, 20, 5000), 20),
    ]:
        yield partial(rnnt, *shape), "torchaudio", least
    for leak, most in (1e-5, 0.55), (0, 3):
        for size in 32, 128:
            yield partial(on_graph, *workloads.wsj("den"), size, 150, leak), "SciPy", 1 / most
    yield partial(workloads.numerators, 16, 700), "SciPy", 1


def peers(rounds: int, chart: Path | None = None) -> None:
    bars = []
    print(
        header(
            "Work",
            "ms",
            "Peak MB",
            "Peer",
            "Peer's ms",
            "Times faster",
            "Target",
            "Peaked",
            "2 threads",
            "Times the floor",
        )
    )
    for make, peer, least in targets():
        work, peaked = make(), make(spread=20)
        work.check()
        peaked.check()
        works = [work.run, peaked.run, on_threads(2, work.run), work.peers.get(peer, lambda: None)]
        ours, sharp, two, theirs = best_times(works, rounds)
        beside = [
            milliseconds(theirs),
            f"{theirs / ours:.3g}",
            f"{least:.3g}, {verdict(theirs / ours >= least)}",
        ]
        beside = beside if peer in work.peers else ["not installed", "", ""]
        memory, (floor, kind) = megabytes(peak_bytes(work.run)), floors.floor_of(work)
        if peer in work.peers:
            bars.append(floors.Bar(work.name, ours, peer, theirs, floor))
        print(
            row(
                work.name,
                milliseconds(ours),
                memory,
                peer,
                *beside,
                f"{sharp / ours:.2f}",
                f"{ours / two:.2f}",
                f"{ours / floor:.2g}, {kind}"
                if ours < 99 * floor
                else f"{ours / floor:.0f}, {kind}",
            ),
            flush=True,
        )
    one = floors.multiply_adds_a_second()
    torch.set_num_threads(2)
    gain = floors.multiply_adds_a_second() / one
    torch.set_num_threads(1)
    print(f"\nA matrix product: {one:.2g} multiply-adds a second, {gain:.2f}x on 2 threads.")
    if chart is not None:
        floors.draw(bars, chart)


def hmms() -> Iterator[tuple[Callable[[], Workload], int]]:
    """Yield each left-to-right HMM's workload, and its number of cells."""
    for states, steps in (300, 500), (1500, 1800), (1500, 10_000):
        graph = workloads.left_to_right(states)
        for leak in 0, 1e-5:
            for spread, scores in (0, "zero"), (1, "random"):
                name = f"HMM S={states}, {scores} scores"
                make = partial(on_graph, name, graph, 10, steps, leak, spread=spread)
                yield make, 10 * steps * states


def hmm(rounds: int) -> None:
    print(header("Work", "ms", "Peak MB", "ns a cell", "Times CTC's", "Target"))
    long_ctc = ctc(*LONG_CTC)
    steps, size, _, width = LONG_CTC
    for make, cells in hmms():
        work = make()
        work.check()
        ours, base = best_times([work.run, long_ctc.run], rounds)
        ratio = (ours / cells) / (base / (steps * size * (2 * width + 1)))
        figures = f"{ours / cells * 1e9:.2f}", f"{ratio:.2f}", f"2, {verdict(ratio <= 2)}"
        memory = megabytes(peak_bytes(work.run))
        print(row(work.name, milliseconds(ours), memory, *figures), flush=True)


def kaldi_sized(share: int) -> Workload:
    """A denominator of 30,000 states and 300,000 arcs, or 1 / `share` of each."""
    graph = workloads.generated(30_000 // share, 300_000 // share, 6000, False)
    return on_graph(f"{graph.num_arcs:,} arcs", graph, 64, 50, 0.1)


def scaling(rounds: int) -> None:
    print(header("Measure", "Found", "At most"))

    def compare(
        name: str,
        work: Workload,
        base: Workload,
        most: float,
        share: float = 1,
        memory: bool = False,
    ) -> None:
        work.check()
        ours, theirs = best_times([work.run, base.run], rounds)
        limit(f"{name}: time", ours / theirs * share, most)
        if memory:
            limit(f"{name}: memory", peak_bytes(work.run) / peak_bytes(base.run), most)

    name, den = workloads.wsj("den")
    for leak in 1e-5, 0:
        for size in 1, 5:
            few, many = (on_graph(name, den, each, 150, leak) for each in (size, 32))
            compare(f"{few.name}, for each sequence, over B=32", few, many, 3, 32 / size)
    compare(
        "CTC with 31 of 32 sequences half as long, over none",
        ctc(1000, 32, 32, 300, fill=0.5),
        ctc(1000, 32, 32, 300),
        0.5,
    )
    base = ctc(500, 32, 32, 150)
    compare("CTC, ten times the T", ctc(5000, 32, 32, 150), base, 12, memory=True)
    compare("CTC, ten times the B", ctc(500, 320, 32, 150), base, 12, memory=True)
    kaldi, tenth = kaldi_sized(1), kaldi_sized(10)
    compare("30,000 states and 300,000 arcs, over a tenth of each", kaldi, tenth, 12, memory=True)
    for work in rnnt(8, 200, 50, 500), rnnt(4, 150, 20, 5000):
        work.run()
        limit(
            f"{work.name}: peak over the gradient", peak_bytes(work.run) / work.scores.nbytes, 1.1
        )
    huge = ctc(100_000, 1, 32, 10_000)
    share = LONG_CTC[0] * LONG_CTC[1] * (2 * LONG_CTC[3] + 1) / (100_000 * 20_001)
    gradient = huge.run()[1]
    torch.testing.assert_close(gradient.sum(2), -torch.ones(100_000, 1))
    limit(f"{huge.name}: peak MB", peak_bytes(huge.run) / 1e6, 1000)
    ours, theirs = best_times([huge.run, ctc(*LONG_CTC).run], 1)
    limit(f"{huge.name}: time for each cell, over T=4000", ours / theirs * share, 1.7)


def questions(rounds: int) -> None:
    print(header("Measure", "Found", "At most"))
    work, peer = workloads.alignment(3000, 800, 32)
    if peer is not None:
        torch.testing.assert_close(*(each()[1].double().sum() for each in (work, peer)))
        ours, theirs = best_times([work, peer], rounds)
        times = f"{milliseconds(ours)} ms, over torchaudio's {milliseconds(theirs)} ms"
        limit(f"`forced_align` T=3000 U=800 C=32: {times}", ours / theirs, 0.333)
    work()
    hour, _ = workloads.alignment(180_000, 50_000, 32)
    begin = measure.clock()
    limit("`forced_align` T=180000 U=50000 C=32: peak MB", peak_bytes(hour) / 1e6, 1000)
    limit("`forced_align` T=180000 U=50000 C=32: seconds", measure.clock() - begin, 120)
    for name, scores, graphs in workloads.for_entropy():
        works = [
            partial(workloads.differentiate, partial(query, graphs=graphs), scores)
            for query in (lattice.entropy, lattice.total_score)
        ]
        with lattice.use_backend("reference"):
            last = graphs if isinstance(graphs, lattice.Graph) else graphs[-1]
            expected = workloads.differentiate(partial(lattice.entropy, graphs=last), scores[-1:])
        torch.testing.assert_close([each[-1:] for each in works[0]()], list(expected))
        ours, theirs = best_times(works, rounds)
        limit(f"{name}: `entropy` over `total_score`, with gradients", ours / theirs, 3)


def describe_machine() -> str:
    import numba

    pages = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    setting = pages.read_text().partition("[")[2].partition("]")[0] if pages.exists() else "none"
    return (
        f"{platform.machine()}, kernels for {numba.config.CPU_NAME or 'this processor'}, "
        f"torch {torch.__version__}, Numba {numba.__version__}, huge pages: {setting}"
    )


def main() -> None:
    every = peers, logits, small, everyday, hmm, scaling, real_size, questions, first_use
    tables: dict[str, Callable[[int], None]] = {each.__name__: each for each in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(tables), default=list(tables))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="draw the peers' table into this file")
    parser.add_argument(
        "--cpu-time",
        action="store_true",
        help="for a busy machine; a second thread then gains nothing",
    )
    options = parser.parse_args()
    if options.cpu_time:
        measure.clock = time.process_time
    tables["peers"] = partial(peers, chart=options.chart)
    torch.set_num_threads(1)
    measure.use_one_heap()
    print(describe_machine())
    for name in options.only:
        torch.manual_seed(0)
        print()
        tables[name](options.rounds)


if __name__ == "__main__":
    main()

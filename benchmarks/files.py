"""How long a graph of a million arcs takes to write, read and compile.

Run it as `python -m benchmarks.files`. It fails if a binary file takes 3 s to read and compile.
"""

import math
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from benchmarks.measure import header, row
from lattice import Graph, GraphBatch
from lattice.graphs import read_fst, write_fst

ARCS, LIMIT, ROUNDS = 1_000_000, 3.0, 3
Result = TypeVar("Result")


def workloads() -> dict[str, Graph]:
    rng = np.random.default_rng(0)

    def among(states: int) -> np.ndarray:
        return rng.integers(states, size=ARCS)

    ends = {
        f"{size:,} state" + "s" * (size > 1): (among(size), among(size))
        for size in (1, 10, 1000, 10**5, ARCS)
    }
    ends["a chain"] = np.arange(ARCS), np.arange(ARCS) + 1
    spokes, hub = np.arange(ARCS // 2) + 1, np.zeros(ARCS // 2, np.int64)
    ends["a hub of 500,000 spokes"] = np.append(hub, spokes), np.append(spokes, hub)
    graphs = {}
    for name, (src, dst) in ends.items():
        final = np.zeros(max(src.max(), dst.max()) + 1)
        start = np.where(np.arange(len(final)) == 0, 0, -np.inf)
        arcs = {"src": src, "dst": dst, "label": among(3000), "weight": -rng.random(ARCS)}
        graphs[name] = Graph(**arcs, start=start, final=final)
    # Kaldi's graphs have about this share of epsilons, which compiling must fold.
    size = ARCS // 2
    graphs["500,000 states, a quarter of the arcs epsilons"] = Graph(
        src=among(size),
        dst=among(size),
        label=np.where(rng.random(ARCS) < 0.25, -1, among(3000)),
        weight=-1 - rng.random(ARCS),
        start=np.where(np.arange(size) == 0, 0, -np.inf),
        final=np.zeros(size),
    )
    return graphs


def timed(work: Callable[[], Result]) -> tuple[Result, float]:
    begin = time.process_time()
    return work(), time.process_time() - begin


def measure(graph: Graph, path: Path) -> list[float]:
    """Return the best CPU seconds for writing, reading and compiling."""
    best = [math.inf] * 3
    for _ in range(ROUNDS):
        _, writing = timed(partial(write_fst, graph, path))
        found, reading = timed(partial(read_fst, path))
        _, compiling = timed(partial(GraphBatch, [found]))
        assert np.array_equal(np.sort(found.dst), np.sort(graph.dst))
        best = list(map(min, best, (writing, reading, compiling)))
    return best


def main() -> None:
    graphs, slow = workloads(), []
    cases = [(name, "fst") for name in graphs]
    cases += [("100,000 states", "fst.gz"), ("100,000 states", "txt")]
    print(header("A million arcs over", "File", "Write, s", "Read, s", "Compile, s"))
    with tempfile.TemporaryDirectory() as folder:
        for name, suffix in cases:
            times = measure(graphs[name], Path(folder, f"graph.{suffix}"))
            print(row(name, f"`.{suffix}`", *(f"{each:.2f}" for each in times)), flush=True)
            if suffix != "txt" and sum(times[1:]) >= LIMIT:
                slow.append(name)
    if slow:
        sys.exit(f"Reading and compiling took {LIMIT} s or more for: {', '.join(slow)}")


if __name__ == "__main__":
    main()

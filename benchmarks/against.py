"""Every timed row of `make bench`, in turns with another checkout, such as the last release.

    git archive 5e96dbf --prefix=old/ | tar -x -C build
    python -m benchmarks.against build/old

Each checkout runs today's workloads in a process of its own. It fails if a row is 5% slower.
"""

import argparse
import compileall
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import lattice
from benchmarks import cpu, first_use, measure, workloads
from benchmarks.measure import Work, best_times, header, milliseconds, row
from benchmarks.workloads import Workload, ctc, on_graph

ROOT = Path(__file__).parents[1]
MOST = 1.05


def works() -> Iterator[tuple[str, Work]]:
    """Yield each row's name and work. They are made one at a time, as some are large."""
    den = workloads.wsj("den")
    makers: list[Callable[[], Workload]] = [make for make, _, _ in cpu.targets()]
    makers += [make for make, _ in cpu.hmms()]
    makers += [partial(on_graph, *den, size, 150, leak) for leak in (1e-5, 0) for size in (1, 5)]
    shapes = (50, 1, 32, 10), (1000, 32, 32, 300), (5000, 32, 32, 150), (500, 320, 32, 150)
    makers += [partial(ctc, *shape) for shape in (*shapes, (100_000, 1, 32, 10_000))]
    makers += [partial(ctc, 50, 1, 32, 10, fused=True)]
    makers += [partial(cpu.kaldi_sized, share) for share in (1, 10)]
    for make in makers:
        work = make()
        yield work.name, work.run
    yield "CTC, ragged", ctc(1000, 32, 32, 300, fill=0.5).run
    for shape in (3000, 800, 32), (180_000, 50_000, 32):
        yield f"`forced_align` T={shape[0]}", workloads.alignment(*shape)[0]
    for name, scores, graphs in workloads.for_entropy():
        entropy = partial(lattice.entropy, graphs=graphs)
        yield f"{name}: `entropy`", partial(workloads.differentiate, entropy, scores)


def serve() -> None:
    """Print each row's name, and then a time for each "time" that is read, until "next"."""
    if "--cpu-time" in sys.argv:
        measure.clock = time.process_time
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for name, work in works():
        print(name, flush=True)
        while input() == "time":
            print(best_times([work], 1, 0.1)[0], flush=True)


def environment(checkout: Path, **more: str) -> dict[str, str]:
    return {**os.environ, "PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1", **more}


def start(checkout: Path, cpu_time: bool) -> "subprocess.Popen[str]":
    """Run `serve` with the checkout's lattice, but with these benchmarks."""
    program = f"import lattice, sys; sys.path.insert(0, {str(ROOT)!r}); "
    program += "from benchmarks.against import serve; serve()"
    pipes = subprocess.PIPE
    command = [sys.executable, "-c", program, *["--cpu-time"] * cpu_time]
    return subprocess.Popen(
        command, cwd=checkout, env=environment(checkout), stdin=pipes, stdout=pipes, text=True
    )


def ask(server: "subprocess.Popen[str]", line: str | None) -> str:
    assert server.stdin is not None
    assert server.stdout is not None
    if line is not None:
        print(line, file=server.stdin, flush=True)
    return server.stdout.readline().strip()


def timed_rows(
    checkouts: list[Path], rounds: int, only: str, cpu_time: bool
) -> Iterator[tuple[str, list[float]]]:
    """Yield each row's best time in each checkout. Work of a second or more gets three rounds."""
    servers = [start(each, cpu_time) for each in checkouts]
    names = [ask(each, None) for each in servers]
    while names[0]:
        best = [math.inf] * len(servers)
        for turn in range(rounds if re.search(only, names[0]) else 0):
            if turn < 3 or min(best) < 1:
                for at in (0, 1) if turn % 2 else (1, 0):
                    best[at] = min(best[at], float(ask(servers[at], "time")))
        if min(best) < math.inf:
            yield names[0], best
        names = [ask(each, "next") for each in servers]
    if any(each.wait() for each in servers):
        sys.exit("A checkout failed.")


def first_use_rows(checkouts: list[Path], only: str) -> Iterator[tuple[str, list[float]]]:
    """Both checkouts get the bytecode that an install makes, even if Python would write none."""
    for each in checkouts:
        for folder in "lattice", "graphs", "kernels":
            compileall.compile_dir(each / folder, quiet=1)
    for name, call in first_use.FIRST_CALLS.items():
        if not re.search(only, f"{name}, the first time"):
            continue
        command = [sys.executable, "-c", first_use.FIRST_USE.format(call)]
        with tempfile.TemporaryDirectory() as cache:
            runs = [
                [
                    float(
                        subprocess.check_output(
                            command, cwd=each, env=environment(each, NUMBA_CACHE_DIR=cache)
                        )
                    )
                    for each in checkouts
                ]
                for _ in range(4)
            ]
        yield f"{name}, the first time", runs[0]
        yield f"{name}, afterwards", [min(each) for each in zip(*runs[1:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--only", default="", help="a pattern for the names of the rows to time")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    checkouts, slower = [options.other.resolve(), ROOT], []
    print(header("Work", "The other's ms", "ms", "Ratio"))
    for rows in (
        timed_rows(checkouts, options.rounds, options.only, options.cpu_time),
        first_use_rows(checkouts, options.only),
    ):
        for name, (theirs, ours) in rows:
            times = milliseconds(theirs), milliseconds(ours), f"{ours / theirs:.3f}"
            print(row(name, *times), flush=True)
            slower += [name] * (ours > MOST * theirs)
    sys.exit(f"Over {MOST} times as slow: {'; '.join(slower)}" if slower else 0)


if __name__ == "__main__":
    main()

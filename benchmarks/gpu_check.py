"""Time the Triton kernels on a GPU beside the peers, then test them there, and write one report.

It needs lattice's dependencies, pytest and Hypothesis, but no network or installing. Each part runs
in a process of its own, within a time limit, so a crash or a hang loses that part alone.
`--rehearse` runs a small part of everything on a CPU, under Triton's interpreter, to keep this
script working; those times mean nothing.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

import lattice
from benchmarks import gpu_workloads, workloads
from benchmarks.measure import Work, best_times, header, megabytes, milliseconds, peak_bytes, row
from benchmarks.workloads import Workload, ctc, rnnt

Report = Callable[[str], None]
Maker = Callable[..., Workload]
"""It takes `device`."""

ROOT = Path(__file__).parents[1]
NEEDED = "triton", "numba", "pytest", "hypothesis"


def denominator(
    graph: Callable[[], tuple[str, lattice.Graph]], size: int, steps: int, leak: float = 1e-5
) -> Maker:
    return lambda device: workloads.on_graph(*graph(), size, steps, leak, device=device)


def makers(rehearse: bool) -> list[Maker]:
    """Return the work to time, with one of each kind first."""
    wsj, by_arc = partial(workloads.wsj, "den"), gpu_workloads.labelled_by_arc
    if rehearse:
        small = denominator(partial(by_arc, 20, 99, 5), 1, 3)
        return [partial(ctc, 6, 2, 5, 2), partial(gpu_workloads.half_rnnt, 1, 3, 2, 5), small]
    return [
        partial(ctc, 500, 32, 32, 150),
        partial(gpu_workloads.half_rnnt, 32, 400, 100, 1024),
        denominator(wsj, 128, 700),
        partial(gpu_workloads.ctc_from_logits, 400, 32, 5000, 80),
        partial(gpu_workloads.concatenated_ctc, 1000, 32, 32, 100),
        denominator(partial(by_arc, 30_000, 300_000), 64, 50),
        denominator(wsj, 16, 700),
        partial(ctc, 500, 16, 32, 150),
        partial(ctc, 128, 64, 32, 45),
        partial(ctc, 400, 32, 500, 80),
        partial(ctc, 4000, 4, 32, 1000),
        partial(rnnt, 16, 150, 40, 28),
        partial(rnnt, 30, 442, 104, 500),
        partial(rnnt, 4, 150, 20, 5000),
        denominator(wsj, 128, 700, leak=0),
    ]


def time_one(make: Maker, device: str) -> None:
    """Print the rows of one workload, each as soon as it is known. Then check lattice's result."""
    torch.manual_seed(0)
    work, own_time = make(device=device), None
    runs: dict[str, Work] = {"lattice": work.run, **work.peers}
    for name, run in runs.items():
        try:
            (time,) = best_times([run], 1 if device == "cpu" else 4, 0.1)
        except RuntimeError as error:
            if name == "lattice":
                raise
            print(row(work.name, name, f"failed: {' '.join(str(error).split())[:60]}", "", ""))
            continue
        own_time = own_time or time
        cells = milliseconds(time), f"{time / own_time:.3g}", megabytes(peak_bytes(run, device))
        print(row(work.name, name, *cells))
    gpu_workloads.check(work, *work.run())


def run_part(
    name: str, arguments: list[str], seconds: float, report: Report, **environment: str
) -> bool:
    """Run Python, and report each line as it comes. Return whether it succeeded in time."""
    with subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=ROOT,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        timer = threading.Timer(seconds, process.kill)
        timer.start()
        try:
            for line in process.stdout or ():
                report(line.rstrip())
            status, is_late = process.wait(), not timer.is_alive()
        finally:
            timer.cancel()
    if status != 0:
        reason = f"stopped after {seconds:g} s" if is_late else f"exit status {status}"
        report(f"FAILED: {name} ({reason})")
    return status == 0


def run_timings(options: argparse.Namespace, report: Report) -> bool:
    report(f"\n{header('Forward plus backward', 'By', 'ms', 'Times lattice', 'Peak MB')}")
    command = ["-m", __spec__.name, *["--rehearse"] * options.rehearse, "--time"]
    results = [
        run_part(f"--time {at}", [*command, str(at)], options.seconds, report)
        for at in range(len(makers(options.rehearse)))
    ]
    return all(results)


def run_tests(options: argparse.Namespace, report: Report) -> bool:
    """Run every test of the back end. Compiling takes most of the time, so processes share it."""
    command = ["-m", "pytest", "-q", "--tb=short", "-m", "on_triton", "-p", "no:cacheprovider"]
    command += [f"--ignore=tests/{each}" for each in ("kernels/compiled", "project", "examples")]
    command += ["--continue-on-collection-errors"]
    workers = min(max((os.cpu_count() or 1) - 2, 1), 14)
    shards = 28
    if options.rehearse:
        command, shards = [*command, "tests/losses/test_ctc.py", "-k", "masked"], 1

    def run(shard: int) -> bool:
        name = f"tests {shard}/{shards}"
        settings = {"LATTICE_TEST_SHARD": f"{shard}/{shards}", "OMP_NUM_THREADS": "1"}
        settings["LATTICE_TEST_FULL"] = "" if options.rehearse else "1"
        seconds = 3 * options.seconds
        return run_part(name, command, seconds, lambda line: report(f"{name}: {line}"), **settings)

    report("")
    with ThreadPoolExecutor(workers) as pool:
        results = list(pool.map(run, range(shards)))
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--no-tests", action="store_true", help="stop after the timings")
    parser.add_argument("--time", type=int, metavar="N", help="time only the N-th workload, from 0")
    limit = "the limit for a workload; a share of the tests gets three times as long"
    parser.add_argument("--seconds", type=float, default=180, help=limit)
    options = parser.parse_args()
    if options.rehearse:
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    elif not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    if options.time is not None:
        with lattice.use_backend("triton"):
            time_one(makers(options.rehearse)[options.time], "cpu" if options.rehearse else "cuda")
        return

    with options.out.open("w") as file:
        lock = threading.Lock()

        def report(line: str) -> None:
            with lock:
                print(line, flush=True)
                print(line, file=file, flush=True)

        report("A rehearsal on a CPU" if options.rehearse else torch.cuda.get_device_name())
        missing = [name for name in NEEDED if importlib.util.find_spec(name) is None]
        if missing:
            report(f"Parts will fail without: {', '.join(missing)}")
        passed = run_timings(options, report)
        report("")
        check = ["-m", "lattice", "check", "--backend", "triton"]
        passed &= run_part("lattice check", check, options.seconds, report)
        passed &= options.no_tests or run_tests(options, report)
        report("\nEverything passed." if passed else "\nSome parts FAILED: see above.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()

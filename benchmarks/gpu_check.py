"""Time the Triton kernels on a GPU beside the peers, test them there, and add to one report.

It needs lattice's dependencies, pytest and Hypothesis, but no network or installing. Each part can
be run alone, and ends within a time limit. Each timing and each share of the tests has a process of
its own, so a crash or a hang loses that alone. `--rehearse` runs a little of every part on a CPU,
under Triton's interpreter, to keep this script working; those times mean nothing.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import threading
import time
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
TESTS = tuple(f"tests-{number}" for number in range(1, 5))
PARTS = "check", "ctc", "transducers", "graphs", "cuda", *TESTS
CUDA_TESTS = "tests/kernels/test_cuda.py"
_STAND_INS = (f"tests/kernels/compiled/test_{each}.py" for each in ("compile", "transducers"))
NOT_FOR_A_GPU = CUDA_TESTS, *_STAND_INS, "tests/project", "tests/examples"


def denominator(
    graph: Callable[[], tuple[str, lattice.Graph]], size: int, steps: int, leak: float = 1e-5
) -> Maker:
    return lambda device: workloads.on_graph(*graph(), size, steps, leak, device=device)


def makers(rehearse: bool) -> dict[str, list[Maker]]:
    """Return the work that each part times, with one of each kind first."""
    wsj, by_arc, hard = partial(workloads.wsj, "den"), gpu_workloads.labelled_by_arc, gpu_workloads
    if rehearse:
        tiny = hard.half_rnnt, hard.pruned_step, hard.tdt
        return {
            "ctc": [partial(ctc, 6, 2, 5, 2)],
            "transducers": [
                *(partial(each, 1, 3, 2, 5) for each in tiny),
                partial(hard.joint, 1, 3, 2, 4, 5),
            ],
            "graphs": [partial(hard.crf, 1, 3, 4), denominator(partial(by_arc, 20, 99, 5), 1, 3)],
        }
    return {
        "ctc": [
            partial(ctc, 500, 32, 32, 150),
            partial(hard.ctc_from_logits, 400, 32, 5000, 80),
            partial(hard.concatenated_ctc, 1000, 32, 32, 100),
            partial(ctc, 500, 16, 32, 150),
            partial(ctc, 128, 64, 32, 45),
            partial(ctc, 400, 32, 500, 80),
            partial(ctc, 4000, 4, 32, 1000),
        ],
        "transducers": [
            partial(hard.half_rnnt, 32, 400, 100, 1024),
            partial(hard.pruned_step, 32, 400, 100, 1024),
            partial(hard.joint, 128, 235, 96, 640, 1024),
            partial(hard.tdt, 16, 400, 100, 1024),
            partial(rnnt, 16, 150, 40, 28),
            partial(rnnt, 30, 442, 104, 500),
            partial(rnnt, 4, 150, 20, 5000),
        ],
        "graphs": [
            denominator(wsj, 128, 700),
            partial(hard.crf, 32, 100, 50),
            partial(hard.crf, 32, 100, 400),
            denominator(partial(by_arc, 30_000, 300_000), 64, 50),
            denominator(wsj, 16, 700),
            denominator(wsj, 128, 700, leak=0),
        ],
    }


def time_one(make: Maker, device: str) -> None:
    """Print the rows of one workload, each as soon as it is known. Then check lattice's result."""
    torch.manual_seed(0)
    work, own_time = make(device=device), None
    runs: dict[str, Work] = {"lattice": work.run, **work.peers}
    for name, run in runs.items():
        try:
            (taken,) = best_times([run], 1 if device == "cpu" else 4, 0.1)
        except RuntimeError as error:
            if name == "lattice":
                raise
            print(row(work.name, name, f"failed: {' '.join(str(error).split())[:60]}", "", ""))
            continue
        own_time = own_time or taken
        cells = milliseconds(taken), f"{taken / own_time:.3g}", megabytes(peak_bytes(run, device))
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


def run_named(part: str, options: argparse.Namespace, report: Report) -> bool:
    """Run one of `PARTS`, within the time limit."""
    end = time.monotonic() + options.seconds

    def run(name: str, arguments: list[str], share: float = 1, **environment: str) -> bool:
        """A process may take a `share` of the part's time."""
        seconds = round(min(end - time.monotonic(), share * options.seconds))
        if seconds <= 0:
            report(f"FAILED: {name} (not begun, as the time was up)")
            return False
        prefix = f"{name}: " * ("pytest" in arguments)
        return run_part(name, arguments, seconds, lambda line: report(prefix + line), **environment)

    if part == "check":
        return run(part, ["-m", "lattice", "check", "--backend", "triton"])
    if timed := makers(options.rehearse).get(part):
        report(header("Forward plus backward", "By", "ms", "Times lattice", "Peak MB"))
        command = ["-m", __spec__.name, *["--rehearse"] * options.rehearse, part, "--time"]
        results = [run(f"{part} {at}", [*command, str(at)], 1 / 3) for at in range(len(timed))]
        return all(results)

    # Compiling takes most of the tests' time, so processes share them.
    command = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    workers = 1 if options.rehearse else min(max((os.cpu_count() or 1) - 2, 1), 14)
    number, count = 0, 1
    if part == "cuda":
        command, workers = [*command, CUDA_TESTS], min(workers, 4)  # One test takes 11 GiB.
    else:
        number, count = TESTS.index(part), len(TESTS)
        command += ["-m", "on_triton", "--continue-on-collection-errors"]
        command += [f"--ignore={each}" for each in NOT_FOR_A_GPU]
    if options.rehearse:
        command += (
            ["-k", "capture"] if part == "cuda" else ["tests/losses/test_ctc.py", "-k", "masked"]
        )

    def share(worker: int) -> bool:
        shard = f"{number * workers + worker}/{count * workers}"
        settings = {"LATTICE_TEST_SHARD": shard, "OMP_NUM_THREADS": "1"}
        settings["LATTICE_TEST_FULL"] = "" if options.rehearse else "1"
        return run(f"{part} {shard}", command, 1, **settings)

    with ThreadPoolExecutor(workers) as pool:
        return all(list(pool.map(share, range(workers))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--time", type=int, metavar="N", help="only the part's N-th timing, from 0")
    parser.add_argument("--seconds", type=float, default=465, help="the limit for each part")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"{min(unknown)} is no part: choose from {', '.join(PARTS)}")
    if options.rehearse:
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    elif not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    if options.time is not None:
        with lattice.use_backend("triton"):
            make = makers(options.rehearse)[options.parts[0]][options.time]
            time_one(make, "cpu" if options.rehearse else "cuda")
        return

    with options.out.open("a") as file:
        lock, passed = threading.Lock(), True

        def report(line: str) -> None:
            with lock:
                print(line, flush=True)
                print(line, file=file, flush=True)

        report("A rehearsal on a CPU" if options.rehearse else torch.cuda.get_device_name())
        missing = [name for name in NEEDED if importlib.util.find_spec(name) is None]
        if missing:
            report(f"Parts will fail without: {', '.join(missing)}")
        for part in options.parts or PARTS:
            report(f"\n## {part}\n")
            passed &= run_named(part, options, report)
        report("\nEverything passed." if passed else "\nSome parts FAILED: see above.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()

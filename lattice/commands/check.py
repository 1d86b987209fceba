"""Compare each back end at hand with the reference, and print versions and timings.

It takes about a minute, most of that to compile, and prints Markdown to paste into a report. It
fails if a result is further from the float64 reference than the contract allows.
"""

import argparse
import faulthandler
import importlib.metadata
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from lattice.engine.backends import use_backend
from lattice.graphs.graph import Graph
from lattice.losses import ctc_loss, rnnt_loss
from lattice.queries import total_score
from lattice.semirings import Leaky

_PACKAGES = "lattice-fb", "torch", "triton", "numba", "numpy"
_TIMED_SECONDS = 0.2
_MOST_SECONDS = 300
"""A row that takes longer is taken to hang."""


class _Case(NamedTuple):
    name: str
    scores: torch.Tensor  # on the CPU
    loss: Callable[[torch.Tensor], torch.Tensor]  # gives a value for each sequence


def _cases(size: int, steps: int) -> Iterator[_Case]:
    """Yield seeded problems, in which each sequence is shorter than the one before."""
    generator = torch.Generator().manual_seed(0)
    normal = partial(torch.randn, generator=generator)
    integers = partial(torch.randint, generator=generator)
    lengths = torch.linspace(steps, steps // 2, size).long()
    width = steps // 4
    batch: dict[str, Any] = {
        "targets": integers(1, 32, (size, width)),
        "target_lengths": lengths // 4,
    }
    sizes = f"B={size} T={steps}"

    ctc = partial(ctc_loss, **batch, input_lengths=lengths, reduction="none")
    yield _Case(f"CTC {sizes} C=32", normal(steps, size, 32).log_softmax(2), ctc)
    from_logits = partial(ctc, fused_log_softmax=True)
    yield _Case(f"CTC from logits {sizes} C=1000", normal(steps, size, 1000), from_logits)

    rnnt = partial(rnnt_loss, **batch, logit_lengths=lengths, blank=0, reduction="none")
    logits = normal(size, steps, width + 1, 256).bfloat16()
    yield _Case(f"RNN-T {sizes} U={width} V=256, bfloat16", logits, rnnt)

    src, dst = integers(600, (2, 6000))
    ends = {"start": torch.zeros(600), "final": torch.zeros(600)}
    graph = Graph(src=src, dst=dst, label=dst % 80, weight=normal(6000) - 3, **ends)
    leaky = partial(total_score, graphs=graph, lengths=lengths, semiring=Leaky(1e-5))
    yield _Case(f"Denominator {sizes}, 6,000 arcs", normal(size, steps, 80), leaky)


def _differentiate(case: _Case, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    leaf = scores.detach().requires_grad_()
    value = case.loss(leaf)
    (gradient,) = torch.autograd.grad(value.sum(), leaf)
    if scores.is_cuda:
        torch.cuda.synchronize()
    return value.detach(), gradient


def _measure(case: _Case, backend: str, device: str) -> tuple[str, bool]:
    """Return the row's cells for the errors and the times, and whether the result is right."""
    scores, times = case.scores.to(device), list[float]()
    with use_backend(backend):
        while not times[1:] or sum(times[1:]) < _TIMED_SECONDS:
            begin = time.perf_counter()
            found = _differentiate(case, scores)
            times.append(time.perf_counter() - begin)
    value, gradient = (each.cpu().double() for each in found)
    with use_backend("reference"):
        true_value, true_gradient = _differentiate(case, case.scores.double())
    # Beyond the contract's accuracy, a gradient is rounded to its own type.
    rounding = torch.finfo(scores.dtype).eps * true_gradient.abs()
    value_error = ((value - true_value).abs() / true_value.abs().clamp(min=10)).max().item()
    gradient_error = ((gradient - true_gradient).abs() - rounding).clamp(min=0).max().item()
    cells = f"{value_error:.0e} | {gradient_error:.0e} | {times[0]:.1f} | {min(times) * 1e3:.3g}"
    return cells, value_error <= 1e-6 and gradient_error <= 2e-5


def _version(package: str) -> str:
    try:
        if package == "torch":  # Its own version also names its build.
            return f"torch {torch.__version__}"
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"{package} not installed"


def _at_hand() -> dict[str, tuple[str, str]]:
    """Return each back end's device, and that device in words."""
    processor = f"{platform.processor() or platform.machine()}, {torch.get_num_threads()} threads"
    found = {"cpu": ("cpu", processor)}
    if os.environ.get("TRITON_INTERPRET") == "1":
        found["triton"] = "cpu", "Triton's interpreter, whose times mean nothing"
    elif torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        toolkit = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"HIP {torch.version.hip}"
        found["triton"] = "cuda", f"{torch.cuda.get_device_name()} ({major}.{minor}), {toolkit}"
    return found


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=("cpu", "triton"), help="check only this one")


def run(options: argparse.Namespace) -> int:
    backends = _at_hand()
    print(f"Python {platform.python_version()} on {platform.platform()}")
    print(", ".join(map(_version, _PACKAGES)))
    for backend in "cpu", "triton":
        print(f"{backend}: {backends[backend][1] if backend in backends else 'torch finds no GPU'}")
    if options.backend is not None and options.backend not in backends:
        return 1
    print(
        "\n| Forward plus backward | Back end | Value's error | Gradient's error, beyond rounding ",
        end="",
    )
    print(f"| First call, s | Best, ms | Result |\n{'|---' * 7}|", flush=True)
    failures = 0
    for backend in [options.backend] if options.backend else reversed(backends):
        device = backends[backend][0]
        is_interpreted = (backend, device) == ("triton", "cpu")
        for case in _cases(*((2, 4) if is_interpreted else (8, 100))):
            faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True, file=sys.__stderr__ or 2)
            try:
                cells, is_right = _measure(case, backend, device)
                verdict = "right" if is_right else "WRONG"
            except Exception as error:  # One kernel's failure must not hide the other rows.
                reason = " ".join(str(error).split())[:200]
                cells, is_right = "| | |", False
                verdict = f"FAILED: {type(error).__name__}: {reason}"
            finally:
                faulthandler.cancel_dump_traceback_later()
            print(f"| {case.name} | {backend} | {cells} | {verdict} |", flush=True)
            failures += not is_right
    return int(failures > 0)

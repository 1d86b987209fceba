"""Tiny calls, whose time is Python's, beside their peers. Forward plus backward, checks on."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

import torch
from torch.nn import functional

import lattice
from benchmarks.measure import Work, best_times, header, limit
from lattice import Graph, GraphBatch, losses
from lattice.align import forced_align
from lattice.compat.torchcrf import CRF
from lattice.graphs import topologies

T, C, U = 50, 32, 10


def trained(loss: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Work:
    """Return the work of computing a scalar loss and its gradients by all `inputs`."""
    for each in inputs:
        each.requires_grad_()
    return lambda: torch.autograd.grad(loss(*inputs), inputs)


def ctc_beside_torch(logits: torch.Tensor, width: int) -> tuple[Work, Work]:
    """Return lattice's fused CTC, and torch's with its log-softmax."""
    steps, size, classes = logits.shape
    targets = torch.randint(1, classes, (size, width))
    batch = targets, torch.full((size,), steps), torch.full((size,), width)
    return (
        trained(lambda x: losses.ctc_loss(x, *batch, fused_log_softmax=True), logits),
        trained(lambda x: functional.ctc_loss(x.log_softmax(2), *batch), logits),
    )


def beside_torchaudio() -> Iterator[tuple[str, Work, Work, float]]:
    try:
        from torchaudio import functional as theirs
    except ImportError:
        return
    frames = torch.randn(1, 250, C).log_softmax(2), torch.randint(1, C, (1, 60))
    aligners = (lambda: forced_align(*frames)), (lambda: theirs.forced_align(*frames))
    yield "`forced_align` T=250 U=60 C=32, over torchaudio", *aligners, 1
    logits = torch.randn(1, 10, 4, 8)
    batch = torch.tensor([[1, 2, 3]]).int(), torch.tensor([10]).int(), torch.tensor([3]).int()
    yield (
        "RNN-T B=1 T=10 U=3 V=8, over torchaudio",
        trained(lambda x: losses.rnnt_loss(x, *batch), logits),
        trained(lambda x: theirs.rnnt_loss(x, *batch), logits),
        1.25,
    )


def others() -> Iterator[tuple[str, Work, float]]:
    """Yield the losses that have no peer here, each with its bound in torch's tiny CTC calls."""
    crf, tags = CRF(9), torch.randint(9, (20, 2))
    tagging = trained(lambda x, *_: -crf(x, tags), torch.randn(20, 2, 9), *crf.parameters())
    yield "CRF B=2 T=20, 9 tags", tagging, 2.5

    chain, frames = topologies.chain(), torch.tensor([20, 20])
    den = chain.expand(Graph.from_arcs([(0, 0, unit, -2.0) for unit in range(8)], final=0))
    lines = [[(at, at + 1, (at + shift) % 8) for at in range(5)] for shift in range(2)]
    listed = [chain.expand(Graph.from_arcs(arcs, final=5)) for arcs in lines]
    for name, given in ("a `GraphBatch`", GraphBatch(listed)), ("a list", listed):
        mmi = trained(
            lambda x, n=given: losses.lfmmi_loss(x, frames, n, den), torch.randn(2, 20, 16)
        )
        yield f"LF-MMI B=2 T=20, 16 pdfs, numerators as {name}", mmi, 2.5

    targets, lengths = torch.tensor([[1, 2, 3]]), (torch.tensor([10]), torch.tensor([3]))
    tdt = trained(
        lambda x: losses.tdt_loss(x, targets, *lengths, [0, 1, 2, 3, 4]), torch.randn(1, 10, 4, 13)
    )
    yield "TDT B=1 T=10 U=3 V=8, 5 durations", tdt, 2.5

    def pruned_step(am: torch.Tensor, lm: torch.Tensor) -> torch.Tensor:
        simple, ranges = losses.simple_rnnt_loss(am, lm, targets, *lengths, window=2)
        logits = torch.add(*losses.gather_ranges(am, lm, ranges)).tanh()
        return simple + losses.pruned_rnnt_loss(logits, targets, ranges, *lengths)

    step = trained(pruned_step, torch.randn(1, 10, 8), torch.randn(1, 4, 8))
    yield "The pruned step, B=1 T=10 U=3 V=8", step, 7


def python_calls(work: Work) -> list[str]:
    """Return the file of each Python function that `work` calls."""
    files: list[str] = []

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code.co_filename != __file__:
            files.append(frame.f_code.co_filename)

    work()
    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return files


def small(rounds: int) -> None:
    print(header("Tiny calls", "Found", "At most"))
    ctc, yardstick = ctc_beside_torch(torch.randn(T, 1, C), U)
    rows = [(f"Fused CTC T={T} B=1 C={C} U={U}, over torch", ctc, yardstick, 1.25)]
    rows += beside_torchaudio()
    rows += [(f"{name}, over torch's CTC", work, yardstick, most) for name, work, most in others()]
    for name, work, peer, most in rows:
        work()
        ours, theirs = best_times([work, peer], rounds)
        limit(f"{name}: {ours * 1e6:.0f} and {theirs * 1e6:.0f} µs", ours / theirs, most)
    files = python_calls(ctc)
    own = {file for file in files if file.startswith(str(Path(lattice.__file__).parent))}
    limit("Python calls in that CTC call", len(files), 110)
    limit("lattice's files among them", len(own), 16)

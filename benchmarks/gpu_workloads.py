"""Work that is hard for a GPU, beyond that of `workloads`."""

import torch

import lattice
from benchmarks import workloads
from benchmarks.workloads import Workload, differentiate
from lattice import Graph
from lattice.losses import ctc_loss


def check(work: Workload, value: torch.Tensor, gradient: torch.Tensor) -> None:
    """Hold the last sequence of a result to the contract, but for its rounding to a half type."""
    with lattice.use_backend("reference"):
        last = work.scores.narrow(work.batch_axis, -1, 1).double()
        true_value, true_gradient = differentiate(lambda x: work.loss(x, slice(-1, None)), last)
    torch.testing.assert_close(value[-1:].double().cpu(), true_value.cpu(), rtol=1e-6, atol=1e-5)
    found, rounding = gradient.narrow(work.batch_axis, -1, 1), torch.finfo(gradient.dtype).eps
    torch.testing.assert_close(found.double().cpu(), true_gradient.cpu(), rtol=rounding, atol=2e-5)


def half_rnnt(size: int, steps: int, width: int, classes: int, *, device: str) -> Workload:
    """torchaudio has no bfloat16, so the only peer is the memory's floor."""
    work = workloads.rnnt(size, steps, width, classes, device=device)
    logits = work.scores.bfloat16()
    out = torch.empty_like(logits)
    floor = {"two reads, one write": lambda: (logits.amax(), torch.exp(logits, out=out))}
    return work._replace(name=f"{work.name}, bfloat16", scores=logits, peers={**floor})


def ctc_from_logits(steps: int, size: int, classes: int, width: int, *, device: str) -> Workload:
    logits = torch.randn(steps, size, classes, device=device)
    targets = torch.randint(1, classes, (size, width), device=device)
    lengths, counts = torch.full((size,), steps), torch.full((size,), width)

    def loss(x: torch.Tensor, which: slice) -> torch.Tensor:
        batch = targets[which], lengths[which], counts[which]
        return ctc_loss(x, *batch, reduction="none", fused_log_softmax=True)

    def theirs(x: torch.Tensor) -> torch.Tensor:
        batch = targets, lengths, counts
        return torch.nn.functional.ctc_loss(x.log_softmax(2), *batch, reduction="none")

    name = f"CTC from logits T={steps} B={size} C={classes} U={width}"
    return Workload(name, logits, 1, loss, {"torch": lambda: differentiate(theirs, logits)})


def concatenated_ctc(steps: int, size: int, classes: int, width: int, *, device: str) -> Workload:
    """Flat targets, with all lengths on the device, as Hugging Face's models pass them."""
    log_probs = torch.randn(steps, size, classes, device=device).log_softmax(2)
    targets = torch.randint(1, classes, (size, width), device=device)
    lengths, counts = (torch.full((size,), each, device=device) for each in (steps, width))

    def loss(x: torch.Tensor, which: slice) -> torch.Tensor:
        return ctc_loss(
            x, targets[which].flatten(), lengths[which], counts[which], reduction="none"
        )

    def theirs(x: torch.Tensor) -> torch.Tensor:
        batch = targets.flatten(), lengths, counts
        return torch.nn.functional.ctc_loss(x, *batch, reduction="none")

    name = f"CTC with concatenated targets T={steps} B={size} C={classes} U={width}"
    return Workload(name, log_probs, 1, loss, {"torch": lambda: differentiate(theirs, log_probs)})


def labelled_by_arc(states: int, arcs: int, pdfs: int = 3000) -> tuple[str, Graph]:
    name = f"{states:,} states, {arcs:,} arcs with their own of {pdfs:,} labels"
    return name, workloads.generated(states, arcs, pdfs, False)

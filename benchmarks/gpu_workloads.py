"""Work that is hard for a GPU, beyond that of `workloads`."""

import importlib.util
from typing import Any

import torch

import lattice
from benchmarks import workloads
from benchmarks.workloads import Workload, differentiate
from lattice import Graph, losses
from lattice.compat.torchcrf import CRF
from lattice.losses import ctc_loss


def check(work: Workload, value: torch.Tensor, gradient: torch.Tensor) -> None:
    """Hold the last sequence of a result to the contract, but for its rounding to a half type."""
    with lattice.use_backend("reference"):
        last = work.scores.narrow(work.batch_axis, -1, 1).double()
        true_value, true_gradient = differentiate(lambda x: work.loss(x, slice(-1, None)), last)
    if work.parameters and gradient.itemsize == 2:  # A half-precision joiner rounds every logit.
        torch.testing.assert_close(value[-1:].double().cpu(), true_value.cpu(), rtol=1e-3, atol=0)
        return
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


def _transcripts(
    size: int, steps: int, width: int, classes: int, device: str
) -> list[torch.Tensor]:
    targets = torch.randint(classes - 1, (size, width), device=device)
    return [targets, targets.new_full((size,), steps), targets.new_full((size,), width)]


def pruned_step(size: int, steps: int, width: int, classes: int, *, device: str) -> Workload:
    """The scores are `am` and then `lm`, and the joiner is their sum."""
    whole = _transcripts(size, steps, width, classes, device)

    def loss(x: torch.Tensor, which: slice) -> torch.Tensor:
        (am, lm), (targets, frames, counts) = (
            x.split([steps, width + 1], 1),
            [y[which] for y in whole],
        )
        options: dict[str, Any] = {"reduction": "none", "validate": False}
        simple, ranges = losses.simple_rnnt_loss(
            am, lm, targets, frames, counts, lm_only_scale=0.25, window=5, widen=False, **options
        )
        logits = torch.add(*losses.gather_ranges(am, lm, ranges, validate=False))
        return simple + losses.pruned_rnnt_loss(logits, targets, ranges, frames, counts, **options)

    name = f"The pruned step B={size} T={steps} U={width} V={classes}"
    return Workload(name, torch.randn(size, steps + width + 1, classes, device=device), 0, loss, {})


def tdt(size: int, steps: int, width: int, classes: int, *, device: str) -> Workload:
    targets, lengths, counts = _transcripts(size, steps, width, classes, device)

    def loss(x: torch.Tensor, which: slice) -> torch.Tensor:
        batch = targets[which], lengths[which], counts[which]
        return losses.tdt_loss(x, *batch, [0, 1, 2, 3, 4], reduction="none", validate=False)

    logits = torch.randn(size, steps, width + 1, classes + 5, device=device)
    return Workload(f"TDT B={size} T={steps} U={width} V={classes}", logits, 0, loss, {})


def joint(size: int, steps: int, width: int, hidden: int, classes: int, *, device: str) -> Workload:
    """The scores are the encoder's output and then the predictor's, in float16."""
    targets, lengths, _ = _transcripts(size, steps, width, classes, device)
    lengths, counts = lengths.cpu(), torch.linspace(width * 5 / 12, width, size).round().long()
    weight, bias = torch.nn.Linear(hidden, classes, device=device).half().parameters()

    def joiner(encoded: torch.Tensor, predicted: torch.Tensor) -> torch.Tensor:
        features = (encoded + predicted).relu()
        return torch.nn.functional.linear(features, weight.to(features), bias.to(features))

    def loss(x: torch.Tensor, which: slice) -> torch.Tensor:
        batch = targets[which], lengths[which], counts[which]
        return losses.joint_rnnt_loss(x[:, :steps], x[:, steps:], joiner, *batch, reduction="none")

    name = f"Joint loss B={size} T={steps} U={counts[0]} to {width} H={hidden} V={classes}, float16"
    features = torch.randn(size, steps + width + 1, hidden, device=device).half()
    return Workload(name, features, 0, loss, {}, parameters=(weight, bias))


def crf(size: int, steps: int, count: int, *, device: str) -> Workload:
    ours, emissions = CRF(count, True).to(device), torch.randn(size, steps, count, device=device)
    tags = torch.randint(count, (size, steps), device=device)
    mask, peers = tags >= 0, {}
    if importlib.util.find_spec("torchcrf"):
        theirs = importlib.import_module("torchcrf").CRF(count, True).to(device)
        peers["pytorch-crf"] = lambda: differentiate(
            lambda x: theirs(x, tags, mask), emissions, *theirs.parameters()
        )

    def loss(x: torch.Tensor, which: slice) -> torch.Tensor:
        return ours.forward(x, tags[which], mask[which], "none", validate=False)

    name = f"CRF B={size} T={steps}, {count} tags"
    return Workload(name, emissions, 0, loss, {**peers}, parameters=tuple(ours.parameters()))


def labelled_by_arc(states: int, arcs: int, pdfs: int = 3000) -> tuple[str, Graph]:
    name = f"{states:,} states, {arcs:,} arcs with their own of {pdfs:,} labels"
    return name, workloads.generated(states, arcs, pdfs, False)

"""CTC from logits, as a training step runs it: every way to compute it, and its memory."""

import os
from functools import partial

import numpy as np
import torch

from benchmarks.measure import Work, best_times, header, limit, milliseconds, peak_bytes, row
from benchmarks.workloads import ctc, differentiate
from lattice.losses import ctc_loss

FUSED_CTC = [
    ((128, 64, 32, 45), 8),
    ((500, 32, 32, 150), 18),
    ((400, 32, 500, 80), 8),
    ((200, 32, 5000, 40), 8),
]
"""Each (T, B, C, U), and how many times faster than torch it must be."""


def with_optax(scores: torch.Tensor, targets: torch.Tensor) -> Work | None:
    """Return optax's compiled loss and gradient for [T, B, C] logits, if it is installed."""
    os.environ["PJRT_NPROC"] = "1"  # The size of XLA's thread pool.
    try:
        import jax
        import optax
    except ImportError:
        return None
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    by_sequence, labels = scores.transpose(0, 1).contiguous().numpy(), targets.int().numpy()
    paddings = np.zeros(by_sequence.shape[:2], np.float32), np.zeros(labels.shape, np.float32)
    arrays = jax.device_put((by_sequence, paddings[0], labels, paddings[1]))
    step = jax.jit(jax.value_and_grad(lambda *given: optax.ctc_loss(*given).sum()))
    return lambda: jax.block_until_ready(step(*arrays))[0]


def ways(steps: int, size: int, classes: int, width: int) -> dict[str, Work | None]:
    """Return each way to compute one batch's loss and gradient, after checking that they agree."""
    scores, targets = torch.randn(steps, size, classes), torch.randint(1, classes, (size, width))
    batch = targets, torch.full((size,), steps), torch.full((size,), width)
    losses = {
        "Fused": lambda x: ctc_loss(x, *batch, reduction="sum", fused_log_softmax=True),
        "After `log_softmax`": lambda x: ctc_loss(x.log_softmax(2), *batch, reduction="sum"),
        "torch": lambda x: torch.nn.functional.ctc_loss(x.log_softmax(2), *batch, reduction="sum"),
    }
    works = {name: partial(differentiate, loss, scores) for name, loss in losses.items()}
    values, optax = [work()[0].item() for work in works.values()], with_optax(scores, targets)
    if optax is not None:
        values.append(np.asarray(optax()).item())
    np.testing.assert_allclose(values, values[0], rtol=1e-4)
    reused = torch.empty(size, classes)

    def two_passes() -> None:
        for frame in scores:
            torch.exp(frame, out=reused)
        torch.exp(scores, out=torch.from_numpy(np.empty(scores.shape, np.float32)))

    return {**works, "optax": optax, "Two `exp` passes and a write": two_passes}


def logits(rounds: int) -> None:
    for at, shape in enumerate([*(shape for shape, _ in FUSED_CTC), (50, 1, 32, 10)]):
        works = ways(*shape)
        if at == 0:
            print(header("CTC from logits (T, B, C, U), ms", *works))
        times = iter(best_times([work for work in works.values() if work], rounds))
        cells = [milliseconds(next(times)) if work else "not installed" for work in works.values()]
        print(row(shape, *cells), flush=True)
    print()
    print(header("Measure", "Found", "At most"))
    for shape in (400, 32, 500, 80), (200, 32, 5000, 40):
        work = ctc(*shape, fused=True)
        for name in "float32", "bfloat16":
            work = work._replace(scores=work.scores.to(getattr(torch, name)))
            work.run()
            share = peak_bytes(work.run) / work.scores.nbytes
            limit(f"{work.name}, {name}: peak over the gradient", share, 1.1)

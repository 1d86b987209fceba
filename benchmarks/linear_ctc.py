"""Time and memory of CTC behind a linear layer, from the hidden frames to all three gradients.

Run it as `python -m benchmarks.linear_ctc`. torch needs 6 GB for the default shape.
"""

import argparse
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.measure import header, megabytes, milliseconds, peak_bytes, row, verdict
from lattice import losses

TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "autocast": torch.float32}


def compare(shape: list[int], kind: str, rounds: int) -> dict[str, tuple[float, float]]:
    """Return each way's best CPU seconds, and its most bytes beyond the weight's gradient."""
    size, frames, count, features, classes = shape
    layer = torch.nn.Linear(features, classes, dtype=TYPES[kind])
    hidden = torch.randn(size, frames, features, dtype=TYPES[kind], requires_grad=True)
    targets = torch.randint(1, classes, (size, count))
    batch = targets, torch.full((size,), frames), torch.full((size,), count)
    ways: dict[str, Callable[[], Tensor]] = {
        "torch": lambda: functional.ctc_loss(
            layer(hidden).log_softmax(2, dtype=torch.float32).transpose(0, 1), *batch
        ),
        "`ctc_loss`, fused": lambda: losses.ctc_loss(
            layer(hidden).transpose(0, 1), *batch, fused_log_softmax=True
        ),
        "`linear_ctc_loss`": lambda: losses.linear_ctc_loss(
            hidden, layer.weight, layer.bias, *batch
        ),
    }
    figures, values, seconds = dict.fromkeys(ways, (math.inf, -math.inf)), [], []
    for name, loss in list(ways.items()) * rounds:

        def step(loss: Callable[[], Tensor] = loss) -> None:
            begin = time.process_time()
            with torch.autocast("cpu", enabled=kind == "autocast"):
                value = loss()
            value.backward()
            seconds.append(time.process_time() - begin)
            values.append(value.item())

        layer.zero_grad()
        peak = peak_bytes(step) - layer.weight.nbytes
        figures[name] = min(figures[name][0], seconds[-1]), max(figures[name][1], peak)
    assert math.isclose(min(values), max(values), rel_tol=1e-3), "the losses differ"
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shape", type=int, nargs=5, default=[16, 128, 30, 512, 150_000], metavar=tuple("BTUHV"))
    add("--types", nargs="+", choices=list(TYPES), default=list(TYPES))
    add("--rounds", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(header("Type", "Loss", "ms", "Time, of torch's", "Peak MB", "Of the logits", "Targets"))
    for kind in options.types:
        compare([2, 20, 5, 8, 300], kind, 1)  # Compiles and imports.
        figures = compare(options.shape, kind, options.rounds)
        logits = math.prod(options.shape[:2]) * options.shape[4] * (4 if kind == "float32" else 2)
        for name, (seconds, peak) in figures.items():
            slowness, share = seconds / figures["torch"][0], peak / logits
            met = f"1 and 0.1, {verdict(slowness <= 1 and share <= 0.1)}" * ("linear" in name)
            cells = milliseconds(seconds), f"{slowness:.2f}", megabytes(peak), f"{share:.3f}"
            print(row(kind, name, *cells, met), flush=True)


if __name__ == "__main__":
    main()

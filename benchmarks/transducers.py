"""Time and memory of a transducer's training step, from the encoder's and predictor's outputs on.

Run it as `python -m benchmarks.transducers`. It needs 4 GB, and fails if a target is missed.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.measure import header, megabytes, milliseconds, peak_bytes, row
from lattice import losses

DURATIONS, BIG_BLANKS, WINDOW = [0, 1, 2, 3, 4], [2, 4, 8], 5
PLAIN, JOINT, PRUNED = "`rnnt_loss`", "`joint_rnnt_loss`", f"Simple and pruned, window {WINDOW}"
TDT, JOINT_TDT = "`tdt_loss`", "`joint_rnnt_loss`, TDT"
TARGETS = {JOINT: (PLAIN, 1.4, 1 / 10), PRUNED: (PLAIN, 1 / 8, 1 / 5), JOINT_TDT: (TDT, 1, 1 / 10)}
"""The most time and memory, as shares of another step's."""


class Joiner(nn.Linear):
    def forward(self, encoded: Tensor, predicted: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward((encoded + predicted).tanh())


class Step(nn.Module):
    """A batch whose lengths fall evenly from the padded size to `shortest` of it."""

    def __init__(self, shape: list[int], shortest: float) -> None:
        super().__init__()
        size, frames, count, classes, width = shape
        shares = torch.linspace(1, shortest, size)
        self.lengths = (shares * frames).round().long(), (shares * count).round().long()
        self.targets = torch.randint(classes - 1 - len(BIG_BLANKS), (size, count))
        self.encoded = nn.Parameter(torch.randn(size, frames, width))
        self.predicted = nn.Parameter(torch.randn(size, count + 1, width))
        self.joiner, self.tdt_joiner = (Joiner(width, classes + n) for n in (0, len(DURATIONS)))
        self.am, self.lm = nn.Linear(width, classes), nn.Linear(width, classes)

    def whole(self, loss: Callable[..., Tensor], joiner: Joiner, *durations: list[int]) -> Tensor:
        logits = joiner(self.encoded[:, :, None], self.predicted[:, None])
        return loss(logits, self.targets, *self.lengths, *durations)

    def joint(self, joiner: Joiner, durations: list[int] | None = None) -> Tensor:
        return losses.joint_rnnt_loss(
            self.encoded, self.predicted, joiner, self.targets, *self.lengths, durations=durations
        )

    def pruned(self) -> Tensor:
        am, lm = self.am(self.encoded), self.lm(self.predicted)
        simple, ranges = losses.simple_rnnt_loss(
            am, lm, self.targets, *self.lengths, lm_only_scale=0.25, window=WINDOW
        )
        logits = self.joiner(*losses.gather_ranges(self.encoded, self.predicted, ranges))
        return simple / 2 + losses.pruned_rnnt_loss(logits, self.targets, ranges, *self.lengths)

    def ways(self) -> dict[str, Callable[[], Tensor]]:
        return {
            PLAIN: partial(self.whole, losses.rnnt_loss, self.joiner),
            "`rnnt_loss`, HAT": partial(
                self.whole, partial(losses.rnnt_loss, hat=True), self.joiner
            ),
            JOINT: partial(self.joint, self.joiner),
            PRUNED: self.pruned,
            TDT: partial(self.whole, losses.tdt_loss, self.tdt_joiner, DURATIONS),
            JOINT_TDT: partial(self.joint, self.tdt_joiner, DURATIONS),
            "`multi_blank_rnnt_loss`": partial(
                self.whole, losses.multi_blank_rnnt_loss, self.joiner, BIG_BLANKS
            ),
        }

    def measure(self, loss: Callable[[], Tensor]) -> tuple[float, float, list[Tensor]]:
        """Return the seconds, the peak bytes, and the loss with its gradients."""
        self.zero_grad()
        results, seconds = [], []
        # On one thread, CPU time is the same figure without the machine's other work.
        clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter

        def work() -> None:
            begin = clock()
            results.append(loss())
            results[0].backward()
            seconds.append(clock() - begin)

        peak = peak_bytes(work)
        gradients = [each.grad for each in self.parameters() if each.grad is not None]
        return seconds[0], peak, [results[0].detach(), *gradients]


def compare(step: Step, rounds: int) -> dict[str, tuple[float, float]]:
    """Return each way's best seconds and highest bytes. They take turns."""
    figures, results = dict.fromkeys(step.ways(), (math.inf, 0.0)), {}
    for _ in range(rounds):
        for name, loss in step.ways().items():
            seconds, peak, results[name] = step.measure(loss)
            figures[name] = min(seconds, figures[name][0]), max(peak, figures[name][1])
    for ours, plain in zip(
        results[JOINT] + results[JOINT_TDT], results[PLAIN] + results[TDT], strict=True
    ):
        assert (ours - plain).norm() <= 1e-4 * plain.norm(), "the joint loss is not the plain one"
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shape", type=int, nargs=5, default=[8, 442, 104, 500, 512], metavar=tuple("BTUVH"))
    add("--shortest", type=float, default=0.5, help="the last sequence's share of T and U")
    add("--rounds", type=int, default=3)
    add("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    compare(Step([2, 60, 20, 20, 8], 0.5), 1)  # Compiles and imports.
    figures = compare(Step(options.shape, options.shortest), options.rounds)

    print(header("Step", "ms", "Peak MB", "Time, of plain", "Memory, of plain", "Targets"))
    missed = []
    for name, (seconds, peak) in figures.items():
        shares = [ours / plain for ours, plain in zip(figures[name], figures[PLAIN], strict=True)]
        verdict = ""
        if name in TARGETS:
            other, most_time, most_memory = TARGETS[name]
            if seconds > most_time * figures[other][0] or peak > most_memory * figures[other][1]:
                missed.append(name)
            verdict = f"{most_time:g} and {most_memory:g} of {other}, "
            verdict += "missed" if name in missed else "met"
        cells = milliseconds(seconds), megabytes(peak), *(f"{share:.3f}" for share in shares)
        print(row(name, *cells, verdict))
    if missed:
        sys.exit(f"Missed the targets of: {', '.join(missed)}")


if __name__ == "__main__":
    main()

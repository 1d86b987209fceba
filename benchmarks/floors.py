"""The least time that a machine allows for some work, and a chart of how near lattice comes."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.measure import best_times
from benchmarks.workloads import Workload

_SIDE = 768


class Bar(NamedTuple):
    """Times in seconds."""

    name: str
    ours: float
    peer: str
    theirs: float
    floor: float


def multiply_adds_a_second() -> float:
    """Return the rate of a float32 matrix product, which runs near the processor's peak."""
    matrix = torch.rand(_SIDE, _SIDE)
    return _SIDE**3 / best_times([lambda: matrix @ matrix], 2)[0]


def floor_of(work: Workload) -> tuple[float, str]:
    """Return the longer of two times, and which it is.

    Memory: reading the scores, and writing a gradient to fresh pages. Arithmetic: one float32
    multiply-add for each arc at each step of both sweeps.
    """
    scores = work.scores.numpy()
    (memory,) = best_times([lambda: np.negative(scores)], 2)
    arithmetic = 2 * work.arc_steps / multiply_adds_a_second()
    return (memory, "memory") if memory > arithmetic else (arithmetic, "arithmetic")


def draw(bars: list[Bar], path: Path) -> None:
    """Put each work's floor, our time and the peer's on one logarithmic axis."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.32 * len(bars) + 1), layout="constrained")
    axes, rows = figure.subplots(), range(len(bars))
    floor, ours, theirs = (
        [1e3 * getattr(bar, field) for bar in bars] for field in ("floor", "ours", "theirs")
    )
    axes.hlines(rows, floor, np.maximum(ours, theirs), color="0.85", zorder=0)
    axes.scatter(floor, rows, marker="|", color="0.3", label="the machine's floor")
    axes.scatter(ours, rows, color="tab:blue", label="lattice")
    axes.scatter(theirs, rows, marker="s", color="tab:orange", label="peer")
    axes.set_yticks(rows, [f"{bar.name} ({bar.peer})" for bar in bars], fontsize=8)
    axes.set(xscale="log", xlabel="milliseconds, forward plus backward, on one thread")
    axes.invert_yaxis()
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)

"""A picture of the waveform with its words, and where the two differ."""

import io
import itertools
import math

import numpy as np
from matplotlib import cm, colors
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lattice.commands.speech.sound import Recording
from lattice.commands.speech.timing import Timing

PICTURE_TYPES = ("png", "svg", "pdf")
_ROW_SECONDS, _MOST_ROWS, _COLUMNS = 6.0, 10, 1000


def draw_words(recording: Recording, timing: Timing, kind: str, begin: float = 0) -> bytes:
    """Return a file that shows up to a minute from `begin` on. A word's colour is its score."""
    width = min(_ROW_SECONDS, recording.seconds - begin)
    rows = min(math.ceil((recording.seconds - begin) / width), _MOST_ROWS)
    figure = Figure(
        figsize=(11, 0.5 + (1.6 if timing.skipped else 1.3) * rows), layout="constrained"
    )
    shades = cm.ScalarMappable(colors.Normalize(0, 1), "coolwarm_r")
    all_axes = figure.subplots(rows, squeeze=False)[:, 0]
    read = recording.reader(recording.rate)
    for row, axes in enumerate(all_axes):
        left = begin + row * width
        samples = read(int(left * recording.rate), math.ceil((left + width) * recording.rate))
        edges = np.arange(0, len(samples), max(int(width * recording.rate) // _COLUMNS, 1))
        peaks = np.maximum.reduceat(np.abs(samples), edges)
        peaks /= peaks.max(initial=1e-9)
        axes.fill_between(left + edges / recording.rate, -peaks, peaks, color="0.25", linewidth=0)
        shown = [word for word in timing.words if word.end > left and word.start < left + width]
        for at, (word, start, end, score, _) in enumerate(shown):
            axes.axvspan(
                start, end, color=shades.cmap(float(score)), alpha=0.6, zorder=0, linewidth=0
            )
            if left <= (middle := (start + end) / 2) < left + width:
                height = 1.15 + 0.45 * (at % 2)  # Two levels keep short words apart.
                axes.text(middle, height, word[:30], ha="center", parse_math=False, usetex=False)
        _draw_flaws(axes, timing, left, left + width)
        axes.set(xlim=(left, left + width), ylim=(-2 if timing.skipped else -1.1, 2.1), yticks=[])
        axes.ticklabel_format(axis="x", useOffset=False)
    all_axes[-1].set_xlabel("seconds")
    figure.colorbar(shades, ax=all_axes, label="score", alpha=0.6, aspect=12 * rows, pad=0.01)
    figure.savefig(file := io.BytesIO(), format=kind)
    return file.getvalue()


def _draw_flaws(axes: Axes, timing: Timing, left: float, right: float) -> None:
    """Hatch the speech without text, and name the text without speech below its place."""
    for start, end in timing.untranscribed:
        if end > left and start < right:
            axes.axvspan(start, end, facecolor="0.93", edgecolor="0.75", hatch="//", zorder=0)
            middle = (max(start, left) + min(end, right)) / 2
            axes.text(middle, 1.35, "no text", ha="center", style="italic", color="0.3")
    here = [each for each in timing.skipped if left <= each.time < right]
    for time, run in itertools.groupby(here, lambda each: each.time):
        first, *more = run
        text = first.text if len(first.text) <= 50 else first.text[:49] + "…"
        label = f" skipped: {text}{f' (and {len(more)} more)' if more else ''} "
        side = "left" if time < (left + right) / 2 else "right"
        axes.axvline(time, color="firebrick", linestyle="--", linewidth=1)
        axes.text(time, -1.7, label, ha=side, color="firebrick", parse_math=False, usetex=False)

"""Pictures of posteriors, drawn by matplotlib."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from lattice.errors import InputError
from lattice.graphs.drawing import SymbolNames, label_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_ROWS = 50
"""More names than this cannot be read on one axis."""

_MOST_COLUMNS = 600
"""About the pixels of a plot. Past that a column shows its steps' peak, so no spike is lost."""


def plot_posteriors(
    posteriors: torch.Tensor | NDArray[Any],
    *,
    symbols: SymbolNames | None = None,
    axes: "Axes | None" = None,
) -> "Axes":
    """Draw one sequence's `[T, C]` posteriors as a heat map, a row for each label, and return it.

    `symbols` names the labels: a `SymbolTable`, a mapping from symbol to label, or a list. Where
    there are more than 50 labels, the 50 with the highest peaks are shown, and the axis says so.
    `axes` is where to draw; by default, a new figure. This needs the `plot` extra.

    >>> axes = plot_posteriors(torch.eye(3), symbols=["-", "a", "b"])
    >>> [name.get_text() for name in axes.get_yticklabels()]
    ['-', 'a', 'b']
    """
    shares, names = _shares(posteriors), label_names(symbols, "symbols")
    try:
        from matplotlib import pyplot, ticker
    except ImportError as error:
        raise ImportError(
            "plotting needs the matplotlib package: pip install 'lattice-fb[plot]'"
        ) from error
    steps, classes = shares.shape
    rows = np.sort(np.argsort(-shares.max(0), kind="stable")[:_MOST_ROWS])
    is_new = axes is None
    if axes is None:
        _, axes = pyplot.subplots(figsize=(9, 1.5 + 0.17 * len(rows)), layout="constrained")
    stride = -(-steps // _MOST_COLUMNS)
    peaks = np.maximum.reduceat(shares[:, rows], np.arange(0, steps, stride))
    extent = -0.5, len(peaks) * stride - 0.5, -0.5, len(rows) - 0.5
    image = axes.imshow(
        peaks.T,
        "Blues",
        vmin=0,
        vmax=1,
        aspect="auto",
        origin="lower",
        extent=extent,
        interpolation="nearest",
    )
    axes.set_xlim(-0.5, steps - 0.5)
    texts = [names.get(row, str(row)) for row in rows.tolist()]
    axes.set_yticks(range(len(rows)), texts, parse_math=False, usetex=False)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.set_xlabel("step")
    axes.set_ylabel("label" if len(rows) == classes else f"label (top {len(rows)} of {classes})")
    if is_new:
        axes.figure.colorbar(image, ax=axes, label="posterior", aspect=50, pad=0.02)
    return axes


def _shares(posteriors: object) -> NDArray[Any]:
    if isinstance(posteriors, torch.Tensor):
        posteriors = posteriors.detach().cpu().float().numpy()
    if not isinstance(posteriors, np.ndarray):
        raise InputError(f"posteriors must be a tensor, but is {type(posteriors).__name__}")
    if posteriors.ndim != 2 or not posteriors.size:
        raise InputError(
            f"posteriors has shape {list(posteriors.shape)}, but must be one sequence's [T, C] "
            "and not empty: pick it as posteriors[b, :length]"
        )
    bad = np.argwhere(~((posteriors > -1e-2) & (posteriors < 1 + 1e-2)))
    if len(bad):
        step, label = bad[0]
        raise InputError(
            f"posteriors[{step}, {label}] is {posteriors[step, label]}, but must be a "
            "probability: if these are logs, pass their exp()"
        )
    return posteriors.astype(np.float32)

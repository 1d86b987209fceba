"""From the posteriors of the columns in use to a gradient for all columns."""

import functools

import numpy as np
import torch

from lattice.kernels.cpu import threads
from lattice.kernels.cpu.arrays import STORED_AS, Array, as_tensor, packed
from lattice.kernels.cpu.jit import Launcher, kernel
from lattice.kernels.cpu.simd.memory import take_ticket
from lattice.kernels.interface.sweeps import GradientShape, Upstream

_ALL_COLUMNS = np.zeros((1, 0), np.int64)


def spread(
    values: torch.Tensor, columns: torch.Tensor | None, upstream: Upstream, shape: GradientShape
) -> torch.Tensor:
    (size, steps, classes), dtype, time_major = shape
    gradient = np.zeros((steps, size, classes) if time_major else shape.sizes, STORED_AS[dtype])
    used = _ALL_COLUMNS if columns is None else packed(columns)
    arrays = packed(values), used, packed(upstream.whole()).astype(gradient.dtype), gradient.ravel()
    # Items are runs of frames in the gradient's own order, so each thread touches its own pages.
    frames = max(1, min(max(gradient.size // 8, 2**19), 2**22) // classes)
    work = functools.partial(_spread[dtype], *arrays, classes, time_major, frames)
    threads.run(work, -(-size * steps // frames), gradient.size // 4)
    return as_tensor(gradient, dtype).transpose(0, 1) if time_major else as_tensor(gradient, dtype)


@Launcher
@kernel
def _spread(
    values: Array,  # [B, T, W]
    columns: Array,  # [B, W]
    upstream: Array,  # [B]
    gradient: Array,  # [B * T * C] zeros
    classes: int,
    time_major: bool,
    frames: int,  # in one item of work
    counter: Array,
) -> None:
    size, steps, width = values.shape
    while True:
        item = take_ticket(counter)
        if item >= -(-size * steps // frames):
            return
        begin = item * frames
        for frame in range(begin, min(begin + frames, size * steps)):
            sequence, step = (frame % size, frame // size) if time_major else divmod(frame, steps)
            scale, posteriors = upstream[sequence], values[sequence, step]
            out = gradient[frame * classes : (frame + 1) * classes]
            if scale == 0:
                continue
            if width == classes:
                for column in range(width):
                    out[column] = scale * posteriors[column]
            else:
                for place, column in enumerate(columns[sequence]):
                    if column < 0:
                        break
                    out[column] = scale * posteriors[place]

"""From the posteriors of the columns in use to a gradient for all columns."""

import numpy as np
import torch

from lattice.kernels.cpu import threads
from lattice.kernels.cpu.arrays import Array, flat, packed, zeros
from lattice.kernels.cpu.jit import kernel
from lattice.kernels.cpu.simd.memory import take_ticket
from lattice.kernels.interface import GradientShape


def spread(
    values: torch.Tensor, columns: torch.Tensor, upstream: torch.Tensor, shape: GradientShape
) -> torch.Tensor:
    """See `Backend.spread`."""
    (size, steps, classes), dtype, time_major = shape
    if time_major:
        gradient = zeros((steps, size, classes), dtype).transpose(0, 1)
    else:
        gradient = zeros(shape.sizes, dtype)
    scales = packed(upstream).astype(np.float64 if dtype == torch.float64 else np.float32)
    arrays = packed(values), packed(columns), scales, flat(gradient)
    # Items are runs of frames in the gradient's own order, so each thread touches its own pages.
    frames = max(1, min(max(gradient.numel() // 8, 2**19), 2**22) // max(classes, 1))
    threads.run(
        lambda counter: _spread(*arrays, classes, time_major, frames, counter),
        -(-size * steps // frames),
        gradient.numel() // 4,
    )
    return gradient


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

"""Reading a recording of any rate and any number of channels."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import scipy.signal
import soundfile

from lattice import InputError

Samples = npt.NDArray[np.float32]
_BLOCK = 1 << 18


class Recording(NamedTuple):
    samples: Samples
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def at_rate(self, rate: int) -> Samples:
        if rate == self.rate:
            return self.samples
        samples: Samples = scipy.signal.resample_poly(self.samples, rate, self.rate)
        return samples


def read_recording(path: Path, channel: int | None = None) -> Recording:
    """Return the mean of a file's channels, or one of them, counting from 1."""
    mono = bytearray()  # Filled in blocks, so that an hour's channels are never held at once.
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as sound:
            if channel is not None and not 1 <= channel <= sound.channels:
                raise InputError(
                    f"--channel is {channel}, but {path} has channels 1 to {sound.channels}"
                )
            while len(block := sound.read(_BLOCK, dtype="float32", always_2d=True)):
                if not np.isfinite(block).all():
                    raise InputError(f"{path}: holds NaN or infinite samples")
                mono += (block.mean(1) if channel is None else block[:, channel - 1]).tobytes()
            rate = sound.samplerate
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"{path}: not readable as WAV, FLAC, Ogg or MP3 audio: {error.error_string}"
        ) from None
    samples = np.frombuffer(mono, np.float32)
    if not samples.any():
        raise InputError(f"{path}: holds no sound")
    return Recording(samples, rate)

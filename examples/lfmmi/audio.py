"""Reading audio, and log-mel features."""

import functools
import io
from pathlib import Path

import numpy as np
import numpy.typing as npt
import scipy.signal
import soundfile
import torch

from lattice import InputError

RATE = 8000
WINDOW, HOP, FFT = 200, 80, 256  # 25 ms, every 10 ms
MELS = 40

Samples = npt.NDArray[np.float32]


def read_audio(path: str | Path, channel: int | None = None) -> Samples:
    """Return a file's samples at `RATE`: one channel, counting from 0, or the mean of all."""
    try:
        content = io.BytesIO(Path(path).read_bytes())
        channels, rate = soundfile.read(content, dtype="float32", always_2d=True)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path}: not readable as audio: {error.error_string}") from None
    if len(channels) == 0:
        raise InputError(f"{path}: holds no samples")
    if not (abs(channels) < 1e12).all():  # Their energies must fit float32.
        raise InputError(f"{path}: holds NaN, infinite or huge samples")
    if not 1000 <= rate <= 768_000:
        raise InputError(f"{path}: has a sample rate of {rate} Hz, so its header is damaged")
    if channel is not None:
        if channel >= channels.shape[1]:
            raise InputError(f"{path}: has no channel {channel}, only 0 to {channels.shape[1] - 1}")
        channels = channels[:, [channel]]
    samples: Samples = channels.mean(1)
    samples -= samples.mean()  # An offset would click where recordings are joined.
    return samples if rate == RATE else scipy.signal.resample_poly(samples, RATE, rate)


def log_mel(samples: Samples) -> torch.Tensor:
    """Return [1 + len(samples) // HOP, MELS] features, about -2 to 2 whatever the volume."""
    waveform, window = torch.from_numpy(samples), torch.hann_window(WINDOW)
    spectrum = torch.stft(
        waveform, FFT, HOP, WINDOW, window, pad_mode="constant", return_complex=True
    ).T
    energy = (spectrum.real.square() + spectrum.imag.square()) @ _mel_filters()
    # The floor, 70 dB under the peak, makes digital silence look like a quiet room.
    return (energy / energy.max().clamp(min=1e-20) + 1e-7).log() / 4 + 2


@functools.cache
def _mel_filters() -> torch.Tensor:
    """Return [FFT // 2 + 1, MELS] triangles, evenly spaced in mels."""
    mels = torch.log1p(torch.linspace(0, RATE / 2, FFT // 2 + 1) / 700)
    centres = torch.linspace(float(mels[1]), float(mels[-1]), MELS + 2)
    return (1 - (mels[:, None] - centres[1:-1]).abs() / (centres[1] - centres[0])).clamp(min=0)

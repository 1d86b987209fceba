"""A toy formant synthesiser for the phones of the ten digits."""

import numpy as np
import scipy.ndimage
import torch
from audio import FFT, HOP, RATE, Samples

# Three resonances in Hz, the strength of the voice and of the hiss, and the length in frames.
SOUNDS = {
    "AH": (640, 1200, 2400, 1.0, 0.0, 10),
    "AO": (570, 850, 2400, 1.0, 0.0, 14),
    "AY": (750, 1550, 2500, 1.0, 0.0, 18),
    "EH": (550, 1800, 2500, 1.0, 0.0, 10),
    "EY": (450, 2050, 2650, 1.0, 0.0, 17),
    "IH": (400, 1950, 2550, 1.0, 0.0, 9),
    "IY": (280, 2300, 3000, 1.0, 0.0, 16),
    "OW": (470, 950, 2350, 1.0, 0.0, 15),
    "UW": (310, 900, 2250, 1.0, 0.0, 18),
    "R": (380, 1150, 1550, 0.6, 0.0, 8),
    "W": (300, 650, 2200, 0.5, 0.0, 8),
    "N": (250, 1450, 2700, 0.3, 0.0, 9),
    "V": (250, 1100, 3100, 0.15, 0.05, 7),
    "Z": (250, 3200, 3700, 0.15, 0.2, 9),
    "F": (1100, 2100, 3200, 0.0, 0.06, 9),
    "TH": (1500, 2700, 3500, 0.0, 0.06, 9),
    "S": (3000, 3400, 3800, 0.0, 0.25, 11),
    "K": (1600, 1950, 2500, 0.0, 0.2, 6),
    "T": (2000, 2900, 3500, 0.0, 0.3, 6),
}


def speak(phones: list[str], size: float, random: np.random.Generator) -> Samples:
    """Return the phones, never twice alike, in a voice whose throat has that relative `size`."""
    sounds = np.array([SOUNDS[phone] for phone in phones])
    sounds *= random.normal(1, [0.05, 0.05, 0.05, 0.2, 0.2, 0.15], sounds.shape)
    track = np.repeat(sounds[:, :5], sounds[:, 5].clip(4).astype(int), axis=0)
    track = scipy.ndimage.uniform_filter1d(track, 4, axis=0)  # [frames, 5], gliding between phones

    length = (len(track) - 1) * HOP
    pitch = np.linspace(1.1, 0.9, length) * random.uniform(120, 160) / size**2
    pulses = np.diff(np.floor(np.cumsum(pitch / RATE)), prepend=0)
    sources = torch.from_numpy(np.stack([pulses, random.normal(0, 0.15, length)]))
    window = torch.hann_window(FFT, dtype=torch.float64)
    voice, hiss = torch.stft(sources, FFT, HOP, window=window, return_complex=True).numpy()

    hertz = np.linspace(0, RATE / 2, FFT // 2 + 1)[:, None, None]
    throat = (1 / (1 + ((hertz - track[:, :3] / size) / 90) ** 2)) @ [1.0, 0.6, 0.3]
    spectrum = torch.from_numpy(throat * (voice * track[:, 3] + hiss * track[:, 4]))
    samples: Samples = torch.istft(spectrum, FFT, HOP, window=window).float().numpy()
    return samples + random.normal(0, 5e-4, length).astype(np.float32)

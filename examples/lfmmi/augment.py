"""Random changes to training speech, so that a small corpus goes further."""

import numpy as np
import torch
from audio import MELS, Samples, log_mel

SPEED, TONE = 0.1, 0.2  # how far each strays
NOISY = 0.5  # of the utterances
HIDDEN_BANDS, HIDDEN_FRAMES = 8, 6  # A mask is narrower than this.


def augmented_features(samples: Samples, random: np.random.Generator) -> torch.Tensor:
    """Return `log_mel` at another speed and tone, perhaps in noise, and with a few parts hidden."""
    times = np.arange(0, len(samples), random.uniform(1 - SPEED, 1 + SPEED))
    samples = np.interp(times, np.arange(len(samples)), samples).astype(np.float32)
    if random.random() < NOISY:
        level = samples.std() * 10 ** -random.uniform(0.75, 2.5)  # 15 to 50 dB under the speech
        samples += level * random.standard_normal(len(samples), np.float32)
    tilt, gain = random.normal(0, TONE, 2).tolist()
    features = log_mel(samples) + torch.linspace(gain - tilt, gain + tilt, MELS)
    for _ in range(2):
        band = random.integers(MELS)
        features[:, band : band + random.integers(HIDDEN_BANDS)] = 0
    for frame in random.integers(len(features), size=len(features) // 40):
        features[frame : frame + random.integers(HIDDEN_FRAMES)] = 0
    return features

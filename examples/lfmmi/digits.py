"""Strings of 1 to 7 digits, joined from one speaker's single digits: recorded, or synthesised."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.ndimage
import torch
from audio import FFT, HOP, RATE, Samples, read_audio
from corpus import Corpus, Utterance

from lattice import InputError

PRONUNCIATIONS = {
    "zero": "Z IH R OW",
    "one": "W AH N",
    "two": "T UW",
    "three": "TH R IY",
    "four": "F AO R",
    "five": "F AY V",
    "six": "S IH K S",
    "seven": "S EH V AH N",
    "eight": "EY T",
    "nine": "N AY N",
}
WORDS = list(PRONUNCIATIONS)
HELD_OUT = 5  # takes
TEST_ROUNDS = 5  # Each held-out recording is tested in this many strings.


class Recording(NamedTuple):
    speaker: str
    word: str
    take: int
    samples: Samples


def read_fsdd(folder: Path, *, validation: bool = False, vary: bool = False) -> Corpus:
    """Return the Free Spoken Digit Dataset, with takes 0 to 4 as the test.

    With `validation`, for tuning, those takes are not even read, and takes 5 to 9 are the test.
    With `vary`, each epoch changes the training recordings' volume, and clips some of their ends.
    """
    first = HELD_OUT if validation else 0
    folder = folder / "recordings" if (folder / "recordings").is_dir() else folder
    recordings, skipped = [], []
    for path in sorted(folder.glob("*.[wW][aA][vV]")):
        name = re.fullmatch(r"([0-9])_(.+)_([0-9]+)", path.stem)
        try:
            if not name:
                raise InputError(f"{path}: not named DIGIT_SPEAKER_TAKE.wav")
            if int(name[3]) >= first:
                word = WORDS[int(name[1])]
                recordings.append(Recording(name[2], word, int(name[3]), read_audio(path)))
        except InputError as error:
            skipped.append(str(error))
    held_out = f"takes {first} to {first + HELD_OUT - 1}"
    tested = sum(recording.take < first + HELD_OUT for recording in recordings)
    if not 0 < tested < len(recordings):
        raise InputError(
            f"{folder}: expected readable files named DIGIT_SPEAKER_TAKE.wav, both of {held_out} "
            f"(found {tested}) and of later takes (found {len(recordings) - tested})"
            + "".join(f"\n  {cause}" for cause in skipped[:5])
        )
    description = f"spoken digits, tested on {held_out}"
    return _corpus(description, recordings, first + HELD_OUT, skipped, vary)


def _corpus(
    description: str, recordings: list[Recording], cut: int, skipped: list[str], vary: bool = False
) -> Corpus:
    """Test on the takes before `cut`, and train on the others."""
    fixed = np.random.default_rng(0)
    held_out = [recording for recording in recordings if recording.take < cut]
    test = _join(_strings(held_out * TEST_ROUNDS, fixed), "test", fixed)
    strings = _strings([recording for recording in recordings if recording.take >= cut], fixed)

    def train(random: np.random.Generator) -> list[Utterance]:
        said = [[_varied(one, random) if vary else one for one in string] for string in strings]
        return _join(said, "train", random)

    return Corpus(description, train, test, skipped)


def _varied(recording: Recording, random: np.random.Generator) -> Recording:
    """Some of FSDD's recordings have lost their first or last sound. Make more like them."""
    size = len(recording.samples)
    is_cut = (random.random(2) < 0.3) & (size > 0.2 * RATE)
    head, tail = (is_cut * random.uniform(0, 0.3 * size, 2)).astype(int)
    gain = np.float32(2 ** random.uniform(-1, 1))
    return recording._replace(samples=gain * recording.samples[head : size - tail])


def _strings(recordings: list[Recording], random: np.random.Generator) -> list[list[Recording]]:
    """Deal all the recordings into strings of one speaker."""
    strings = []
    for speaker in sorted({recording.speaker for recording in recordings}):
        own = [recording for recording in recordings if recording.speaker == speaker]
        random.shuffle(own)
        while own:
            size = random.integers(1, 8)
            strings.append(own[:size])
            del own[:size]
    return strings


def _join(
    strings: list[list[Recording]], prefix: str, random: np.random.Generator
) -> list[Utterance]:
    """Say the strings with their takes dealt anew, and with pauses of up to 0.2 s or none."""
    takes = defaultdict(list)
    for string in strings:
        for recording in string:
            takes[recording.speaker, recording.word].append(recording.samples)
    for pile in takes.values():
        random.shuffle(pile)

    def pause() -> Samples:
        return np.zeros(max(0, int(RATE * random.uniform(-0.1, 0.2))), np.float32)

    utterances = []
    for number, string in enumerate(strings):
        speaker, words = string[0].speaker, tuple(recording.word for recording in string)
        parts = [part for word in words for part in (pause(), takes[speaker, word].pop())]
        name = f"{prefix}-{speaker}-{number:04}"
        utterances.append(Utterance(name, np.concatenate([*parts, pause()]), words))
    return utterances


# A toy formant synthesiser, for a run without data.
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


def synthetic_digits(speakers: int = 4, takes: int = 20) -> Corpus:
    """Return a corpus in made-up voices. It needs no files."""
    random = np.random.default_rng(0)
    recordings = [
        Recording(f"voice{speaker}", word, take, speak(phones.split(), size, random))
        for speaker, size in enumerate(np.linspace(0.85, 1.15, speakers))
        for word, phones in PRONUNCIATIONS.items()
        for take in range(takes)
    ]
    return _corpus("synthetic digits, not real speech", recordings, HELD_OUT, [])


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

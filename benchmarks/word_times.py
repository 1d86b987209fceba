"""How many words `lattice align` puts inside the right recording.

Run it as `python -m benchmarks.word_times FSDD`, with the folder of the Free Spoken Digit Dataset.
It joins recordings with silences, runs the example as a user would, and fails under 95%.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.signal
import soundfile

from benchmarks.measure import header, row

COMMAND = sys.executable, "-m", "lattice", "align"
NAMES = "Zero", "One", "Two", "Three", "Four", "Five", "Six", "Seven", "Eight", "Nine"
RATE, TARGET = 8000, 0.95


class Case(NamedTuple):
    name: str
    pauses: tuple[float, float]
    is_by_speaker: bool = False
    noise: float = 0.0
    rate: int = RATE
    in_numerals: bool = False


CASES = (
    Case("Speakers mixed, pauses of 0.2 to 0.8 s", (0.2, 0.8)),
    Case("Speakers in turn, pauses of 0.1 to 0.3 s", (0.1, 0.3), is_by_speaker=True),
    Case("Speakers mixed, pauses of 0.5 to 2 s", (0.5, 2.0)),
    Case("As the first, with hiss, at 44.1 kHz, in numerals", (0.2, 0.8), False, 1e-3, 44100, True),
)


def join(
    paths: Sequence[Path], case: Case, rng: np.random.Generator, folder: Path
) -> list[tuple[float, float]]:
    """Write digits.wav and digits.txt, and return when each recording begins and ends."""
    parts, spans, now = [], [], 0
    for path in paths:
        samples, rate = soundfile.read(path)
        assert rate == RATE, path
        pause = np.zeros(int(rng.uniform(*case.pauses) * RATE))
        parts += [pause, samples]
        now += len(pause) + len(samples)
        spans.append(((now - len(samples)) / RATE, now / RATE))
    joined = np.concatenate([*parts, np.zeros(RATE // 4)])
    joined += case.noise * rng.standard_normal(len(joined))
    joined = scipy.signal.resample_poly(joined, case.rate, RATE)
    soundfile.write(folder / "digits.wav", joined, case.rate, subtype="FLOAT")
    words = (path.name[0] if case.in_numerals else NAMES[int(path.name[0])] for path in paths)
    (folder / "digits.txt").write_text(", ".join(words) + ".\n")
    return spans


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fsdd", type=Path)
    parser.add_argument("--words", type=int, default=200, help="in each case")
    parser.add_argument("--seed", type=int, default=0)
    options, for_command = parser.parse_known_args()
    recordings = sorted(options.fsdd.glob("[0-9]_*.wav"))
    if len(recordings) < options.words:
        sys.exit(f"{options.fsdd} has {len(recordings)} recordings, but needs {options.words}")
    rng, shares = np.random.default_rng(options.seed), []
    print(header("Case", "Audio, s", "Midpoints inside"))
    for case in CASES:
        paths = [recordings[at] for at in rng.permutation(len(recordings))[: options.words]]
        if case.is_by_speaker:
            paths.sort(key=lambda path: path.name.split("_")[1])
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            spans = join(paths, case, rng, folder)
            files = folder / "digits.wav", folder / "digits.txt"
            command = [*COMMAND, *map(str, files), "--format=json", *for_command]
            found = json.loads(subprocess.check_output(command))
        pairs = zip(found["words"], spans, strict=True)
        inside = sum(
            low <= (word["start"] + word["end"]) / 2 <= high for word, (low, high) in pairs
        )
        shares.append(inside / len(spans))
        counted = f"{inside} of {len(spans)} ({shares[-1]:.1%})"
        print(row(case.name, f"{found['duration']:.0f}", counted), flush=True)
    if min(shares) < TARGET:
        sys.exit(f"Under {TARGET:.0%} of the midpoints are inside their recording")


if __name__ == "__main__":
    main()

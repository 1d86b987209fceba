"""How well `lattice align` copes with flawed transcripts, from the audio on.

Run it as `python -m benchmarks.flawed_audio`, with LATTICE_TEST_DATA set. It joins LibriSpeech
clips, runs the command as a user would, and fails if a target of `benchmarks.segments` is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

from benchmarks.measure import header, row
from benchmarks.segments import NEAR, Errors, is_good, read_corpus

COMMAND = sys.executable, "-m", "lattice", "align"
RATE, FRAME = 16_000, 0.02


class Line(NamedTuple):
    text: str
    starts: list[float] | None  # of its words in seconds, or None if it is not spoken


def join(data: Path, rng: np.random.Generator, path: Path) -> list[Line]:
    """Write the clips that have audio in a random order, and return their lines."""
    folder, corpus = data / "librispeech", read_corpus(data)
    rows = [json.loads(each) for each in (folder / "transcripts.jsonl").read_text().splitlines()]
    parts, lines = list[Any](), []
    for at in rng.permutation(len(rows)):
        if (audio := folder / f"audio/{rows[at]['id']}.flac").exists():
            now, spans = sum(map(len, parts)) / RATE, corpus.clips[at].spans
            firsts = [0, *(i + 1 for i, span in enumerate(spans) if span.token == corpus.space)]
            lines.append(Line(rows[at]["text"], [now + FRAME * spans[i].start for i in firsts]))
            parts.append(soundfile.read(audio)[0])
    soundfile.write(path, np.concatenate(parts), RATE)
    return lines


def spoil(lines: list[Line], others: list[str], rng: np.random.Generator) -> list[Line]:
    """Leave out the first line, the last and one more, and put in three that are not spoken."""
    lines = lines[1:-1]
    del lines[rng.integers(len(lines))]
    for other in rng.choice(others, 3):
        lines.insert(rng.integers(len(lines) + 1), Line(str(other), None))
    return lines


def count_errors(lines: Sequence[Line], found: dict[str, Any]) -> Errors:
    """Each line is one segment. Here a token is a word."""
    skipped, words = {each["line"] - 1 for each in found["skipped"]}, iter(found["words"])
    spoken = {at for at, line in enumerate(lines) if line.starts is not None}
    near = 0
    for at, (text, starts) in enumerate(lines):
        own = [] if at in skipped else [next(words)["start"] for _ in text.split()]
        if own and starts:
            near += int((np.abs(np.subtract(own, starts)) <= NEAR * FRAME + 1e-6).sum())
    tokens = sum(len(line.starts or ()) for line in lines)
    return Errors(
        spoken=len(spoken),
        skipped=len(spoken & skipped),
        unspoken=len(lines) - len(spoken),
        kept=len(lines) - len(spoken | skipped),
        tokens=tokens,
        misplaced=tokens - near,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    options, for_command = parser.parse_known_args()
    if not os.environ.get("LATTICE_TEST_DATA"):
        sys.exit("LATTICE_TEST_DATA is not set")
    data, rng = Path(os.environ["LATTICE_TEST_DATA"]), np.random.default_rng(options.seed)
    others, results = (data / "language/sentences.txt").read_text().splitlines(), []
    print(header("Transcript", "Spoken, but skipped", "Unspoken, but kept", "Words misplaced"))
    with tempfile.TemporaryDirectory() as folder:
        audio, text = Path(folder, "joined.wav"), Path(folder, "joined.txt")
        faultless = join(data, rng, audio)
        for name, lines in ("Faultless", faultless), ("Flawed", spoil(faultless, others, rng)):
            text.write_text("".join(f"{line.text}\n" for line in lines))
            command = [*COMMAND, str(audio), str(text), "--format=json"]
            found = json.loads(subprocess.check_output([*command, *for_command]))
            results.append(errors := count_errors(lines, found))
            cells = (
                f"{errors.skipped} of {errors.spoken}",
                f"{errors.kept} of {errors.unspoken}",
                f"{errors.misplaced} of {errors.tokens}",
            )
            print(row(name, *cells), flush=True)
    if not all(map(is_good, results)):
        sys.exit("Missed a target")


if __name__ == "__main__":
    main()

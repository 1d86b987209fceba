"""`lattice transcribe` on an hour of joined LibriSpeech clips, beside the same clips one by one.

Run it as `python -m benchmarks.long_audio`, with LATTICE_TEST_DATA set. Other options, such as
`--model`, go to the command. It fails if joining costs over a tenth more errors.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from benchmarks.measure import header, megabytes, row
from lattice.commands.scoring.edits import align_words

RATE = 16_000
SHORT = {"MR": "MISTER", "MRS": "MISSUS"}


def transcribed(audio: Path, output: Path, options: list[str]) -> tuple[Any, float, float]:
    """Return the command's JSON, its seconds of CPU and its most bytes of memory."""
    command = [sys.executable, "-m", "lattice", "transcribe", str(audio), "-o", str(output)]
    with subprocess.Popen([*command, *options]) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The command failed")
    return json.loads(output.read_bytes()), usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss


def errors(reference: str, text: str) -> Counter[str]:
    """Count as LibriSpeech writes: in capitals, without punctuation and with titles in full."""
    words = [SHORT.get(each, each) for each in re.findall(r"\w+(?:'\w+)*", text.upper())]
    return Counter(edit.kind for edit in align_words(reference.split(), words) if edit.kind != " ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the files")
    options, for_command = parser.parse_known_args()
    if not os.environ.get("LATTICE_TEST_DATA"):
        sys.exit("LATTICE_TEST_DATA is not set")
    data = Path(os.environ["LATTICE_TEST_DATA"], "librispeech")
    rows = map(json.loads, (data / "transcripts.jsonl").read_text().splitlines())
    texts = {each["id"]: each["text"] for each in rows}
    clips = {path.stem: soundfile.read(path)[0] for path in sorted(data.glob("audio/*.flac"))}
    seconds = sum(map(len, clips.values())) / RATE
    rng, rounds = np.random.default_rng(options.seed), -int(-60 * options.minutes // seconds)
    order = [str(name) for _ in range(rounds) for name in rng.permutation(list(clips))]

    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        with soundfile.SoundFile(folder / "joined.wav", "w", RATE, 1) as file:
            for name in order:
                file.write(clips[name])
        (folder / "joined.txt").write_text("".join(f"{texts[name]}\n" for name in order))
        alone, *alone_cost = transcribed(data / "audio", folder / "clips.json", for_command)
        joined, *cost = transcribed(folder / "joined.wav", folder / "joined.json", for_command)
    by_name = {each["recording"]: errors(texts[each["recording"]], each["text"]) for each in alone}
    apart = sum((by_name[name] for name in order), Counter[str]())
    reference = " ".join(texts[name] for name in order)
    together = errors(reference, joined["text"])

    title = f"{rounds * seconds / 60:.0f} minutes, {len(reference.split()):,} words"
    print(header(title, "Substituted", "Deleted", "Inserted", "CPU s", "MB"))
    print(row("Clip by clip", *(apart[kind] for kind in "SDI"), "", megabytes(alone_cost[1])))
    print(row("Joined", *(together[kind] for kind in "SDI"), f"{cost[0]:.0f}", megabytes(cost[1])))
    if together.total() > 1.1 * apart.total():
        sys.exit("Missed a target")


if __name__ == "__main__":
    main()

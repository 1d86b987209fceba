"""Print a line for each audio file: its path, a tab and the words."""

import argparse
import io
import sys
from pathlib import Path

import checkpoint
from audio import read_audio
from model import Recogniser
from training import device

from lattice import InputError


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT_DIR", help="the --out of run.py")
    parser.add_argument("files", nargs="+", metavar="FILE.wav")
    options = parser.parse_args(arguments)
    try:
        state = checkpoint.load(options.out)
    except InputError as error:
        sys.exit(f"error: {error}")
    if (done := len(state["history"])) < (epochs := state["settings"]["epochs"]):
        print(f"warning: training has done only {done} of {epochs} epochs", file=sys.stderr)
    recogniser, status = Recogniser.from_state_dict(state, device()), 0
    for path in options.files:
        try:
            (words,) = recogniser.transcribe([read_audio(path)])
            print(path, " ".join(words), sep="\t", flush=True)
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a word's letters.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    sys.exit(main())

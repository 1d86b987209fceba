"""Find when each word of a transcript is spoken, with a Hugging Face CTC model."""

import argparse
import os
import sys
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path

from lattice import InputError

try:
    from aligner.formats import FORMATS, Alignment
    from aligner.labels import label_segments
    from aligner.model import DEFAULT_MODEL, WINDOW, Model
    from aligner.numerals import require_language
    from aligner.picture import PICTURE_TYPES, draw_words
    from aligner.sound import read_recording
    from aligner.transcript import read_transcript, split_segments
    from aligner.words import Timing, align_strictly, align_words
except ModuleNotFoundError as missing:
    if (missing.name or "").startswith("aligner"):
        sys.exit(f"{missing}: align.py needs its folder `aligner` beside it, so copy that too")
    sys.exit(f"{missing}: this example needs `pip install 'lattice-fb[align]'`")


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("audio", type=Path, help="a WAV, FLAC, Ogg or MP3 file, at any sample rate")
    add("transcript", help="a file of ordinary text, or - for standard input")
    add("-o", "--output", type=Path, action="append", default=[], metavar="FILE",
        help="a .ctm, .json or .TextGrid file; may be repeated (default: print)")  # fmt: skip
    add("--format", type=str.lower, choices=FORMATS, help="if no file's name says (default: ctm)")
    add("--verbatim", action="store_true", help="keep punctuation and numerals in CTM")
    add("--segments", choices=("sentences", "lines"), default="sentences",
        help="what may be skipped if it is not spoken (default: %(default)s)")  # fmt: skip
    add("--strict", action="store_true", help="skip nothing, and allow no speech without text")
    add("--picture", type=Path, metavar="FILE", help="a .png, .svg or .pdf file: up to a minute")
    add("--picture-from", type=float, default=0, metavar="SECONDS", help="where that begins")
    add("--model", default=DEFAULT_MODEL, help="a name or a folder (default: %(default)s)")
    add(
        "--language",
        default="en",
        help="of the transcript, for numbers and case (default: %(default)s)",
    )
    add("--encoding", help="of the transcript, such as gbk (default: Unicode)")
    add("--channel", type=int, help="counting from 1 (default: the mean of all)")
    add("--window", type=float, default=WINDOW, metavar="SECONDS",
        help="how much the model hears at once (default: %(default)s)")  # fmt: skip
    add("--device", default="cpu", help="on which the model runs (default: %(default)s)")
    return parser.parse_args(arguments)


def check_output(
    path: Path, types: Collection[str], default: str | None, inputs: Sequence[str | Path]
) -> str:
    """Return the type of a file to write. A mistake in its name must not cost a whole run."""
    suffix = path.suffix.lower().removeprefix(".")
    kind = suffix if suffix in types else default
    if kind is None:
        raise InputError(f"{path}: the name must end in .{' or .'.join(types)}")
    if path.exists() and any(os.path.exists(each) and path.samefile(each) for each in inputs):
        raise InputError(f"{path}: this is an input, and would be overwritten")
    is_allowed = os.access(path if path.exists() else path.parent, os.W_OK)
    if path.is_dir() or not path.parent.is_dir() or not is_allowed:
        raise InputError(f"{path}: must be a file in a folder that exists and can be written to")
    return kind


def note_flaws(timing: Timing) -> None:
    """Say where the transcript and the audio differ, in the order of time."""
    notes = [
        (time, f"line {line} is not heard near {time:.2f} s, and is skipped: {text[:60]}")
        for text, line, time in timing.skipped
    ]
    notes += [
        (a, f"the speech from {a:.2f} to {b:.2f} s has no text") for a, b in timing.untranscribed
    ]
    for _, note in sorted(notes, key=lambda each: each[0]):
        print(f"note: {note}", file=sys.stderr)
    if not timing.words:
        advice = "check the files and --model, or force an alignment with --strict"
        print(f"note: none of the transcript is heard: {advice}", file=sys.stderr)


def run(options: argparse.Namespace) -> None:
    inputs = options.audio, options.transcript
    outputs = {path: check_output(path, FORMATS, options.format, inputs) for path in options.output}
    if options.picture:
        check_output(options.picture, PICTURE_TYPES, None, inputs)
    if not 1 <= options.window < 1e6:
        raise InputError(f"--window is {options.window}, but must be 1 second or more")
    require_language(options.language)
    recording = read_recording(options.audio, options.channel)
    text = read_transcript(options.transcript, options.encoding)
    if not 0 <= options.picture_from < recording.seconds:
        raise InputError(
            f"--picture-from is {options.picture_from}, but the audio has {recording.seconds:.2f} s"
        )

    model = Model(options.model, options.device)
    written = split_segments(text, by_lines=options.segments == "lines")
    segments = label_segments(model, written, options.language)
    align = align_strictly if options.strict else align_words
    timing = align(model, recording, segments, options.window)
    note_flaws(timing)

    name = os.fsencode(options.audio.stem).decode(errors="replace")
    alignment = Alignment(
        name, options.channel or 1, recording.seconds, timing, options.language, options.verbatim
    )
    for path, kind in outputs.items():
        path.write_bytes(FORMATS[kind](alignment).encode())
    if not outputs:
        sys.stdout.buffer.write(FORMATS[options.format or "ctm"](alignment).encode())
    if options.picture:
        draw_words(recording, timing, options.picture, options.picture_from)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_arguments(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"note: {message}", file=sys.stderr)
            run(options)
    except InputError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else str(error))
    except ModuleNotFoundError as error:
        sys.exit(f"{error}: this example needs `pip install 'lattice-fb[align]'`")


if __name__ == "__main__":
    main()

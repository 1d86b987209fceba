"""Find when each word of a transcript is spoken, with a Hugging Face CTC model."""

import argparse
from pathlib import Path

from lattice.commands import note, show, try_to_save
from lattice.commands.speech.options import SUFFIXES, add_options, check_options, type_of
from lattice.commands.speech.timing import Timing
from lattice.commands.speech.transcript import read_transcript, split_segments
from lattice.errors import InputError

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("audio", type=Path, help="an audio or video file, at any sample rate")
    add("transcript", help="a file of ordinary text, or - for standard input")
    add("-o", "--output", type=Path, action="append", default=[], metavar="FILE",
        help=f"a {', '.join(SUFFIXES.values())} file; repeatable (default: print)")  # fmt: skip
    add("--segments", choices=("sentences", "lines"), default="sentences",
        help="what may be skipped if it is not spoken (default: %(default)s)")  # fmt: skip
    add("--strict", action="store_true", help="skip nothing, and allow no speech without text")
    add("--picture", type=Path, metavar="FILE", help="a .png, .svg or .pdf file: up to a minute")
    add("--picture-from", type=float, default=0, metavar="SECONDS", help="where that begins")
    add_options(parser, DEFAULT_MODEL, "ctm")


def run(options: argparse.Namespace) -> int:
    from lattice.commands.aligner.labels import label_segments
    from lattice.commands.aligner.words import align_strictly, align_words
    from lattice.commands.speech.formats import FORMATS, Result
    from lattice.commands.speech.model import Model
    from lattice.commands.speech.sound import Recording

    inputs = options.audio, options.transcript
    outputs = {path: type_of(path, SUFFIXES, options.format, inputs) for path in options.output}
    if options.picture:
        from lattice.commands.aligner.picture import PICTURE_TYPES, draw_words

        picture_type = type_of(options.picture, PICTURE_TYPES, None, inputs)
    check_options(options)
    recording = Recording(options.audio, options.channel)
    if recording.is_silent:
        raise InputError(f"{options.audio}: holds no sound")
    text = read_transcript(options.transcript, options.encoding)
    if not 0 <= options.picture_from < recording.seconds:
        raise InputError(
            f"--picture-from is {options.picture_from}, but the audio has {recording.seconds:.2f} s"
        )

    model = Model(options.model, options.device)
    if model.is_transducer:
        raise InputError(
            f"--model is {options.model}, a transducer, but aligning needs a CTC model"
        )
    written = split_segments(text, by_lines=options.segments == "lines")
    segments = label_segments(model, written, options.language)
    align = align_strictly if options.strict else align_words
    timing = align(model, recording, segments, options.window)
    _note_flaws(timing)

    result = Result.of(options.audio.stem, recording, timing, options)
    saved = [try_to_save(FORMATS[kind](result).encode(), path) for path, kind in outputs.items()]
    if not outputs:
        show(FORMATS[options.format or "ctm"](result))
    if options.picture:
        picture = draw_words(recording, timing, picture_type, options.picture_from)
        saved.append(try_to_save(picture, options.picture))
    return int(not all(saved))


def _note_flaws(timing: Timing) -> None:
    """Say where the transcript and the audio differ, in the order of time."""
    notes = [
        (time, f"line {line} is not heard near {time:.2f} s, and is skipped: {text[:60]}")
        for text, line, time in timing.skipped
    ]
    notes += [
        (a, f"the speech from {a:.2f} to {b:.2f} s has no text") for a, b in timing.untranscribed
    ]
    for _, text in sorted(notes, key=lambda each: each[0]):
        note(text)
    if not timing.words:
        advice = "check the files and --model, or force an alignment with --strict"
        note(f"none of the transcript is heard: {advice}")

"""Transcribe audio files with a Hugging Face model, a language model and hotwords."""

import argparse
from pathlib import Path

from lattice.commands import report, show, try_to_save
from lattice.commands.speech.options import SUFFIXES, add_options, check_options
from lattice.commands.transcriber.files import find_recordings, plan_outputs
from lattice.decode import LanguageModel, read_hotwords
from lattice.errors import InputError

DEFAULT_MODEL = "nvidia/parakeet-tdt-0.6b-v3"
_TUNING = "lm_weight", "word_score", "hotword_weight", "beam"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("audio", type=Path, nargs="+", help="audio or video files, or folders of them")
    add("-o", "--output", action="append", default=[], metavar="FILE",
        help=f"a {', '.join(SUFFIXES.values())} file, or a folder/ for a file for each recording; "
        "repeatable (default: print)")  # fmt: skip
    add("--overwrite", action="store_true", help="replace the files that such a folder has")
    add("--lm", type=Path, metavar="FILE", help="an ARPA language model, perhaps gzipped")
    add("--hotwords", nargs="+", action="extend", default=[], metavar="TEXT",
        help="words or quoted phrases to favour")  # fmt: skip
    add("--hotwords-file", type=Path, metavar="FILE", help="more of them, one on each line")
    add_options(parser, DEFAULT_MODEL, "txt")
    for name in _TUNING:
        add(f"--{name.replace('_', '-')}", type=float, metavar="NUMBER", help="as in the decoders")


def run(options: argparse.Namespace) -> int:
    """Name the files that cannot be read or written, do the others, and then return 1."""
    from lattice.commands.speech.formats import FORMATS, Result, as_joined, require_ctm_names
    from lattice.commands.speech.model import Model
    from lattice.commands.speech.sound import Recording
    from lattice.commands.transcriber.search import make_search
    from lattice.commands.transcriber.windows import transcribe

    check_options(options)
    files, kind = find_recordings(options.audio), options.format or "txt"
    inputs = [*files.values(), options.lm, options.hotwords_file]
    joint, own = plan_outputs(options.output, options.format, [*files], inputs, options.overwrite)
    if "ctm" in (joint.values() if options.output else [kind]):
        require_ctm_names(files, options.verbatim)
    hotwords = options.hotwords
    if options.hotwords_file:
        hotwords = [*hotwords, *read_hotwords(options.hotwords_file, encoding=options.encoding)]
    lm = LanguageModel(options.lm, encoding=options.encoding) if options.lm else None
    tuning = {name: value for name in _TUNING if (value := getattr(options, name)) is not None}

    # The shape of the output follows from the command, and not from what a folder happens to hold.
    is_one = len(options.audio) == 1 and not options.audio[0].is_dir()

    def text_of(results: list[Result], kind: str) -> str:
        return FORMATS[kind](results[0]) if is_one else as_joined(results, kind)

    model, results, saved = None, [], list[bool]()
    for number, (name, path) in enumerate(files.items(), start=1):
        try:
            recording = Recording(path, options.channel)
        except (InputError, OSError) as error:
            report(error)
            continue
        if model is None:  # Only now, so that a mistyped name costs no download.
            model = Model(options.model, options.device)
            search = make_search(model, lm, hotwords, tuning)
        title = path.name + f" ({number}/{len(files)})" * (not is_one)
        timing = transcribe(recording, model, search, options.window, title)
        results.append(result := Result.of(name, recording, timing, options))
        saved += [try_to_save(FORMATS[kind](result).encode(), output) for output in own[name]]
        if not options.output and kind != "json":
            show(text_of([result], kind))
    if results:
        for output, own_kind in joint.items():
            saved.append(try_to_save(text_of(results, own_kind).encode(), output))
        if not options.output and kind == "json":
            show(text_of(results, kind))
    return int(len(results) < len(files) or not all(saved))

"""Transcribe audio files with a Hugging Face CTC model, a language model and hotwords."""

import argparse
import dataclasses
import json
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from lattice import InputError
from lattice.decode import Decoder, LanguageModel, ctc_decoder
from lattice.graphs import read_text

try:
    from aligner.model import DEFAULT_MODEL, Model
    from aligner.sound import read_recording
except ModuleNotFoundError as missing:
    if missing.name == "aligner":
        sys.exit("error: this example needs the folder `aligner` beside it")
    sys.exit(f"{missing}: this example needs `pip install '.[align]'` in lattice's folder")

TUNING = "lm_weight", "word_score", "hotword_weight", "beam"


@dataclasses.dataclass
class Word:
    """`start` and `end` are seconds."""

    word: str
    start: float
    end: float
    confidence: float


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("audio", type=Path, nargs="+", help="WAV, FLAC, Ogg or MP3 files, at any sample rate")
    add("--lm", type=Path, metavar="FILE", help="an ARPA language model, perhaps gzipped")
    add("--hotwords", nargs="+", action="extend", default=[], metavar="TEXT",
        help="words or quoted phrases to favour")  # fmt: skip
    add("--hotwords-file", type=Path, metavar="FILE", help="more of them, one on each line")
    add("--json", action="store_true", help="print each word's seconds and confidence too")
    add("--model", default=DEFAULT_MODEL, help="a name or a folder (default: %(default)s)")
    add("--encoding", help="of the text files, such as gbk (default: Unicode)")
    add("--device", default="cpu", help="on which the model runs (default: %(default)s)")
    for name in TUNING:
        add(f"--{name.replace('_', '-')}", type=float, metavar="NUMBER", help="as in ctc_decoder")
    return parser.parse_args(arguments)


def in_the_models_case(text: str, model: Model) -> str:
    """Most models know only one letter case."""
    letters = "".join(token for token in model.tokens if token[:1] not in "<[")
    return text.upper() if letters.isupper() else text.lower() if letters.islower() else text


def transcribe(path: Path, model: Model, decoder: Decoder, hotwords: list[str]) -> list[Word]:
    """The scores are decoded as they come, so those of a long recording are never held at once."""
    stream, seconds = decoder.stream(hotwords), model.hop / model.rate
    for log_probs in model.listen(read_recording(path).at_rate(model.rate)):
        stream.feed(log_probs)
    return [
        Word(word, round(start * seconds, 3), round(end * seconds, 3), round(confidence, 3))
        for best in stream.finish()
        for word, (start, end), confidence in zip(
            best.words, best.spans, best.confidences, strict=True
        )
    ]


def run(options: argparse.Namespace) -> int:
    """Print a line for each file. Name those that cannot be read, go on, and return 1."""
    hotwords, status = options.hotwords, 0
    if options.hotwords_file:
        hotwords += read_text(options.hotwords_file, encoding=options.encoding).splitlines()
    lm = LanguageModel(options.lm, encoding=options.encoding) if options.lm else None
    model = Model(options.model, options.device)
    tuning = {name: value for name in TUNING if (value := getattr(options, name)) is not None}
    decoder = ctc_decoder(
        model.tokens, lm, blank=model.blank, word_delimiter=model.delimiter, **tuning
    )
    hotwords = [in_the_models_case(text, model) for text in hotwords]
    for path in options.audio:
        try:
            words = transcribe(path, model, decoder, hotwords)
        except (InputError, OSError) as error:
            print(describe(error), file=sys.stderr)
            status = 1
            continue
        name, text = os.fsencode(path).decode(errors="replace"), " ".join(w.word for w in words)
        record = {"audio": name, "text": text, "words": list(map(dataclasses.asdict, words))}
        line = json.dumps(record, ensure_ascii=False) if options.json else f"{name}\t{text}"
        sys.stdout.buffer.write(f"{line}\n".encode())
        sys.stdout.flush()
    return status


def describe(error: InputError | OSError) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"error: {error.filename}: {error.strerror}"
    return f"error: {error}"


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_arguments(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"note: {message}", file=sys.stderr)
            return run(options)
    except (InputError, OSError) as error:
        sys.exit(describe(error))
    except ModuleNotFoundError as error:
        sys.exit(f"{error}: this example needs `pip install '.[align]'` in lattice's folder")


if __name__ == "__main__":
    sys.exit(main())

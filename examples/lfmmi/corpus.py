"""A corpus, its word error rate, and Kaldi's folders: `wav.scp`, `text` and perhaps `segments`."""

import codecs
import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from audio import RATE, Samples, read_audio

from lattice import InputError


class Utterance(NamedTuple):
    name: str
    samples: Samples
    words: tuple[str, ...]


class Corpus(NamedTuple):
    """`train(random)` gives an epoch: always the same names and words, perhaps in new audio.

    `test` is the same in every run. `skipped` names whatever was left out, each with its cause.
    """

    description: str
    train: Callable[[np.random.Generator], list[Utterance]]
    test: list[Utterance]
    skipped: list[str]


def word_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    """Return the fewest substitutions, deletions and insertions that turn one into the other."""
    row = list(range(len(hypothesis) + 1))
    for done, wanted in enumerate(reference, 1):
        above, row = row, [done]
        for at, word in enumerate(hypothesis):
            row.append(min(above[at] + (word != wanted), above[at + 1] + 1, row[at] + 1))
    return row[-1]


def word_error_rate(
    references: Sequence[Sequence[str]], hypotheses: Sequence[Sequence[str]]
) -> float:
    """Return all the errors as a percentage of all the references' words."""
    errors = sum(word_errors(*pair) for pair in zip(references, hypotheses, strict=True))
    return 100 * errors / max(sum(map(len, references)), 1)


def read_kaldi(folder: Path, test_folder: Path | None = None) -> Corpus:
    """Return a folder's utterances. Without a folder to test on, every tenth is held out."""
    skipped: list[str] = []
    train = _read_folder(folder, skipped)
    if test_folder is not None:
        test, held_out = _read_folder(test_folder, skipped), "a second one"
    else:
        test, held_out = train[::10], "every tenth utterance"
        del train[::10]
    if not train or not any(utterance.words for utterance in test):
        raise InputError(
            f"{folder}: too little usable speech: {len(train)} utterances to train on, and "
            f"{sum(len(utterance.words) for utterance in test)} words to test on"
            + "".join(f"\n  {cause}" for cause in skipped[:5])
        )
    return Corpus(f"a Kaldi-style folder, tested on {held_out}", lambda _: train, test, skipped)


def _read_folder(folder: Path, skipped: list[str]) -> list[Utterance]:
    texts, files = _read_table(folder / "text"), _read_table(folder / "wav.scp")
    segments = _read_table(folder / "segments") if (folder / "segments").exists() else None
    table, listed = ("wav.scp", files) if segments is None else ("segments", segments)

    @functools.lru_cache(1)
    def recording(name: str) -> Samples:
        if name not in files:
            raise InputError(f"{name} has no line in {folder / 'wav.scp'}")
        entry = os.fsdecode(files[name].encode())  # the same bytes, whatever the locale
        if entry.endswith("|"):
            raise InputError(f"wav.scp gives a command, which is never run; name a file: {entry}")
        if not entry:
            raise InputError("wav.scp names no file")
        # Kaldi's paths start from the working directory, but a folder that was moved has its own.
        return read_audio(folder / entry if os.path.exists(folder / entry) else entry)

    def segment(line: str) -> Samples:
        fields = re.fullmatch(r"(\S+)\s+(\d*\.?\d+)\s+(\d*\.?\d+|-1(?:\.0*)?)", line)
        if not fields:
            raise InputError(f"segments has {line!r}, not a recording, a start and an end")
        whole, start, end = recording(fields[1]), float(fields[2]), float(fields[3])
        seconds = len(whole) / RATE
        end = seconds if end < 0 else end
        if not start < min(end, seconds) or end > seconds + 0.5:
            raise InputError(f"segments has {line!r}, which is no part of {seconds:.2f} s")
        return whole[round(start * RATE) : round(end * RATE)]

    utterances = []
    for name in sorted(texts.keys() | listed.keys()):
        try:
            if name not in texts or name not in listed:
                raise InputError(f"no line in {folder / (table if name in texts else 'text')}")
            samples = recording(name) if segments is None else segment(segments[name])
            utterances.append(Utterance(name, samples, tuple(texts[name].split())))
        except InputError as error:
            skipped.append(f"{name}: {error}")
    return utterances


def _read_table(path: Path) -> dict[str, str]:
    """Return the rest of each line by its first field."""
    try:
        content = path.read_bytes()
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path}: holds NUL bytes; expected UTF-8 text")
    table: dict[str, str] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line.strip():
            name, *rest = line.split(maxsplit=1)
            if name in table:
                raise InputError(f"{path}, line {number}: {name} is listed twice")
            table[name] = "".join(rest).strip()
    return table

"""A corpus, its word error rate, and Kaldi's folders: `wav.scp`, `text` and perhaps `segments`."""

import functools
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from audio import RATE, Samples, read_audio

from lattice import InputError
from lattice.decode import word_errors
from lattice.graphs import read_text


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


def word_error_rate(
    references: Sequence[Sequence[str]], hypotheses: Sequence[Sequence[str]]
) -> float:
    """Return all the errors as a percentage of all the references' words."""
    errors = sum(word_errors(*pair) for pair in zip(hypotheses, references, strict=True))
    return 100 * errors / max(sum(map(len, references)), 1)


def read_kaldi(
    folder: Path, test_folder: Path | None = None, encoding: str | None = None
) -> Corpus:
    """Return a folder's utterances. Without a folder to test on, every tenth is held out."""
    skipped: list[str] = []
    train = _read_folder(folder, encoding, skipped)
    if test_folder is not None:
        test, held_out = _read_folder(test_folder, encoding, skipped), "a second one"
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


def _read_folder(folder: Path, encoding: str | None, skipped: list[str]) -> list[Utterance]:
    texts, files = (_read_table(folder / name, encoding) for name in ("text", "wav.scp"))
    has_segments = (folder / "segments").exists()
    segments = _read_table(folder / "segments", encoding) if has_segments else None
    table, listed = ("wav.scp", files) if segments is None else ("segments", segments)

    @functools.lru_cache(2)  # The two sides of a call may take turns.
    def recording(name: str, channel: int | None = None) -> Samples:
        if name not in files:
            raise InputError(f"{name} has no line in {folder / 'wav.scp'}")
        entry = os.fsdecode(files[name].encode())  # the same bytes, whatever the locale
        if entry.endswith("|"):
            raise InputError(f"wav.scp gives a command, which is never run; name a file: {entry}")
        if not entry:
            raise InputError("wav.scp names no file")
        # Kaldi's paths start from the working directory, but a folder that was moved has its own.
        return read_audio(folder / entry if os.path.exists(folder / entry) else entry, channel)

    def segment(line: str) -> Samples:
        name, start, end, channel = _read_segment(line)
        whole = recording(name, channel)
        seconds = len(whole) / RATE
        end = seconds if end == -1 else end
        if not 0 <= start < min(end, seconds) or end > seconds + 0.5:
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


def _read_segment(line: str) -> tuple[str, float, float, int | None]:
    """Return the recording, the start and the end in seconds, and the channel if there is one."""
    try:
        name, start, end, *rest = line.split()
        (channel,) = map(int, rest) if rest else [None]
        if math.isfinite(float(start) + float(end)) and (channel or 0) >= 0:
            return name, float(start), float(end), channel
    except ValueError:
        pass
    raise InputError(
        f"segments has {line!r}, not a recording, a start, an end and perhaps a channel from 0"
    )


def _read_table(path: Path, encoding: str | None) -> dict[str, str]:
    """Return the rest of each line by its first field."""
    try:
        text = read_text(path, encoding=encoding)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if "\0" in text:
        raise InputError(f"{path}: holds a NUL, so it is not a text file")
    table: dict[str, str] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line.strip():
            name, *rest = line.split(maxsplit=1)
            if name in table:
                raise InputError(f"{path}, line {number}: {name} is listed twice")
            table[name] = "".join(rest).strip()
    return table

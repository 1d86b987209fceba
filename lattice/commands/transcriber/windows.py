"""The words of a recording of any length, heard a window at a time.

A window's words count up to a pause in its second half, and the next window begins in that pause.
So no word is heard in halves or counts twice, and a window begins as a training clip does.
"""

import itertools
import math
import re

import numpy as np
import numpy.typing as npt
from scipy.ndimage import uniform_filter1d

from lattice.commands.speech.model import Model, progress_bar
from lattice.commands.speech.sound import Recording, Samples
from lattice.commands.speech.timing import Timing, Word
from lattice.commands.speech.transcript import ends_sentence
from lattice.commands.transcriber.search import Search

_CONTEXT = 0.1
"""The share at a window's end in which no cut is made, since the model lacks what follows."""
_PAUSE = 0.24
"""The seconds over which a pause is quiet."""
_PREFERENCE = 10.0
"""Decibels, by which a cut between words beats one inside, and one between sentences beats that."""
_LONG_WORD = 1.5
"""Seconds. A longer word may be a whole speech in a script without spaces, and so may be cut."""
_NEAR_WORDS, _NEAR_SECONDS = 3, 0.25
"""Two windows are joined at one of their first words after the cut, whose starts are so close."""

_LONG_GAP, _FEWEST_WORDS = 1.5, 3
"""So many seconds without words get a second hearing, which counts if it finds so many."""
_LOUDER, _LEAST_SOUND = 10.0, 0.6
"""A gap may hold speech if it is so many decibels above its quiet parts for so many seconds."""


def transcribe(
    recording: Recording, model: Model, search: Search, window: float, title: str
) -> Timing:
    """Return the words, under a progress bar with that `title`."""
    read, frame = recording.reader(model.rate), model.hop / model.rate
    total, size = math.ceil(recording.size_at(model.rate) / model.hop), round(window / frame)
    done, found, rest = 0, list[Word](), list[Word]()
    with progress_bar(recording, title) as progress:
        while done < total:
            samples = read(done * model.hop, (done + size) * model.hop)
            frames, levels = model.hear(samples), _levels(samples, model.hop)
            words = search(frames) if samples.any() else []
            cut = _find_pause(levels, words, frame) if done + size < total else len(levels)
            if any(w.start < cut < w.end and (w.end - w.start) * frame > _LONG_WORD for w in words):
                words = search(frames[:cut])
            words = _joined(rest, words, frame)
            rest = [_moved(word, -cut) for word in words if word.start >= cut]
            words = [word for word in words if word.start < cut]
            if model.is_transducer:
                words = _with_gaps_filled(words, samples[: cut * model.hop], model, search)
            found += [_moved(word, done) for word in words]
            done += cut
            progress.update(progress.total * done // total - progress.n)
    return Timing(_in_seconds(found, frame, recording.seconds))


def _moved(word: Word, frames: int) -> Word:
    return word._replace(start=word.start + frames, end=word.end + frames)


def _joined(rest: list[Word], words: list[Word], frame: float) -> list[Word]:
    """Begin a window's `words` with the `rest` of the window before, up to a word that both have.

    That window heard both sides of the cut. So it has no half words there, and no false capital.
    """
    for i, j in sorted(itertools.product(range(_NEAR_WORDS), repeat=2), key=sum):
        if i < len(rest) and j < len(words):
            old, new = (re.sub(r"\W", "", each.word.casefold()) for each in (rest[i], words[j]))
            if old == new and abs(rest[i].start - words[j].start) * frame <= _NEAR_SECONDS:
                whole = int(i + 1 < len(rest))  # Its last word may have a false full stop.
                return rest[: i + whole] + words[j + whole :]
    return words


def _in_seconds(words: list[Word], frame: float, seconds: float) -> list[Word]:
    """A transducer may put several words on one frame, so give each a millisecond of its own."""
    starts = (round(word.start * frame * 1000) for word in words)
    apart = itertools.accumulate(starts, lambda last, start: max(start, last + 1))
    timed, limit = [], math.floor(seconds * 1000)
    for word, start in reversed([*zip(words, apart, strict=True)]):
        end = min(max(round(word.end * frame * 1000), start + 1), limit)
        if (limit := min(start, end - 1)) >= 0:
            timed.append(word._replace(start=limit / 1000, end=end / 1000))
    return timed[::-1]


def _levels(samples: Samples, hop: int) -> npt.NDArray[np.float64]:
    """Return each frame's decibels."""
    padded = np.pad(samples, (0, -len(samples) % hop)).reshape(-1, hop)
    return np.asarray(10 * np.log10(padded.var(1, dtype=np.float64) + 1e-12))


def _find_pause(levels: npt.NDArray[np.float64], words: list[Word], frame: float) -> int:
    """Return the frame of the second half that is best to cut at."""
    costs = levels.copy()
    for word in words:
        costs[int(word.start) : int(word.end)] += _PREFERENCE
    for word, following in itertools.pairwise(words):
        if ends_sentence(word.word, following.word):
            costs[int(word.end) : int(following.start)] -= _PREFERENCE
    # A long pause counts most, but where all are short, the frame itself must be quiet.
    costs = uniform_filter1d(costs, round(_PAUSE / frame) | 1) + levels / 4
    first, last = (len(costs) + 1) // 2, math.floor(len(costs) * (1 - _CONTEXT))
    return last - int(costs[first : last + 1][::-1].argmin())


def _with_gaps_filled(
    words: list[Word], samples: Samples, model: Model, search: Search
) -> list[Word]:
    """A transducer may pass over whole sentences, which it hears if it is given them alone."""
    levels, frame = _levels(samples, model.hop), model.hop / model.rate
    begins = [0, *(int(word.end) for word in words)]
    ends = [*(int(word.start) for word in words), len(levels)]
    gaps = [(a, b) for a, b in zip(begins, ends, strict=True) if (b - a) * frame >= _LONG_GAP]
    if gaps and not words:  # Hearing it all again would change nothing.
        middle = _find_pause(levels[: len(levels) * 3 // 4], [], frame)
        gaps = [(0, middle), (middle, len(levels))] if len(levels) * frame > 4 * _LONG_GAP else []
    for begin, end in gaps:
        own = levels[begin:end]
        if (own > np.quantile(own, 0.1) + _LOUDER).sum() * frame >= _LEAST_SOUND:
            excerpt = samples[begin * model.hop : end * model.hop]
            found = _with_gaps_filled(search(model.hear(excerpt)), excerpt, model, search)
            words = words + [_moved(word, begin) for word in found] * (len(found) >= _FEWEST_WORDS)
    return sorted(words, key=lambda word: word.start)

"""Finding the time of each word: the one place where lattice is used."""

import itertools
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch

from aligner.model import ANYTHING, BLANK, Model
from aligner.sound import Recording
from aligner.spelling import say, spell
from aligner.transcript import split_words
from lattice import InputError
from lattice.align import forced_align, merge_tokens

WINDOW = 20.0


class Word(NamedTuple):
    """Times are in seconds. The score is the mean probability of the word's letters."""

    word: str
    start: float
    end: float
    score: float


def align_words(
    model: Model, recording: Recording, text: str, language: str = "en", window: float = WINDOW
) -> list[Word]:
    """Return the words of `text` as they are written, with their times in `recording`."""
    words = _labelled_words(model, text, language)
    # Only the classes in use get a column: a vocabulary may have thousands.
    labels = sorted({label for _, own in words for label in own}.union(model.gap))
    column = {label: at for at, label in enumerate(labels, start=2)}
    targets, places = list[int](), []
    for _, own in words:
        places.append(slice(len(targets), len(targets) + max(len(own), 1)))
        targets += [column[label] for label in own] or [ANYTHING]
        targets += [column[label] for label in model.gap]

    frame = model.hop / model.rate
    _require_room(targets, recording.seconds / frame + 1, frame, recording)  # Before the long wait.
    scores = model.scores(recording.at_rate(model.rate), labels, window)
    _require_room(targets, len(scores), frame, recording)
    tokens, log_probs = forced_align(scores[None], torch.tensor([targets]), blank=BLANK)
    spans = merge_tokens(tokens[0], log_probs[0].exp(), blank=BLANK)

    timed = []
    for (word, own), place in zip(words, places, strict=True):
        letters = spans[place]
        start, end = letters[0].start * frame, min(letters[-1].end * frame, recording.seconds)
        score = sum(letter.score for letter in letters) / len(letters) if own else 0.0
        timed.append(Word(word, round(start, 6), round(end, 6), round(score, 3)))
    return timed


def _labelled_words(model: Model, text: str, language: str) -> list[tuple[str, list[int]]]:
    """Return each word that is spoken, with its labels: none if the model cannot spell it."""
    said = ((word, say(word, language)) for word in split_words(text))
    words = [
        (word, model.encode(spell(spoken, model.alphabet)))
        for word, spoken in said
        if any(map(str.isalnum, spoken))
    ]
    if not words:
        raise InputError("the transcript has no words")
    unspelled = list(dict.fromkeys(word for word, labels in words if not labels))
    examples = ", ".join(unspelled[:5]) + ", ..." * (len(unspelled) > 5)
    if not any(labels for _, labels in words):
        raise InputError(
            f"the model can spell no word of the transcript ({examples}): "
            "choose one for its language with --model"
        )
    if unspelled:
        warnings.warn(
            f"the model cannot spell {examples}: each gets the speech between its neighbours, "
            "and a score of 0",
            stacklevel=1,
        )
    return words


def _require_room(
    targets: Sequence[int], frames: float, frame: float, recording: Recording
) -> None:
    """Each label takes a frame, and so does the blank between two that are equal."""
    needed = len(targets) + sum(a == b for a, b in itertools.pairwise(targets))
    if needed > frames:
        raise InputError(
            f"the transcript is too long for the audio: its letters need more than "
            f"{needed * frame:.2f} s, but the audio has {recording.seconds:.2f} s"
        )

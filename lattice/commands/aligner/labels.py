"""From the words of a transcript to a model's classes."""

import re
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lattice.commands.speech.model import Model
from lattice.commands.speech.spelling import lost_letters, say, spell
from lattice.commands.speech.transcript import Written
from lattice.errors import InputError


class Labelled(NamedTuple):
    """A word that is spoken, with its classes: none if the model cannot spell it."""

    written: Written
    labels: list[int]
    shown: str  # as in `Word`


class Speller:
    """Spells with a model's tokenizer, in the characters that its tokens have."""

    def __init__(self, model: Model) -> None:
        self._tokenizer = model.tokenizer
        self._label = {
            token: at
            for at, token in enumerate(model.tokens)
            if not re.fullmatch(r"<.*>|\[.*\]", token)
            and at not in (model.blank, self._tokenizer.unk_token_id)
        }
        self._usable = set(self._label.values())
        self._gap = [] if model.delimiter is None else [model.tokens.index(model.delimiter)]
        self._longest = re.compile("|".join(map(re.escape, sorted(self._label, key=len)[::-1])))
        self.alphabet = set("".join(self._label))
        self.lost: list[str] = []  # what it has had to leave out so far

    def labels(self, said: str) -> list[int]:
        """Return the classes of one word, with the model's delimiter between its parts."""
        if not getattr(self._tokenizer, "do_phonemize", False):  # Its tokens are not letters.
            spelling = spell(said, self.alphabet)
            self.lost += lost_letters(said, self.alphabet) if spelling else []
            said = spelling
        parts = [labels for part in said.split() if (labels := self._encode(part))]
        return [label for labels in parts for label in (*self._gap, *labels)][len(self._gap) :]

    def _encode(self, part: str) -> list[int]:
        labels: list[int] = self._tokenizer.encode(part, add_special_tokens=False)
        if labels and self._usable.issuperset(labels):
            return labels
        # Some tokenizers expect spaces between phones, or change a case that was right.
        self.lost += self._longest.sub("", part)
        return [self._label[token] for token in self._longest.findall(part)]


def label_segments(
    model: Model, segments: Sequence[Sequence[Written]], language: str
) -> list[list[Labelled]]:
    """Return the words that are spoken, without the segments that have none."""
    speller, labelled = Speller(model), []
    for segment in segments:
        spoken, waiting = list[Labelled](), ""
        for at, word in enumerate(segment):
            waiting += ("\n" if at == 0 else "" if word.is_joined else " ") + word.text
            if any(map(str.isalnum, said := say(word.text, language))):
                spoken.append(Labelled(word, speller.labels(said), waiting))
            elif spoken:
                spoken[-1] = spoken[-1]._replace(shown=spoken[-1].shown + waiting)
            waiting *= not spoken
        labelled += [spoken] * bool(spoken)
    words = [word for segment in labelled for word in segment]
    if not words:
        raise InputError("the transcript has no words")
    unspelled = [word.written.text for word in words if not word.labels]
    if len(unspelled) == len(words):
        raise InputError(
            f"the model can spell no word of the transcript ({_some(unspelled)}): "
            "choose one for its language with --model"
        )
    if unspelled:
        warnings.warn(
            f"the model cannot spell {_some(unspelled)}: each gets the speech between its "
            "neighbours, and a score of 0",
            stacklevel=1,
        )
    if speller.lost:
        warnings.warn(
            f"the model cannot spell {_some(speller.lost)}: words are aligned without them",
            stacklevel=1,
        )
    return labelled


def _some(texts: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(texts))
    return ", ".join(distinct[:5]) + ", ..." * (len(distinct) > 5)

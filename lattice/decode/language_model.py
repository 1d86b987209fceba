"""An n-gram model that scores words as they are met."""

import functools
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lattice._checks import require_known_format, word_list
from lattice.engine.backends import searcher
from lattice.errors import InputError
from lattice.graphs.core.arcs import FloatArray, IntArray
from lattice.graphs.io.textfiles import FilePath
from lattice.graphs.language.arpa_text import BEGIN, END, Arpa, Listed, parse
from lattice.graphs.language.back_off import build
from lattice.graphs.language.text import canonical
from lattice.kernels.interface.search import Automaton

FORMAT_VERSION = 1
"""Of a pickled language model. Every earlier version must stay readable."""

_UNKNOWN = "<unk>", "<UNK>"
_UNLISTED_UNKNOWN = -100 * math.log(10)
"""KenLM's weight for `<unk>` in a model that does not list it."""

_STORED_AS = Automaton(*map(np.dtype, ("<i4", "<i4", "<f8", "<i4", "<i4", "<f8")))  # type: ignore[arg-type]


class LanguageModel:
    r"""An ARPA model of any order, with exact back-off. The file may be gzipped.

    It reads what `read_arpa` reads, but is never expanded. A word that it lacks counts as `<unk>`,
    whose log10 probability is -100 if the file does not list it, as in KenLM. `word in model` tells
    whether it has a word. It pickles, which loads faster than the file.

    Args:
        encoding: as in `read_text`.

    >>> import math, pathlib, tempfile
    >>> lines = ["\\data\\", "ngram 1=2", "\\1-grams:", "-1 yes", "-1 </s>", "\\end\\"]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "yes.arpa")
    ...     _ = path.write_text("\n".join(lines))
    ...     model = LanguageModel(path)
    >>> round(math.exp(model.score("yes yes")), 9)
    0.001
    """

    def __init__(self, path: FilePath, *, encoding: str | None = None) -> None:
        arpa = _with_unknown(parse(path, encoding))
        model = build(arpa)
        self._automaton = Automaton(*(getattr(model, name) for name in Automaton._fields))
        self._start, self._start_weight = model.start, model.start_weight
        self._order = len(arpa.orders)
        self._words = "\n".join(arpa.words)  # As Python objects, they would add half to the size.

    @property
    def order(self) -> int:
        """The most words in an n-gram."""
        return self._order

    @property
    def words(self) -> list[str]:
        """The words of the 1-grams, with `<s>`, `</s>` and `<unk>`."""
        return self._words.split("\n")

    def score(self, words: str | Iterable[str]) -> float:
        """Return the natural log of a sentence's probability, after `<s>` and with `</s>`.

        `words` is a list, or a string with spaces between them.
        """
        listed = word_list(words)
        numbers = self._find([*listed, END])
        numbers[numbers < 0] = self._unknown
        return self._start_weight + searcher().total_weight(self._automaton, self._start, numbers)

    def __contains__(self, word: object) -> bool:
        return isinstance(word, str) and bool(self._find([word])[0] >= 0)

    def __repr__(self) -> str:
        sizes = f"{self._automaton.first[1]} words, {len(self._automaton.word)} n-grams"
        return f"LanguageModel(order {self._order}, {sizes})"

    @functools.cached_property
    def _index(self) -> tuple[IntArray, IntArray]:
        """The words' hashes in rising order, and their numbers. Canonical spellings come second."""
        words = self.words
        others = [at for at, word in enumerate(words) if canonical(word) != word]
        hashes = _hashes(words + [canonical(words[at]) for at in others])
        order = hashes.argsort(kind="stable")
        return hashes[order], np.concatenate([np.arange(len(words)), np.array(others, int)])[order]

    def _find(self, words: Sequence[str]) -> IntArray:
        """Return each word's number, or -1. Accents may be separate characters or not."""
        hashes, numbers = self._index

        def look_up(wanted: IntArray) -> IntArray:
            place = hashes.searchsorted(wanted).clip(max=len(hashes) - 1)
            return np.where(hashes[place] == wanted, numbers[place], -1)

        found = look_up(_hashes(words))
        missing = np.flatnonzero(found < 0)
        found[missing] = look_up(_hashes([canonical(words[at]) for at in missing.tolist()]))
        return found

    @functools.cached_property
    def _unknown(self) -> int:
        return next(int(number) for number in self._find(_UNKNOWN) if number >= 0)

    def _unigrams(self) -> FloatArray:
        """Return about each word's log-probability without a history."""
        count = self._automaton.first[1]
        weights = np.full(self._words.count("\n") + 1, -np.inf)
        weights[self._automaton.word[:count]] = self._automaton.weight[:count]
        return weights

    def __getstate__(self) -> dict[str, Any]:
        # Bytes, because arrays are refused by `weights_only` loading.
        arrays = zip(Automaton._fields, self._automaton, _STORED_AS, strict=True)
        return {
            "version": FORMAT_VERSION,
            **{name: bytearray(array.astype(dtype, copy=False)) for name, array, dtype in arrays},
            "start": self._start,
            "start_weight": self._start_weight,
            "order": self._order,
            "words": self._words,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(state, "language model", FORMAT_VERSION)
        stored = (state[name] for name in Automaton._fields)
        self._automaton = Automaton(*map(np.frombuffer, stored, _STORED_AS))
        self._start, self._start_weight = state["start"], state["start_weight"]
        self._order, self._words = state["order"], state["words"]


def as_language_model(lm: object) -> LanguageModel | None:
    if lm is None or isinstance(lm, LanguageModel):
        return lm
    if not isinstance(lm, (str, os.PathLike)):
        raise InputError(
            f"lm must be a LanguageModel or an ARPA file's path, but is {type(lm).__name__}"
        )
    return LanguageModel(lm)


def is_marker(word: str) -> bool:
    """Return whether a model's `word` is one that nobody says."""
    return word in (BEGIN, END, *_UNKNOWN)


def _hashes(words: Sequence[str]) -> IntArray:
    return np.fromiter(map(hash, words), np.int64, len(words))


def _with_unknown(arpa: Arpa) -> Arpa:
    if any(word in arpa.words for word in _UNKNOWN):
        return arpa
    listed = arpa.orders[0]
    unigrams = Listed(
        words=np.append(listed.words, [[len(arpa.words)]], axis=0),
        weight=np.append(listed.weight, _UNLISTED_UNKNOWN),
        back_off=np.append(listed.back_off, 0.0),
    )
    return Arpa([*arpa.words, _UNKNOWN[0]], [unigrams, *arpa.orders[1:]])

"""An n-gram model that scores words as they are met."""

import functools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from lattice._checks import instance, require_known_format, whole, word_list
from lattice.engine.backends import searcher
from lattice.errors import InputError
from lattice.graphs.core.arcs import FloatArray, IntArray
from lattice.graphs.io.openfst.saving import save
from lattice.graphs.io.textfiles import LINE_END, FilePath, naming, read_text, require_path
from lattice.graphs.language import kneser_ney
from lattice.graphs.language.arpa_text import BEGIN, END, Arpa, Listed, parse
from lattice.graphs.language.arpa_writing import arpa_blocks
from lattice.graphs.language.back_off import BackOff, build
from lattice.graphs.language.text import canonical
from lattice.kernels.interface.search import Automaton
from lattice.limits import require_within

FORMAT_VERSION = 1
"""Of a pickled language model. Every earlier version must stay readable."""

_UNKNOWN = "<unk>", "<UNK>"
_UNLISTED_UNKNOWN = -100 * math.log(10)
"""KenLM's weight for `<unk>` in a model that does not list it."""

_START = -1
"""The state before the first word, in which a stored model may owe the back-off of `<s>`."""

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
        self._take(build(arpa, each_word=True), arpa.words, len(arpa.orders))

    def _take(self, model: BackOff, words: list[str], order: int) -> None:
        self._automaton = Automaton(*(getattr(model, name) for name in Automaton._fields))
        self._start, self._start_weight, self._order = model.start, model.start_weight, order
        self._words = "\n".join(words)  # As Python objects, they would add half to the size.

    @classmethod
    def estimate(
        cls,
        sentences: Iterable[str | Iterable[str]] | FilePath,
        order: int = 4,
        *,
        encoding: str | None = None,
    ) -> "LanguageModel":
        """Return the model of a text, with modified Kneser-Ney smoothing and no pruning.

        Args:
            sentences: each a list of words or a string with spaces between them, or the path of a
                file with one on each line. Words count as they are written, and empty sentences
                are skipped. For a model of letters or pieces, give those as the words.
            encoding: of that file, as in `read_text`.

        >>> model = LanguageModel.estimate(["the cat sat", "the dog sat"], order=2)
        >>> model.score("the cat sat") > model.score("sat the cat")
        True
        """
        require_within("ngram_order", order := whole(order, "order", least=1), "order is {}")
        if isinstance(sentences, (str, os.PathLike)):
            lines = enumerate(LINE_END.split(read_text(sentences, encoding=encoding)), start=1)
            with naming(sentences):
                named = ((f"line {number}", line.split()) for number, line in lines)
                words, model = kneser_ney.estimate(named, order)
        else:
            words, model = kneser_ney.estimate(_named(sentences), order)
        made = cls.__new__(cls)
        made._take(model, words, order)
        return made

    def write(self, path: FilePath) -> None:
        """Write an ARPA file that gives every sentence the same score, gzipped if it is a .gz."""
        require_path(path)
        model = BackOff(*self._automaton, self._start, self._start_weight)
        save(arpa_blocks(model, self.words, self._order), path)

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
        return self._follow(_START, [*word_list(words), END])[0]

    def start(self) -> int:
        """Return the state at a sentence's beginning. Equal states score all later words alike."""
        return _START

    def step(self, state: int, word: str) -> tuple[float, int]:
        """Return the natural log of the probability of `word` in `state`, and the next state."""
        return self._follow(state, [instance(word, str, "word", "string")])

    def end(self, state: int) -> float:
        """Return the natural log of the probability that the sentence ends in `state`."""
        return self._follow(state, [END])[0]

    def _follow(self, state: int, words: list[str]) -> tuple[float, int]:
        state = whole(state, "state", least=_START, most=len(self._automaton.shorter) - 1)
        owed, state = (self._start_weight, self._start) if state == _START else (0.0, state)
        numbers = self._find(words)
        numbers[numbers < 0] = self._unknown
        weight, state = searcher().total_weight(self._automaton, state, numbers)
        return owed + weight, state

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

    @functools.cached_property
    def _best(self) -> FloatArray:
        """A bound on each word's log-probability after any history."""
        best = np.full(self._words.count("\n") + 1, -np.inf)
        np.maximum.at(best, self._automaton.word, self._automaton.weight)
        best += (self._order - 1) * max(float(self._automaton.back_off.max()), 0.0)
        return best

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


def doubt_own_scores(lm: LanguageModel | None) -> Iterator[str]:
    for name in () if lm is None else ("score", "start", "step", "end"):
        if getattr(getattr(lm, name), "__func__", None) is not getattr(LanguageModel, name):
            yield (
                f"lm has a `{name}` of its own, but the search reads only its n-grams: pass a "
                "plain LanguageModel, and rescore the n best with yours"
            )


def is_marker(word: str) -> bool:
    """Return whether a model's `word` is one that nobody says."""
    return word in (BEGIN, END, *_UNKNOWN)


def _named(sentences: Iterable[str | Iterable[str]]) -> Iterator[tuple[str, list[str]]]:
    for at, sentence in enumerate(instance(sentences, Iterable, "sentences", "list or a path")):
        # The lines of an open file may begin with a BOM.
        words = sentence.lstrip("\ufeff").split() if isinstance(sentence, str) else None
        yield f"sentences[{at}]", word_list(sentence) if words is None else words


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

"""How words are spelled in phones."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

from lattice.errors import InputError
from lattice.graphs.core.arcs import EPSILON, FloatArray, IntArray, ranges
from lattice.graphs.core.building import untraced
from lattice.graphs.graph import FORMAT_VERSION, Graph, check_version
from lattice.graphs.language.text import canonical, canonical_labels
from lattice.graphs.symbols import SymbolTable

Words = str | Iterable[str]
"""A transcript: a list of words, or a string with spaces between them."""
Choices = dict[tuple[str, ...], float]
"""A word's pronunciations, and how likely each is."""


class Lexicon:
    """Words and their pronunciations.

    Args:
        pronunciations: maps each word to one pronunciation, a list of equally likely ones, or
            `{pronunciation: probability}`, which is scaled to sum to 1. A pronunciation is a string
            with spaces between its phones, or a list of phones.
        silence: a phone that may stand once before, between and after the words.
        silence_probability: how likely it is in each of those places.

    `words` numbers the words in the order given. `phones` numbers the phones in sorted order.

    >>> lexicon = Lexicon({"to": "T UW", "the": ["DH AH", "DH IY"]}, silence="SIL")
    >>> list(lexicon.phones)
    ['AH', 'DH', 'IY', 'SIL', 'T', 'UW']
    >>> lexicon.spell("to the").num_arcs
    12
    """

    @untraced
    def __init__(
        self,
        pronunciations: Mapping[str, Any],
        *,
        silence: str | None = None,
        silence_probability: float = 0.5,
    ) -> None:
        if not (silence is None or (isinstance(silence, str) and silence.split() == [silence])):
            raise InputError(f"silence is {silence!r}, but must be one phone, or None")
        is_number = isinstance(silence_probability, (float, Real))
        if not (is_number and 0 <= silence_probability <= 1):
            raise InputError(f"silence_probability is {silence_probability!r}, but must be 0 to 1")
        self._choices = _read_choices(pronunciations)
        self._silence, self._silence_probability = silence, float(silence_probability)
        spellings = [phones for choices in self._choices.values() for phones in choices]
        used = [phone for phones in spellings for phone in phones]
        self.words = SymbolTable(list(self._choices))
        self._canonical = canonical_labels(self.words)
        self.phones = SymbolTable(sorted({*used} if silence is None else {*used, silence}))
        # Word w has _count[w] pronunciations from _first[w]. Each has _length phones from _begin.
        self._count = np.array([len(choices) for choices in self._choices.values()])
        self._first = self._count.cumsum() - self._count
        self._length = np.array([len(phones) for phones in spellings])
        self._begin = self._length.cumsum() - self._length
        self._phone = np.array(self.phones.encode(used))
        odds = np.array([p for choices in self._choices.values() for p in choices.values()])
        self._weight = np.log(odds) - np.log(np.add.reduceat(odds, self._first)).repeat(self._count)
        self._graph: Graph | None = None

    @untraced
    def graph(self) -> Graph:
        """Return the graph that reads phones and writes words, each on its first phone.

        It takes any number of words, and weighs only their pronunciations and the silences.
        """
        if self._graph is None:
            words = np.arange(len(self.words))
            self._graph = self._build(words, np.zeros_like(words), is_loop=True)
        return self._graph

    @untraced
    def spell(self, words: Words) -> Graph:
        """Return an acceptor of the phones of one transcript. Its paths' probabilities sum to 1."""
        if not isinstance(words, Iterable):
            raise InputError(f"words must be a string or a list, but is {type(words).__name__}")
        listed = words.split() if isinstance(words, str) else list(words)
        labels = np.array([self._label(word) for word in listed], np.int64)
        return self._build(labels, np.arange(len(labels)), is_loop=False)

    def _label(self, word: object) -> int:
        if not isinstance(word, str):
            raise InputError(f"the word {word!r} must be a string")
        label = self.words.get(word, self._canonical.get(canonical(word)))
        if label is None:
            alike = [each for each in self.words if each.casefold() == word.casefold()]
            hint = f", which has {alike[0]!r}" if alike else ""
            raise InputError(f"the word {word!r} is not in the lexicon{hint}")
        return label

    def _build(self, words: IntArray, gap: IntArray, *, is_loop: bool) -> Graph:
        """Put each word after its `gap` and before the next; a loop has only one gap.

        A gap has a state from which words begin and, with silence, one before it for the silence.
        A word's last phone leads to either, so that no epsilon is needed.
        """
        gaps, likely = 1 if is_loop else len(words) + 1, self._silence_probability
        place, spelling = ranges(self._first[words], self._count[words])
        owner, at = ranges(self._begin[spelling], self._length[spelling])
        place, spelling = place[owner], spelling[owner]  # From here on, one for each phone.
        is_first = at == self._begin[spelling]
        is_last = at == self._begin[spelling] + self._length[spelling] - 1
        pauses = self._silence is not None and likely > 0
        width = 1 + pauses
        inner = np.cumsum(~is_last) - 1 + width * (gap[place] + 1)
        before = np.bincount(gap[place[~is_last]] + 1, minlength=gaps)[:gaps].cumsum()
        ready = before + width * np.arange(1, gaps + 1) - 1
        src = np.where(is_first, ready[gap[place]], np.roll(inner, 1))
        dst = np.where(is_last, ready[(gap[place] + 1) % gaps], inner)
        label, output = self._phone[at], np.where(is_first, words[place], EPSILON)
        weight = np.where(is_first, self._weight[spelling], 0.0)
        start: FloatArray = np.full(width * gaps + (~is_last).sum(), -np.inf)
        final = start.copy()
        start[ready[0]] = final[ready[-1]] = 0.0
        if pauses and self._silence is not None:
            pause, go_on = math.log(likely), math.log1p(-likely) if likely < 1 else -math.inf
            start[ready[0] - 1], start[ready[0]] = pause, go_on
            src = np.concatenate([src, src[is_last], ready - 1])
            dst = np.concatenate([dst, dst[is_last] - 1, ready])
            label = np.concatenate([label, label[is_last], [self.phones[self._silence]] * gaps])
            output = np.concatenate([output, output[is_last], [EPSILON] * gaps])
            weights = weight + np.where(is_last, go_on, 0), weight[is_last] + pause, [0.0] * gaps
            weight = np.concatenate(weights)
        real = weight > -np.inf
        return Graph(
            src=src[real],
            dst=dst[real],
            label=label[real],
            weight=weight[real],
            start=start,
            final=final,
            output_labels=output[real] if is_loop else None,
            symbols=self.phones,
            output_symbols=self.words if is_loop else None,
        )

    def __repr__(self) -> str:
        silence = "" if self._silence is None else f", silence {self._silence!r}"
        sizes = f"{len(self.words)} words, {len(self._length)} pronunciations"
        return f"Lexicon({sizes}, {len(self.phones)} phones{silence})"

    def __getstate__(self) -> dict[str, Any]:
        options = {"silence": self._silence, "silence_probability": self._silence_probability}
        return {"version": FORMAT_VERSION, "pronunciations": self._choices, "options": options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state["version"])
        Lexicon.__init__(self, state["pronunciations"], **state["options"])


torch.serialization.add_safe_globals([Lexicon])


def _read_choices(pronunciations: object) -> dict[str, Choices]:
    if not isinstance(pronunciations, Mapping):
        kind = type(pronunciations).__name__
        raise InputError(f"pronunciations must be a dict from words to phones, but is {kind}")
    if not pronunciations:
        raise InputError("the lexicon has no words")
    result, bare, has_spaces = {}, None, False
    for word, given in pronunciations.items():
        if isinstance(given, Mapping):
            pairs = list(given.items())
        else:
            is_list = isinstance(given, Iterable) and not isinstance(given, str)
            listed = list(given) if is_list else [given]
            if len(listed) > 1 and all(isinstance(x, str) and x.split() == [x] for x in listed):
                bare, listed = (word, listed), [listed]
            pairs = [(each, 1.0) for each in listed]
        has_spaces = has_spaces or any(isinstance(x, str) and len(x.split()) > 1 for x, _ in pairs)
        if not isinstance(word, str):
            raise InputError(f"the word {word!r} must be a string")
        result[word] = _choices(word, pairs)
    if bare and has_spaces:
        raise InputError(
            f"{bare[0]!r} has {bare[1]}, which could be one pronunciation or several: "
            f"write {' '.join(bare[1])!r} or {[[phone] for phone in bare[1]]}"
        )
    return result


def _choices(word: object, pairs: list[tuple[Any, Any]]) -> Choices:
    choices: Choices = {}
    for given, odds in pairs:
        listed = given.split() if isinstance(given, str) else given
        phones = tuple(listed) if isinstance(listed, Iterable) else ()
        if not phones or not all(isinstance(phone, str) and phone for phone in phones):
            raise InputError(
                f"{word!r} has the pronunciation {given!r}, but needs one or more phones (strings)"
            )
        if not (isinstance(odds, (float, Real)) and 0 <= float(odds) < math.inf):
            raise InputError(f"{word!r} has the probability {odds!r}, but needs 0 or more")
        if float(odds) > 0:
            choices[phones] = max(float(odds), choices.get(phones, 0.0))
    if not choices:
        raise InputError(f"{word!r} has no pronunciation with a probability above 0")
    return choices

"""How words are spelled in phones."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from lattice._checks import require_known_format, word_list
from lattice.errors import InputError
from lattice.graphs.core.building import untraced
from lattice.graphs.graph import FORMAT_VERSION, Graph, Symbols
from lattice.graphs.language.spelling import make_spellings, spell_all, word_loop
from lattice.graphs.language.text import canonical, canonical_labels, in_another_case
from lattice.graphs.symbols import SymbolTable, as_table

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
        unknown: the word that stands for any that the lexicon lacks. If `pronunciations` lack it
            too, it is added, and pronounced as one phone of the same name.
        phones: a model's own token table, whose labels are kept: a list, `{token: column}` or a
            `SymbolTable`. It may have tokens that no word uses, such as the blank.

    `words` numbers the words in the order given. `phones` numbers the phones, by default in sorted
    order.

    >>> lexicon = Lexicon({"to": "T UW", "the": ["DH AH", "DH IY"]}, silence="SIL")
    >>> list(lexicon.phones)
    ['AH', 'DH', 'IY', 'SIL', 'T', 'UW']
    >>> lexicon.spell("to the").num_arcs
    12
    >>> lexicon = Lexicon({"no": "n o"}, unknown="?", phones=["-", "o", "n", "?"])
    >>> lexicon.spell("no way").label
    tensor([2, 1, 3])
    """

    @untraced
    def __init__(
        self,
        pronunciations: Mapping[str, Any],
        *,
        silence: str | None = None,
        silence_probability: float = 0.5,
        unknown: str | None = None,
        phones: Symbols = None,
    ) -> None:
        self._table = table = _read_table(phones)
        is_phone = isinstance(silence, str) and (
            silence.split() == [silence] or silence in (table or ())
        )
        if not (silence is None or is_phone):
            raise InputError(f"silence is {silence!r}, but must be one phone, or None")
        is_number = isinstance(silence_probability, (float, Real))
        if not (is_number and 0 <= silence_probability <= 1):
            raise InputError(f"silence_probability is {silence_probability!r}, but must be 0 to 1")
        if not (unknown is None or (isinstance(unknown, str) and unknown.split() == [unknown])):
            raise InputError(f"unknown is {unknown!r}, but must be one word, or None")
        self._choices = _read_choices(pronunciations)
        if unknown is not None and canonical(unknown) not in map(canonical, self._choices):
            self._choices[unknown] = {(unknown,): 1.0}
        self._silence, self._silence_probability = silence, float(silence_probability)
        self._unknown = unknown
        spellings = [spelling for choices in self._choices.values() for spelling in choices]
        used = [phone for spelling in spellings for phone in spelling]
        self.words = SymbolTable(list(self._choices))
        self._canonical = canonical_labels(self.words)
        names = sorted({*used} if silence is None else {*used, silence})
        self.phones = SymbolTable(names) if table is None else table
        self._labels = self._labels_of(names)  # of the phones in use
        self._spellings = make_spellings(
            choices=[len(choices) for choices in self._choices.values()],
            length=[len(spelling) for spelling in spellings],
            phone=[self._labels[phone] for phone in used],
            odds=[odds for choices in self._choices.values() for odds in choices.values()],
            silence=None if silence is None else self._labels[silence],
            silence_probability=self._silence_probability,
        )
        self._graph: Graph | None = None

    def _labels_of(self, names: list[str]) -> dict[str, int]:
        alike = canonical_labels(self.phones)
        labels = {name: self.phones.get(name, alike.get(canonical(name), -1)) for name in names}
        if missing := [name for name, label in labels.items() if label < 0]:
            more = f", and {len(missing) - 1} more: {missing[1:6]}" if missing[1:] else ""
            raise InputError(f"phones lacks {self._describe(missing[0])}{more}")
        return labels

    def _describe(self, phone: str) -> str:
        """Name a phone in an error, with a word that has it."""
        for word, choices in self._choices.items():
            if any(phone in spelling for spelling in choices):
                return f"{phone!r}, a phone of the word {word!r}"
        return f"{phone!r}, the silence"

    @untraced
    def graph(self) -> Graph:
        """Return the graph that reads phones and writes words, each on its first phone.

        It takes any number of words, and weighs only their pronunciations and the silences.
        """
        if self._graph is None:
            loop = word_loop(self._spellings)
            tables = {"symbols": self.phones, "output_symbols": self.words}
            self._graph = Graph(**loop.arcs._asdict(), output_labels=loop.word, **tables)
        return self._graph

    @untraced
    def spell(self, words: Words) -> Graph:
        """Return an acceptor of the phones of one transcript. Its paths' probabilities sum to 1."""
        arcs = spell_all(self._spellings, [self._encode(words)]).arcs
        return Graph(**arcs._asdict(), symbols=self.phones)

    def _encode(self, words: Words, lacking: list[str] | None = None) -> list[int]:
        """Return the label of each word. Those that `unknown` stands for are added to `lacking`."""
        listed = word_list(words)
        known = self.words._labels
        return [known[word] if word in known else self._label(word, lacking) for word in listed]

    def _label(self, word: str, lacking: list[str] | None) -> int:
        """Return the label of a word that the lexicon does not have as it is written."""
        label = self._canonical.get(canonical(word))
        if label is not None:
            return label
        if self._unknown is None:
            raise InputError(self._absence(word))
        if lacking is not None:
            lacking.append(word)
        return self._encode([self._unknown])[0]

    def _absence(self, word: str) -> str:
        alike = in_another_case(self.words, [word])
        hint = f", which has {alike[0]!r}" if alike else ""
        return f"the word {word!r} is not in the lexicon{hint}"

    def __repr__(self) -> str:
        silence = "" if self._silence is None else f", silence {self._silence!r}"
        unknown = "" if self._unknown is None else f", unknown {self._unknown!r}"
        sizes = f"{len(self.words)} words, {len(self._spellings.length)} pronunciations"
        return f"Lexicon({sizes}, {len(self.phones)} phones{silence}{unknown})"

    def __getstate__(self) -> dict[str, Any]:
        given = {
            "silence": self._silence,
            "silence_probability": self._silence_probability,
            "unknown": self._unknown,
            "phones": self._table,
        }
        options = {name: value for name, value in given.items() if value is not None}
        return {"version": FORMAT_VERSION, "pronunciations": self._choices, "options": options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(state, "lexicon", FORMAT_VERSION)
        Lexicon.__init__(self, state["pronunciations"], **state["options"])


def pronunciations_of(lexicon: Lexicon) -> tuple[dict[str, Choices], str | None]:
    """Return each word's pronunciations with their unscaled odds, and the silence phone."""
    return lexicon._choices, lexicon._silence


def _read_table(phones: Symbols) -> SymbolTable | None:
    is_listed = isinstance(phones, Iterable) and not isinstance(phones, (str, set, frozenset))
    if not (phones is None or is_listed):
        raise InputError(
            f"phones must be a list of tokens in the order of their columns, or a dict from "
            f"tokens to columns, but is {type(phones).__name__}"
        )
    return as_table(phones)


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

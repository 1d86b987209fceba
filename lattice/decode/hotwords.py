"""Words and phrases that earn a bonus, as the search takes them."""

import collections
import itertools
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import numpy as np

from lattice._checks import instance, number
from lattice.decode.scoring import INDIFFERENT, automaton
from lattice.decode.tree import BARE, build_tree
from lattice.decode.vocabulary import Vocabulary
from lattice.errors import InputError, warn
from lattice.kernels.interface.search import Automaton, Hotwords

GivenHotwords = Iterable[str | tuple[str, float]] | Mapping[str, float] | str | None
BatchHotwords = GivenHotwords | Sequence[GivenHotwords]
NO_HOTWORDS = Hotwords(INDIFFERENT, BARE, np.zeros(0, np.int32), np.zeros(0), 0.0)

_BONUS_FOR_EACH_LETTER, _LARGEST_BONUS = 2.0, 12.0


def for_each_sequence(given: BatchHotwords, size: int) -> list[GivenHotwords]:
    """Return the hotwords of each of `size` sequences, or a list of one if they share them."""

    def is_one(each: object) -> bool:
        is_pair = isinstance(each, Sequence) and len(each) == 2 and isinstance(each[0], str)
        return (
            not isinstance(each, Iterable)
            or isinstance(each, str)
            or (is_pair and not isinstance(cast(Sequence[object], each)[1], str | tuple | list))
        )

    if not isinstance(given, list | tuple) or not given or any(map(is_one, given)):
        return [cast(GivenHotwords, given)]
    if len(given) != size:
        raise InputError(f"hotwords has {len(given)} lists, but the batch has {size} sequences")
    return list(given)


def _usual_bonus(text: str) -> float:
    """A wide character, as of Chinese, is a syllable, and counts as three letters."""
    widths = map(unicodedata.east_asian_width, "".join(text.split()))
    letters = sum(3 if width == "W" else 1 for width in widths)
    return min(_BONUS_FOR_EACH_LETTER * letters, _LARGEST_BONUS)


def read_hotwords(given: GivenHotwords, default: float | None) -> dict[str, float]:
    """Return each hotword's bonus."""
    if given is None or isinstance(given, str):
        given = [given] if given else []
    instance(given, Iterable, "hotwords", "list or a dict")
    bonuses = {}
    for each in given.items() if isinstance(given, Mapping) else given:
        if isinstance(each, str):
            bonuses[each] = _usual_bonus(each) if default is None else default
        elif isinstance(each, Sequence) and len(each) == 2 and isinstance(each[0], str):
            bonuses[each[0]] = number(each[1], f"the weight of the hotword {each[0]!r}")
        else:
            raise InputError(f"the hotword {each!r} must be a string, or one and its weight")
    return bonuses


def compile_hotwords(bonuses: dict[str, float], vocabulary: Vocabulary) -> Hotwords:
    """Leave out those that the search could never find, with a warning."""
    others: dict[str, int] = {}  # Words that the vocabulary lacks are numbered after its own.
    spellings: dict[int, Sequence[str]] = {}
    other_words: list[str] = []

    def find(word: str) -> int | None:
        found, ways = vocabulary.find(word), vocabulary.spell(word)
        if not ways and (found is None or vocabulary.pieces):
            return None
        if found is None:
            found = others.setdefault(ways[0], len(vocabulary.words) + len(others))
            other_words.extend([word] * (len(others) - len(other_words)))
        spellings[found] = ways
        return found

    phrases: dict[tuple[int, ...], float] = {}
    refused = []
    for text, bonus in bonuses.items():
        words = _split(text, vocabulary)
        numbers = tuple(found for found in map(find, words) if found is not None)
        if len(numbers) < len(words):
            refused.append(text)
        elif numbers:
            phrases[numbers] = bonus
    if refused:
        cause = "the tokens cannot spell" if vocabulary.pieces else "the graph cannot write"
        for text, change in itertools.product(refused, (str.upper, str.lower)):
            if None not in map(find, _split(change(text), vocabulary)):
                raise InputError(f"{cause} the hotword {text!r}, but {change(text)!r} would do")
        warn(f"{cause} the hotword {refused[0]!r}; left out: {len(refused)}")
    return _compiled(phrases, spellings, other_words, vocabulary) if phrases else NO_HOTWORDS


def _split(text: str, vocabulary: Vocabulary) -> list[str]:
    if vocabulary.find(text) is not None:
        return [text]
    return [
        each
        for word in text.split()
        for each in ([word] if vocabulary.find(word) is not None else vocabulary.cut(word))
    ]


def _compiled(
    phrases: dict[tuple[int, ...], float],
    spellings: dict[int, Sequence[str]],
    others: list[str],
    vocabulary: Vocabulary,
) -> Hotwords:
    bonuses = _bonuses(phrases)
    if not vocabulary.pieces:
        return NO_HOTWORDS._replace(phrases=bonuses, gain=max(float(bonuses.weight.max()), 0.0))
    shares: dict[int, float] = {}
    for words, bonus in phrases.items():
        for word in words:
            shares[word] = max(shares.get(word, 0.0), bonus / len(words))
    owners = [word for word in shares for _ in spellings[word]]
    ways = [way for word in shares for way in spellings[word]]
    scoring, other_guesses = vocabulary.score(others)
    size = len(vocabulary.words)
    guesses = np.array(
        [vocabulary.guesses[word] if word < size else other_guesses[word - size] for word in owners]
    )
    guesses += [shares[word] for word in owners]
    tree = build_tree(ways, owners, [0.0] * len(ways), guesses, is_gradual=True)
    longest = vocabulary.longest_piece
    gains = guesses * [min(longest / len(way), 1.0) for way in ways]
    return Hotwords(bonuses, tree, scoring.model_word, scoring.bonus, max(float(gains.max()), 0.0))


def _bonuses(phrases: dict[tuple[int, ...], float]) -> Automaton:
    """Return the automaton that pays for every occurrence of a phrase, word by word.

    This is Aho and Corasick's: a state is the longest beginning of a phrase that the words so far
    end with. Entering it pays an advance on that phrase, and backing off takes the advance back.
    """
    children: list[dict[int, int]] = [{}]
    advance, earned = [0.0], [0.0]
    for words, bonus in phrases.items():
        state = 0
        for done, word in enumerate(words):
            advance[state] = max(advance[state], bonus * done / len(words))
            state = children[state].setdefault(word, len(children))
            if state == len(children):
                children.append({})
                advance.append(0.0)
                earned.append(0.0)
        earned[state] = bonus
    shorter, queue = [0] * len(children), collections.deque(children[0].values())
    while queue:
        state = queue.popleft()
        earned[state] += earned[shorter[state]]
        advance[state] = max(advance[state], advance[shorter[state]])
        for word, child in children[state].items():
            other = shorter[state]
            while other and word not in children[other]:
                other = shorter[other]
            shorter[child] = children[other].get(word, 0)
            queue.append(child)
    # A state that nothing continues is skipped, so that more candidates meet.
    rest = list(range(len(children)))
    for state in rest[1:]:
        while rest[state] and not children[rest[state]]:
            rest[state] = shorter[rest[state]]
    arcs = [
        [(word, earned[dst] + advance[dst] - paid, rest[dst]) for word, dst in own.items()]
        for own, paid in zip(children, advance, strict=True)
    ]
    return automaton(arcs, [(dst, advance[dst] - advance[at]) for at, dst in enumerate(shorter)])

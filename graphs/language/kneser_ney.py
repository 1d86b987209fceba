"""Estimating a back-off model from text, by interpolated modified Kneser-Ney smoothing.

This is Chen and Goodman's method, with the conventions of KenLM's `lmplz`. Nothing is pruned.
"""

import array
import collections
import itertools
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lattice.errors import InputError
from lattice.graphs.core.arcs import FloatArray
from lattice.graphs.language.arpa_text import BEGIN, END
from lattice.graphs.language.back_off import BackOff, Indices
from lattice.graphs.language.text import canonical

_MARKERS = "<unk>", BEGIN, END
_BEGIN, _END = 1, 2
_NEVER = -99 * math.log(10)
"""The customary weight of `<s>`, which no sentence has as a word."""
_USUAL_DISCOUNTS = 0.0, 0.5, 1.0, 1.5
"""For a count of 0, 1, 2 and more, in an order that has too few n-grams to estimate them."""


class _Order(NamedTuple):
    """N n-grams of one length, sorted. `history` and `suffix` index those that are one shorter."""

    history: Indices  # [N] without the last word
    word: Indices  # [N] the last word
    suffix: Indices  # [N] without the first word
    counts: Indices  # [N]


def estimate(sentences: Iterable[tuple[str, list[str]]], order: int) -> tuple[list[str], BackOff]:
    """Return the words and their model. Each sentence comes after what an error would call it."""
    words, text = _numbered(sentences)
    orders = _count(text, len(words), order)
    del text
    return words, _smooth(orders)


def _numbered(sentences: Iterable[tuple[str, list[str]]]) -> tuple[list[str], Indices]:
    """Return the words, and all sentences in a row as their numbers, with `<s>` and `</s>`."""
    numbers = collections.defaultdict[str, int](itertools.count().__next__)
    text = array.array("i", map(numbers.__getitem__, _MARKERS))[:0]
    for name, words in sentences:
        own = list(map(numbers.__getitem__, words))
        own = own[own[:1] == [_BEGIN] : len(own) - (own[-1:] == [_END])]
        if _BEGIN in own or _END in own:
            raise InputError(f"{name} has {BEGIN} or {END} among its words: make it two sentences")
        if own:
            text.fromlist([_BEGIN, *own, _END])
    if not text:
        raise InputError("there are no words to estimate a model from")
    for word in filter(re.compile(r"[ \t\r\n]|^$").search, numbers):
        raise InputError(
            f"the word {word!r} is empty or holds a space, which ARPA cannot: in a model of "
            "letters, write the space as '|'"
        )
    first: dict[str, tuple[int, str]] = {}  # Spellings that differ only in their accents' coding.
    merged = [first.setdefault(canonical(word), (len(first), word))[0] for word in numbers]
    return [word for _, word in first.values()], np.array(merged, np.int32)[np.asarray(text)]


def _count(text: Indices, size: int, order: int) -> list[_Order]:
    """Below the highest order, an n-gram counts once for each different word that it follows."""
    empty, count = np.zeros(size, np.int32), np.bincount(text, minlength=size).astype(np.int32)
    count[_BEGIN] = 0
    orders = [_Order(empty, np.arange(size, dtype=np.int32), empty, count)]
    ending = text  # At each place, the n-gram that ends there, or -1 if the sentence is too short.
    while len(orders) < order:
        places = np.flatnonzero((ending[:-1] >= 0) & (text[:-1] != _END)).astype(np.int32)
        keys = ending[places].astype(np.int64) * size + text[1:][places]
        places = places[keys.argsort()]
        keys.sort()
        is_new = np.ones(len(keys), bool)
        is_new[1:] = keys[1:] != keys[:-1]
        del keys
        first = places[is_new]
        count = np.diff(np.flatnonzero(is_new), append=len(places)).astype(np.int32)
        longer = _Order(ending[first], text[1:][first], ending[1:][first], count)
        contexts = np.bincount(longer.suffix, minlength=len(orders[-1].counts))
        np.copyto(orders[-1].counts, contexts, "unsafe", contexts > 0)  # Nothing precedes `<s>`.
        orders.append(longer)
        ending = np.full_like(text, -1)
        ending[1:][places] = is_new.cumsum(dtype=np.int32) - 1
    return orders


def _discounts(count: Indices) -> FloatArray:
    """Return what is taken from a count of 0, 1, 2, and 3 or more."""
    n = np.bincount(count[count <= 4], minlength=5).tolist()
    if all(n[1:]):
        found = [k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k] for k in (1, 2, 3)]
        if min(found) > 0:
            return np.array([0.0, *found])
    return np.array(_USUAL_DISCOUNTS)


def _starts(history: Indices) -> Indices:
    """Return where each run of n-grams with one history begins."""
    return np.flatnonzero(np.diff(history, prepend=np.int32(-1))).astype(np.int32)


def _smooth(orders: list[_Order]) -> BackOff:
    """Each order is dropped from the list once it is used, to spare memory."""
    size = sum(len(each.word) for each in orders)
    word, weight, dst = np.empty(size, np.int32), np.empty(size), np.empty(size, np.int32)
    firsts, shorters, back_offs = [], [], []
    # Of the n-grams that are one shorter: their probabilities, and the states that they lead to.
    lower, reached = np.full(1, 1 / (len(orders[0].word) - 1)), np.zeros(1, np.int32)
    behind, begin, states = reached, 0, 1  # `behind` is where their suffixes lead.
    while orders:
        history, last, suffix, count = orders.pop(0)
        own = slice(begin, begin := begin + len(last))
        starts = _starts(history)
        sizes = np.diff(starts, append=np.int32(len(history)))
        taken = _discounts(count)[count.clip(max=3)]
        total, spare = (
            np.add.reduceat(count, starts, dtype=np.int32),
            np.add.reduceat(taken, starts),
        )
        probability = np.subtract(count, taken, out=weight[own])
        del taken, count
        share = lower[suffix]
        probability += np.multiply(share, spare.repeat(sizes), out=share)
        del share
        probability /= total.repeat(sizes)
        firsts.append(own.start + starts)
        shorters.append(behind[history[starts]])
        back_offs.append(np.log(np.divide(spare, total, out=spare), out=spare))
        word[own] = last
        dst[own] = behind = reached[suffix]
        lower, reached = probability, dst[own]
        if orders:  # The n-grams that others continue are states.
            continued = orders[0].history[_starts(orders[0].history)]
            reached[continued] = np.arange(states, states := states + len(continued))
    del history, last, suffix, starts, sizes, total, behind
    np.log(weight, out=weight)
    weight[_BEGIN] = _NEVER
    first = np.concatenate([*firsts, np.full(1, size, np.int32)])
    shorter, back_off = np.concatenate(shorters), np.concatenate(back_offs)
    return BackOff(first, word, weight, dst, shorter, back_off, int(dst[_BEGIN]), 0.0)

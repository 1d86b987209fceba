"""A lexicon as arrays, and the graphs of phones that are made from them.

Words stand between gaps. A gap is one state, and where there may be silence, it is two: one before
the silence and one after it. A word's last phone leads to either, so no epsilon is needed.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lattice.graphs.core.arcs import EPSILON, Arcs, FloatArray, IntArray, ranges


class Spellings(NamedTuple):
    """V words, with P pronunciations and N phones in all."""

    first: IntArray  # [V] each word's first pronunciation
    choices: IntArray  # [V] how many it has
    begin: IntArray  # [P] each pronunciation's first phone
    length: IntArray  # [P]
    weight: FloatArray  # [P]
    phone: IntArray  # [N]
    silence: int | None  # its label, if it can occur
    pause: float  # the weight of silence in a gap
    go_on: float  # the weight of none


class Spelled(NamedTuple):
    """The phones of B transcripts, side by side."""

    arcs: Arcs
    word: IntArray  # [A] the word that each arc begins, or epsilon
    first: IntArray  # [B] each transcript's first state


def make_spellings(
    *,
    choices: list[int],
    length: list[int],
    phone: list[int],
    odds: list[float],
    silence: int | None,
    silence_probability: float,
) -> Spellings:
    """Each word's `odds` are scaled to sum to 1. The other lists are as in `Spellings`."""
    first, likely = np.cumsum(choices) - choices, silence_probability
    return Spellings(
        first=first,
        choices=np.array(choices),
        begin=np.cumsum(length) - length,
        length=np.array(length),
        weight=np.log(odds) - np.log(np.add.reduceat(odds, first)).repeat(choices),
        phone=np.array(phone),
        silence=silence if likely > 0 else None,
        pause=math.log(likely) if likely > 0 else -math.inf,
        go_on=math.log1p(-likely) if likely < 1 else -math.inf,
    )


def word_loop(lexicon: Spellings) -> Spelled:
    """Return the phones of any number of words."""
    words = np.arange(len(lexicon.first))
    return _lay_out(lexicon, words, gap=np.zeros_like(words), opening=np.array([0]), gaps=1)


def spell_all(lexicon: Spellings, transcripts: Sequence[list[int]]) -> Spelled:
    """Return the phones of one or more lists of words."""
    words = np.fromiter(itertools.chain.from_iterable(transcripts), np.int64)
    gaps = np.array([len(each) + 1 for each in transcripts])
    opening = gaps.cumsum() - gaps
    _, gap = ranges(opening, gaps - 1)
    return _lay_out(lexicon, words, gap=gap, opening=opening, gaps=int(gaps.sum()))


def _lay_out(
    lexicon: Spellings, words: IntArray, *, gap: IntArray, opening: IntArray, gaps: int
) -> Spelled:
    """Put each word after its `gap`, which rises, and before the next. A loop has only one.

    `opening` has each transcript's first gap. The gap before that one ends a transcript.
    """
    place, spelling = ranges(lexicon.first[words], lexicon.choices[words])
    length, gap = lexicon.length[spelling], gap[place]  # One for each pronunciation.
    owner, at = ranges(lexicon.begin[spelling], length)  # One for each phone, which is an arc.
    last = length.cumsum() - 1
    first, width = last - length + 1, 1 + (lexicon.silence is not None)
    # Each gap's states come before those inside the words that follow it.
    inside = np.bincount(gap.repeat(length - 1), minlength=gaps)
    ready = inside.cumsum() - inside + width * np.arange(1, gaps + 1) - 1  # where words begin
    dst = np.arange(len(at)) - owner + (width * (gap + 1))[owner]
    src, label = dst - 1, lexicon.phone[at]
    src[first], dst[last] = ready[gap], ready[(gap + 1) % gaps]
    word, weight = np.full(len(at), EPSILON), np.zeros(len(at))
    word[first], weight[first] = words[place], lexicon.weight[spelling]
    start, final = np.full((2, width * gaps + len(at) - len(length)), -np.inf)
    start[ready[opening]] = final[ready[opening - 1]] = 0.0
    if lexicon.silence is not None:
        start[ready[opening] - 1], start[ready[opening]] = lexicon.pause, lexicon.go_on
        src = np.concatenate([src, src[last], ready - 1])
        dst = np.concatenate([dst, dst[last] - 1, ready])
        label = np.concatenate([label, label[last], np.full(gaps, lexicon.silence)])
        word = np.concatenate([word, word[last], np.full(gaps, EPSILON)])
        weight = np.concatenate([weight, weight[last] + lexicon.pause, np.zeros(gaps)])
        weight[last] += lexicon.go_on
    arcs = Arcs(src, dst, label, weight, start, final)
    if not (is_real := weight > -np.inf).all():
        arcs, word = arcs.select(is_real), word[is_real]
    return Spelled(arcs, word, ready[opening] - width + 1)

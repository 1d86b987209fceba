"""Maximum-likelihood n-grams, counted over many transcripts at once."""

from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch

from lattice.errors import InputError
from lattice.graphs.algebra.tables import common
from lattice.graphs.core import values
from lattice.graphs.core.arcs import (
    Arcs,
    FloatArray,
    IntArray,
    join,
    log_sum_by,
    ranges,
    side_by_side,
)
from lattice.graphs.graph import Graph, builds_graph
from lattice.graphs.symbols import SymbolTable
from lattice.limits import require_within

BEGIN, END = -2, -1
"""The labels that stand before and after a transcript."""
_MOST_WINDOWS = 1e30
"""Counts of windows stop here, so that they stay finite."""
_ARCS_AT_ONCE = 200_000
"""Transcripts are counted in groups of about this size, so memory does not grow with a corpus."""


class Counts(NamedTuple):
    """N different n-grams, sorted. Each is one of H histories, and the label that follows it."""

    histories: IntArray  # [H, order - 1], sorted; the first holds only `BEGIN`
    src: IntArray  # [N] its history
    dst: IntArray  # [N] the history after it, or -1 if its label is `END`
    label: IntArray  # [N]
    log_count: FloatArray  # [N] the log of how often it is expected
    symbols: SymbolTable | None


@builds_graph
def estimate_ngram(transcripts: Iterable[Iterable[int] | Graph], order: int) -> Graph:
    """Return the unsmoothed n-gram of `transcripts`: a state for each history, and no back-off.

    A transcript is a sequence of labels, or a graph without cycles. A graph counts once, shared
    among its paths by their probabilities. The probabilities of all label sequences sum to 1, and
    one with an n-gram that was never seen has none. State 0 is the start.

    >>> bigram = estimate_ngram([[0, 1], [0, 0]], order=2)
    >>> bigram.label, bigram.weight.exp()
    (tensor([0, 0, 1]), tensor([1.0000, 0.3333, 0.3333], dtype=torch.float64))
    """
    counts = count_ngrams(transcripts, order)
    return maximum_likelihood(counts, np.arange(len(counts.histories)))


def count_ngrams(transcripts: Iterable[Iterable[int] | Graph], order: int) -> Counts:
    """Count the n-grams of `transcripts`, which are as in `estimate_ngram`."""
    if not isinstance(order, Integral) or int(order) < 1:
        raise InputError(f"order is {order!r}, but must be a whole number, 1 or more")
    require_within("ngram_order", int(order), "order is {}")
    if isinstance(transcripts, str) or not isinstance(transcripts, Iterable):
        raise InputError(f"transcripts must be a list, but is {type(transcripts).__name__}")
    tables: list[SymbolTable | None] = []
    ngrams, count = np.zeros((0, 1), np.int64), np.zeros(0)
    for group in _groups(transcripts):
        walk, visits, longest = _as_walks([arcs for arcs, _ in group], len(tables))
        # A window that is wider than the longest transcript only holds more of `BEGIN`.
        width = min(int(order), longest + 1)
        _refuse_too_many(walk, visits, width)
        new, more = _count(walk, visits, width)
        ngrams, count = _merged(_stacked(ngrams, new), np.append(count, more))
        tables += [table for _, table in group]
    if not tables:
        raise InputError("transcripts is empty, but must hold at least one")
    symbols = common(tables, "symbols", "transcripts")
    is_end = ngrams[:, -1] == END
    size, history = _number_rows(np.concatenate([ngrams[:, :-1], ngrams[~is_end, 1:]]))
    src, dst = history[: len(ngrams)], np.full(len(ngrams), -1)
    dst[~is_end] = history[len(ngrams) :]
    histories = np.empty((size, ngrams.shape[1] - 1), np.int64)
    histories[src] = ngrams[:, :-1]
    return Counts(histories, src, dst, ngrams[:, -1], count, symbols)


def maximum_likelihood(counts: Counts, state: IntArray) -> Graph:
    """Return the unsmoothed model in which each history has its `state`, [H].

    Histories may share a state, if after any label they still do.
    """
    size, base = int(state.max()) + 1, int(counts.label.max()) - END + 1
    key = state[counts.src] * base + counts.label - END
    _, first, arc = np.unique(key, return_index=True, return_inverse=True)
    src, label = state[counts.src[first]], counts.label[first]
    count, is_end = log_sum_by(arc, counts.log_count, len(first)), label == END
    weight = count - log_sum_by(src, count, size)[src]
    return Graph(
        src=src[~is_end],
        dst=state[counts.dst[first[~is_end]]],
        label=label[~is_end],
        weight=weight[~is_end],
        start=np.where(np.arange(size) == 0, 0.0, -np.inf),
        final=log_sum_by(src[is_end], weight[is_end], size),
        symbols=counts.symbols,
    )


def _groups(transcripts: Iterable[Any]) -> Iterator[list[tuple[Arcs, SymbolTable | None]]]:
    group, size = [], 0
    for at, transcript in enumerate(transcripts):
        arcs = _arcs_of(transcript, f"transcripts[{at}]")
        group.append((arcs, transcript.symbols if isinstance(transcript, Graph) else None))
        size += len(arcs.src) + 1
        if size >= _ARCS_AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group


def _stacked(*parts: IntArray) -> IntArray:
    """Return all the rows of `parts`, the narrower ones with `BEGIN` before them."""
    width = max(part.shape[1] for part in parts)
    return np.concatenate(
        [
            np.pad(part, [(0, 0), (width - part.shape[1], 0)], constant_values=BEGIN)
            for part in parts
        ]
    )


def _merged(ngrams: IntArray, count: FloatArray) -> tuple[IntArray, FloatArray]:
    """Return each n-gram once, in order, with its counts summed."""
    size, which = _number_rows(ngrams)
    distinct = np.empty((size, ngrams.shape[1]), np.int64)
    distinct[which] = ngrams
    return distinct, log_sum_by(which, count, size)


def _arcs_of(transcript: Any, name: str) -> Arcs:
    if isinstance(transcript, Graph):
        if transcript._learned and torch.is_grad_enabled():
            raise InputError(f"{name} is learned, but counts have no gradient: use torch.no_grad()")
        return transcript._now().without_epsilons()
    label = values.indices(transcript, name)
    state = np.arange(len(label) + 1)
    start = np.where(state == 0, 0.0, -np.inf)
    return Arcs(state[:-1], state[1:], label, np.zeros(len(label)), start, start[::-1])


def _as_walks(parts: list[Arcs], first: int) -> tuple[Arcs, FloatArray, int]:
    """Return the transcripts from `first` on as one random walk, and each state's log visits.

    The third result is the most arcs on any path, its ending included.

    The arcs out of a state sum to 1, and so do a transcript's starts. Ending is an arc, labelled
    `END`, to one last state.
    """
    sizes = [len(part.start) for part in parts]
    size, owner = sum(sizes), np.repeat(np.arange(len(parts)), sizes)
    src, dst, label, weight, start, final = side_by_side(parts)
    levels = _levels(src, dst, first + owner)
    beta = final.copy()
    for arcs in reversed(levels):
        np.logaddexp.at(beta, src[arcs], weight[arcs] + beta[dst[arcs]])
    total = log_sum_by(owner, start + beta, len(parts))
    if (total == -np.inf).any():
        raise InputError(f"transcripts[{first + total.argmin()}] has no path")
    start = start - total[owner]
    alpha = start.copy()
    for arcs in levels:
        np.logaddexp.at(alpha, dst[arcs], alpha[src[arcs]] + weight[arcs])
    ends = np.flatnonzero(final > -np.inf)
    walk = Arcs(
        src=np.append(src, ends),
        dst=np.append(dst, np.full_like(ends, size)),
        label=np.append(label, np.full_like(ends, END)),
        weight=np.append(weight + beta[dst], final[ends]),
        start=start + beta,
        final=final,
    )
    walk = walk.select(walk.weight > -np.inf)
    return walk._replace(weight=walk.weight - beta[walk.src]), alpha + beta, len(levels)


def _levels(src: IntArray, dst: IntArray, owner: IntArray) -> list[IntArray]:
    """Return the arcs in groups, each arc in a later group than all that lead to it."""
    order, count = np.argsort(src, kind="stable"), np.bincount(src, minlength=len(owner))
    begin, waiting = count.cumsum() - count, np.bincount(dst, minlength=len(owner))
    levels, states = [], np.flatnonzero(waiting == 0)
    while len(states):
        levels.append(order[ranges(begin[states], count[states])[1]])
        states, arrived = np.unique(dst[levels[-1]], return_counts=True)
        waiting[states] -= arrived
        states = states[waiting[states] == 0]
    if waiting.any():
        raise InputError(f"transcripts[{owner[waiting.argmax()]}] has a cycle, but must have none")
    return levels


def _refuse_too_many(walk: Arcs, visits: FloatArray, order: int) -> None:
    """Refuse at once if graphs with many paths may hold more n-grams than there is room for."""
    paths = (visits > -np.inf).astype(np.float64)  # [S] the windows that end in each state
    labels, most = len(np.unique(walk.label)) + 1, 1.0
    for _ in range(order):
        leaving = paths[walk.src]
        require_within("arcs", leaving.sum(), f"counting {order}-grams may take {{}} arcs or more")
        arriving = np.bincount(walk.dst, leaving, minlength=len(visits) + 1)[:-1]
        most *= labels  # However many paths there are, they spell no more windows than this.
        paths = np.minimum(arriving + (walk.start > -np.inf), min(most, _MOST_WINDOWS))


def _count(walk: Arcs, visits: FloatArray, order: int) -> tuple[IntArray, FloatArray]:
    """Return the [N, order] n-grams and the logs of their expected counts.

    A window opens at every state, and grows by one arc in each round. Windows that open before a
    transcript join later, at its start, filled with `BEGIN`.
    """
    starts, base = np.flatnonzero(walk.start > -np.inf), int(walk.label.max()) + 2
    state = np.flatnonzero(visits > -np.inf)
    weight, window, size = visits[state], np.zeros_like(state), 1
    rounds = []  # Each window's key: the shorter window that it continues, and its last label.
    for length in range(order):
        if length:
            keys, which = np.unique(state * size + window, return_inverse=True)
            state = np.append(keys // size, starts)
            window = np.append(keys % size, np.full_like(starts, size))
            weight = np.append(log_sum_by(which, weight, len(keys)), walk.start[starts])
        before, arc = join(state, walk.src)
        keys, window = np.unique(window[before] * base + walk.label[arc] + 1, return_inverse=True)
        state, weight, size = walk.dst[arc], weight[before] + walk.weight[arc], len(keys)
        rounds.append(keys)
    ngrams, shorter = np.empty((size, order), np.int64), np.arange(size)
    for column, keys in reversed(list(enumerate(rounds))):
        # The window after a round's last is the one that holds only `BEGIN`.
        has_label = shorter < len(keys)
        key = keys[np.where(has_label, shorter, 0)]
        ngrams[:, column] = np.where(has_label, key % base - 1, BEGIN)
        shorter = np.where(has_label, key // base, np.iinfo(np.int64).max)
    return ngrams, log_sum_by(window, weight, size)


def _number_rows(rows: IntArray) -> tuple[int, IntArray]:
    """Return how many different rows there are, and each row's rank among them."""
    number, base = np.zeros(len(rows), np.int64), int(rows.max(initial=0)) - BEGIN + 1
    for column in rows.T:
        number = np.unique(number * base + column - BEGIN, return_inverse=True)[1]
    return int(number.max()) + 1, number

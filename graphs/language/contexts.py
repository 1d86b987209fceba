"""N-grams whose histories differ in length: held to a number of states, smoothed, or both.

A context is the end of a history: its last few labels. After any labels, the model is in the
longest context that it has kept. No arc backs off, so a sequence has one path at most.
"""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lattice.graphs.core.arcs import FloatArray, IntArray, log_sum_by
from lattice.graphs.graph import Graph
from lattice.graphs.language.ngram import BEGIN, END, Counts, maximum_likelihood
from lattice.limits import require_within

Mask = NDArray[np.bool_]


class _Tree(NamedTuple):
    """The K contexts of H histories of W labels, numbered by rising length. Context 0 is empty."""

    ending: IntArray  # [W + 1, H] each history's context of each length, or else its longest
    length: IntArray  # [K]
    parent: IntArray  # [K] the context without its first label
    prefix: IntArray  # [K] the context without its last label
    last: IntArray  # [K] that label


def shortened_ngram(counts: Counts, *, labels: IntArray | None, most_states: int | None) -> Graph:
    """Return an n-gram of at most `most_states` states, with the contexts that matter most.

    Given sorted `labels`, it is smoothed, so that every sequence of them has a path. Either all
    arcs into a state have one label, or there is no room for a bigram and the result is a unigram.
    State 0 is the start.
    """
    tree = _tree(counts, labels)
    is_kept, is_state = _choose(counts, tree, labels, most_states)
    if labels is not None:
        return _smoothed(counts, tree, labels, is_kept, is_state)
    longest = np.where(is_kept[tree.ending], tree.ending, 0).max(0)
    return maximum_likelihood(counts, (is_state.cumsum() - 1)[longest])


def _tree(counts: Counts, labels: IntArray | None) -> _Tree:
    """Each of `labels` is a context, even if it was never seen."""
    histories, size = counts.histories, len(counts.histories)
    base = int(max(histories.max(initial=0), 0 if labels is None else labels[-1])) - BEGIN + 1
    ending, keys, total = [np.zeros(size, np.int64)], [np.zeros(1, np.int64)], 1
    growing = np.arange(size)
    for column in histories.T[::-1]:
        key = ending[-1][growing] * base + column[growing] - BEGIN
        keys.append(np.union1d(key, labels - BEGIN if labels is not None and total == 1 else key))
        ending.append(ending[-1].copy())
        ending[-1][growing] = total + keys[-1].searchsorted(key)
        total += len(keys[-1])
        growing = growing[column[growing] != BEGIN]  # Nothing stands before the beginning.
    parent, first = np.divmod(np.concatenate(keys), base)
    last = first + BEGIN  # Right for contexts of one label. The longer ones follow.
    prefix, goes_on = np.zeros(total, np.int64), counts.label != END
    src, dst = counts.src[goes_on], counts.dst[goes_on]
    for shorter, longer in itertools.pairwise(ending):
        prefix[longer[dst]], last[longer[dst]] = shorter[src], counts.label[goes_on]
    length = np.arange(len(keys)).repeat([len(each) for each in keys])
    return _Tree(np.stack(ending), length, parent, prefix, last)


def _choose(
    counts: Counts, tree: _Tree, labels: IntArray | None, most_states: int | None
) -> tuple[Mask, Mask]:
    """Return [K] twice: the contexts to keep, and those of them that the model can be in."""
    size = len(tree.length)
    rank = np.arange(size)
    if most_states is not None:
        rank = np.argsort(np.argsort(-_worth(counts, tree), kind="stable"))
    # A context is no state once longer ones have taken all the histories that could lead to it.
    children = np.bincount(tree.parent[1:], minlength=size)
    replaced = np.zeros(size, np.int64)  # by the context of this rank
    np.maximum.at(replaced, tree.parent[1:], rank[1:])
    replaced[children < (1 if labels is None else len(labels) + 1)] = size
    states = np.cumsum(1 - np.bincount(replaced, minlength=size + 1)[:size])  # up to each rank
    bigram = int(np.count_nonzero(tree.length <= 1))
    kept = size
    if most_states is not None:
        fits = states[bigram - 1 :] <= most_states
        kept = bigram - 1 + int(fits.sum()) if fits[0] else 1
    return rank < kept, (rank < kept) & (replaced >= kept)


def _worth(counts: Counts, tree: _Tree) -> FloatArray:
    """Return [K]: the log-likelihood that each context adds to its parent's.

    A context needs its parent and its prefix, so those are worth at least as much.
    """
    size, base = len(tree.length), int(counts.label.max()) - END + 1
    worth, times, before = np.zeros(size), np.exp(counts.log_count), np.zeros(len(counts.log_count))
    for ending in tree.ending:
        context = ending[counts.src]
        pairs, pair = np.unique(context * base + counts.label - END, return_inverse=True)
        weight = log_sum_by(pair, counts.log_count, len(pairs))[pair]
        weight -= log_sum_by(context, counts.log_count, size)[context]
        worth += np.bincount(context, times * (weight - before), size)
        before = weight
    worth[tree.length <= 1] = np.inf
    for length in range(int(tree.length[-1]), 1, -1):
        own = np.flatnonzero(tree.length == length)
        for needed in tree.parent, tree.prefix:
            np.maximum.at(worth, needed[own], worth[own])
    return worth


def _smoothed(
    counts: Counts, tree: _Tree, labels: IntArray, is_kept: Mask, is_state: Mask
) -> Graph:
    """Interpolate each context with its parent, by Witten and Bell's rule.

    The parent counts as often as the context has different successors. One that is expected less
    than once counts in part. The empty context's parent gives every label the same probability.
    """
    kept, row, width = np.flatnonzero(is_kept), is_kept.cumsum() - 1, len(labels) + 1
    require_within("arcs", len(kept) * len(labels), "the smoothed n-gram would have {} arcs")
    column = np.where(counts.label == END, len(labels), labels.searchsorted(counts.label))
    weight = np.full((len(kept), width), -np.log(width))  # The last column is for ending.
    dst = np.zeros((len(kept), len(labels)), np.int64)
    for length in range(int(tree.length[kept[-1]]) + 1):
        own = kept[tree.length[kept] == length]
        rows, parents = row[own], row[tree.parent[own]]
        context = tree.ending[length, counts.src]
        seen = np.flatnonzero(is_kept[context] & (tree.length[context] == length))
        cell = (row[context[seen]] - rows[0]) * width + column[seen]
        count = log_sum_by(cell, counts.log_count[seen], len(own) * width).reshape(-1, width)
        times = np.exp(count)
        share = np.minimum(times, 1).sum(1, keepdims=True).clip(min=1)
        mixed = np.logaddexp(count, np.log(share) + weight[parents])
        weight[rows] = mixed - np.log(times.sum(1, keepdims=True) + share)
        dst[rows] = dst[parents]
        longer = kept[(tree.length[kept] == length + 1) & (tree.last[kept] != BEGIN)]
        dst[row[tree.prefix[longer]], labels.searchsorted(tree.last[longer])] = longer
    rows = row[is_state]
    return Graph(
        src=np.arange(len(rows)).repeat(len(labels)),
        dst=(is_state.cumsum() - 1)[dst[rows].ravel()],
        label=np.tile(labels, len(rows)),
        weight=weight[rows, :-1].ravel(),
        start=np.where(np.arange(len(rows)) == 0, 0.0, -np.inf),
        final=weight[rows, -1],
        symbols=counts.symbols,
    )

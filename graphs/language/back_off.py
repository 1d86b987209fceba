"""A back-off n-gram model as an automaton in flat arrays."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lattice.graphs.core.arcs import FloatArray, IntArray
from lattice.graphs.language.arpa_text import BEGIN, END, Arpa

Indices = NDArray[np.int32]

_RUN = 4096


class BackOff(NamedTuple):
    """S states and A arcs. A word that has no arc at a state is tried at that state's `shorter`.

    A state is a history that some n-gram continues. Shorter ones come first, and 0 is the empty
    one. After any other history every word backs off, so an arc goes straight to the state that
    this leads to, and its weight includes the back-off weights on the way. Nothing follows `</s>`,
    so its arcs include none.
    """

    first: Indices  # [S + 1] where each state's arcs begin
    word: Indices  # [A] rising within a state
    weight: FloatArray  # [A]
    dst: Indices  # [A]
    shorter: Indices  # [S]
    back_off: FloatArray  # [S] the weight of going to `shorter`
    start: int
    start_weight: float


class _Tree(NamedTuple):
    """E n-grams: the empty one, those listed, and the beginnings of those, which may be unlisted.

    An n-gram's key is `history * size + word`, where `history` is the index of the n-gram without
    its last word. The keys rise, so n-grams are sorted by order, and found by binary search.
    """

    size: int  # of the vocabulary
    key: IntArray  # [E]
    weight: FloatArray  # [E] NaN if it is not listed
    back_off: FloatArray  # [E]
    orders: list[slice]  # the indices of the 1-grams, the 2-grams and so on


def build(arpa: Arpa, *, each_word: bool = False) -> BackOff:
    """Return the automaton that gives each sentence the score that the ARPA format defines.

    With `each_word`, every history with a back-off weight is a state, so no arc pays one early.
    """
    tree = _tree(arpa)
    history, word = np.empty(len(tree.key), np.int32), np.empty(len(tree.key), np.int32)
    np.divmod(tree.key, tree.size, out=(history, word), casting="unsafe")
    suffix = _link_suffixes(tree, history, word)
    is_state = each_word & (tree.back_off != 0) & (word != arpa.words.index(END))
    is_state[history[1:]] = is_state[0] = True
    # For each n-gram as a history: the state that it backs off to, and the weight of doing so.
    state, passed = np.cumsum(is_state, dtype=np.int32) - 1, np.zeros(len(word))
    shorter, back_off = np.zeros_like(state), tree.back_off
    for order in tree.orders:
        shorter[order] = state[suffix[order]]
        back_off[order] += passed[suffix[order]]
        state[order] = np.where(is_state[order], state[order], shorter[order])
        passed[order] = np.where(is_state[order], 0.0, back_off[order])
    begin = _find(tree.key, np.array([arpa.words.index(BEGIN)])).clip(0)[0]
    weight = np.add(tree.weight, passed, out=tree.weight, where=word != arpa.words.index(END))
    begins = history[1:].searchsorted(np.flatnonzero(is_state).astype(np.int32))
    return BackOff(
        first=np.append(begins, len(word) - 1).astype(np.int32),
        word=word[1:],
        weight=weight[1:],
        dst=state[1:],
        shorter=shorter[is_state],
        back_off=back_off[is_state],
        start=int(state[begin]),
        start_weight=float(passed[begin]),
    )


def _tree(arpa: Arpa) -> _Tree:
    size, keys, weights, back_offs = len(arpa.words), [np.array([-1])], [np.zeros(1)], [np.zeros(1)]
    orders, count = [], 1
    # For each listed n-gram that is longer than those placed so far, the index of its beginning.
    histories = [np.zeros(len(listed.weight), np.int64) for listed in arpa.orders]
    for at, listed in enumerate(arpa.orders):
        own, *longer = (
            history * size + each.words[:, at]
            for history, each in zip(histories, arpa.orders[at:], strict=True)
        )
        by_key = own.argsort()
        key, weight, back_off = own[by_key], listed.weight[by_key], listed.back_off[by_key]
        places = [_find(key, each) for each in longer]
        if any((place < 0).any() for place in places):  # Pruning can leave a history unlisted.
            missing = [each[place < 0] for each, place in zip(longer, places, strict=True)]
            added = np.unique(np.concatenate(missing))
            where = key.searchsorted(added)
            key, weight = np.insert(key, where, added), np.insert(weight, where, np.nan)
            back_off = np.insert(back_off, where, 0.0)
            places = [_find(key, each) for each in longer]
        histories = [count + place for place in places]
        keys.append(key)
        weights.append(weight)
        back_offs.append(back_off if longer else np.zeros_like(back_off))
        orders.append(slice(count, count := count + len(key)))
    return _Tree(
        size, np.concatenate(keys), np.concatenate(weights), np.concatenate(back_offs), orders
    )


def _link_suffixes(tree: _Tree, history: Indices, word: Indices) -> Indices:
    """Return each n-gram's longest proper suffix in the tree, and weigh those that are unlisted."""
    suffix = np.zeros_like(word)
    for at, order in enumerate(tree.orders):
        todo = np.arange(order.start, order.stop, dtype=np.int32)
        tried, passed = history[order], np.zeros(len(todo))
        while at and len(todo):
            passed, tried = passed + tree.back_off[tried], suffix[tried]
            wanted = tried.astype(np.int64) * tree.size + word[todo]
            found = _find(tree.key[: order.start], wanted)
            suffix[todo] = found.clip(0)
            unlisted = np.flatnonzero((found >= 0) & np.isnan(tree.weight[todo]))
            tree.weight[todo[unlisted]] = passed[unlisted] + tree.weight[found[unlisted]]
            is_left = (found < 0) & (tried > 0)
            todo, tried, passed = todo[is_left], tried[is_left], passed[is_left]
        # What is still unlisted ends in a word that has no 1-gram, as `<s>` may not.
        tree.weight[order][np.isnan(tree.weight[order])] = -np.inf
    return suffix


def _find(keys: IntArray, wanted: IntArray) -> IntArray:
    """Return where each of `wanted` is among the rising `keys`, or -1.

    They are looked for in rising order, and a run at a time among just the keys that it spans. That
    keeps the search short, and in the processor's cache.
    """
    order, found = wanted.argsort(), np.full_like(wanted, -1)
    for begin in range(0, len(wanted), _RUN):
        run = order[begin : begin + _RUN]
        rising = wanted[run]
        low, high = keys.searchsorted([rising[0], rising[-1] + 1])
        if low < high:
            place = low + keys[low : high - 1].searchsorted(rising)
            found[run] = np.where(keys[place] == rising, place, -1)
    return found

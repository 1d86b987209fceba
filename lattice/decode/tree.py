"""Spellings as a tree, built without a loop over their letters."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lattice.kernels.interface.search import NODE, OUTSIDE, Tree


def code_points(text: str) -> NDArray[np.int32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<i4").astype(np.int32)


def build_tree(
    spellings: Sequence[str],
    words: ArrayLike,
    weights: ArrayLike,
    guesses: ArrayLike,
    *,
    is_gradual: bool = False,
) -> Tree:
    """Return the tree in which each of `spellings`, none of them empty, is one of `words`.

    A node's advance is the best of the `guesses` below it. With `is_gradual`, a guess counts only
    by the share of its letters that lie behind. A node's words are listed best guess first.
    """
    order = np.array(sorted(range(len(spellings)), key=spellings.__getitem__), np.int64)
    listed = [spellings[at] for at in order.tolist()]
    letter, length = code_points("".join(listed)), np.fromiter(map(len, listed), np.int64)
    # From here on, there is one value for each letter of each spelling.
    owner, end = np.arange(len(listed)).repeat(length), length.cumsum()
    begin, above = (end - length)[owner], np.append(0, length)[owner]
    place = np.arange(len(letter))
    depth = place - begin
    # A letter begins a new node once its spelling differs from the one that is sorted before it.
    differs = (depth >= above) | (letter != letter[place - above])
    is_new = np.maximum.accumulate(np.where(differs, place, -1)) >= begin
    by_depth, node = depth.argsort(kind="stable"), np.empty_like(depth)
    node[by_depth] = is_new[by_depth].cumsum() + OUTSIDE
    size = int(is_new.sum()) + OUTSIDE + 1

    advance, letters = np.full(size + 1, -np.inf), np.zeros(size, np.int32)
    shares = (depth + 1) / length[owner] if is_gradual else 1.0
    np.maximum.at(advance, node, np.asarray(guesses, np.float64)[order][owner] * shares)
    letters[node] = letter
    parents, last = np.where(depth > 0, node[place - 1], 0)[is_new], node[end - 1]
    nodes = np.empty(size + 1, NODE)
    nodes["advance"] = advance
    nodes["first_child"] = np.bincount(parents + 1, minlength=size + 1).cumsum() + OUTSIDE + 1
    nodes["first_word"] = np.bincount(last + 1, minlength=size + 1).cumsum()
    order = order[np.lexsort((-np.asarray(guesses, np.float64)[order], last))]
    return Tree(
        nodes, letters, np.asarray(words, np.int32)[order], np.asarray(weights, np.float64)[order]
    )


BARE = build_tree([], [], [], [])
"""Has no spelling."""

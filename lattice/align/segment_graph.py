"""CTC segments that may each be skipped, as a band.

An arc around a segment would have an offset of its own, which no band has. So a skip walks a lane
of states that lie between the segment's own, at two fixed distances. The lane takes steps but must
take no frames: it scores zeros, and the states after it read the scores that many steps late. A
path through the tokens makes up the same lag in a chain of waiting states.

A segment is a row of pairs of states, with a lane state (L) before every `_PAIRS` of them, or
before each of the last few. Its first L is shared by both ways, and its first blank is the gap:

    L  gap a  - b  - c  - d  - e  L  - f  L  wait wait  L  wait unused  (the next segment's L)
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from lattice.graphs.core.arcs import IntArray
from lattice.graphs.graph import Graph
from lattice.queries import best_path

_PAIRS = 5
"""More would save states, but widen the band, which makes tracing a path back dearer."""


class Recording(NamedTuple):
    """What the states of the graph read."""

    log_probs: torch.Tensor  # [T, C]
    gap: torch.Tensor  # [T] the score of a frame that lies in no segment
    blank: int

    def part(self, begin: int, end: int) -> "Recording":
        return Recording(self.log_probs[begin:end], self.gap[begin:end], self.blank)


class _States(NamedTuple):
    """The numbers of the states of N segments with U tokens in all."""

    lane: IntArray  # every L, ending with the one after the last segment
    entry: IntArray  # [N + 1] each segment's first L, and that last one
    token: IntArray  # [U]; the state before each is its blank
    wait: IntArray
    lag: IntArray  # [N + 1] the steps without a frame before each segment, and in all


def _number_states(counts: IntArray) -> _States:
    """Lay out segments of `counts` tokens, none of them 0.

    With `long` and `short` blocks, the lane takes `long + short` steps. The blocks hold
    `_PAIRS * long + short` pairs: those of the tokens, and one for every two of the lane's steps.
    """
    long, short = np.divmod(2 * counts, 2 * _PAIRS - 1)
    steps = long + short
    pairs = counts + steps // 2
    segment = np.repeat(np.arange(len(counts)), pairs)
    place = np.arange(len(segment)) - (pairs.cumsum() - pairs)[segment]
    begins_block = (place % _PAIRS == 0) | (place >= _PAIRS * long[segment])
    second = 2 * np.arange(len(segment)) + begins_block.cumsum() + 1
    is_token, is_last = place < counts[segment], place == pairs[segment] - 1
    end = second[-1] + 1
    return _States(
        lane=np.append(second[begins_block] - 2, end),
        entry=np.append(second[place == 0] - 2, end),
        token=second[is_token],
        # Entering the next L takes the last step of the wait.
        wait=np.union1d(second[~is_token] - 1, second[~is_token & ~is_last]),
        lag=np.append(0, steps.cumsum()),
    )


def _graph(states: _States, tokens: IntArray, label: IntArray, skip_penalty: float) -> Graph:
    """`label` [S] is the column that each state reads."""
    lane, entry, token, wait, _ = states
    blank, last_gap = token - 1, entry[-1:] + 1
    chain = np.sort(np.concatenate([entry, blank, token, wait, last_gap]))
    loops = np.concatenate([blank, token, last_gap])
    # A token may leave out its blank, unless it repeats the one before.
    is_new = np.diff(tokens, prepend=-1) != 0
    before_blank = chain[np.searchsorted(chain, blank[is_new]) - 1]
    # Of equal paths, the one that stays wins, and then the one that skips nothing.
    src = np.concatenate([loops, chain[:-1], before_blank, lane[:-1]])
    dst = np.concatenate([loops, chain[1:], token[is_new], lane[1:]])
    weight = np.zeros(len(src))
    weight[1 - len(lane) :] = np.where(np.isin(lane[:-1], entry), -skip_penalty, 0)
    start, final = np.full((2, len(label)), -math.inf)
    start[0] = final[-2:] = 0
    return Graph(src=src, dst=dst, label=label[dst], weight=weight, start=start, final=final)


def token_frames(
    recording: Recording, segments: Sequence[IntArray], skip_penalty: float
) -> IntArray | None:
    """Return [U, 2]: each token's first frame and its end on the best path, or -1 if it is skipped.

    No segment may be empty. Without a path, the result is None.
    """
    log_probs, gap, blank = recording
    tokens, counts = np.concatenate(segments), np.array([len(each) for each in segments])
    states = _number_states(counts)
    classes, column = np.unique(np.append(tokens, blank), return_inverse=True)
    gap_column, zero_column, width = len(classes), len(classes) + 1, len(classes) + 2

    # The rows of this view overlap, so `width` columns further left is one frame earlier.
    most = int(states.lag[-1])
    rows = pad(log_probs[:, torch.from_numpy(classes)].to(gap.dtype), (0, 2, most, most))
    rows[most : most + len(gap), gap_column] = gap
    scores = rows.contiguous().as_strided((1, len(gap) + most, (most + 1) * width), (0, width, 1))

    lag = np.repeat(states.lag[:-1], counts)
    label = np.full(states.entry[-1] + 2, zero_column)
    label[states.token] = (most - lag) * width + column[:-1]
    label[states.token - 1] = (most - lag) * width + column[-1]
    label[states.entry + 1] = (most - states.lag) * width + gap_column
    graph = _graph(states, tokens, label, skip_penalty)
    path = best_path(scores, graph, validate=False, dtype=torch.float64)
    if not path.score.isfinite():
        return None
    visited = path.states[0].numpy(force=True)  # It never falls, so it can be searched.
    first, end = (np.searchsorted(visited, states.token + each) for each in (0, 1))
    return np.where((first < end)[:, None], np.stack([first - lag, end - lag], 1), -1)

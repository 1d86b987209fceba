"""Aligning the segments of a long recording piece by piece.

Where any segment may be skipped, any frame can meet any token, so a search costs their product.
Short excerpts of the transcript are therefore aligned first, over the whole recording. They only
say where the pieces begin and end. The pieces overlap, and each is searched in full.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lattice.align.segment_graph import Recording, token_frames
from lattice.graphs.core.arcs import IntArray

_MOST_AT_ONCE = 5e8
"""Frames times tokens, up to which a recording is searched whole: about a quarter of an hour."""

_EXCERPT, _EVERY = 27, 162
"""An excerpt's tokens, and those from the start of one to the next."""

_STRIDE = 1000
"""The fewest tokens from one anchor to the next."""


class Anchor(NamedTuple):
    """A frame at which a part of a segment is heard."""

    segment: int
    frame: int


def frames_by_pieces(
    recording: Recording, segments: Sequence[IntArray], skip_penalty: float
) -> IntArray | None:
    """Return `token_frames`, in a fraction of its time if the recording is long."""
    begins, frames = np.cumsum([0, *map(len, segments)]), len(recording.gap)
    # Each piece has a path if every frame may be a gap, and every segment may be skipped.
    may_cut = skip_penalty < math.inf and bool(recording.gap.isfinite().all())
    if frames * int(begins[-1]) <= _MOST_AT_ONCE or not may_cut:
        return token_frames(recording, segments, skip_penalty)

    end = Anchor(len(segments), frames)
    anchors = [Anchor(0, 0), *_find_anchors(recording, segments, begins), end]
    result, first_frame = np.full((begins[-1], 2), -1), 0
    # A piece reaches one anchor further than what is kept of it, as its own end may be wrong.
    for at, begin in enumerate(anchors[: max(len(anchors) - 2, 1)]):
        reach = anchors[min(at + 2, len(anchors) - 1)]
        kept = end if reach is end else anchors[at + 1]
        part = recording.part(first_frame, max(reach.frame, first_frame))
        found = token_frames(part, segments[begin.segment : reach.segment], skip_penalty)
        if found is None:
            return None
        found = found[: begins[kept.segment] - begins[begin.segment]]
        found[found >= 0] += first_frame
        result[begins[begin.segment] : begins[kept.segment]] = found
        first_frame = max(first_frame, begin.frame, int(found.max()))
    _search_skipped_again(recording, segments, begins, skip_penalty, result)
    return result


def _search_skipped_again(
    recording: Recording,
    segments: Sequence[IntArray],
    begins: IntArray,
    skip_penalty: float,
    result: IntArray,
) -> None:
    """An excerpt that was heard by chance cuts in the wrong place, and so may lose a segment.

    So each run of skipped segments is searched with its neighbours, on all frames they may have.
    """
    is_skipped = np.pad(result[begins[:-1], 0] < 0, 1)
    for begin, after in np.flatnonzero(np.diff(is_skipped)).reshape(-1, 2).tolist():
        first, end = max(begin - 1, 0), min(after + 1, len(segments))
        low, later = result[: begins[first]].max(initial=0), result[begins[end] :, 0]
        part = recording.part(low, later[later >= 0].min(initial=len(recording.gap)))
        found = token_frames(part, segments[first:end], skip_penalty)
        if found is not None:
            result[begins[first] : begins[end]] = np.where(found < 0, -1, found + low)


def _find_anchors(
    recording: Recording, segments: Sequence[IntArray], begins: IntArray
) -> list[Anchor]:
    """Return anchors in rising segments, but not the first. `begins` has each one's first token."""
    tokens = np.concatenate(segments)
    places = [at for at in range(0, len(tokens) - _EXCERPT, _EVERY) if _is_unique(tokens, at)]
    if not places:
        return []
    found = token_frames(recording, [tokens[at : at + _EXCERPT] for at in places], skip_penalty=0)
    anchors, last = list[Anchor](), 0
    if found is not None:
        for at, frame in zip(places, found[::_EXCERPT, 0].tolist(), strict=True):
            segment = int(np.searchsorted(begins, at, side="right")) - 1
            if frame >= 0 and begins[segment] >= last + _STRIDE:
                anchors.append(Anchor(segment, frame))
                last = at
    return anchors


def _is_unique(tokens: IntArray, at: int) -> bool:
    """Return whether the excerpt is heard only once nearby. A refrain fits several places."""
    nearby = tokens[max(at - _EVERY, 0) : at + _EVERY + _EXCERPT]
    windows = np.lib.stride_tricks.sliding_window_view(nearby, _EXCERPT)
    return bool((windows == tokens[at : at + _EXCERPT]).all(1).sum() == 1)

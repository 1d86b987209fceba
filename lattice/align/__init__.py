"""Aligning a transcript with its frames."""

from lattice.align.ctc import TokenSpan, forced_align, merge_tokens
from lattice.align.monotonic import maximum_path
from lattice.align.rnnt import rnnt_align
from lattice.align.segments import align_segments
from lattice.align.warping import Warping, dtw

__all__ = [
    "TokenSpan",
    "Warping",
    "align_segments",
    "dtw",
    "forced_align",
    "maximum_path",
    "merge_tokens",
    "rnnt_align",
]

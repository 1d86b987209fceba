"""Aligning a transcript with its frames."""

from lattice.align.ctc import TokenSpan, forced_align, merge_tokens
from lattice.align.monotonic import maximum_path
from lattice.align.rnnt import rnnt_align
from lattice.align.segments import align_segments

__all__ = [
    "TokenSpan",
    "align_segments",
    "forced_align",
    "maximum_path",
    "merge_tokens",
    "rnnt_align",
]

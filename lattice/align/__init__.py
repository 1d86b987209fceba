"""Aligning a transcript with its frames."""

from lattice.align.ctc import TokenSpan, forced_align, merge_tokens
from lattice.align.rnnt import rnnt_align

__all__ = ["TokenSpan", "forced_align", "merge_tokens", "rnnt_align"]

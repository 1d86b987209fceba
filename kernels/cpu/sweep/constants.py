"""The compile-time constants of a sweep. These are placeholders, which `variants.py` replaces.

Numba drops a branch, without compiling it, only if its test is one such constant, or tests an
argument that is None.
"""

from typing import Any

numbers: Any = None
"""The number format: a module of `formats`."""

BAND = False
"""Whether the layout is a band."""

ACROSS = False
"""Whether lanes are sequences that share a graph, rather than states of one sequence."""

BY_STATE = False
"""Whether labels go by state, rather than by arc."""

FANS = False
"""Whether each block begins with the slots of `plan/fans.py`."""

TILES = False
"""Whether scores whose steps lie side by side are read by `tiles.py`."""

HAS_TO_LOGS = False
"""Whether the format can turn all lanes of a value into logs at once."""

LANES = 8
"""The numbers in a vector."""

SPAN = 8
"""The states in a vector: 1 if `ACROSS`, else `LANES`."""

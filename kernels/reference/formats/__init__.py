"""The table of the reference's number formats. Each module of this folder is one, and defines:

- `SEMIRINGS`: the semirings that it serves;
- `from_log(logs, change)`: scores or weights as values. `change` is their direction, if any;
- `times(a, b)`, and `plus_by(values, group, size)`, which adds up [B, N] values into [B, size];
- `share(paths, total)`, the posterior of some paths; or, for a `Selective` semiring,
  `key(values)`, whose largest element marks the value that a sum keeps.

A value is always a log, with `-inf` for zero.
"""

from types import ModuleType

from lattice.kernels.interface import formats_in
from lattice.semirings import Semiring

FORMATS = formats_in(__name__)


def format_for(semiring: Semiring) -> ModuleType:
    """Return the format in which `semiring` is computed."""
    for each in FORMATS.values():
        if isinstance(semiring, each.SEMIRINGS):
            return each
    raise NotImplementedError(f"the reference back end has no number format for {semiring}")

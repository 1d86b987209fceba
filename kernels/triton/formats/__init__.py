"""The number formats: how the kernels hold a semiring's values, and calculate with them.

Each module here is one format, and adding a module is all that it takes to add one. A kernel gets
its format as the constant `numbers`, and never looks inside a value. A *word* is an int64, so that
it takes one load or one gather. A *log* is what the caller gives and gets: a float64, or in
`Expectation` a pair of them. Below, an `index` counts values, and a masked load gives zero.

Every format defines these. Those with `@` are Triton helpers, which work on whole tiles.

    serves(semiring, precise)             whether it is the format for such a sweep
    WORDS                                 the words that a value takes in memory
    ARCS_AT_ONCE                          how many arcs of a state a thread has registers for
    @ zeros(SIZE)                         a tile of the semiring's zero
    @ times(a, b), plus(a, b)             the semiring's product and sum
    @ plus_along(value)                   the sum over the first axis
    @ from_log(log)                       the value of a score or a weight
    @ with_change(value, changes, place, mask)
                                          a score's value, with its part of the sweep's direction
    @ load(words, index, mask), store(words, index, value, mask)
    @ load_log(logs, index, mask), store_log(logs, index, value, mask)

A format of one word also runs in `band_sweep`, which needs:

    @ to_log(value)                       the inverse of `from_log`
    @ pack(value), unpack(word, mask)     to and from the word
    @ reshape(value, SLOTS, BLOCK)        a flat tile as [SLOTS, BLOCK]

A format for a `Selective` semiring is traced back, which needs:

    @ key(value)                          a float64: highest for what `plus` keeps, `-inf` for zero

A format for any other semiring has posteriors, which are added up in `fixed_point`:

    SUM_TYPE                              the narrowest integers that are precise enough for them
    units(sweep, total)                   [B] factors that bring them within ±1, or None if they are
    @ as_divisor(total, units, sequence)  what `posterior` needs of the total
    @ posterior(paths, divisor)           the share that `paths` have of the total, in those units
    @ collect(sums, share, mask)          adds such a share to a fixed-point sum
    to_posteriors(sweep, sums, totals, units), to_counts(sweep, sums, units)
                                          the finished sums as floats

A score or weight of NaN or `+inf` becomes a huge finite value, the poison. It outweighs every path
without it and vanishes with every impossible one, so no maximum ever sees a NaN. On the way back
to a log, a poisoned value becomes NaN.
"""

import functools
import hashlib
from types import ModuleType
from typing import Any

import triton
from lattice.errors import InputError
from lattice.kernels.interface import Sweep, formats_in


class Format:
    """A format's module, in a form that Triton takes as a constant argument of a kernel."""

    def __init__(self, name: str, module: ModuleType) -> None:
        self.name, self.module = name, module

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def __repr__(self) -> str:
        """Triton tells the compiled variants of a kernel apart by this, within one process."""
        return self.name

    @functools.cached_property
    def cache_key(self) -> str:
        """Triton adds this to a kernel's key on disk, so that editing a format recompiles.

        A helper's own key covers its source, and all the helpers and constants that it uses.
        """
        parts = [
            (name, getattr(member, "cache_key", member))
            for name, member in sorted(vars(self.module).items())
            if isinstance(member, triton.JITFunction | int)
        ]
        return hashlib.sha256(repr((self.name, parts)).encode()).hexdigest()


FORMATS = {name: Format(name, module) for name, module in formats_in(__name__).items()}


def format_for(sweep: Sweep) -> Format:
    """Return the format that serves the sweep's semiring at its precision."""
    for numbers in FORMATS.values():
        if numbers.serves(sweep.semiring, sweep.precise):
            return numbers
    raise InputError(
        f"the triton back end has no number format for {sweep.semiring!r}; "
        f"its formats are {', '.join(FORMATS)}"
    )

"""The number formats: how the kernels hold a semiring's values, and calculate with them.

Each module here is one format, and adding a module is all that it takes to add one. A kernel gets
its format as the constant `numbers`, and never looks inside a value. A *word* is an int64, so that
it takes one load or one gather. A *log* is what the caller gives and gets: a float64, or in
`Expectation` a pair of them. Below, an `index` counts values, and a masked load gives zero.

Every format defines these. Those with `@` are Triton helpers, which work on whole tiles.

    serves(semiring, precise)             whether it is the usual format for such a sweep
    WORDS                                 the words that a value takes in memory
    ARCS_AT_ONCE                          how many arcs a thread has registers for
    @ zeros(SIZE)                         a tile of the semiring's zero
    @ times(a, b), plus(a, b)             the semiring's product and sum
    @ plus_along(value)                   the sum over the first axis
    @ from_log(log), to_log(value)        the value of a score or a weight, and back

Triton 3.6 forgets the fields' names of what is appended to a tuple, so `times` and `dot` name them
again.

A format of one word also serves `band_sweep` and `grouped_arcs`. It defines `ZERO_WORD`.

A format for a `Selective` semiring is traced back, which needs:

    @ key(value)                          a float64: highest for what `plus` keeps, `-inf` for zero

A format for any other semiring has posteriors, which are added up in `fixed_point`:

    SUM_TYPE                              the narrowest integers that are precise enough for them
    @ as_divisor(total, units, sequence)  what `posterior` needs of the total
    @ posterior(own, opposite, divisor)   the share that the product of two values has of the total

`_defaults.py` has these for a format that leaves them out:

    @ dot(values, weights)                the sum of the products of two tuples
    @ pack(value), unpack(word)           to and from a single word
    @ load(words, index, mask), store(words, index, value, mask)
    @ load_log(logs, index, mask), store_log(logs, index, value, mask)
    CONVERTS_SLOWLY                       whether a score's word is worth keeping for other arcs
    SHARES_A_SCALE                        whether a row has one scale
    @ with_change(value, changes, place, mask)
                                          a score's value, with its part of the sweep's direction
    units(sweep, total)                   [B] factors that bring posteriors within ±1, or None
    @ collect(sums, share, mask)          adds a share, in those units, to a fixed-point sum
    @ from_sum(whole, kind, divisor), to_counts(sweep, sums, units)
                                          the finished sums as floats

`split`, `logs` and `scaled` are first tries: `tries_for` says what redoes the sequences that they
cannot hold.

A format that `SHARES_A_SCALE` stores no logs itself. It gives NaN for what it cannot hold, and has:

    @ magnitude(value)                    a uint32 that grows with a value, and is huge for NaN
    @ rescaling(largest)                  a row's factor, by its largest, and its scale's change
    @ rescaled(value, factor)
    @ divisor_at(divisor, scale)          the divisor for products of this scale, and if it is safe

In any other format, a score or weight of NaN or `+inf` becomes a huge finite value, the poison. It
outweighs every path without it and vanishes with every impossible one, so no maximum ever sees a
NaN. On the way back to a log, a poisoned value becomes NaN.
"""

import functools
import hashlib
from types import FunctionType, ModuleType
from typing import Any

import triton
import triton.language as tl
from lattice.errors import InputError
from lattice.kernels.interface import formats_in
from lattice.kernels.interface.sweeps import Sweep
from lattice.kernels.triton.formats import _defaults
from lattice.kernels.triton.jit import helper
from lattice.semirings import Leaky, Log, Semiring


class Format:
    """A format's module, in a form that Triton takes as a constant argument of a kernel."""

    def __init__(self, name: str, module: ModuleType) -> None:
        self.name, self._members = name, {**vars(_defaults), **vars(module)}
        for key, default in vars(_defaults).items():
            source = getattr(default, "fn", None)
            if key not in vars(module) and source and source.__module__ == _defaults.__name__:
                copy = FunctionType(source.__code__, self._members)
                copy.__annotations__ = source.__annotations__
                self._members[key] = helper(copy)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_members", ()):
            raise AttributeError(name)
        vars(self)[name] = self._members[name]  # The next look-up need not come here.
        return self._members[name]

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
            for name, member in sorted(self._members.items())
            if isinstance(member, triton.JITFunction | tl.constexpr | int)
        ]
        return hashlib.sha256(repr((self.name, parts)).encode()).hexdigest()


FORMATS = {name: Format(name, module) for name, module in formats_in(__name__).items()}


@functools.lru_cache(16)
def format_for(semiring: Semiring, precise: bool) -> Format:
    """Return the format that serves the semiring at that precision."""
    for numbers in FORMATS.values():
        if numbers.serves(semiring, precise):
            return numbers
    raise InputError(
        f"the triton back end has no number format for {semiring!r}; "
        f"its formats are {', '.join(FORMATS)}"
    )


def tries_for(sweep: Sweep) -> list[Format]:
    """Return the formats to sweep in, in order. Each redoes what those before it could not do."""
    usual = format_for(sweep.semiring, sweep.precise)
    if not isinstance(sweep.semiring, Log | Leaky):
        return [usual]
    return [*[FORMATS["scaled"]] * FORMATS["scaled"].tries(sweep), usual, FORMATS["wide"]]

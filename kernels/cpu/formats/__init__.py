"""The number formats: how a sweep stores a semiring's values and computes with them.

Each module here is one format, and says which sweeps it serves. A *value* is one vector's worth of
numbers. *Storage* is a tuple of flat arrays. Functions of values are compiled, and marked `inline`.

Every format defines:

| Name | Meaning |
|---|---|
| `serves(sweep)` | Whether it can compute this `Sweep`. Match the semiring with `isinstance` |
| `LANES`, `DTYPE`, `PARTS` | A value is `PARTS` vectors of `LANES` numbers of `DTYPE` |
| `load`, `store`, `gather`, `broadcast` | Move a value to or from storage |
| `select`, `shifted_up`, `shifted_down` | Rearrange lanes |
| `zero`, `times`, `plus`, `plus_two`, `plus_lanes` | The semiring's arithmetic |
| `from_log`, `to_log` | Convert a vector of float64 logs to a value, and one lane back |

`_single.py` has the third and fourth lines for a value that is a single vector. `_defaults.py` has
what a format may leave out. The rest depends on what the format serves:

| For | It defines | Example |
|---|---|---|
| Best paths | `key_of_log`; its value is one float64 vector of such keys | `tropical.py` |
| Posteriors and counts | `share`, `summand`, `count` | `split.py` |
| Quicker rows of logs | `to_logs`, which converts all lanes | `split.py` |
| A `Direction` | `directed`, and a complex `LOG` | `dual.py` |
| Steps in plain float64 | `PLAIN_PARTS`, and the functions named with "plain" | `split.py` |
| A first try that may fail | `EXACT = False`, `is_accurate` | `scaled.py` |
"""

import functools
from types import ModuleType

from lattice.kernels.cpu.formats import _defaults, _single
from lattice.kernels.cpu.jit import specialise
from lattice.kernels.interface import Sweep, formats_in


def _with_defaults(numbers: ModuleType) -> ModuleType:
    complete = ModuleType(numbers.__name__)
    vars(complete).update({**vars(_defaults), **vars(numbers)})
    return complete


FORMATS = {name: _with_defaults(module) for name, module in formats_in(__name__).items()}
_EXACT = [numbers for numbers in FORMATS.values() if numbers.EXACT]
_INEXACT = [numbers for numbers in FORMATS.values() if not numbers.EXACT]


def formats_for(sweep: Sweep) -> list[ModuleType]:
    """Return the formats to try in turn. The last is accurate, whatever the scores are.

    Those before it are faster, but may fail on some sequences.
    """
    for exact in _EXACT:
        if exact.serves(sweep):
            return [*[numbers for numbers in _INEXACT if numbers.serves(sweep)], exact]
    raise NotImplementedError(
        f"the cpu back end has no number format for {sweep.semiring}: it has {', '.join(FORMATS)}"
    )


@functools.cache
def with_lanes(numbers: ModuleType, lanes: int) -> ModuleType:
    """Return the format with vectors of `lanes`. Only one built on `_single.py` can be resized."""
    if lanes == numbers.LANES:
        return numbers
    return specialise([_single, numbers], f"{numbers.__name__}{lanes}", LANES=lanes)

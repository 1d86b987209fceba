"""The number formats: how a sweep stores a semiring's values and computes with them.

Each module here is one format, and says which semirings it serves. A *value* is one vector of
numbers. *Storage* is a tuple of flat arrays. Functions of values are compiled, and marked `inline`.

Every format defines:

| Name | Meaning |
|---|---|
| `SEMIRINGS` | Those that it serves |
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
| A first try that may fail | `EXACT = False`, `tries`, `is_accurate` | `scaled.py` |
"""

import functools
from types import ModuleType

from lattice.kernels.cpu.formats import _defaults, _single
from lattice.kernels.cpu.jit import specialise
from lattice.kernels.interface import formats_in
from lattice.semirings import Semiring


def _with_defaults(numbers: ModuleType) -> ModuleType:
    complete = ModuleType(numbers.__name__)
    vars(complete).update({**vars(_defaults), **vars(numbers)})
    return complete


FORMATS = {name: _with_defaults(module) for name, module in formats_in(__name__).items()}


@functools.cache
def formats_for(semiring: type[Semiring]) -> tuple[list[ModuleType], ModuleType]:
    """Return the faster formats, which may fail on some sequences, and the exact one."""
    serving = [each for each in FORMATS.values() if issubclass(semiring, each.SEMIRINGS)]
    for exact in [each for each in serving if each.EXACT]:
        return [each for each in serving if not each.EXACT], exact
    raise NotImplementedError(
        f"the cpu back end has no number format for {semiring}: it has {', '.join(FORMATS)}"
    )


@functools.cache
def with_lanes(numbers: ModuleType, lanes: int) -> ModuleType:
    """Return the format with vectors of `lanes`. Only one built on `_single.py` can be resized."""
    if lanes == numbers.LANES:
        return numbers
    return specialise([_single, numbers], f"{numbers.__name__}{lanes}", LANES=lanes)

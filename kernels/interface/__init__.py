"""What a back end offers. Tensors in, tensors out; nothing here knows autograd or any loss.

Arguments have the right shapes and types, but their values may be garbage. A kernel stays inside
its buffers all the same: it clips lengths, and takes a label that is no column as impossible.

| Module | Specifies |
|---|---|
| `sweeps.py` | Sums over paths, best paths, walks, and the fused log-softmax |
| `jobs.py` | The small jobs around a sweep |
| `search.py` | The pruned search, which only the `cpu` back end has |
"""

import importlib
import pkgutil
from types import ModuleType


def formats_in(package: str) -> dict[str, ModuleType]:
    """Return a back end's table of number formats: every module of `package`, by its name.

    Each module says which semirings it serves, so a new format is one new file. A module whose
    name begins with an underscore holds what formats share, and is left out.
    """
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    names = sorted(each.name for each in found if not each.name.startswith("_"))
    return {name: importlib.import_module(f"{package}.{name}") for name in names}

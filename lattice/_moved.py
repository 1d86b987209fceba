"""The names by which pickles find lattice's classes and functions.

A new pickle has the public name, such as `lattice.losses.CTCLoss`, so files may move freely. Older
ones have the name of the file that defined it, which may be gone.
"""

import sys
from types import ModuleType

import torch

_GONE = {
    "lattice": "paths engine.best_path engine.paths",
    "lattice.align": "losses.rnnt_alignment",
    "lattice.graphs": "graphs.kaldi graphs.openfst",
    "lattice.losses": "losses.durations losses.joint_rnnt losses.pruned_rnnt losses.ranges "
    "losses.rnnt losses.simple_rnnt",
    __name__: "losses.module losses.common losses.common.module",
}
"""By the module that has their names now."""

_adopt_weights = None
"""Stands for a hook of stored loss modules, which drop it as they load."""


def publish(module: ModuleType) -> None:
    """Give all in `__all__` its public name, and let `weights_only` load a class by any name."""
    gone = [f"lattice.{each}" for each in _GONE.get(module.__name__, "").split()]
    sys.modules.update(dict.fromkeys(gone, module))
    for name in getattr(module, "__all__", ()):
        value = getattr(module, name)
        if isinstance(value, ModuleType):
            publish(value)
            continue
        if isinstance(value, type):
            paths = {module.__name__, value.__module__, *gone}
            torch.serialization.add_safe_globals([(value, f"{path}.{name}") for path in paths])
        value.__module__ = module.__name__

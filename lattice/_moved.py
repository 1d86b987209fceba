"""The old paths of modules that have moved. Pickles name modules, so those must still load."""

import importlib
import sys

import torch

_MOVED = {
    "graphs.kaldi": "graphs.io.kaldi",
    "graphs.openfst": "graphs.io.openfst",
    "losses.durations": "losses.transducer.durations",
    "losses.joint_rnnt": "losses.transducer.joint.loss",
    "losses.module": "losses.common.module",
    "losses.pruned_rnnt": "losses.transducer.pruned",
    "losses.ranges": "losses.transducer.ranges",
    "losses.rnnt": "losses.transducer.rnnt",
    "losses.rnnt_alignment": "align.rnnt",
    "losses.simple_rnnt": "losses.transducer.simple",
    "paths": "engine.best_path",
}

_CLASSES = (
    "align.TokenSpan",
    "losses.durations.MultiBlankRNNTLoss",
    "losses.durations.TDTLoss",
    "losses.joint_rnnt.JointRNNTLoss",
    "losses.pruned_rnnt.PrunedRNNTLoss",
    "losses.rnnt.RNNTLoss",
    "losses.simple_rnnt.SimpleRNNTLoss",
    "paths.BestPath",
)
"""`torch.load(weights_only=True)` allows a class by its present path. These hold only data, so
they are allowed under their old paths too."""


def keep_old_paths() -> None:
    """Make each old path another name for its module."""
    for old, new in _MOVED.items():
        module = sys.modules[f"lattice.{old}"] = importlib.import_module(f"lattice.{new}")
        package, _, name = f"lattice.{old}".rpartition(".")
        setattr(sys.modules[package], name, module)
    for path in _CLASSES:
        owner, _, name = f"lattice.{path}".rpartition(".")
        moved = getattr(sys.modules[owner], name)
        torch.serialization.add_safe_globals([(moved, f"lattice.{path}")])

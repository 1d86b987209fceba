"""Sums over all paths through weighted graphs, and the sequence losses that are made of them."""

import sys

from lattice import _moved, align, compat, decode, distributions, graphs, losses
from lattice.engine.backends import use_backend
from lattice.engine.checkpoints import memory_budget
from lattice.engine.queries.best_path import BestPath
from lattice.engine.queries.paths import Paths
from lattice.errors import InputError
from lattice.graphs.batch import GraphBatch
from lattice.graphs.graph import Graph
from lattice.limits import size_limits
from lattice.plotting import plot_posteriors
from lattice.queries import (
    arc_counts,
    backward_scores,
    best_path,
    entropy,
    expected_cost,
    forward_scores,
    posteriors,
    sample_paths,
    top_paths,
    total_and_posteriors,
    total_score,
)
from lattice.semirings import Leaky, Log, Tropical

__all__ = [
    "BestPath",
    "Graph",
    "GraphBatch",
    "InputError",
    "Leaky",
    "Log",
    "Paths",
    "Tropical",
    "align",
    "arc_counts",
    "backward_scores",
    "best_path",
    "compat",
    "decode",
    "distributions",
    "entropy",
    "expected_cost",
    "forward_scores",
    "graphs",
    "losses",
    "memory_budget",
    "plot_posteriors",
    "posteriors",
    "sample_paths",
    "size_limits",
    "top_paths",
    "total_and_posteriors",
    "total_score",
    "use_backend",
]

_moved.publish(sys.modules[__name__])
_moved.publish(_moved)

"""The plans that a batch keeps. Each part is kept once for all the calls that it suits.

| Part | Depends on | Is kept |
|---|---|---|
| `ArcPlan` | the arcs and their weights | once, for graphs with any start, final or leak |
| `Plan` | also the scores' width | for the last few widths |
| `LeakPlan` | also the start or the leak | once for each graph |
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from lattice.graphs.layouts.layout import CompiledBatch
from lattice.kernels.cpu.plan.plan import Plan, plan_arcs, plan_columns

_MOST_WIDTHS = 4


def kept_plan(
    graphs: CompiledBatch, variant: ModuleType, key: Any, make: Callable[[], Plan]
) -> Plan:
    """Return `make()`. The dict of a variant's plans is replaced whole, so threads need no lock."""
    plans: dict[Any, Plan] = graphs.arcs_cache.get(variant, {})
    if key not in plans:
        plans = graphs.arcs_cache[variant] = dict([*plans.items(), (key, make())][-_MOST_WIDTHS:])
    return plans[key]


def sparse_plan(graphs: CompiledBatch, variant: ModuleType, classes: int, width: int) -> Plan:
    """Return a plan without a leak that reads at most `width` of `classes` columns."""
    arcs = graphs.arcs_cache.get((variant, "arcs"))
    if arcs is None or not arcs.suits(classes):
        arcs = graphs.arcs_cache[variant, "arcs"] = plan_arcs(graphs, variant, classes)
    key = width, width == classes, min(classes, arcs.classes_needed)
    return kept_plan(graphs, variant, key, lambda: plan_columns(arcs, variant, classes, width))

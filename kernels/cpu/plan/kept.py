"""The plans that a batch keeps. Each part is kept once for all the calls that it suits.

| Part | Depends on | Is kept |
|---|---|---|
| `ArcPlan` | the arcs and their weights | once, for graphs with any start, final or leak |
| `Columns` | also the scores' width | for the last few widths |
| `LeakPlan` | also the start or the leak | once for each graph |
"""

from types import ModuleType

from lattice.graphs.layouts.compiled import CompiledBatch
from lattice.kernels.cpu.plan.plan import ArcPlan, Plan, plan_arcs, plan_columns, plan_leak

_MOST_WIDTHS = 4


class _Plans:
    """The plans of some arcs for one variant, without a leak, by how they read a frame.

    `contents` is replaced as a whole, so that threads need no lock.
    """

    contents: tuple[ArcPlan | None, dict[tuple[int, bool], Plan]] = None, {}


def plan_for(
    graphs: CompiledBatch, variant: ModuleType, *, classes: int, width: int, leaky: bool
) -> Plan:
    """Plan for a variant of the sweep, to read at most `width` of `classes` columns."""
    kept = graphs.remember_for_arcs(variant, _Plans)
    arcs, plans = kept.contents
    if arcs is None or not arcs.suits(classes):
        arcs, plans = plan_arcs(graphs, variant, classes), {}
    key = width, width == classes
    plan = plans.get(key)
    if plan is None:
        plan = plan_columns(arcs, variant, classes=classes, width=width)
        others = dict([*plans.items()][1:]) if len(plans) == _MOST_WIDTHS else plans
        kept.contents = arcs, {**others, key: plan}
    if not leaky:
        return plan
    leak, support = graphs.remember((variant, "leak"), lambda: plan_leak(graphs, variant, plan))
    return plan._replace(leak=leak, support=support)

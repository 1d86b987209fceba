"""Computing things once for an immutable graph.

A result goes into the widest cache whose graphs would all compute the same:

| Cache | Shared by | Holds |
|---|---|---|
| `Graph._of_structure` | all that `replace` makes of a graph | sort orders, `numbered` |
| `Graph._of_arcs` | those with the same arc weights | the layout, and the next cache |
| `Graph._memo` | the same graph on several devices | folded epsilons, the leak, its batch |
| `CompiledBatch.remember_for_arcs` | batches of those graphs | plans, device copies |
| `CompiledBatch.remember` | batches of one graph, of any size | what needs the start or the leak |

No entry may depend on the values of learned weights, or refer to the graph that caches it.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Result = TypeVar("Result")


class Remembers:
    """Objects that are the same but for their device may share one `_memo`."""

    _memo: dict[Hashable, Any]

    def _remember(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        if key not in self._memo:
            self._memo[key] = compute()
        result: Result = self._memo[key]
        return result

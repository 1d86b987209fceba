"""Computing things once for an immutable object."""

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

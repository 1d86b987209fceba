"""Modules with options that a stored module may lack."""

from typing import Any

from lattice.losses.common.module import LossModule


class ModuleWithExtras(LossModule):
    """Has the options `_extras` too, whose defaults are attributes of the class.

    So a module that was pickled without one has it all the same. It is shown only where it is set.
    """

    _extras: tuple[str, ...] = ()

    def _options(self) -> dict[str, Any]:
        return {**super()._options(), **{name: getattr(self, name) for name in self._extras}}

    def extra_repr(self) -> str:
        used = [f"{name}={getattr(self, name)!r}" for name in self._extras if getattr(self, name)]
        return ", ".join([super().extra_repr(), *used])

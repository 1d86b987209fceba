"""How every layer tells the user of bad or doubtful input."""

import inspect
import warnings


class InputError(ValueError, RuntimeError):
    """An argument or a file is wrong. The message names it, its value and what was expected.

    It is also a `RuntimeError`, so that code written for torch's losses still catches it.

    >>> lattice.Leaky(-1)
    Traceback (most recent call last):
    lattice.InputError: coefficient is -1, but must be a finite number, 0 or more
    """


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Give a warning that points at the nearest caller outside lattice and torch."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("lattice", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)

"""The error that every layer raises for bad input."""


class InputError(ValueError, RuntimeError):
    """An argument or a file is wrong. The message names it, its value and what was expected.

    It is also a `RuntimeError`, so that code written for torch's losses still catches it.

    >>> import lattice
    >>> lattice.Leaky(-1)
    Traceback (most recent call last):
    lattice.errors.InputError: coefficient is -1, but must be a finite number, 0 or more
    """

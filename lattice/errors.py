"""The error that every layer raises for bad input."""


class InputError(ValueError, RuntimeError):
    """An argument or a file is wrong. The message names it, its value and what was expected.

    It is also a `RuntimeError`, so that code written for torch's losses still catches it.
    """

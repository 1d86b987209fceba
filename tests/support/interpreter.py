"""Triton's interpreter, made quicker, and with fresh memory that is full of NaN."""

import contextlib
import math
from unittest import mock

import torch
from triton.runtime import interpreter


def _poisoned(allocate):
    """Fill fresh memory with NaN. An integer gets the bits that a format reads as NaN."""

    def poisoned(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        if type(tensor) is torch.Tensor and tensor.dtype != torch.bool and not tensor.requires_grad:
            is_float = tensor.is_floating_point() or tensor.is_complex()
            tensor.fill_(math.nan if is_float else torch.iinfo(tensor.dtype).max)
        return tensor

    return poisoned


@contextlib.contextmanager
def interpreting():
    """Speed up interpreted launches, and fill what `new_empty` returns with NaN."""
    if interpreter._patch_lang.__module__ == __name__:  # Already inside.
        yield
        return
    # The interpreter patches the language anew at each call of a helper, which is most of its time.
    patch_language, run, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_language_once(function):
        # What gets patched depends on how a module imports the language, and a package has one way.
        package = function.__module__.partition(".")[0]
        if package not in scopes:
            scopes[package] = patch_language(function)
        return scopes[package]

    def launch(executor, *args, **kwargs):
        scopes.clear()
        return run(executor, *args, **kwargs)

    with (
        mock.patch.object(interpreter, "_patch_lang", patch_language_once),
        mock.patch.object(interpreter.GridExecutor, "__call__", launch),
        mock.patch.object(torch.Tensor, "new_empty", _poisoned(torch.Tensor.new_empty)),
    ):
        yield

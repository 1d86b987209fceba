"""Holding a joiner's weights over the tiles, so that many runs give what one run would.

Half-type weights pass through float32, so that the tiles' gradients add up in that.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lattice._torch import BatchNorm, versions_of
from lattice.errors import InputError


class HeldModule:
    """A module, with the parameters and buffers that it had when the loss was called.

    By the backward pass, the caller's `functional_call` has put other tensors back in the module.
    """

    def __init__(self, module: nn.Module) -> None:
        _refuse_batch_statistics(module)
        self.module = module
        self.parameters, self.buffers = _tensors(module, "parameters"), _tensors(module, "buffers")
        self.versions: dict[str, int] = {}
        self.has_script = any(isinstance(each, torch.jit.ScriptModule) for each in module.modules())
        self.can_swap = not isinstance(module, (torch.jit.ScriptModule, nn.DataParallel))
        self.wide = {
            id(each): each.float()
            for each in self.parameters.values()
            if each.requires_grad and each.dtype.itemsize == 2 and not nn.parameter.is_lazy(each)
            if self.can_swap and torch.is_grad_enabled()
        }

    def __call__(self, *inputs: Tensor) -> Any:
        if name := _changed(self.parameters, self.versions):
            raise InputError(
                f"joiner.{name} was changed in place, but must be kept until the backward pass"
            )
        before = _versions(self.buffers)
        with _unoptimised() if self.has_script else nullcontext():
            if swaps := self._swaps():
                # With `tie_weights`, torch leaves the swaps in a submodule that has two names.
                logits = torch.func.functional_call(self.module, swaps, inputs, tie_weights=False)
            else:
                logits = self.module(*inputs)
        if name := _changed(self.buffers, before):
            raise InputError(
                f"joiner changes its buffer {name} when it runs, but must keep no state, as it "
                "runs on each tile and again in the backward pass"
            )
        self.versions = _versions(self.parameters)
        return logits

    def _swaps(self) -> dict[str, Tensor]:
        if not self.can_swap:
            return {}
        held = {
            name: self.wide[id(each)].to(each.dtype) if id(each) in self.wide else each
            for name, each in (self.parameters | self.buffers).items()
        }
        now = _tensors(self.module, "parameters") | _tensors(self.module, "buffers")
        return {name: each for name, each in held.items() if each is not now.get(name, each)}


class HeldFunction(TorchFunctionMode):
    """A function, whose half-type weights are only found as it hands them to torch."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function
        self.wide: dict[Tensor, Tensor] = {}

    def __call__(self, *inputs: Tensor) -> Tensor:
        if all(each.dtype.itemsize > 2 for each in inputs):
            return self.function(*inputs)
        with self:
            return self.function(*inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or _is_attribute(func):
            return func(*args, **kwargs)
        return func(*self._swap(args), **{key: self._swap(each) for key, each in kwargs.items()})

    def _swap(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._swap, value))
        is_weight = isinstance(value, Tensor) and value.requires_grad and value.is_leaf
        if not is_weight or value.dtype.itemsize != 2 or nn.parameter.is_lazy(value):
            return value
        if value not in self.wide:
            self.wide[value] = value.float()
        return self.wide[value].to(value.dtype)


def _unoptimised() -> Any:
    """TorchScript rewrites a module after a few runs, and a replay would save other tensors."""
    return torch.jit.optimized_execution(False)  # type: ignore[attr-defined]


def _is_attribute(func: Any) -> bool:
    """Return whether `func` reads or sets something like `.grad`, rather than computes."""
    is_access = getattr(func, "__name__", "") in ("__get__", "__set__")
    return is_access and func not in (Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]


def _refuse_batch_statistics(module: nn.Module) -> None:
    for name, each in module.named_modules(prefix="joiner"):
        if isinstance(each, BatchNorm) and (each.training or each.running_mean is None):
            raise InputError(
                f"{name} is a {type(each).__name__} that uses the batch's statistics, but must "
                "treat each node by itself: use its running statistics in eval mode, or LayerNorm"
            )


def _tensors(module: nn.Module, kind: str) -> dict[str, Tensor]:
    """Name each place that holds one of the "parameters" or "buffers", once."""
    return {
        name: tensor
        for prefix, each in module.named_modules()
        for name, tensor in getattr(each, f"named_{kind}")(prefix, False, remove_duplicate=False)
    }


def _versions(tensors: dict[str, Tensor]) -> dict[str, int]:
    return {
        name: versions_of(each)[0]
        for name, each in tensors.items()
        if not nn.parameter.is_lazy(each) and not each.is_inference()
    }


def _changed(tensors: dict[str, Tensor], versions: dict[str, int]) -> str | None:
    return next(
        (name for name, each in versions.items() if versions_of(tensors[name]) != [each]), None
    )

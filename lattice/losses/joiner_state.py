"""Holding a joiner module to the parameters and buffers that it had when the loss was called."""

from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from lattice.errors import InputError

Tensor = torch.Tensor


class HeldModule:
    """A module that can run many times, and later, as if it ran once.

    By the backward pass, the caller's `functional_call` has put other tensors back in the module.
    Half-type parameters pass through float32, so that the tiles' gradients add up in that.
    """

    def __init__(self, module: nn.Module) -> None:
        _refuse_batch_statistics(module)
        self.module = module
        self.parameters, self.buffers = _tensors(module, "parameters"), _tensors(module, "buffers")
        self.versions: dict[str, int] = {}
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


def _refuse_batch_statistics(module: nn.Module) -> None:
    for name, each in module.named_modules(prefix="joiner"):
        if isinstance(each, _BatchNorm) and (each.training or each.running_mean is None):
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
        name: each._version
        for name, each in tensors.items()
        if not nn.parameter.is_lazy(each) and not each.is_inference()
    }


def _changed(tensors: dict[str, Tensor], versions: dict[str, int]) -> str | None:
    return next((name for name, each in versions.items() if tensors[name]._version != each), None)

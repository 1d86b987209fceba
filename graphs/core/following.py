"""Keeping a module's graphs on its tensors when those are replaced.

`load_state_dict(assign=True)` and Hugging Face's `from_pretrained` load a model by replacing them.
"""

import copy
import functools
import weakref
from typing import Any

import torch
from torch.nn.modules import module as nn_module

_names: weakref.WeakKeyDictionary[Any, dict[int, str]] = weakref.WeakKeyDictionary()
"""For a graph that was moved to new tensors, the name under which it found each, by its id. While
two attributes are exchanged, one tensor has both names, and the graph follows only its own."""


def with_tensors_swapped(owner: Any, swaps: dict[int, torch.Tensor]) -> Any:
    """Return a copy of a graph, batch or topology that holds `swaps[id(x)]` for each held x."""
    return copy.deepcopy(owner, {id(each): each for each in owner._learned_tensors()} | swaps)


@functools.cache
def watch_modules() -> None:
    """Have torch report every parameter and buffer that is assigned, from now on."""
    nn_module.register_module_parameter_registration_hook(_follow)
    nn_module.register_module_buffer_registration_hook(_follow)


def _follow(module: torch.nn.Module, name: str, new: torch.Tensor | None) -> None:
    """Put `new` in place of `module.<name>`, in the graphs of the module and of those inside it."""
    old = getattr(module, name, None)
    if not isinstance(old, torch.Tensor) or new is None or new is old:
        return
    for attributes in map(vars, module.modules()):
        for key, owner in list(attributes.items()):
            if not _holds(owner, old) or new.shape != old.shape:
                continue
            names = _names.get(owner, {})
            if names.get(id(old), name) == name:
                attributes[key] = with_tensors_swapped(owner, {id(old): new})
                _names[attributes[key]] = {**names, id(new): name}


def _holds(owner: Any, tensor: torch.Tensor) -> bool:
    is_graph = hasattr(type(owner), "_learned_tensors")  # Or a batch, or a topology.
    return is_graph and any(each is tensor for each in owner._learned_tensors())

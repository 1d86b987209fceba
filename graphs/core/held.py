"""A user's tensor as a weight. It is never copied, but read afresh at each use."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.nn.modules import module as nn_module

from lattice._tensors import moved
from lattice._torch import is_plain, is_transformed, refuse_tangent, version_of, view_base
from lattice.errors import warn

Tensor = torch.Tensor

_NODES_SEARCHED = 32
"""How far back a computed weight's history is searched for the tensors that it came from. A longer
history nearly always saves tensors, so autograd itself refuses to go through it a second time."""


class Held:
    """A tensor, or else the numbers of a parameter at the flat indices `places`.

    A slice of a parameter is held in the second way, so that it follows the parameter when that is
    moved, copied or replaced. Until then its gradient passes through the user's own view, as hooks
    and `autograd.grad` expect.
    """

    def __init__(self, tensor: Tensor, places: Tensor | None = None) -> None:
        self.tensor, self.places = tensor, places
        self._view: Tensor | None = None
        self._view_version: int | None = None  # Set if a change of `tensor` ends the view.
        self._sources: list[tuple[Tensor, int]] = []  # What it was computed from, with versions.
        if not torch.compiler.is_compiling():
            _watch_modules()

    def size(self) -> int:
        return (self.tensor if self.places is None else self.places).numel()

    def stored(self) -> list[Tensor | None]:
        """Return the constructor's arguments, for a pickle."""
        return [self.tensor, self.places]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Held":
        return Held(copy.deepcopy(self.tensor, memo), self.places)

    def read(self) -> Tensor:
        """Return [size], as it is now."""
        view, is_traced = self._usable_view(), torch.compiler.is_compiling()
        if view is not None and not is_traced:
            return view.reshape(-1)
        if not is_traced and any(version_of(each) != seen for each, seen in self._sources):
            warn(
                "a weight was computed from a tensor that has changed since, and keeps its old "
                "value: compute it and build or `replace` the graph at each step, or detach it"
            )
        flat = self.tensor.reshape(-1)
        values = flat if self.places is None else flat[moved(self.places, flat.device)]
        if view is None:
            return values
        # A trace cannot see whether the two still share memory, so the view takes only gradients.
        return values.detach() + (view - view.detach()).nan_to_num(0).reshape(-1)

    def _usable_view(self) -> Tensor | None:
        view, base = self._view, self.tensor
        if view is None or not base.requires_grad:
            return None
        if torch.compiler.is_compiling():
            is_usable = self._view_version is None and view.dtype == base.dtype
            return view if is_usable and view.device == base.device else None
        is_shared = view.untyped_storage() is base.untyped_storage()
        return view if is_shared and self._view_version in (None, version_of(base)) else None


def hold(tensor: Tensor) -> Held:
    """Hold `tensor` in the way that keeps it current, and its gradient what autograd would give."""
    refuse_tangent(tensor, "a weight")
    if torch.compiler.is_compiling():
        return Held(tensor)
    base = parameter_under(tensor)
    if base is None:
        held = Held(tensor)
        held._sources = [(each, version_of(each)) for each in _computed_from(tensor)]
        return held
    held = Held(base, _places(tensor, base))
    if tensor.grad_fn is not None and is_plain(base):
        held._view = tensor
        # torch refuses a view from `unbind` or `split` once its base has changed in place.
        if any(node.name().startswith(("Unbind", "Split")) for node in _history(tensor)):
            held._view_version = version_of(base)
    return held


def parameter_under(tensor: Tensor) -> torch.nn.Parameter | None:
    """Return the parameter of which `tensor` is a view, if no custom function lies between."""
    base = view_base(tensor)
    if not isinstance(base, torch.nn.Parameter) or base.dtype != tensor.dtype:
        return None
    if tensor.grad_fn is None:  # It was taken without recording, or has been made a leaf.
        return base if tensor.requires_grad == base.requires_grad else None
    *views, last = _history(tensor)
    is_custom = any(isinstance(node, BackwardCFunction) for node in views)
    return base if getattr(last, "variable", None) is base and not is_custom else None


def _places(view: Tensor, base: Tensor) -> Tensor:
    """Return the flat index in `base` of each of the view's numbers."""
    offset = view.storage_offset() - base.storage_offset()
    with torch.inference_mode(False), torch.device("cpu"):  # Autograd will save the result.
        if view.numel() == 1 and base.is_contiguous():
            return torch.tensor([offset])
        # Lay the indices out as the parameter's numbers are, and look at them as the view does.
        places = torch.empty_strided(base.shape, base.stride(), dtype=torch.int64)
        places.copy_(torch.arange(base.numel()).view(base.shape))
        return places.as_strided(view.shape, view.stride(), offset).flatten().clone()


def _history(tensor: Tensor) -> Iterator[Any]:
    """Yield the nodes of autograd that lead to `tensor`, nearest first."""
    nodes: list[Any] = [] if tensor.grad_fn is None else [tensor.grad_fn]
    seen = set(nodes)
    for node in nodes:
        yield node
        earlier = {each for each, _ in node.next_functions if each is not None} - seen
        nodes.extend(earlier)
        seen |= earlier


def _computed_from(tensor: Tensor) -> list[Tensor]:
    """Return the leaves that `tensor` depends on, but whose memory it does not share."""
    if is_transformed():
        return []
    nodes = zip(range(_NODES_SEARCHED), _history(tensor), strict=False)
    leaves = [node.variable for _, node in nodes if hasattr(node, "variable")]
    return [each for each in leaves if each is not view_base(tensor) and not each.is_inference()]


def with_tensors_swapped(owner: Any, swaps: dict[int, Tensor]) -> Any:
    """Return a copy of a graph, batch or topology that holds `swaps[id(x)]` for each held x."""
    return copy.deepcopy(owner, {id(each): each for each in owner._learned_tensors()} | swaps)


@functools.cache
def _watch_modules() -> None:
    nn_module.register_module_parameter_registration_hook(_follow_replacement)
    nn_module.register_module_buffer_registration_hook(_follow_replacement)


def _follow_replacement(module: torch.nn.Module, name: str, new: Tensor | None) -> None:
    """When one of a module's tensors is replaced, put the new one in that module's own graphs.

    `load_state_dict(assign=True)` and Hugging Face's `from_pretrained` load a model in this way.
    """
    owners = {key: each for key, each in vars(module).items() if hasattr(type(each), _HOLDS)}
    old = getattr(module, name, None) if owners else None
    if isinstance(old, Tensor) and new is not None and new is not old and new.shape == old.shape:
        for key, owner in owners.items():
            if any(each is old for each in owner._learned_tensors()):
                vars(module)[key] = with_tensors_swapped(owner, {id(old): new})


_HOLDS = "_learned_tensors"
"""The method by which graphs, batches and topologies are known."""

"""A user's tensor as a weight. It is never copied, but read afresh at each use."""

import copy
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from lattice._tensors import moved
from lattice._torch import (
    is_plain,
    is_transformed,
    refuse_tangent,
    version_of,
    view_base,
    view_origin,
)
from lattice.errors import InputError, warn
from lattice.graphs.core.following import watch_modules

Tensor = torch.Tensor

_NODES_SEARCHED = 32
"""How far back a computed weight's history is searched for the tensors that it came from. A longer
history nearly always saves tensors, so autograd itself refuses to go through it a second time."""


class Held:
    """A tensor, or else the numbers of a parameter at the flat indices `places`.

    A slice of a parameter is held in the second way, so that it follows the parameter when that is
    moved, copied or replaced. Until then its gradient takes a `_Route`.
    """

    def __init__(self, tensor: Tensor, places: Tensor | None = None) -> None:
        self.tensor, self.places = tensor, places
        self.was_frozen = False  # Whether it needed no gradient when it was given.
        self._route: _Route | None = None
        self._sources: list[tuple[Tensor, int]] = []  # What it was computed from, with versions.
        if not torch.compiler.is_compiling():
            watch_modules()

    def size(self) -> int:
        return (self.tensor if self.places is None else self.places).numel()

    def stored(self) -> list[Tensor | None]:
        """Return the constructor's arguments, for a pickle."""
        return [self.tensor, self.places]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Held":
        twin = Held(copy.deepcopy(self.tensor, memo), self.places)
        twin.was_frozen = self.was_frozen
        return twin

    def read(self) -> Tensor:
        """Return [size], as it is now."""
        if not torch.compiler.is_dynamo_compiling():
            self._check_is_current()
        route = self._route
        if route is None or not route.leads_to(self.tensor):
            return self._numbers(self.tensor)
        view = route.live_view(self.tensor)
        return (
            self._numbers(self.tensor.detach()) + route.zeros if view is None else view.reshape(-1)
        )

    def _numbers(self, tensor: Tensor) -> Tensor:
        flat = tensor.reshape(-1)
        return flat if self.places is None else flat[moved(self.places, flat.device)]

    def _check_is_current(self) -> None:
        if torch.compiler.is_exporting() and type(self.tensor) is torch.nn.Parameter:
            raise InputError(
                "torch.export would freeze a parameter that a graph or a topology holds: call "
                "`replace` or make the topology in `forward`, or keep it in a loss module"
            )
        if any(version_of(each) != seen for each, seen in self._sources):
            warn(
                "a weight was computed from a tensor that has changed since, and keeps its old "
                "value: compute it and build or `replace` the graph at each step, or detach it"
            )


class _Route:
    """The way from a user's view back to its parameter, with all the hooks that lie on it.

    The view itself is not kept alive, because torch cannot swap a parameter that has one. `zeros`
    has the view's history instead, so adding it to the parameter's numbers sends their gradient
    that way.
    """

    def __init__(self, view: Tensor, base: Tensor) -> None:
        with torch.inference_mode(False), torch.enable_grad():
            self.zeros = view.reshape(-1).clone()
        self.zeros.detach().zero_()
        self._view, (*_, self._leaf) = weakref.ref(view), _history(view)
        # torch refuses to use a view from `unbind` or `split` once its base has changed in place.
        is_fragile = view_origin(view) == "MULTI_OUTPUT_NODE"
        self._usable_version = version_of(base) if is_fragile else None

    def leads_to(self, base: Tensor) -> bool:
        """Return whether `base` is still trained, and has not been converted or swapped."""
        is_same = self.zeros.dtype == base.dtype and self.zeros.device == base.device
        if torch.compiler.is_compiling():
            return is_same and base.requires_grad and not torch.compiler.is_exporting()
        return is_same and base.requires_grad and self._leaf.variable is base

    def live_view(self, base: Tensor) -> Tensor | None:
        """Return the view, if the user still has it and it still shows the numbers of `base`."""
        view = None if torch.compiler.is_compiling() else self._view()
        if view is None or view.untyped_storage() is not base.untyped_storage():
            return None
        return view if self._usable_version in (None, version_of(base)) else None


def hold(tensor: Tensor) -> Held:
    """Hold `tensor` in the way that keeps it current, and its gradient what autograd would give."""
    refuse_tangent(tensor, "a weight")
    if torch.compiler.is_compiling():
        return Held(tensor)
    base = parameter_under(tensor)
    held = Held(tensor) if base is None else Held(base, _places(tensor, base))
    held.was_frozen = not tensor.requires_grad
    if base is None:
        held._sources = [(each, version_of(each)) for each in _computed_from(tensor)]
    elif tensor.grad_fn is not None and is_plain(base) and not is_transformed():
        held._route = _Route(tensor, base)
    return held


def parameter_under(tensor: Tensor) -> torch.nn.Parameter | None:
    """Return the parameter of which `tensor` is a view, if no custom function lies between."""
    base = view_base(tensor)
    if not isinstance(base, torch.nn.Parameter) or base.dtype != tensor.dtype:
        return None
    if view_origin(tensor) == "IN_CUSTOM_FUNCTION":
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

"""Weights that come from tensors with gradients.

A graph copies them when it is built, as any tensor operation does, and autograd does the rest. A
copy goes out of date once its parameter is trained, so a `Watch` then refuses the graph's use.
"""

import copy
import inspect
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lattice._tensors import kept, moved, near_float64
from lattice._torch import (
    is_batched,
    is_eager,
    is_in_backward,
    is_transformed,
    refuse_tangent,
    requires_grad,
    retains_graph,
    versions_of,
    view_base,
    view_origin,
)
from lattice.errors import InputError
from lattice.graphs.core.handles import new_handle

FIELDS = ("start", "final", "weight")
"""A graph's vectors of weights, in the order in which an operator takes those that are learned."""

LEARNED_ARCS = 2 ** FIELDS.index("weight")
"""The arcs' bit, where each of `FIELDS` has one."""

_NODES_SEARCHED = 32
"""How far back a computed weight's history is searched for its parameters. A longer history nearly
always saves tensors, so autograd itself refuses to go through it a second time."""


def _out_of_date(cause: str) -> InputError:
    return InputError(
        f"this graph's weights came from a parameter, but {cause}. A graph, batch or topology "
        "keeps the values that it was built with: build it in `forward`, just before its use (a "
        "`Graph` by `replace`). To go on with those values as constants, `detach()` it"
    )


class Watch:
    """Tells whether the copy `values` still stands for the parameters that it came from."""

    def __init__(
        self, values: Tensor, parameters: Sequence[Tensor], slices: Sequence[Tensor] = ()
    ) -> None:
        # Comparing a parameter's bytes should cost no more than copying the values did.
        self._small = [each for each in parameters if each.numel() <= max(4 * values.numel(), 1024)]
        self._compared = [*self._small, *slices]
        self._parameters, self._has_gradient = parameters, values.requires_grad
        self._seen = self._fingerprints()
        self._owners = list(_owners(parameters))
        self._cause: str | None = None
        self._is_cut = False  # Whether a pickle or a copy has cut the way back to the parameters.
        self.handle = new_handle(self)
        if values.requires_grad:
            values.register_hook(self._on_gradient)

    def _fingerprints(self) -> list[Any]:
        """Fused optimisers and `.data` leave the version alone, so on a CPU the bytes count too."""
        known = [each.detach() for each in self._compared if each.is_cpu and is_eager(each)]
        return [
            versions_of(*self._parameters),
            [(each.device, each.dtype) for each in self._parameters],
            [each.contiguous().view(-1).view(torch.uint8).numpy().tobytes() for each in known],
        ]

    def replacements(self) -> Iterator[tuple[str, Tensor | None]]:
        """Yield the name of each parameter that its module has exchanged, and what it has now."""
        for owner, name, parameter in self._owners:
            if owner() is not None and (present := getattr(owner(), name, None)) is not parameter:
                yield name, present

    def _on_gradient(self, _: Tensor) -> None:
        if self._is_cut:
            raise _out_of_date("it has been saved or copied since, so no gradient can reach that")
        if not retains_graph():
            self._cause = "a backward pass has finished with them"

    def _stale_cause(self) -> str | None:
        if self._cause is None and self._fingerprints() != self._seen:
            return "that has changed since"
        for name, _ in self.replacements():
            return f"its module's `{name}` has been replaced since"
        return self._cause

    def check(self, is_recording: bool) -> None:
        """Refuse a use of the copy that would not be a use of the parameters."""
        if is_recording and not self._has_gradient and any(map(requires_grad, self._parameters)):
            raise _out_of_date("it was built while that was frozen, or without gradients")
        if is_in_backward():  # An activation checkpoint is repeating a use that was checked.
            return
        if is_transformed():
            raise _out_of_date("it was built outside this torch.func transform")
        if cause := self._stale_cause():
            raise _out_of_date(cause)

    def stored(self) -> list[Any]:
        """Return the arguments of `restored`. A module pickled with them keeps its parameters."""
        return [self._small, self._stale_cause()]

    @staticmethod
    def restored(values: Tensor, parameters: list[Tensor], cause: str | None) -> "Watch":
        watch = Watch(values, parameters)
        watch._is_cut, watch._cause = True, cause
        return watch


def watch_over(values: Tensor, *given: Tensor) -> Watch | None:
    """Return a `Watch` for `values`, which were just computed from `given`, if they need one.

    A traced or transformed function builds its graphs again at each call, so there they need none.
    """
    if torch.compiler.is_compiling() or is_transformed():
        return None
    nodes = zip(range(_NODES_SEARCHED), _history(values), strict=False)
    found = [node.variable for _, node in nodes if hasattr(node, "variable")]
    pairs = [(each, base) for each in given if (base := parameter_of(each)) is not None]
    found += [base for _, base in pairs]
    slices = [each.detach() for each, base in pairs if each.numel() < base.numel()]
    distinct = list({id(each): each for each in found}.values())
    return Watch(values, distinct, slices) if distinct or values.requires_grad else None


def late_watch(values: Tensor | None) -> Watch | None:
    """Return a `Watch` for `values` that came out of a trace. It begins at their first use."""
    if values is None or not (values.requires_grad and is_eager(values)):
        return None
    return kept(vars(values), "lattice_watch", lambda: watch_over(values))


def _owners(parameters: Sequence[Tensor]) -> Iterator[tuple[Any, str, Tensor]]:
    """Yield each of `parameters` that belongs to a module whose constructor is running.

    A module can exchange a parameter for another, as `load_state_dict(assign=True)` does. That
    leaves no trace on the old one, so only the module can tell.
    """
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(module, torch.nn.Module) and hasattr(module, "training"):
            for part in module.modules():
                for name, own in part.named_parameters(recurse=False):
                    if any(own is each for each in parameters):
                        yield weakref.ref(part), name, own
        frame = frame.f_back


class Weight(NamedTuple):
    """A copy of one tensor. If that is a parameter or a slice of one, it can be taken again."""

    values: Tensor
    watch: Watch | None
    parameter: Tensor | None = None
    places: Tensor | None = None  # of a slice's numbers in the flattened parameter

    def read(self) -> Tensor:
        """Return the values as a float64 vector. In a trace, the query checks the watch."""
        if not torch.compiler.is_compiling() and (watch := self.watch or late_watch(self.values)):
            watch.check(torch.is_grad_enabled())
        return near_float64(self.values).flatten().double()

    def taken_from(self, parameter: Tensor) -> "Weight":
        """Return the same numbers of `parameter`, as they are now."""
        refuse_tangent(parameter, "a weight")
        flat, places = parameter.flatten(), self.places
        values = flat.clone() if places is None else flat[moved(places, flat.device)]
        lasting = parameter if _is_parameter(parameter) else None  # A parametrised one is not.
        return Weight(values, watch_over(values, parameter), lasting, places)

    def present(self) -> Tensor | None:
        """Return its parameter, or what a module has put in the place of that."""
        if self.parameter is not None and self.watch is not None:
            for _, replacement in self.watch.replacements():
                return replacement
        return self.parameter

    def detached(self) -> "Weight":
        return Weight(self.values.detach(), None)

    def stored(self) -> list[Any]:
        """Return the arguments of `restored_weight`, for a pickle."""
        if (parameter := self.present()) is not None:
            return [parameter, self.places, None]
        values = self.values.detach().requires_grad_(self.values.requires_grad)
        return [values, None, None if self.watch is None else self.watch.stored()]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Weight":
        return restored_weight(*copy.deepcopy(self.stored(), memo))


def restored_weight(tensor: Tensor, places: Tensor | None, watch: Any = None) -> Weight:
    """Return what `Weight.stored` was called on, with a parameter's present values."""
    with torch.enable_grad():  # Models are often loaded without gradients, and then trained.
        if watch is None:
            return Weight(tensor, None, None, places).taken_from(tensor)
        values = tensor.clone()
        return Weight(values, Watch.restored(values, *watch))


def take(tensor: Tensor) -> Weight:
    """Return a copy of a user's tensor."""
    refuse_tangent(tensor, "a weight")
    values = tensor.clone()
    parameter = None if torch.compiler.is_compiling() else parameter_of(tensor)
    places = None if parameter is None or parameter is tensor else _places(tensor, parameter)
    return Weight(values, watch_over(values, tensor), parameter, places)


def parameter_of(tensor: Tensor) -> Tensor | None:
    """Return the trained or frozen leaf that `tensor` is, or of which it is a plain view."""
    base = view_base(tensor)
    if isinstance(tensor, torch.nn.Parameter) or base is None or not _is_parameter(base):
        return tensor if _is_parameter(tensor) else None
    # A custom function may return a view, and yet change its gradient.
    is_custom = any(isinstance(node, BackwardCFunction) for node in _history(tensor))
    if is_custom or view_origin(tensor) == "IN_CUSTOM_FUNCTION" or base.dtype != tensor.dtype:
        return None
    return base if tensor.requires_grad == base.requires_grad else None


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or (tensor.is_leaf and tensor.requires_grad)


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
        earlier = [each for each, _ in node.next_functions if each is not None and each not in seen]
        nodes.extend(earlier)
        seen.update(earlier)


class Learned(NamedTuple):
    """A vector: one tensor, or else `constants` with a single-number tensor at each of `places`."""

    parts: list[Weight]
    places: Tensor | None = None
    constants: Tensor | None = None

    def read(self) -> Tensor:
        """Return the vector in float64, on its tensors' device."""
        parts = [each.read() for each in self.parts]
        if self.places is None or self.constants is None:
            return parts[0]
        own = torch.cat(parts)
        return moved(self.constants, own.device).index_put((moved(self.places, own.device),), own)

    def stored(self) -> list[Any]:
        """Return the arguments of `restored`, for a pickle."""
        tensors, picks, watches = map(list, zip(*map(Weight.stored, self.parts), strict=True))
        return [tensors, picks, self.places, self.constants, watches]

    @staticmethod
    def restored(tensors: Any, picks: Any, places: Any, constants: Any, *watches: Any) -> "Learned":
        return Learned(list(map(restored_weight, tensors, picks, *watches)), places, constants)


def is_learned(value: object) -> bool:
    """Return whether a weight must stay a tensor, because an array of its values would not do.

    A frozen parameter counts, as it can still be loaded or unfrozen. So does a tensor whose values
    come later (on the meta device), or are many at once (under `vmap`).
    """
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return False
    is_frozen = parameter_of(value) is not None
    return requires_grad(value) or is_frozen or value.is_meta or is_batched(value)


def find_learned(values: Any, name: str) -> tuple[Learned | None, Any]:
    """Return what is learned in `values`, if anything, and `values` with 0 in place of that."""
    is_list = isinstance(values, (list, tuple))
    listed = enumerate(values if is_list else [values])
    tensors = {at: value for at, value in listed if isinstance(value, Tensor)}
    for value in tensors.values():
        refuse_tangent(value, name)
    tensors = {at: value for at, value in tensors.items() if is_learned(value)}
    if not tensors:
        return None, values
    if not is_list:
        return Learned([take(values)]), torch.zeros(values.shape, device="cpu")
    for at, value in tensors.items():
        if value.numel() != 1:
            raise InputError(f"{name}[{at}] must be one number, but is {list(value.shape)}")
    with torch.inference_mode(False):  # Autograd will save it.
        places = torch.tensor(list(tensors), device="cpu")
    rest = [0.0 if at in tensors else value for at, value in enumerate(values)]
    return Learned([take(each) for each in tensors.values()], places), rest

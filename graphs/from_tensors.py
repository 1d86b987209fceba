"""Reading the arguments of `GraphBatch.from_arcs`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lattice._checks import floating, integers, shaped_integers
from lattice._tensors import moved, near_float64
from lattice._torch import as_array, break_trace, is_batched, requires_grad
from lattice.errors import InputError
from lattice.graphs.core.building import untraced
from lattice.graphs.structure.base import Batch
from lattice.graphs.structure.of_tensors import Listed
from lattice.limits import require_within


class _Ends(NamedTuple):
    """The start or the final weights: one for each state, or else for some `states`."""

    weights: Tensor  # [S] or [B, S]; or [n]
    states: Tensor | None = None  # [n] or [B, n]

    @property
    def given(self) -> Tensor:
        return self.weights if self.states is None else self.states

    def for_each(self, size: int) -> Tensor:
        """Return [S] or [B, S]."""
        if self.states is None:
            return self.weights
        # A number that is no state goes to a spare place.
        states = torch.where((self.states < 0) | (self.states > size), size, self.states)
        weights = moved(self.weights, states.device).expand(states.shape)
        nothing = weights.new_full((*states.shape[:-1], size + 1), -math.inf)
        return nothing.scatter(-1, states, weights)[..., :size]


def listed_batch(
    src: Any, dst: Any, label: Any, weight: Any, start: Any, final: Any, validate: bool
) -> tuple[Batch, Tensor, int | None, list[Tensor]]:
    """Return the batch, its weights, its size if any argument has one, and the weights as given."""
    src, dst = shaped_integers(src, "src", "N").cpu(), shaped_integers(dst, "dst", "N").cpu()
    if is_batched(src) or is_batched(dst):
        raise InputError("vmap cannot map over src or dst, which all the graphs share")
    label = near_float64(integers(label, "label", meta=True))
    if weight is None:
        weight = label.new_zeros(src.shape[0], dtype=torch.float64)
    weight = floating(_as_tensor(weight, "weight"), "weight", "N", "B, N")
    for name, part in ("dst", dst), ("label", label), ("weight", weight):
        if part.dim() not in (1, 2) or part.shape[-1] != src.shape[0]:
            raise InputError(
                f"{name} has shape {list(part.shape)}, but src has {src.shape[0]} arcs"
            )
    ends = {"start": _read_ends(start, "start"), "final": _read_ends(final, "final")}
    given = {"label": label, "weight": weight, **{name: each.given for name, each in ends.items()}}
    sizes = [part.shape[0] for part in given.values() if part.dim() == 2]
    size, states = sizes[0] if sizes else 1, _count_states(src, dst, ends)
    if any(each != size for each in sizes):
        shapes = ", ".join(f"{name} is {list(part.shape)}" for name, part in given.items())
        raise InputError(f"all arguments with a batch axis need one batch size, but {shapes}")
    has_values = not any(part.is_meta or is_batched(part) for part in given.values())
    if validate and has_values and not torch.compiler.is_compiling():
        _check_values(src, dst, label, weight, ends, states)

    device = ([part.device for part in given.values() if not part.is_cpu] + [label.device])[0]
    label = moved(label.clone(), device).expand(size, -1)
    parts = [*(each.for_each(states) for each in ends.values()), weight]
    weights = torch.cat([moved(each, device).double().expand(size, -1) for each in parts], 1)
    batch = Batch(Listed(torch.stack([src, dst]), states), label)
    return batch, weights, size if sizes else None, parts


def _as_tensor(given: Any, name: str) -> Tensor:
    """Return lists and arrays as tensors, with floats in float64."""
    if isinstance(given, Tensor):
        return near_float64(given)
    if _holds_gradients(given):
        raise InputError(f"{name} is a list of tensors with gradients: stack them")
    try:
        tensor = torch.tensor(given, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a tensor or a rectangular list: {error}") from None
    is_weights = tensor.is_floating_point() or name == "weight"
    return torch.tensor(given, dtype=torch.float64, device="cpu") if is_weights else tensor


def _holds_gradients(given: Any) -> bool:
    is_list = isinstance(given, (list, tuple))
    return any(map(_holds_gradients, given)) if is_list else requires_grad(given)


def _read_ends(given: Any, name: str) -> _Ends:
    if isinstance(given, Mapping):
        weights = [
            torch.as_tensor(each, dtype=torch.float64, device="cpu") for each in given.values()
        ]
        states = shaped_integers(list(given), f"the states of {name}", "n")
        nothing = torch.zeros(0, dtype=torch.float64, device="cpu")
        return _Ends(torch.cat([nothing, *[each.reshape(1) for each in weights]]), states)
    tensor = _as_tensor(list(given) if isinstance(given, (range, set)) else given, name)
    if tensor.is_floating_point() and (isinstance(given, Tensor) or tensor.numel() > 0):
        return _Ends(floating(tensor, name, "S", "B, S"))
    if tensor.dim() > 2 or (tensor.dim() == 1 and isinstance(given, (Tensor, np.ndarray))):
        raise InputError(
            f"{name} has integers of shape {list(tensor.shape)}. For a state of each sequence, "
            "pass [B, 1]; for states that they all share, a list; and for weights, floats"
        )
    states = integers(tensor, name, meta=True)
    return _Ends(states.new_zeros(1, dtype=torch.float64), torch.atleast_1d(states))


def _count_states(src: Tensor, dst: Tensor, ends: dict[str, _Ends]) -> int:
    counts = [each.weights.shape[-1] for each in ends.values() if each.states is None]
    if not counts:
        if torch.compiler.is_compiling():
            break_trace(
                "GraphBatch.from_arcs must count the states on the host: to trace it, pass start "
                "or final as floating-point weights, [S] or [B, S]"
            )
        counts = [_count_named_states(src, dst, ends)]
    if counts[0] != counts[-1] or counts[0] == 0:
        raise InputError(f"start and final need a weight for each state, but have {counts}")
    return counts[0]


@untraced
def _count_named_states(src: Tensor, dst: Tensor, ends: dict[str, _Ends]) -> int:
    shared = [each.given.cpu() for each in ends.values() if each.given.dim() == 1]
    count = int(torch.cat([src.new_zeros(1), src, dst, *shared]).max()) + 1
    require_within("states", count, "the graphs would have {} states")
    return count


def _check_values(
    src: Tensor, dst: Tensor, label: Tensor, weight: Tensor, ends: dict[str, _Ends], states: int
) -> None:
    def refuse(name: str, numbers: Any, is_bad: Any, reason: str) -> None:
        if is_bad.any():
            at = np.unravel_index(is_bad.argmax(), is_bad.shape)[-numbers.ndim :]
            raise InputError(f"{name}[{', '.join(map(str, at))}] is {numbers[at]}, but {reason}")

    named = {name: each.states for name, each in ends.items() if each.states is not None}
    for name, tensor in {"src": src, "dst": dst, **named}.items():
        numbers = as_array(tensor)
        reason = f"the graphs have {states} states (0 to {states - 1})"
        refuse(name, numbers, (numbers < 0) | (numbers >= states), reason)
    labels = as_array(label)
    if (labels < 0).any():
        is_possible = as_array(weight.detach() != -math.inf)
        reason = "these graphs can have no epsilons: give an arc that is not used the weight -inf"
        refuse("label", labels, (labels < 0) & is_possible, reason)

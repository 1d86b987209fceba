"""Turning what users pass to `Graph` into checked arrays."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lattice._torch import as_array, requires_grad
from lattice.errors import InputError
from lattice.graphs.core.arcs import LARGEST_INDEX, FloatArray, IntArray
from lattice.graphs.core.building import require_readable
from lattice.graphs.weights import Learned, find_learned

States = int | Iterable[int] | Mapping[int, float | torch.Tensor]
"""A state, several states (each with weight 0), or {state: weight}."""


def _numbers(values: Any, name: str) -> NDArray[Any]:
    """Return a copy of `values` as a vector of integers or floats."""
    for value in values if isinstance(values, (list, tuple)) else [values]:
        if isinstance(value, torch.Tensor):
            require_readable(value, name)
            if requires_grad(value):
                raise InputError(
                    f"{name} requires a gradient, but only weights can be learned: detach it"
                )
    if isinstance(values, torch.Tensor):
        values = values.cpu().to(torch.float64 if values.is_floating_point() else values.dtype)
        values = as_array(values)
    try:
        array = np.array(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a vector of numbers: {error}") from None
    if array.dtype.kind not in "iuf":
        raise InputError(f"{name} must hold numbers, but holds {array.dtype}")
    if array.ndim != 1:
        raise InputError(f"{name} must have one dimension, but has shape {list(array.shape)}")
    return array


def _refuse(bad: NDArray[np.bool_], array: NDArray[Any], name: str, expected: str) -> None:
    if bad.any():
        at = int(bad.argmax())
        raise InputError(f"{name}[{at}] is {array[at]}, but must be {expected}")


def _sized(array: NDArray[Any], name: str, size: int | None, each: str) -> NDArray[Any]:
    if size is not None and len(array) != size:
        raise InputError(f"{name} has {len(array)} values, but needs {size}: one for each {each}")
    array.flags.writeable = False
    return array


def indices(
    values: Any, name: str, size: int | None = None, low: int = 0, high: int = LARGEST_INDEX
) -> IntArray:
    """Return whole numbers from `low` to `high`; if `size` is given, one for each arc."""
    array = _numbers(values, name)
    is_float = array.dtype.kind == "f"
    if is_float or (len(array) and not low <= int(array.min()) <= int(array.max()) <= high):
        good = (array >= low) & (array <= high) & (not is_float or array == np.floor(array))
        _refuse(~good, array, name, f"a whole number from {low} to {high}")
    return _sized(array.astype(np.int64, copy=False), name, size, "arc")


def as_numbers(weights: torch.Tensor, name: str) -> FloatArray:
    """Return a copy of the present values of learned weights."""
    require_readable(weights, name)
    return as_array(weights).copy()


def weights(
    values: Any, name: str, size: int | None, each: str
) -> tuple[FloatArray, Learned | None]:
    """Return log weights, one for `each` arc or state. Those that are learned are 0 there."""
    learned, values = find_learned(values, name)
    array = _numbers(values, name).astype(np.float64, copy=False)
    _refuse(~(array < np.inf), array, name, "finite or -inf")
    if learned is not None and learned.places is not None:
        with torch.inference_mode(False):
            learned = learned._replace(constants=torch.from_numpy(array.copy()))
    return _sized(array, name, size, each), learned


def probabilities(values: Any, name: str, size: int) -> FloatArray:
    """Return a probability for each state."""
    array = _numbers(values, name).astype(np.float64, copy=False)
    _refuse(~((array >= 0) & (array <= 1)), array, name, "a probability, from 0 to 1")
    return _sized(array, name, size, "state")


def weighted_states(states: Any, name: str, high: int = LARGEST_INDEX) -> tuple[IntArray, Any]:
    """Return the states that a `States` names, and their weights."""
    if isinstance(states, Mapping):
        state = indices(list(states), f"the states of {name}", high=high)
        weight, learned = weights(list(states.values()), f"the weights of {name}", None, "state")
        return state, weight if learned is None else list(states.values())
    try:
        listed = list(states)
    except TypeError:
        listed = [states]
    if listed and _numbers(listed, name).dtype.kind == "f":
        raise InputError(f"{name} must name states, but holds floats; for weights, pass a dict")
    state = indices(listed, name, high=high)
    return state, np.zeros(len(state))


def dense(state: IntArray, weight: Any, size: int) -> Any:
    """Return [size] weights, `-inf` for the states that are not named."""
    if isinstance(weight, list):
        named = dict(zip(state.tolist(), weight, strict=True))
        return [named.get(each, -np.inf) for each in range(size)]
    result = np.full(size, -np.inf)
    result[state] = weight
    return result


def state_weights(values: Any, name: str, size: int) -> Any:
    """Return a weight for each state, given either that or a `States`."""
    if isinstance(values, torch.Tensor):
        is_vector = values.is_floating_point()
    elif isinstance(values, (list, tuple, np.ndarray)):
        is_vector = (
            len(values) > 0 and _numbers(find_learned(values, name)[1], name).dtype.kind == "f"
        )
    else:
        is_vector = False
    if is_vector:
        return values
    state, weight = weighted_states(values, name, size - 1)
    if len(state) == size > len(np.unique(state)):
        raise InputError(f"{name} has an integer for each state: if they are weights, pass floats")
    return dense(state, weight, size)

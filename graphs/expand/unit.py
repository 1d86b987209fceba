"""A topology's description of one unit, checked."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from lattice._checks import flag, whole
from lattice._tensors import moved
from lattice.errors import InputError
from lattice.graphs.core.arcs import LARGEST_INDEX
from lattice.graphs.core.building import require_values
from lattice.graphs.weights import Weight, take

CERTAIN, NEVER = 0, 1
"""The first two of every unit's `weights`."""


class Unit(NamedTuple):
    """The states and arcs of one unit. `arcs`, `enter` and `leave` hold indices into `weights`."""

    scale: tuple[int, ...]  # state i of unit y scores column y * scale[i] + shift[i]
    shift: tuple[int, ...]
    arcs: dict[tuple[int, int], int]
    enter: dict[int, int]
    leave: dict[int, int]
    weights: tuple[float | Weight, ...]
    blank: int | None
    blank_between_repeats: bool

    def tensors(self) -> list[Weight]:
        return [each for each in self.weights if isinstance(each, Weight)]

    def num_units(self) -> int | None:
        """Return how many units have weights, or None if all share theirs."""
        return max(_sizes(self.weights), default=None)

    def most_units(self, columns: int) -> int:
        """Return how many units have both their columns, among `columns`, and their weights."""
        pairs = zip(self.scale, self.shift, strict=True)
        fit = [(columns - 1 - shift) // scale + 1 for scale, shift in pairs if scale]
        return max(0, min([*fit, self.num_units() or columns]))

    def weight_table(self, device: torch.device) -> torch.Tensor:
        """Return [units or 1, len(weights)] float64."""
        for each in self.tensors() if device.type != "meta" else []:
            require_values(each.values, "weight")
        columns = [
            moved(each.read(), device)
            if isinstance(each, Weight)
            else torch.full((1,), each, dtype=torch.float64, device=device)
            for each in self.weights
        ]
        return torch.stack(torch.broadcast_tensors(*columns), 1)

    def reserved(self) -> list[int]:
        """Return the units that cannot occur, because one of their columns is the blank."""
        if self.blank is None:
            return []
        gaps = [(self.blank - b, a) for a, b in zip(self.scale, self.shift, strict=True) if a]
        return sorted({gap // scale for gap, scale in gaps if gap >= 0 and gap % scale == 0})


def read_unit(
    labels: Any, arcs: Any, enter: Any, leave: Any, stride: Any, blank: Any, repeats: Any
) -> Unit:
    """Check the arguments of `Topology`."""
    labels, arcs, enter, leave = map(_listed, (labels, arcs, enter, leave))
    repeats = flag(repeats, "blank_between_repeats")
    if not isinstance(labels, Sequence) or isinstance(labels, str) or len(labels) == 0:
        raise InputError(f"labels is {labels!r}, but must be a list with a label for each state")
    blank = None if blank is None else read_index(blank, "blank")
    if blank is None and (repeats or "blank" in labels):
        raise InputError("blank is None, but the topology uses it: pass the blank's column")
    own = {at: _label(each, at) for at, each in enumerate(labels) if each != "blank"}
    stride = (
        max([0, *own.values()]) + 1 if stride is None else read_index(stride, "stride", least=1)
    )
    size = len(labels)
    weights: list[float | Weight] = [0.0, -math.inf]

    def state(value: Any, name: str) -> int:
        return whole(value, f"a state of {name}", most=size - 1)

    def place(weight: Any, name: str) -> int:
        weights.append(_weight(weight, name))
        return len(weights) - 1

    def weighted(states: Any, name: str) -> dict[int, int]:
        if not isinstance(states, Mapping):
            states = dict.fromkeys(states if isinstance(states, Iterable) else [states], 0.0)
        return {state(at, name): place(weight, f"{name}[{at}]") for at, weight in states.items()}

    if not isinstance(arcs, Iterable) or isinstance(arcs, Mapping):
        raise InputError(f"arcs must be a list of tuples, but is {type(arcs).__name__}")
    moves: dict[tuple[int, int], int] = {}
    for at, arc in enumerate(arcs):
        if not isinstance(arc, Sequence) or len(arc) not in (2, 3):
            raise InputError(f"arcs[{at}] is {arc!r}, but must be (src, dst[, weight])")
        src, dst, *weight = arc
        ends = state(src, f"arcs[{at}]"), state(dst, f"arcs[{at}]")
        if ends in moves:
            raise InputError(f"arcs[{at}] is a second arc from state {ends[0]} to state {ends[1]}")
        moves[ends] = place(weight[0] if weight else 0.0, f"the weight of arcs[{at}]")
    ways = weighted(enter, "enter"), weighted(size - 1 if leave is None else leave, "leave")
    _require_path(moves, *ways)
    if len(sizes := _sizes(weights)) > 1:
        raise InputError(f"weights for each unit must be equally many, but are {sorted(sizes)}")
    scale = tuple(stride if at in own else 0 for at in range(size))
    shift = tuple(own.get(at, blank or 0) for at in range(size))
    return Unit(scale, shift, moves, *ways, tuple(weights), blank, repeats)


def read_index(value: Any, name: str, least: int = 0) -> int:
    """Return an argument that numbers or counts states or columns."""
    return whole(value, name, least=least, most=LARGEST_INDEX)


def _listed(value: Any) -> Any:
    return value.tolist() if isinstance(value, (torch.Tensor, np.ndarray)) else value


def _label(value: Any, at: int) -> int:
    if isinstance(value, str):
        raise InputError(f"labels[{at}] is {value!r}, but must be an integer or 'blank'")
    return read_index(value, f"labels[{at}]")


def _sizes(weights: Iterable[float | Weight]) -> set[int]:
    """Return the sizes of the weights that differ by unit."""
    return {each.values.numel() for each in weights if isinstance(each, Weight)} - {1}


def _require_path(
    arcs: Iterable[tuple[int, int]], enter: Iterable[int], leave: Iterable[int]
) -> None:
    reached = set(enter)
    while more := {dst for src, dst in arcs if src in reached} - reached:
        reached |= more
    if not any(state in reached for state in leave):
        raise InputError(
            f"no arcs lead from enter (states {list(enter)}) to leave (states {list(leave)}), "
            "so no unit could end"
        )


def _weight(value: Any, name: str) -> float | Weight:
    if isinstance(value, Weight):
        return value
    if isinstance(value, torch.Tensor):
        if value.dim() > 1 or value.numel() == 0 or not value.is_floating_point():
            raise InputError(
                f"{name} must hold one floating-point number, or one for each unit, "
                f"but is {value.dtype} with shape {list(value.shape)}"
            )
        return take(value)
    if not isinstance(value, (float, Real)) or not value < math.inf:
        raise InputError(f"{name} is {value!r}, but must be a tensor, a finite number or -inf")
    return float(value)

"""How a unit (a token, a phone) spends its frames."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from lattice._checks import flag, require_known_format, shaped_integers
from lattice._tensors import moved, near_float64
from lattice._torch import as_array, is_batched
from lattice.errors import InputError
from lattice.graphs.batch import GraphBatch
from lattice.graphs.core.values import States
from lattice.graphs.expand.expansion import expand_graph, unit_fault
from lattice.graphs.expand.periodic import Period, period_of
from lattice.graphs.expand.unit import Unit, read_index, read_unit
from lattice.graphs.graph import FORMAT_VERSION, Graph
from lattice.graphs.weights import Watch, Weight, restored_weight


class Topology:
    """The states and arcs that stand for one unit, and what may lie between units.

    Each frame of a unit is spent in one of its states. A weight is a natural log: a number, or a
    tensor with one number or with one for each unit. Tensors are copied, and may require gradients.
    Like a `Graph`, a topology with such weights is for one training step.

    Args:
        labels: one for each state. State i of unit y scores column `y * stride + labels[i]`, or
            the blank if `labels[i]` is "blank".
        arcs: `(src, dst)` or `(src, dst, weight)`: the moves from one frame to the next.
        enter: where a unit begins: a state, a list of states or `{state: weight}`.
        leave: where it ends, likewise. By default, in its last state.
        stride: the columns of each unit. By default, the highest label plus 1.
        blank: a column. Any number of blank frames may stand before, between and after units.
        blank_between_repeats: whether equal neighbours need a blank between them.

    >>> ctc = Topology(labels=[0], arcs=[(0, 0)], blank=0, blank_between_repeats=True)
    >>> ctc.expand([[3, 3]], [2])[0].label
    tensor([0, 3, 3, 0, 0, 3, 3, 0, 0])
    """

    def __init__(
        self,
        *,
        labels: Sequence[int | str],
        arcs: Iterable[Sequence[float | torch.Tensor]] = (),
        enter: States = 0,
        leave: States | None = None,
        stride: int | None = None,
        blank: int | None = None,
        blank_between_repeats: bool = False,
    ) -> None:
        self._unit = read_unit(labels, arcs, enter, leave, stride, blank, blank_between_repeats)
        self._period = period_of(self._unit)

    @property
    def blank(self) -> int | None:
        """The blank's column, if there is one."""
        return self._unit.blank

    def num_columns(self, num_units: int) -> int:
        """Return how many columns the scores need for the units 0 to `num_units` - 1."""
        last = read_index(num_units, "num_units") - 1
        pairs = zip(self._unit.scale, self._unit.shift, strict=True)
        columns = [last * scale + shift for scale, shift in pairs if last >= 0]
        return 1 + max([*columns, -1 if self.blank is None else self.blank])

    @overload
    def expand(self, targets: Graph) -> Graph: ...

    @overload
    def expand(
        self,
        targets: torch.Tensor | Sequence[Sequence[int] | torch.Tensor],
        target_lengths: torch.Tensor | Sequence[int] | None = None,
        *,
        validate: bool = True,
    ) -> GraphBatch: ...

    def expand(
        self, targets: Any, target_lengths: Any = None, *, validate: bool = True
    ) -> Graph | GraphBatch:
        """Return the graph of each transcript, or the expansion of a graph of units.

        For [B, U] `targets` with any padding and [B] `target_lengths`, the batch is built on the
        targets' device. Without `target_lengths`, rows are whole, and those of a list may differ in
        length. In each graph, state 0 is the start and the first blank, and each unit follows with
        its own states and then its blank, if there is one. `validate` checks the values, which
        synchronises a GPU; `torch.compile` skips that, and so does `vmap` over the targets.

        For a `Graph` whose labels are units, the result is a `Graph` whose labels are columns. It
        keeps the weights, and the output labels (an acceptor's are its units).
        """
        if isinstance(targets, Graph):
            if target_lengths is not None:
                raise InputError("target_lengths must be None, as targets is a Graph")
            return expand_graph(targets, self._unit)
        if target_lengths is None and isinstance(targets, (list, tuple)) and targets:
            rows = [shaped_integers(row, f"targets[{at}]", "U") for at, row in enumerate(targets)]
            targets, target_lengths = pad_sequence(rows, True), [len(row) for row in rows]
        units = near_float64(shaped_integers(targets, "targets", "B, U"))
        size, width = units.shape
        if target_lengths is None:
            target_lengths = units.new_full((size,), width)
        lengths = shaped_integers(target_lengths, "target_lengths", "B")
        if len(lengths) != size:
            raise InputError(f"target_lengths has {len(lengths)} values for {size} transcripts")
        has_values = not any(each.is_meta or is_batched(each) for each in (units, lengths))
        if flag(validate, "validate") and has_values and not torch.compiler.is_compiling():
            self._check(as_array(units), as_array(lengths))
        counts, (_, table, watches) = (
            moved(lengths, units.device).clone(),
            parts_of(self, units.device),
        )
        batch, weights = self._period.expand(units.clone(), counts, width, table)
        return GraphBatch._of(batch, weights, size, watches)

    def _check(self, targets: Any, lengths: Any) -> None:
        width = targets.shape[1]
        if (bad := (lengths < 0) | (lengths > width)).any():
            at = bad.argmax()
            raise InputError(f"target_lengths[{at}] is {lengths[at]}, but must be 0 to {width}")
        if fault := unit_fault(targets, np.arange(width) < lengths[:, None], self._unit):
            raise InputError(f"targets{fault[0]} is {fault[1]}")

    def _weight_parts(self) -> list[Weight]:
        return self._unit.tensors()

    def _with_weight_parts(self, parts: list[Weight]) -> "Topology":
        left, twin = iter(parts), Topology.__new__(Topology)
        weights = [next(left) if isinstance(each, Weight) else each for each in self._unit.weights]
        twin._unit, twin._period = self._unit._replace(weights=tuple(weights)), self._period
        return twin

    def detach(self) -> "Topology":
        """Return it with its weights as constants, which never go out of date."""
        return self._with_weight_parts([each.detached() for each in self._weight_parts()])

    def _description(self, show: Callable[[Weight], object]) -> dict[str, Any]:
        unit = self._unit
        weights = [show(each) if isinstance(each, Weight) else each for each in unit.weights]
        return {
            "labels": [b if a else "blank" for a, b in zip(unit.scale, unit.shift, strict=True)],
            "arcs": [(*ends, weights[place]) for ends, place in unit.arcs.items()],
            "enter": {state: weights[place] for state, place in unit.enter.items()},
            "leave": {state: weights[place] for state, place in unit.leave.items()},
            "stride": max(1, *unit.scale),
            "blank": unit.blank,
            "blank_between_repeats": unit.blank_between_repeats,
        }

    def __repr__(self) -> str:
        description = self._description(lambda each: _Shown(f"<tensor of {each.values.numel()}>"))
        return f"Topology({', '.join(f'{k}={v!r}' for k, v in description.items())})"

    def __getstate__(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "description": self._description(Weight.stored)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(state, "topology", FORMAT_VERSION)

        def weight(stored: Any) -> Any:
            return restored_weight(*stored) if isinstance(stored, list) else stored

        given = dict(state["description"])
        given["arcs"] = [(src, dst, weight(stored)) for src, dst, stored in given["arcs"]]
        for name in "enter", "leave":
            given[name] = {at: weight(stored) for at, stored in given[name].items()}
        Topology.__init__(self, **given)


class _Shown(str):
    """Text whose `repr` has no quotes."""

    __repr__ = str.__str__


def period_in(topology: Topology) -> Period:
    """Return what expands transcripts that are already checked."""
    return topology._period


def parts_of(topology: Topology, device: torch.device) -> tuple[Unit, Any, list[Watch]]:
    """Return its unit, the `table` that its period needs if it has tensors, and their watches."""
    unit = topology._unit
    watches = [each.watch for each in unit.tensors() if each.watch is not None]
    return unit, None if topology._period.tables else unit.weight_table(device), watches


def weight_parts(owner: Graph | Topology) -> list[Weight]:
    """Return its copies of tensors."""
    return owner._weight_parts()


def retaken(owner: Any, parameters: Sequence[torch.Tensor | None]) -> Any:
    """Return a graph or a topology with its `weight_parts` taken from `parameters`, if any."""
    pairs = zip(owner._weight_parts(), parameters, strict=True)
    parts = [own if new is None else own.taken_from(new) for own, new in pairs]
    return owner._with_weight_parts(parts)

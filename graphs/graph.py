"""One weighted graph, as users build and read it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from lattice.errors import InputError
from lattice.graphs import values
from lattice.graphs.arcs import EPSILON, Arcs, Floats
from lattice.graphs.epsilon import fold_epsilons
from lattice.graphs.handles import new_handle
from lattice.graphs.occupancy import mean_occupancy

FORMAT_VERSION = 1
"""Of pickled graphs. Every earlier version must stay readable."""

_STORED_AS = {
    **dict.fromkeys(("src", "dst", "label", "output_labels"), "<i4"),
    **dict.fromkeys(("weight", "start", "final", "leak"), "<f8"),
}

Result = TypeVar("Result")
_KEEP: Any = object()


class Graph:
    """An immutable weighted graph.

    States are numbered from 0. An arc `(src, dst, label, weight)` consumes one step and scores
    `weight + scores[step, label]`; an arc with label -1 (epsilon) consumes none. A path runs from
    any state to any state, and also scores their `start` and `final` weights. Weights are natural
    logs: higher is better and `-inf` is impossible.

    The constructor takes vectors: `src`, `dst`, `label`, `weight` and `output_labels` have a value
    for each arc; `start`, `final` and `leak` have one for each state. `from_arcs` is the easy way.
    The attributes of the same names return copies, as int64 and float64 tensors.

    >>> graph = Graph.from_arcs([(0, 0, 0), (0, 1, 1, -0.5), (1, 1, 1)], final=1)
    >>> graph
    Graph(2 states, 3 arcs)
    >>> graph.final
    tensor([-inf, 0.], dtype=torch.float64)
    """

    def __init__(
        self,
        *,
        src: Any,
        dst: Any,
        label: Any,
        weight: Any,
        start: Any,
        final: Any,
        output_labels: Any = None,
        leak: Any = None,
    ) -> None:
        start = values.weights(start, "start", None, "state")
        size = len(start)
        src = values.indices(src, "src", high=size - 1)
        self._num_states = size
        self._arcs = Arcs(
            src=src,
            dst=values.indices(dst, "dst", len(src), high=size - 1),
            label=values.indices(label, "label", len(src), low=EPSILON),
            weight=values.weights(weight, "weight", len(src), "arc"),
            start=start,
            final=values.weights(final, "final", size, "state"),
        )
        if output_labels is not None:
            output_labels = values.indices(output_labels, "output_labels", len(src), low=EPSILON)
        self._output_labels = output_labels
        self._leak = None if leak is None else values.probabilities(leak, "leak", size)
        self._device = torch.device("cpu")
        self._memo: dict[Hashable, Any] = {}
        self._handle = new_handle(self)

    @classmethod
    def from_arcs(
        cls,
        arcs: Iterable[Sequence[float]],
        *,
        start: values.States = 0,
        final: values.States,
        output_labels: Iterable[int] | None = None,
    ) -> "Graph":
        """Build a graph from `(src, dst, label)` or `(src, dst, label, weight)` tuples.

        `start` and `final` are each a state, a list of states or `{state: weight}`. Weights that
        are left out are 0. The highest state that is named sets the number of states.
        """
        if not isinstance(arcs, Iterable):
            raise InputError(f"arcs must be a list of tuples, but is {type(arcs).__name__}")
        rows = [_four_fields(arc, at) for at, arc in enumerate(arcs)]
        src, dst, label, weight = ([row[field] for row in rows] for field in range(4))
        ends = values.indices(src, "src"), values.indices(dst, "dst")
        starts = values.weighted_states(start, "start")
        finals = values.weighted_states(final, "final")
        size = int(np.concatenate([*ends, starts[0], finals[0]]).max(initial=-1)) + 1
        return cls(
            src=ends[0],
            dst=ends[1],
            label=label,
            weight=weight,
            start=values.dense(*starts, size),
            final=values.dense(*finals, size),
            output_labels=output_labels,
        )

    def replace(
        self, *, weight: Any = _KEEP, start: Any = _KEEP, final: Any = _KEEP, leak: Any = _KEEP
    ) -> "Graph":
        """Return a graph with the same arcs and other weights.

        `weight` has a value for each arc. `start` and `final` have a floating-point value for each
        state, or name states as in `from_arcs`. `leak` is the distribution that `Leaky` leaks
        into, a probability for each state; `None` restores the default, `leak_distribution`.
        """
        changes = {"weight": weight, "start": start, "final": final, "leak": leak}
        changes = {name: value for name, value in changes.items() if value is not _KEEP}
        for name in changes.keys() & {"start", "final"}:
            changes[name] = values.state_weights(changes[name], name, self.num_states)
        graph = Graph(**{**self._fields(), **changes})
        graph._device = self._device
        return graph

    def to(self, device: torch.device | str | int) -> "Graph":
        """Return the same graph, with attributes on `device`.

        Queries do not need this: a graph follows the scores to their device by itself.
        """
        graph = self.replace()
        graph._device, graph._memo = torch.device(device), self._memo
        return graph

    @property
    def num_states(self) -> int:
        return self._num_states

    @property
    def num_arcs(self) -> int:
        return len(self._arcs.src)

    @property
    def src(self) -> torch.Tensor:
        return self._tensor(self._arcs.src)

    @property
    def dst(self) -> torch.Tensor:
        return self._tensor(self._arcs.dst)

    @property
    def label(self) -> torch.Tensor:
        return self._tensor(self._arcs.label)

    @property
    def weight(self) -> torch.Tensor:
        return self._tensor(self._arcs.weight)

    @property
    def start(self) -> torch.Tensor:
        return self._tensor(self._arcs.start)

    @property
    def final(self) -> torch.Tensor:
        return self._tensor(self._arcs.final)

    @property
    def output_labels(self) -> torch.Tensor | None:
        """Each arc's output label, -1 for none; `None` for a graph without them."""
        return None if self._output_labels is None else self._tensor(self._output_labels)

    @property
    def leak(self) -> torch.Tensor:
        """The distribution that `Leaky` leaks into."""
        return self._tensor(self._leak_array())

    def __repr__(self) -> str:
        return f"Graph({self.num_states} states, {self.num_arcs} arcs)"

    def __getstate__(self) -> dict[str, Any]:
        # Bytes, because arrays are refused by `weights_only` loading, and each tensor would cost
        # a DataLoader worker a file descriptor.
        fields = {name: array for name, array in self._fields().items() if array is not None}
        stored = {
            name: bytearray(array.astype(_STORED_AS[name]).tobytes())
            for name, array in fields.items()
            if len(array)
        }
        return {"version": FORMAT_VERSION, "fields": list(fields), **stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state["version"])
        fields = {
            name: np.frombuffer(state.get(name, b""), _STORED_AS[name]) for name in state["fields"]
        }
        Graph.__init__(self, **fields)

    def __deepcopy__(self, memo: object) -> "Graph":
        return self

    def _fields(self) -> dict[str, Any]:
        return {**self._arcs._asdict(), "output_labels": self._output_labels, "leak": self._leak}

    def _tensor(self, array: Any) -> torch.Tensor:
        return torch.from_numpy(array.copy()).to(self._device)

    def _remember(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        if key not in self._memo:
            self._memo[key] = compute()
        result: Result = self._memo[key]
        return result

    def _folded(self) -> Arcs:
        return self._remember("folded", lambda: fold_epsilons(self._arcs))

    def _occupancy(self) -> Floats:
        return self._remember("occupancy", lambda: mean_occupancy(self._folded()))

    def _leak_array(self) -> Floats:
        return self._occupancy() if self._leak is None else self._leak


def check_version(version: int) -> None:
    """Refuse stored data that a later release wrote."""
    if version > FORMAT_VERSION:
        raise InputError(
            f"this graph was saved in format {version}, but this release of lattice reads up to "
            f"format {FORMAT_VERSION}: upgrade lattice"
        )


def require_graph(graph: object, name: str) -> None:
    """Refuse anything but a `Graph`."""
    if not isinstance(graph, Graph):
        raise InputError(f"{name} must be a Graph, but is {type(graph).__name__}")


def _four_fields(arc: Any, at: int) -> tuple[Any, ...]:
    fields = tuple(arc) if isinstance(arc, Iterable) else ()
    if len(fields) not in (3, 4):
        raise InputError(f"arcs[{at}] is {arc!r}, but must be (src, dst, label[, weight])")
    return (*fields, 0.0)[:4]

"""One weighted graph, as users build and read it."""

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from lattice._torch import requires_grad
from lattice.errors import InputError, warn
from lattice.graphs.core import values
from lattice.graphs.core.arcs import EPSILON, Arcs, FloatArray, IntArray
from lattice.graphs.core.building import Function, NoValuesError, Unbuilt, untraced
from lattice.graphs.core.epsilon import fold_epsilons
from lattice.graphs.core.handles import new_handle
from lattice.graphs.core.learned import FIELDS, Learned, restored, traced_as_learned
from lattice.graphs.core.memo import Remembers, Result
from lattice.graphs.core.occupancy import mean_occupancy
from lattice.graphs.symbols import SymbolTable, as_table
from lattice.limits import require_within

FORMAT_VERSION = 2
"""Of pickled graphs. Every earlier version must stay readable. 1 had no symbols or learning."""

_STORED_AS = {
    **dict.fromkeys(("src", "dst", "label", "output_labels"), "<i4"),
    **dict.fromkeys(("weight", "start", "final", "leak"), "<f8"),
}

Symbols = Iterable[str] | Mapping[str, int] | None
_KEEP: Any = object()


def _on_host() -> contextlib.AbstractContextManager[Any]:
    """Undo a `with torch.device(...)` of the caller's, for the tensors that are made inside."""
    return contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")


def builds_graph(function: Function) -> Function:
    """Mark a function that makes a graph on the host.

    It breaks a trace of `torch.compile`. Given tensors on the meta device, it returns a graph that
    raises when it is used, so that the model around it can still be made and loaded.
    """

    @functools.wraps(function)
    def build(*args: Any, **kwargs: Any) -> Any:
        try:
            with _on_host():
                return function(*args, **kwargs)
        except NoValuesError as error:
            return _derived(Unbuilt(error), {})

    return cast(Function, untraced(build))


class Graph(Remembers):
    """An immutable weighted graph.

    States are numbered from 0. An arc `(src, dst, label, weight)` consumes one step and scores
    `weight + scores[step, label]`; an arc with label -1 (epsilon) consumes none. A path runs from
    any state to any state, and also scores their `start` and `final` weights. Weights are natural
    logs: higher is better and `-inf` is impossible.

    The constructor takes vectors: `src`, `dst`, `label`, `weight` and `output_labels` have a value
    for each arc; `start`, `final` and `leak` have one for each state. `from_arcs` is the easy way.
    The attributes of the same names return copies, as int64 and float64 tensors. `symbols` and
    `output_symbols` name the labels, in files and pictures.

    Weights that are parameters or require gradients are learned: the graph keeps those tensors, and
    reads them afresh at each use. Such a graph can have no epsilons. Any other tensor is copied.

    >>> graph = Graph.from_arcs([(0, 0, 0), (0, 1, 1, -0.5), (1, 1, 1)], final=1)
    >>> graph
    Graph(2 states, 3 arcs)
    >>> graph.final
    tensor([-inf, 0.], dtype=torch.float64)
    """

    _source: Any = None
    """Where a graph that lacks its own fields finds them: see `_derived`."""

    @untraced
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
        symbols: Symbols = None,
        output_symbols: Symbols = None,
    ) -> None:
        fields = {"src": src, "dst": dst, "label": label, "output_labels": output_labels}
        others = {"leak": leak, "symbols": symbols, "output_symbols": output_symbols}
        self.__dict__ = vars(self._filled(fields, weight, start, final, others))

    @builds_graph
    def _filled(
        self, fields: dict[str, Any], weight: Any, start: Any, final: Any, others: dict[str, Any]
    ) -> "Graph":
        """Check and take the arguments of the constructor."""
        starts = values.weights(start, "start", None, "state")
        size = len(starts[0])
        src = values.indices(fields["src"], "src", high=size - 1)
        dst = values.indices(fields["dst"], "dst", len(src), high=size - 1)
        label = values.indices(fields["label"], "label", len(src), low=EPSILON)
        if (output := fields["output_labels"]) is not None:
            output = values.indices(output, "output_labels", len(src), low=EPSILON)
        self._set_arcs(Arcs(src, dst, label, np.zeros(0), starts[0], np.zeros(0)), output)
        self._set_weights("weight", *values.weights(weight, "weight", len(src), "arc"))
        self._set_weights("start", *starts)
        self._set(final=final, **others)
        return self

    def _set_arcs(self, arcs: Arcs, output_labels: IntArray | None) -> None:
        """Take checked arrays, among them the fields that `replace` cannot change."""
        self._num_states, self._num_arcs = len(arcs.start), len(arcs.src)
        self._given = arcs  # Learned weights are 0 here.
        self._output_labels = output_labels
        self._has_epsilons = bool(arcs.label.min(initial=0) == EPSILON)
        self._learned: dict[str, Learned] = {}
        self._of_structure: dict[Hashable, Any] = {}  # What `replace` cannot change is cached here.
        self._of_arcs: dict[Hashable, Any] = {}  # And here, what only new arc weights change.
        self._device = torch.device("cpu")

    def _set(self, **fields: Any) -> None:
        """Check and take the fields that `replace` can change."""
        self._learned = {name: each for name, each in self._learned.items() if name not in fields}
        for name in [name for name in FIELDS if name in fields]:
            self._set_weights(name, *values.weights(fields[name], name, *self._length_of(name)))
        if "leak" in fields:
            leak = fields["leak"]
            size = self.num_states
            self._leak = None if leak is None else values.probabilities(leak, "leak", size)
        if "symbols" in fields:
            self._symbols = as_table(fields["symbols"])
        if "output_symbols" in fields:
            self._output_symbols = as_table(fields["output_symbols"])
        if "weight" in fields:
            self._of_arcs = {}
        self._memo = {}
        self._handle = new_handle(self)

    def _set_weights(self, name: str, array: FloatArray, learned: Learned | None) -> None:
        if learned is not None and self._has_epsilons:
            array, learned = self._as_constant(learned, name), None
        self._given = self._given._replace(**dict[str, Any]({name: array}))
        if learned is not None:
            self._learned[name] = learned

    def _length_of(self, name: str) -> tuple[int, str]:
        return (self.num_arcs, "arc") if name == "weight" else (self.num_states, "state")

    def _as_constant(self, learned: Learned, name: str) -> FloatArray:
        """Epsilons are folded once, on the host, so no weight beside them can be learned."""
        cause = f"arc {(self._given.label < 0).argmax()} is an epsilon"
        advice = "learn the weights of `remove_epsilon(graph)` instead"
        if any(requires_grad(each.tensor) for each in learned.parts):
            raise InputError(f"{name} requires a gradient, but {cause}: {advice}")
        array, _ = values.weights(values.as_numbers(learned.read(), name), name, None, "")
        warn(f"{name} holds a parameter, but is copied and will not follow it, as {cause}")
        return array

    @classmethod
    @builds_graph
    def from_arcs(
        cls,
        arcs: Iterable[Sequence[float | torch.Tensor]],
        *,
        start: values.States = 0,
        final: values.States,
        output_labels: Iterable[int] | None = None,
        symbols: Symbols = None,
        output_symbols: Symbols = None,
    ) -> "Graph":
        """Build a graph from `(src, dst, label)` or `(src, dst, label, weight)` tuples.

        `start` and `final` are each a state, a list of states or `{state: weight}`. Weights that
        are left out are 0. The highest state that is named sets the number of states.
        """
        if not isinstance(arcs, Iterable):
            raise InputError(f"arcs must be a list of tuples, but is {type(arcs).__name__}")
        given = [_four_fields(arc, at) for at, arc in enumerate(arcs)]
        src, dst, label, weight = map(list, zip(*given, strict=True)) if given else ([], [], [], [])
        ends = values.indices(src, "src"), values.indices(dst, "dst")
        starts = values.weighted_states(start, "start")
        finals = values.weighted_states(final, "final")
        size = int(np.concatenate([*ends, starts[0], finals[0]]).max(initial=-1)) + 1
        require_within("states", size, "the graph would have {} states")
        return cls(
            src=ends[0],
            dst=ends[1],
            label=label,
            weight=weight,
            start=values.dense(*starts, size),
            final=values.dense(*finals, size),
            output_labels=output_labels,
            symbols=symbols,
            output_symbols=output_symbols,
        )

    def replace(
        self,
        *,
        weight: Any = _KEEP,
        start: Any = _KEEP,
        final: Any = _KEEP,
        leak: Any = _KEEP,
        symbols: Symbols = _KEEP,
        output_symbols: Symbols = _KEEP,
    ) -> "Graph":
        """Return a graph with the same arcs and other weights or symbols.

        `weight` has a value for each arc. `start` and `final` have a floating-point value for each
        state, or name states as in `from_arcs`. `leak` is the distribution that `Leaky` leaks
        into, a probability for each state; `None` restores the default, `leak_distribution`.

        `torch.compile` traces a call whose `weight`, `start` and `final` are whole tensors, on a
        graph without epsilons. Any other call breaks the trace.
        """
        changes = {"weight": weight, "start": start, "final": final, "leak": leak}
        changes.update(symbols=symbols, output_symbols=output_symbols)
        changes = {name: value for name, value in changes.items() if value is not _KEEP}
        if torch.compiler.is_compiling() and self._can_trace(changes):
            held = {name: traced_as_learned(each) for name, each in changes.items()}
            return _derived(self if self._source is None else self._source, self._learned | held)
        return self._replaced(changes)

    def _can_trace(self, changes: dict[str, Any]) -> bool:
        return not self._has_epsilons and all(
            name in FIELDS
            and isinstance(value, torch.Tensor)
            and value.is_floating_point()
            and value.shape == (self._length_of(name)[0],)
            for name, value in changes.items()
        )

    @builds_graph
    def _replaced(self, changes: dict[str, Any]) -> "Graph":
        for name in changes.keys() & {"start", "final"}:
            changes[name] = values.state_weights(changes[name], name, self.num_states)
        graph = self._copy()
        graph._set(**changes)
        return graph

    def _copy(self) -> "Graph":
        graph = object.__new__(Graph) if self._source is None else self._source._copy()
        vars(graph).update(vars(self), _source=None)
        return graph

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if self._source is None:
                raise AttributeError(f"'Graph' object has no attribute {name!r}")
            return getattr(self._source, name)

    @builds_graph
    def to(self, device: torch.device | str | int) -> "Graph":
        """Return the same graph, with attributes on `device`.

        Queries do not need this: a graph follows the scores to their device by itself.
        """
        graph = self.replace()
        graph._device, graph._memo = torch.device(device), self._memo
        return graph

    @property
    def num_states(self) -> int:
        """The number of states, S."""
        return self._num_states

    @property
    def num_arcs(self) -> int:
        """The number of arcs, A."""
        return self._num_arcs

    @property
    def src(self) -> torch.Tensor:
        """[A] int64: the state that each arc leaves."""
        return self._tensor(self._given.src)

    @property
    def dst(self) -> torch.Tensor:
        """[A] int64: the state that each arc enters."""
        return self._tensor(self._given.dst)

    @property
    def label(self) -> torch.Tensor:
        """[A] int64: the column that each arc scores, or -1 for epsilon."""
        return self._tensor(self._given.label)

    @property
    def weight(self) -> torch.Tensor:
        """[A] float64: each arc's log weight."""
        return self._weights("weight")

    @property
    def start(self) -> torch.Tensor:
        """[S] float64: the log weight of starting in each state."""
        return self._weights("start")

    @property
    def final(self) -> torch.Tensor:
        """[S] float64: the log weight of ending in each state."""
        return self._weights("final")

    @property
    def output_labels(self) -> torch.Tensor | None:
        """[A] int64: each arc's output label, -1 for none; `None` for a graph without them."""
        return None if self._output_labels is None else self._tensor(self._output_labels)

    @property
    @untraced
    def leak(self) -> torch.Tensor:
        """[S] float64: the distribution that `Leaky` leaks into."""
        return self._tensor(self._leak_array())

    @property
    def symbols(self) -> SymbolTable | None:
        """The names of the labels, if there are any."""
        return self._symbols

    @property
    def output_symbols(self) -> SymbolTable | None:
        """The names of the output labels, if there are any."""
        return self._output_symbols

    def draw(self, *, symbols: Symbols = None, output_symbols: Symbols = None) -> Any:
        """Return the graph as a `graphviz.Digraph`, by default with its own symbols."""
        from lattice.graphs.drawing import draw

        return draw(self, symbols=symbols, output_symbols=output_symbols)

    def _repr_svg_(self) -> str | None:
        from lattice.graphs.drawing import svg

        return svg(self)

    def __repr__(self) -> str:
        if isinstance(self._source, Unbuilt):
            return "Graph(without values, from the meta device)"
        facts = [f"{self.num_states} states", f"{self.num_arcs} arcs"]
        if self._has_epsilons:
            facts.append(f"{(self._given.label == EPSILON).sum()} of them epsilons")
        if self._output_labels is not None:
            facts.append("with output labels")
        if self._learned:
            facts.append(f"learned {' and '.join(self._learned)}")
        return f"Graph({', '.join(facts)})"

    def __getstate__(self) -> dict[str, Any]:
        # Bytes, because arrays are refused by `weights_only` loading, and each tensor would cost
        # a DataLoader worker a file descriptor.
        arrays = {**self._given._asdict(), "output_labels": self._output_labels, "leak": self._leak}
        fields = {name: array for name, array in arrays.items() if array is not None}
        stored = {
            name: bytearray(array.astype(_STORED_AS[name]).tobytes())
            for name, array in fields.items()
            if len(array)
        }
        return {
            "version": FORMAT_VERSION,
            "fields": list(fields),
            **stored,
            "symbols": self._symbols,
            "output_symbols": self._output_symbols,
            "learned": {name: each.stored() for name, each in self._learned.items()},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state["version"])
        fields = {
            name: np.frombuffer(state.get(name, b""), _STORED_AS[name]) for name in state["fields"]
        }
        tables = {name: state.get(name) for name in ("symbols", "output_symbols")}
        Graph.__init__(self, **fields, **tables)
        self._learned = {name: restored(*each) for name, each in state.get("learned", {}).items()}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Graph":
        if not self._learned:
            return self
        graph = self.replace()
        graph._learned = copy.deepcopy(self._learned, memo)
        return graph

    @property
    def _is_learned(self) -> bool:
        return bool(self._learned)

    @property
    def _arcs(self) -> Arcs:
        """The graph as it is now."""
        now = {name: values.as_numbers(each.read(), name) for name, each in self._learned.items()}
        return self._given._replace(**dict[str, Any](now)) if now else self._given

    def _learned_tensors(self) -> list[torch.Tensor]:
        return [part.tensor for each in self._learned.values() for part in each.parts]

    def _tensor(self, array: Any) -> torch.Tensor:
        return torch.from_numpy(array.copy()).to(self._device)

    def _weights(self, name: str) -> torch.Tensor:
        if name in self._learned:
            weights = self._learned[name].read()
            return weights if weights.is_meta else weights.to(self._device, copy=True)
        return self._tensor(getattr(self._given, name))

    def _remember(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Learned weights change, so nothing that may depend on them is remembered."""
        return compute() if self._learned else super()._remember(key, compute)

    def _folded(self) -> Arcs:
        return self._remember("folded", lambda: fold_epsilons(self._arcs))

    def _occupancy(self) -> FloatArray:
        return self._remember("occupancy", lambda: mean_occupancy(self._folded()))

    def _leak_array(self) -> FloatArray:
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


def unchecked_graph(arcs: Arcs, output_labels: IntArray | None, like: Graph) -> Graph:
    """Return a graph that owns these arrays, which are parts of `like`, and has its symbols.

    For a small graph, the constructor's checks take longer than all else.
    """
    graph = Graph.__new__(Graph)
    graph._set_arcs(arcs, output_labels)
    graph._set(leak=None, symbols=like.symbols, output_symbols=like.output_symbols)
    return graph


def _derived(source: Graph | Unbuilt, learned: dict[str, Learned]) -> Graph:
    """Return a graph that has its own `learned` weights, and reads all else from `source`.

    This touches no array, so `torch.compile` can trace it. It shares the handle of `source`, and
    `learned_mask` tells an operator how the two differ.
    """
    graph = Graph.__new__(Graph)
    graph._source, graph._learned, graph._memo = source, learned, {}
    return graph


def _four_fields(arc: Any, at: int) -> tuple[Any, ...]:
    fields = tuple(arc) if isinstance(arc, Iterable) else ()
    if len(fields) not in (3, 4):
        raise InputError(f"arcs[{at}] is {arc!r}, but must be (src, dst, label[, weight])")
    return fields if len(fields) == 4 else (*fields, 0.0)

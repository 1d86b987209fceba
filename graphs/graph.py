"""One weighted graph, as users build and read it."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch

from lattice._checks import instance, require_known_format
from lattice._tensors import Result, device_for_graphs, kept
from lattice.errors import InputError
from lattice.graphs.core import values
from lattice.graphs.core.arcs import EPSILON, Arcs, FloatArray, IntArray
from lattice.graphs.core.building import Function, untraced
from lattice.graphs.core.plain import PlainGraph
from lattice.graphs.epsilon.stand_ins import stand_in
from lattice.graphs.symbols import SymbolTable, as_table
from lattice.graphs.weights import FIELDS, Learned, Weight, is_learned, take
from lattice.limits import require_within
from lattice.semirings import Folding

FORMAT_VERSION = 3
"""Of pickled graphs. Every earlier version must stay readable.

1 had no symbols or learned weights. 2 did not say what a computed weight was computed from.
"""

_STORED_AS = {
    **dict.fromkeys(("src", "dst", "label", "output_labels"), "<i4"),
    **dict.fromkeys(("weight", "start", "final", "leak"), "<f8"),
}

Symbols = Iterable[str] | Mapping[str, int] | None
_KEEP: Any = object()


def builds_graph(function: Function) -> Function:
    """Mark a function that makes a graph on the host. It breaks a trace of `torch.compile`."""

    @functools.wraps(function)
    def build(*args: Any, **kwargs: Any) -> Any:
        # Undo a `with torch.device(...)` of the caller's, for the tensors that are made inside.
        with contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
            return function(*args, **kwargs)

    return cast(Function, untraced(build))


class Graph:
    """An immutable weighted graph.

    States are numbered from 0. An arc `(src, dst, label, weight)` consumes one step and scores
    `weight + scores[step, label]`; an arc with label -1 (epsilon) consumes none. A path runs from
    any state to any state, and also scores their `start` and `final` weights. Weights are natural
    logs: higher is better and `-inf` is impossible.

    The constructor takes vectors: `src`, `dst`, `label`, `weight` and `output_labels` have a value
    for each arc; `start`, `final` and `leak` have one for each state. `from_arcs` is the easy way.
    The attributes of the same names return copies, as int64 and float64 tensors. `symbols` and
    `output_symbols` name the labels, in files and pictures.

    A graph copies its weights, and gradients flow back through that copy. Weights that require
    gradients or are parameters are learned. Such a graph can have no epsilons, and is for one
    training step: it raises once a backward pass has finished with it, or its parameters change.

    >>> graph = Graph.from_arcs([(0, 0, 0), (0, 1, 1, -0.5), (1, 1, 1)], final=1)
    >>> graph
    Graph(2 states, 3 arcs)
    >>> graph.final
    tensor([-inf, 0.], dtype=torch.float64)
    """

    _word_weight = 0.0

    _plain: PlainGraph
    _learned: dict[str, Learned]  # These take the place of the vectors of `_plain`.
    _symbols: SymbolTable | None
    _output_symbols: SymbolTable | None
    _device = torch.device("cpu")

    @builds_graph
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
        start, learned_start = values.weights(start, "start", None, "state")
        size = len(start)
        src = values.indices(src, "src", high=size - 1)
        dst = values.indices(dst, "dst", len(src), high=size - 1)
        label = values.indices(label, "label", len(src), low=EPSILON)
        if output_labels is not None:
            output_labels = values.indices(output_labels, "output_labels", len(src), low=EPSILON)
        weight, learned_weight = values.weights(weight, "weight", len(src), "arc")
        final, learned_final = values.weights(final, "final", size, "state")
        leak = None if leak is None else values.probabilities(leak, "leak", size)
        self._plain = PlainGraph(Arcs(src, dst, label, weight, start, final), output_labels, leak)
        self._learn({"weight": learned_weight, "start": learned_start, "final": learned_final})
        self._symbols, self._output_symbols = as_table(symbols), as_table(output_symbols)

    def _learn(self, vectors: Mapping[str, Learned | None]) -> None:
        """Epsilons are folded once, on the host, so no weight beside them can be learned."""
        self._learned = {name: each for name, each in vectors.items() if each is not None}
        if self._learned and self._plain.has_epsilons:
            raise InputError(
                f"{next(iter(self._learned))} requires a gradient or is a parameter, but arc "
                f"{(self._plain.arcs.label < 0).argmax()} is an epsilon: learn the weights of "
                "`remove_epsilon(graph)` instead, or detach them"
            )

    def _length_of(self, name: str) -> tuple[int, str]:
        return (self.num_arcs, "arc") if name == "weight" else (self.num_states, "state")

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
        instance(arcs, Iterable, "arcs", "list of tuples")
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
        if changes and all(self._is_whole_vector(*each) for each in changes.items()):
            taken = {name: Learned([take(each)]) for name, each in changes.items()}
            return self._with(self._plain, self._learned | taken)
        return self._replaced(changes)

    def _is_whole_vector(self, name: str, value: Any) -> bool:
        """Return whether `value` can be taken without reading it. In a trace, none can be read."""
        return (
            name in FIELDS
            and isinstance(value, torch.Tensor)
            and value.is_floating_point()
            and value.shape == (self._length_of(name)[0],)
            and not self._plain.has_epsilons
            and (torch.compiler.is_compiling() or is_learned(value))
        )

    @builds_graph
    def _replaced(self, changes: dict[str, Any]) -> "Graph":
        size, leak = self.num_states, changes.get("leak", self._plain.leak)
        if "leak" in changes and leak is not None:
            leak = values.probabilities(leak, "leak", size)
        learned: dict[str, Learned | None] = dict(self._learned)
        constants = {}
        for name in [name for name in ("weight", "start", "final") if name in changes]:
            given = (
                changes[name]
                if name == "weight"
                else values.state_weights(changes[name], name, size)
            )
            array, learned[name] = values.weights(given, name, *self._length_of(name))
            constants.update({name: array} if learned[name] is None else {})
        is_same = not constants and "leak" not in changes
        graph = self._with(self._plain if is_same else self._plain.replaced(leak, **constants), {})
        graph._learn(learned)
        graph._word_weight = 0.0 if "weight" in changes else self._word_weight
        graph._symbols = as_table(changes.get("symbols", self._symbols))
        graph._output_symbols = as_table(changes.get("output_symbols", self._output_symbols))
        return graph

    def _with(self, plain: PlainGraph, learned: dict[str, Learned]) -> "Graph":
        """This touches no array, so `torch.compile` can trace it."""
        graph = Graph.__new__(Graph)
        graph._plain, graph._learned, graph._device = plain, learned, self._device
        graph._symbols, graph._output_symbols = self._symbols, self._output_symbols
        graph._word_weight = self._word_weight
        return graph

    def _weight_parts(self) -> list[Weight]:
        return [part for each in self._learned.values() for part in each.parts]

    def _with_weight_parts(self, parts: list[Weight]) -> "Graph":
        learned, begin = {}, 0
        for name, (own, places, constants) in self._learned.items():
            learned[name] = Learned(parts[begin : begin + len(own)], places, constants)
            begin += len(own)
        return self._with(self._plain, learned)

    def detach(self) -> "Graph":
        """Return the graph with its weights as constants, which never go out of date."""
        graph = self._with_weight_parts([part.detached() for part in self._weight_parts()])
        return graph._replaced({name: each.read() for name, each in graph._learned.items()})

    def to(self, device: torch.device | str | int) -> "Graph":
        """Return the same graph, with attributes on `device`.

        Queries do not need this: a graph follows the scores to their device by itself. For
        a device other than CUDA's, which may lack float64, the attributes stay on the CPU.
        """
        graph = self._with(self._plain, self._learned)
        graph._device = device_for_graphs(device)
        return graph

    @property
    def num_states(self) -> int:
        """The number of states, S."""
        return self._plain.num_states

    @property
    def num_arcs(self) -> int:
        """The number of arcs, A."""
        return self._plain.num_arcs

    @property
    def src(self) -> torch.Tensor:
        """[A] int64: the state that each arc leaves."""
        return self._tensor(self._plain.arcs.src)

    @property
    def dst(self) -> torch.Tensor:
        """[A] int64: the state that each arc enters."""
        return self._tensor(self._plain.arcs.dst)

    @property
    def label(self) -> torch.Tensor:
        """[A] int64: the column that each arc scores, or -1 for epsilon."""
        return self._tensor(self._plain.arcs.label)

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
        return (
            None if self._plain.output_labels is None else self._tensor(self._plain.output_labels)
        )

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
        facts = [f"{self.num_states} states", f"{self.num_arcs} arcs"]
        if self._plain.has_epsilons:
            facts.append(f"{(self._plain.arcs.label == EPSILON).sum()} of them epsilons")
        if self._plain.output_labels is not None:
            facts.append("with output labels")
        if self._learned:
            facts.append(f"learned {' and '.join(self._learned)}")
        return f"Graph({', '.join(facts)})"

    def __getstate__(self) -> dict[str, Any]:
        # Bytes, because arrays are refused by `weights_only` loading, and each tensor would cost
        # a DataLoader worker a file descriptor.
        arrays = {
            **self._plain.arcs._asdict(),
            "output_labels": self._plain.output_labels,
            "leak": self._plain.leak,
        }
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
            "word_weight": self._word_weight,
            "learned": {name: each.stored() for name, each in self._learned.items()},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(state, "graph", FORMAT_VERSION)
        fields = {
            name: np.frombuffer(state.get(name, b""), _STORED_AS[name]) for name in state["fields"]
        }
        tables = {name: state.get(name) for name in ("symbols", "output_symbols")}
        Graph.__init__(self, **fields, **tables)
        self._word_weight = state.get("word_weight", 0.0)
        self._learned = {
            name: Learned.restored(*each) for name, each in state.get("learned", {}).items()
        }

    def __deepcopy__(self, memo: dict[int, Any]) -> "Graph":
        return (
            self._with(self._plain, copy.deepcopy(self._learned, memo)) if self._learned else self
        )

    @property
    def _arcs(self) -> Arcs:
        """The arrays, with the values of learned weights."""
        now = {name: values.as_numbers(each.read(), name) for name, each in self._learned.items()}
        return self._plain.arcs._replace(**dict[str, Any](now)) if now else self._plain.arcs

    def _tensor(self, array: Any) -> torch.Tensor:
        return torch.from_numpy(array.copy()).to(self._device)

    def _weights(self, name: str) -> torch.Tensor:
        if name in self._learned:
            weights = self._learned[name].read()
            return weights if weights.is_meta else weights.to(self._device, copy=True)
        return self._tensor(getattr(self._plain.arcs, name))

    def _remember(self, key: object, compute: Callable[[], Result]) -> Result:
        """Return `compute()`, which may depend on all of the graph, kept if that is constant."""
        return compute() if self._learned else kept(self._plain.cache, key, compute)

    def _now(self) -> PlainGraph:
        """Return the graph with its learned weights as numbers."""
        plain = self._plain
        return PlainGraph(self._arcs, plain.output_labels, plain.leak) if self._learned else plain

    def _leak_array(self) -> FloatArray:
        return self._default_leak() if self._plain.leak is None else self._plain.leak

    def _default_leak(self) -> FloatArray:
        plain = self._now() if self._plain.leak is None else self._now().replaced(None)
        return stand_in(plain, Folding(every_state=True)).occupancy()[: self.num_states]


def word_weight_of(graph: Graph) -> float:
    """Return what each output label adds to a path only because the graph had no grammar."""
    return graph._word_weight


def unchecked_graph(arcs: Arcs, output_labels: IntArray | None, like: Graph) -> Graph:
    """Return a graph that owns these arrays, which are parts of `like`, and has its symbols.

    For a small graph, the constructor's checks take longer than all else.
    """
    return like._with(PlainGraph(arcs, output_labels), {}).to("cpu")


def _four_fields(arc: Any, at: int) -> tuple[Any, ...]:
    fields = tuple(arc) if isinstance(arc, Iterable) else ()
    if len(fields) not in (3, 4):
        raise InputError(f"arcs[{at}] is {arc!r}, but must be (src, dst, label[, weight])")
    return fields if len(fields) == 4 else (*fields, 0.0)

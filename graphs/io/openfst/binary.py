"""OpenFst's binary files, as little-endian machines write them."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lattice.errors import InputError
from lattice.graphs.core.arcs import FloatArray, IntArray
from lattice.graphs.io.openfst import tables
from lattice.graphs.io.openfst.fst import Fst
from lattice.graphs.io.openfst.reader import Reader, string_bytes

MAGIC = struct.pack("<i", 2125659606)
COST_TYPES = {"standard": "f", "log": "f", "tropical64": "d", "log64": "d"}

_HEADER = "iiQqqq"
"""Version, flags, properties, start state, number of states, number of arcs."""

_HAS_INPUT_SYMBOLS, _HAS_OUTPUT_SYMBOLS, _IS_ALIGNED = 1, 2, 4
_ALIGNMENT = 16
_VERSION = 2
_EXPANDED_AND_MUTABLE = 3
"""The properties of every vector FST. OpenFst works out the others when it needs them."""


def parse(reader: Reader, encoding: str) -> Fst:
    """Read a vector or const FST, and stop at its end."""
    reader.skip(len(MAGIC), "the header")
    kind_at = reader.at
    names = reader.string("the FST type"), reader.string("the arc type")
    kind, arc_type = (name[:40].decode("ascii", "replace") for name in names)
    header_at = reader.at
    version, flags, _, start, states, arcs = reader.numbers(_HEADER, "the header")
    if kind not in ("vector", "const"):
        raise InputError(
            f"byte {kind_at}: the FST type is {kind!r}, but must be vector or const: "
            "convert it with `fstconvert --fst_type=vector`"
        )
    if arc_type not in COST_TYPES:
        raise InputError(
            f"byte {kind_at}: the arc type is {arc_type!r}, but must be one of "
            + ", ".join(COST_TYPES)
        )
    symbols = tables.parse_binary(reader, encoding) if flags & _HAS_INPUT_SYMBOLS else None
    output_symbols = tables.parse_binary(reader, encoding) if flags & _HAS_OUTPUT_SYMBOLS else None
    body_at, cost = reader.at, COST_TYPES[arc_type]
    if kind == "vector":
        final, degree, records = _vector(reader, cost, states)
    else:
        is_aligned = bool(flags & _IS_ALIGNED) or version == 1
        final, degree, records = _const(reader, cost, states, arcs, is_aligned)
    if not -1 <= start < len(final):
        raise InputError(
            f"byte {header_at}: the header's start state is {start}, "
            f"but there are {len(final)} states"
        )
    src = np.repeat(np.arange(len(final)), degree)
    dst, inputs, outputs = (records[name].astype(np.int64) for name in ("dst", "input", "output"))
    costs = _widen(records["cost"])
    fst = Fst(src, dst, inputs, outputs, costs, start, final, symbols, output_symbols)
    _check(fst, body_at)
    return fst


def serialise(fst: Fst, arc_type: str) -> bytes:
    """Return a vector FST. The arcs must be sorted by `src`."""
    cost = COST_TYPES[arc_type]
    states = np.empty(len(fst.final_cost), _state_type(cost))
    states["final"] = _narrow(fst.final_cost, cost)
    states["degree"] = np.bincount(fst.src, minlength=len(states))
    arcs = np.empty(len(fst.src), _arc_type(cost, padded=False))
    arcs["input"], arcs["output"], arcs["dst"] = fst.input_label, fst.output_label, fst.dst
    arcs["cost"] = _narrow(fst.cost, cost)
    is_state = _state_words(states["degree"], cost)
    body = np.empty(len(is_state), "<u4")
    body[is_state], body[~is_state] = states.view("<u4"), arcs.view("<u4")
    both = {_HAS_INPUT_SYMBOLS: fst.symbols, _HAS_OUTPUT_SYMBOLS: fst.output_symbols}
    stored = {flag: tables.binary_bytes(table) for flag, table in both.items() if table is not None}
    header = _VERSION, sum(stored), _EXPANDED_AND_MUTABLE, fst.start, len(states), len(arcs)
    kind = MAGIC, string_bytes("vector"), string_bytes(arc_type)
    return b"".join([*kind, struct.pack("<" + _HEADER, *header), *stored.values(), body.data])


def _state_type(cost: str) -> np.dtype[Any]:
    return np.dtype([("final", "<" + cost), ("degree", "<i8")])


def _arc_type(cost: str, *, padded: bool) -> np.dtype[Any]:
    fields = [("input", "<i4"), ("output", "<i4"), ("cost", "<" + cost), ("dst", "<i4")]
    return np.dtype(fields, align=padded)


def _state_words(degree: IntArray, cost: str) -> NDArray[np.bool_]:
    """Return, for each four bytes of a vector FST's body, whether they are a state's."""
    sizes = np.empty((len(degree), 2), np.int64)
    sizes[:, 0] = _state_type(cost).itemsize
    sizes[:, 1] = degree * _arc_type(cost, padded=False).itemsize
    return np.repeat(np.tile([True, False], len(degree)), sizes.ravel() // 4)


def _vector(reader: Reader, cost: str, states: int) -> tuple[FloatArray, IntArray, NDArray[Any]]:
    """Each state is followed by its arcs. A count of -1 means: until the file ends."""
    state, arc = _state_type(cost), _arc_type(cost, padded=False)
    if states != -1:
        reader.refuse_past_end(states * state.itemsize, f"the header's {states} states")
    begin = reader.place
    degrees: list[int] = []
    while len(degrees) < states or (states == -1 and reader.peek(1)):
        _, count = reader.numbers(cost + "q", f"state {len(degrees)} of {states}")
        reader.skip(count * arc.itemsize, f"the arcs of state {len(degrees)}")
        degrees.append(count)
        left = len(reader.window) if states == -1 else states - len(degrees)
        degrees += _hop(reader, left, state.itemsize, arc.itemsize)
    degree = np.array(degrees, np.int64)
    body = np.frombuffer(reader.window[begin : reader.place], "<u4")
    is_state = _state_words(degree, cost)
    return _widen(body[is_state].view(state)["final"]), degree, body[~is_state].view(arc)


def _hop(reader: Reader, most: int, state_size: int, arc_size: int) -> list[int]:
    """Step over the states that lie whole in the window, and return their degrees.

    This is the only loop over all states, so it leaves reading ahead and errors to its caller.
    """
    window, place, end = reader.window, reader.place, len(reader.window)
    unpack, degrees = struct.Struct(f"<{state_size - 8}xQ").unpack_from, []
    for _ in range(most):
        if place + state_size > end:
            break
        (degree,) = unpack(window, place)
        following = place + state_size + degree * arc_size
        if following > end:
            break
        degrees.append(degree)
        place = following
    reader.place = place
    return degrees


def _const(
    reader: Reader, cost: str, states: int, arcs: int, is_aligned: bool
) -> tuple[FloatArray, IntArray, NDArray[Any]]:
    """All states come first, then all arcs, each as the C++ structure lies in memory."""
    fields = [("final", "<" + cost), ("first", "<u4"), ("degree", "<u4"), ("epsilons", "<2u4")]
    state, arc = np.dtype(fields, align=True), _arc_type(cost, padded=True)
    reader.refuse_past_limit(states * state.itemsize + arcs * arc.itemsize)
    if is_aligned:
        reader.align(_ALIGNMENT)
    table_at = reader.at
    table = reader.records(state, states, f"{states} states")
    if is_aligned:
        reader.align(_ALIGNMENT)
    records = reader.records(arc, arcs, f"{arcs} arcs")
    degree = table["degree"].astype(np.int64)
    if degree.sum() != arcs or not np.array_equal(table["first"], np.cumsum(degree) - degree):
        raise InputError(f"byte {table_at}: the table of states does not account for {arcs} arcs")
    return _widen(table["final"]), degree, records


def _widen(costs: NDArray[Any]) -> FloatArray:
    with np.errstate(invalid="ignore"):  # Damaged bytes may spell a signalling NaN.
        return costs.astype(np.float64)


def _narrow(costs: FloatArray, cost: str) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        narrow = costs.astype(cost)
    overflows = np.isinf(narrow) & np.isfinite(costs)
    if overflows.any():
        raise InputError(
            f"the graph has a weight of {-costs[overflows][0]}, which float32 cannot hold: "
            "pass arc_type='log64'"
        )
    return narrow


def _check(fst: Fst, body_at: int) -> None:
    states = np.arange(len(fst.final_cost))
    faults = (
        ("an arc to state", fst.src, fst.dst, (fst.dst < 0) | (fst.dst >= len(states))),
        ("input label", fst.src, fst.input_label, fst.input_label < 0),
        ("output label", fst.src, fst.output_label, fst.output_label < 0),
        ("an arc of cost", fst.src, fst.cost, ~(fst.cost > -np.inf)),
        ("final cost", states, fst.final_cost, ~(fst.final_cost > -np.inf)),
    )
    for what, owner, value, bad in faults:
        if bad.any():
            at = bad.argmax()
            raise InputError(
                f"state {owner[at]} of the {len(states)} that begin at byte {body_at} has "
                f"{what} {value[at]}: the file is damaged"
            )

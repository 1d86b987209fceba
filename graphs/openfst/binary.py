"""OpenFst's binary files, as little-endian machines write them."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lattice.errors import InputError
from lattice.graphs.arcs import Floats, Integers
from lattice.graphs.openfst.fst import Fst

MAGIC = struct.pack("<i", 2125659606)
_SYMBOLS_MAGIC = 2125658996
_HAS_INPUT_SYMBOLS, _HAS_OUTPUT_SYMBOLS, _IS_ALIGNED = 1, 2, 4
_ALIGNMENT = 16
_COST_TYPES = {"standard": "f", "log": "f", "tropical64": "d", "log64": "d"}


class _Reader:
    """A place in the data. Nothing is allocated for bytes that are not there."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.at = 0

    def skip(self, size: int, what: str) -> int:
        """Step over `size` bytes, and return where they begin."""
        left = len(self.data) - self.at
        if not 0 <= size <= left:
            raise InputError(
                f"byte {self.at}: {what} should take {size} bytes, but {left} are left: "
                "the file is truncated or damaged"
            )
        self.at += size
        return self.at - size

    def numbers(self, layout: str, what: str) -> tuple[Any, ...]:
        layout = "<" + layout
        return struct.unpack_from(layout, self.data, self.skip(struct.calcsize(layout), what))

    def string(self, what: str) -> str:
        (size,) = self.numbers("i", what)
        return self.data[self.skip(size, what) : self.at].decode(errors="replace")

    def records(self, dtype: np.dtype[Any], count: int, what: str) -> NDArray[Any]:
        return np.frombuffer(self.data, dtype, count, self.skip(count * dtype.itemsize, what))

    def align(self) -> None:
        self.skip(-self.at % _ALIGNMENT, "the padding")


def parse(data: bytes) -> Fst:
    """Read a vector or const FST."""
    reader = _Reader(data)
    reader.skip(len(MAGIC), "the header")
    kind, arc_type = reader.string("the FST type"), reader.string("the arc type")
    version, flags, _, start, states, arcs = reader.numbers("iiQqqq", "the header")
    if kind not in ("vector", "const"):
        raise InputError(
            f"the FST type is {kind[:40]!r}, but must be vector or const: "
            "convert it with `fstconvert --fst_type=vector`"
        )
    if arc_type not in _COST_TYPES:
        raise InputError(
            f"the arc type is {arc_type[:40]!r}, but must be one of {', '.join(_COST_TYPES)}"
        )
    for flag in (_HAS_INPUT_SYMBOLS, _HAS_OUTPUT_SYMBOLS):
        if flags & flag:
            _skip_symbols(reader)
    body_at, cost = reader.at, _COST_TYPES[arc_type]
    if kind == "vector":
        final, degree, records = _vector(reader, cost, states)
    else:
        is_aligned = bool(flags & _IS_ALIGNED) or version == 1
        final, degree, records = _const(reader, cost, states, arcs, is_aligned)
    if reader.at != len(data):
        raise InputError(
            f"byte {reader.at}: the FST ends here, but {len(data) - reader.at} more bytes follow"
        )
    if not -1 <= start < len(final):
        raise InputError(f"the header's start state is {start}, but there are {len(final)} states")
    src = np.repeat(np.arange(len(final)), degree)
    dst, inputs, outputs = (records[name].astype(np.int64) for name in ("dst", "input", "output"))
    with np.errstate(invalid="ignore"):  # Damaged bytes may spell a signalling NaN.
        fst = Fst(src, dst, inputs, outputs, records["cost"].astype(np.float64), start, final)
    _check(fst, body_at)
    return fst


def _skip_symbols(reader: _Reader) -> None:
    if reader.numbers("i", "a symbol table") != (_SYMBOLS_MAGIC,):
        raise InputError(
            f"byte {reader.at - 4}: the header promises a symbol table, but none begins"
        )
    reader.string("a symbol table's name")
    _, count = reader.numbers("qq", "a symbol table")
    for _ in range(count):
        reader.string("a symbol")
        reader.skip(8, "a symbol's number")


def _arc_type(cost: str, *, padded: bool) -> np.dtype[Any]:
    fields = [("input", "<i4"), ("output", "<i4"), ("cost", "<" + cost), ("dst", "<i4")]
    return np.dtype(fields, align=padded)


def _vector(reader: _Reader, cost: str, states: int) -> tuple[Floats, Integers, NDArray[Any]]:
    """Each state is followed by its arcs. A count of -1 means: until the file ends."""
    arc = _arc_type(cost, padded=False)
    if states < -1:
        raise InputError(f"byte {reader.at}: the header claims {states} states")
    finals: list[float] = []
    degrees, chunks = [], []
    while len(finals) < states or (states == -1 and reader.at < len(reader.data)):
        final, degree = reader.numbers(cost + "q", f"state {len(finals)} of {states}")
        begin = reader.skip(degree * arc.itemsize, f"the arcs of state {len(finals)}")
        finals.append(final)
        degrees.append(degree)
        chunks.append(reader.data[begin : reader.at])
    return np.array(finals), np.array(degrees, np.int64), np.frombuffer(b"".join(chunks), arc)


def _const(
    reader: _Reader, cost: str, states: int, arcs: int, is_aligned: bool
) -> tuple[Floats, Integers, NDArray[Any]]:
    """All states come first, then all arcs, each as the C++ structure lies in memory."""
    fields = [("final", "<" + cost), ("first", "<u4"), ("degree", "<u4"), ("epsilons", "<2u4")]
    if is_aligned:
        reader.align()
    table_at = reader.at
    table = reader.records(np.dtype(fields, align=True), states, f"{states} states")
    if is_aligned:
        reader.align()
    records = reader.records(_arc_type(cost, padded=True), arcs, f"{arcs} arcs")
    degree = table["degree"].astype(np.int64)
    if degree.sum() != arcs or not np.array_equal(table["first"], np.cumsum(degree) - degree):
        raise InputError(f"byte {table_at}: the table of states does not account for {arcs} arcs")
    with np.errstate(invalid="ignore"):
        return table["final"].astype(np.float64), degree, records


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

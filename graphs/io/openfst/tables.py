"""OpenFst's symbol tables, as text and as they are stored inside binary files."""

import re
import struct
from collections.abc import Iterable
from contextlib import nullcontext

from lattice.errors import InputError
from lattice.graphs.core.arcs import LARGEST_INDEX
from lattice.graphs.io.openfst.fields import Line, index
from lattice.graphs.io.openfst.reader import Reader, narrow, string_bytes
from lattice.graphs.io.textfiles import decoded, naming
from lattice.graphs.symbols import SymbolTable, with_aliases

MAGIC = struct.pack("<i", 2125658996)

_Entry = tuple[str, str, int]
"""A place in the file, a symbol and its number."""

_SMALLEST_ENTRY = 12


def numbers(table: SymbolTable) -> dict[str, int]:
    """Return OpenFst's number of each symbol, epsilon included."""
    labels = {table.epsilon: -1, **table._labels, **table._aliases}
    return {symbol: label + 1 for symbol, label in labels.items()}


def parse_text(lines: Iterable[Line]) -> SymbolTable:
    entries = []
    for line, fields in lines:
        if len(fields) != 2:
            raise InputError(
                f"line {line} has {len(fields)} fields, but must hold a symbol and its number"
            )
        entries.append((f"line {line}", fields[0], index(fields[1], "number", line)))
    if not entries:
        raise InputError("the file is empty")
    return _table(entries)


def text_bytes(table: SymbolTable) -> bytes:
    entries = numbers(table)
    for symbol in entries:
        if not re.fullmatch(r"[^\x00\t-\r\x1c-\x20]+", symbol):
            raise InputError(
                f"the symbol {symbol!r} is empty or holds white space, which OpenFst's text "
                "cannot: rename it, or keep the table inside a binary FST"
            )
    return "".join(f"{symbol}\t{number}\n" for symbol, number in entries.items()).encode()


def parse_binary(reader: Reader, encoding: str) -> SymbolTable:
    if reader.peek(len(MAGIC)) != MAGIC:
        raise InputError(f"byte {reader.at}: the header promises a symbol table, but none begins")
    reader.skip(len(MAGIC), "a symbol table")
    reader.string("a symbol table's name")
    _, count = reader.numbers("qq", "a symbol table")
    reader.refuse_past_end(count * _SMALLEST_ENTRY, f"a table of {count} symbols")
    entries = []
    for _ in range(count):
        place, name = f"byte {reader.at}", reader.string("a symbol")
        (number,) = reader.numbers("q", "a symbol's number")
        with nullcontext() if name.isascii() else naming(place):
            entries.append((place, decoded(name, narrow(encoding)), number))
    return _table(entries)


def binary_bytes(table: SymbolTable) -> bytes:
    entries = numbers(table)
    sizes = struct.pack("<qq", max(entries.values()) + 1, len(entries))
    rows = (string_bytes(symbol) + struct.pack("<q", number) for symbol, number in entries.items())
    return b"".join([MAGIC, string_bytes("symbols"), sizes, *rows])


def _table(entries: Iterable[_Entry]) -> SymbolTable:
    """As in OpenFst, a number may have several symbols."""
    labels: dict[str, int] = {}
    for place, symbol, number in entries:
        if not 0 <= number <= LARGEST_INDEX:
            fault = f"must be from 0 to {LARGEST_INDEX}"
        elif labels.setdefault(symbol, number - 1) != number - 1:
            fault = f"it already has number {labels[symbol] + 1}"
        else:
            continue
        raise InputError(f"{place}: the symbol {symbol[:40]!r} has number {number}, but {fault}")
    return with_aliases(labels)

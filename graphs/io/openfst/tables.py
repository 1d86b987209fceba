"""OpenFst's symbol tables, as text and as they are stored inside binary files."""

import itertools
import re
import struct
from collections.abc import Iterable

from lattice.errors import InputError
from lattice.graphs.core.arcs import LARGEST_INDEX
from lattice.graphs.io.charsets import TextDecoder
from lattice.graphs.io.openfst.fields import Line, index
from lattice.graphs.io.openfst.reader import Reader, string_bytes
from lattice.graphs.symbols import SymbolTable

MAGIC = struct.pack("<i", 2125658996)

_Entry = tuple[str, str, int]
"""A place in the file, a symbol and its number."""

_SMALLEST_ENTRY = 12


def numbers(table: SymbolTable) -> dict[str, int]:
    """Return OpenFst's number of each symbol, epsilon included."""
    return {table.epsilon: 0, **{symbol: label + 1 for symbol, label in table.items()}}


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


def parse_binary(reader: Reader, decoder: TextDecoder) -> SymbolTable:
    if reader.peek(len(MAGIC)) != MAGIC:
        raise InputError(f"byte {reader.at}: the header promises a symbol table, but none begins")
    reader.skip(len(MAGIC), "a symbol table")
    reader.string("a symbol table's name")
    _, count = reader.numbers("qq", "a symbol table")
    reader.refuse_past_end(count * _SMALLEST_ENTRY, f"a table of {count} symbols")
    places: dict[int, str] = {}
    names = []
    for _ in range(count):
        place, name = f"byte {reader.at}", reader.string("a symbol")
        (number,) = reader.numbers("q", "a symbol's number")
        # OpenFst lets a number have several names. Arcs hold numbers, so the first will do.
        if number not in places:
            places[number] = place
            names.append(name)
    return _table(zip(places.values(), _decoded(names, decoder), places, strict=True))


def _decoded(names: list[bytes], decoder: TextDecoder) -> list[str]:
    """Decode a table's names as one text, so that they all get the same encoding."""
    # A title keeps the first name from being taken for the start of a file.
    text = decoder.for_binary().decode(b"\n".join([b"symbols", *names]), first_line=None)
    lines = iter(text.split("\n")[1:])
    return ["\n".join(itertools.islice(lines, name.count(b"\n") + 1)) for name in names]


def binary_bytes(table: SymbolTable) -> bytes:
    entries = numbers(table)
    sizes = struct.pack("<qq", max(entries.values()) + 1, len(entries))
    rows = (string_bytes(symbol) + struct.pack("<q", number) for symbol, number in entries.items())
    return b"".join([MAGIC, string_bytes("symbols"), sizes, *rows])


def _table(entries: Iterable[_Entry]) -> SymbolTable:
    number_of: dict[str, int] = {}
    symbol_of: dict[int, str] = {}
    for place, symbol, number in entries:
        if not 0 <= number <= LARGEST_INDEX:
            fault = f"must be from 0 to {LARGEST_INDEX}"
        elif number_of.setdefault(symbol, number) != number:
            fault = f"it already has number {number_of[symbol]}"
        elif symbol_of.setdefault(number, symbol) != symbol:
            fault = f"so has {symbol_of[number][:40]!r}"
        else:
            continue
        raise InputError(f"{place}: the symbol {symbol[:40]!r} has number {number}, but {fault}")
    labels = {symbol: number - 1 for symbol, number in number_of.items() if number}
    return SymbolTable(labels, epsilon=symbol_of.get(0, "<eps>"))

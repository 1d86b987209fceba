"""Reading and writing OpenFst's files."""

import os
import re
import struct
from collections.abc import Mapping
from typing import Any

from lattice._checks import flag, instance
from lattice.errors import InputError
from lattice.graphs.core.building import untraced
from lattice.graphs.graph import Graph, builds_graph
from lattice.graphs.io.openfst import binary, tables
from lattice.graphs.io.openfst import text as text_form
from lattice.graphs.io.openfst.fst import Fst, from_graph, read_label_map, to_graph
from lattice.graphs.io.openfst.reader import Reader
from lattice.graphs.io.openfst.saving import save
from lattice.graphs.io.textfiles import (
    FilePath,
    as_text,
    naming,
    numbered_fields,
    read_bytes,
    read_encoding,
    require_path,
)
from lattice.graphs.symbols import SymbolTable, as_table

_ARC_TYPES = ("standard", "log", "log64")
_FAR_MAGIC = struct.pack("<i", 2125656924), struct.pack("<i", 5656924)


@builds_graph
def read_fst(
    path: FilePath,
    *,
    acceptor: bool | None = None,
    label_map: Any = None,
    symbols: SymbolTable | FilePath | None = None,
    output_symbols: SymbolTable | FilePath | None = None,
    encoding: str | None = None,
) -> Graph:
    """Read an OpenFst file: binary (vector or const) or text, gzipped or not.

    State numbers are kept, weights are minus the costs, and every label drops by 1, so that
    OpenFst's epsilon becomes -1. `label_map`, a mapping or a vector, gives the column of each of
    the file's input labels instead (Kaldi's transition ids to pdfs, say); 0 stays epsilon.

    `symbols` and `output_symbols`, each a `SymbolTable` or its file, give the numbers of the
    symbols in text; `symbols` alone will do if both sides use it. They become the graph's tables,
    in place of any that a binary file stores.

    `acceptor` settles whether a text line of four fields is an acceptor's arc with a cost or a
    transducer's arc without one, where nothing else does.

    `encoding` is as in `read_text`, and holds for the tables too: stored ones and their files.

    Text whose state numbers leave over a million unused is numbered afresh, as `fstcompile` does.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "one.txt")
    ...     _ = path.write_text("0 1 c c 0.5\\n1\\n")
    ...     graph = read_fst(path, symbols=SymbolTable(["a", "b", "c"]))
    >>> graph.label, graph.weight
    (tensor([2]), tensor([-0.5000], dtype=torch.float64))
    """
    encoding = read_encoding(encoding)
    symbols = _table(symbols, "symbols", encoding)
    output_symbols = _table(output_symbols, "output_symbols", encoding)
    label_map = read_label_map(label_map)
    acceptor = None if acceptor is None else flag(acceptor, "acceptor")
    with naming(path):
        fst = parse(
            read_bytes(path),
            encoding,
            acceptor=acceptor,
            symbols=symbols,
            output_symbols=output_symbols,
        )
        return to_graph(fst, label_map)


@untraced
def write_fst(
    graph: Graph, path: FilePath, *, text: bool | None = None, arc_type: str = "standard"
) -> None:
    """Write an OpenFst file, gzipped if the name ends in .gz. It appears whole or not at all.

    The file is a binary vector FST with the graph's symbol tables. `arc_type` "standard" and "log"
    round weights to float32, and "log64" keeps them exactly. With `text=True`, the default for a
    name that ends in .txt or .txt.gz, it is text with numeric labels and exact weights.

    OpenFst has one start state, with no weight. Any other start becomes a new last state with an
    epsilon arc to each start state, which keeps every path's score. It has no leak either, so a
    graph that was given one by `replace` or `for_chunks` is refused.

    >>> import pathlib, tempfile
    >>> graph = Graph.from_arcs([(0, 1, 2, -0.5)], final=1)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_fst(graph, pathlib.Path(folder, "one.txt"))
    ...     pathlib.Path(folder, "one.txt").read_text().splitlines()
    ['0\\t1\\t3\\t3\\t0.5', '1\\t0.0']
    """
    instance(graph, Graph, "graph")
    require_path(path)
    if arc_type not in _ARC_TYPES:
        raise InputError(f"arc_type is {arc_type!r}, but must be one of {', '.join(_ARC_TYPES)}")
    if graph._plain.leak is not None:
        raise InputError(
            "graph has a leak of its own, for which OpenFst has no place: pickle the graph, or "
            "write graph.replace(leak=None) and keep graph.leak apart"
        )
    if text is None:
        text = os.fspath(path).lower().endswith((".txt", ".txt.gz"))
    fst = from_graph(graph)
    save(text_form.serialise(fst) if flag(text, "text") else binary.serialise(fst, arc_type), path)


def read_symbols(path: FilePath, *, encoding: str | None = None) -> SymbolTable:
    """Read an OpenFst symbol table: lines of `symbol number`, or its binary form; gzipped or not.

    Number 0 is epsilon, whatever its name, and every other symbol's label is its number minus 1.
    `encoding` is as in `read_text`.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "words.txt")
    ...     _ = path.write_text("<eps> 0\\nyes 1\\nno 2\\n")
    ...     dict(read_symbols(path))
    {'yes': 0, 'no': 1}
    """
    encoding = read_encoding(encoding)
    with naming(path):
        data = read_bytes(path)
        if data.startswith(binary.MAGIC):
            raise InputError("this is an FST: its table is read_fst(path).symbols")
        if not data.startswith(tables.MAGIC):
            return tables.parse_text(numbered_fields(as_text(data, encoding)))
        reader = Reader.of(data)
        table = tables.parse_binary(reader, encoding)
        _require_end(reader, len(data), "table")
        return table


def write_symbols(symbols: SymbolTable, path: FilePath) -> None:
    """Write a table as OpenFst's text, gzipped if the name ends in .gz.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_symbols(SymbolTable(["yes", "no"]), pathlib.Path(folder, "words.txt"))
    ...     pathlib.Path(folder, "words.txt").read_text().split()
    ['<eps>', '0', 'yes', '1', 'no', '2']
    """
    instance(symbols, SymbolTable, "symbols")
    require_path(path)
    save(tables.text_bytes(symbols), path)


def parse(
    data: bytes,
    encoding: str,
    *,
    acceptor: bool | None,
    symbols: SymbolTable | None = None,
    output_symbols: SymbolTable | None = None,
) -> Fst:
    """Read the whole of `data` as one FST, binary or text."""
    if not data.startswith(binary.MAGIC):
        if re.match(rb"\S+ (\0B)?" + re.escape(binary.MAGIC), data):
            raise InputError("this is a Kaldi archive: read it with read_ark")
        if data.startswith(_FAR_MAGIC):
            raise InputError("this is an OpenFst archive (FAR): take its FSTs out with farextract")
        if not (lines := numbered_fields(as_text(data, encoding))):
            raise InputError("the file is empty")
        return text_form.parse(lines, acceptor, symbols, output_symbols)
    reader = Reader.of(data)
    fst = binary.parse(reader, encoding)
    _require_end(reader, len(data), "FST")
    if symbols is not None:
        is_shared = fst.symbols is not None and fst.output_symbols == fst.symbols
        fst = fst._replace(
            symbols=symbols, output_symbols=symbols if is_shared else fst.output_symbols
        )
    return fst if output_symbols is None else fst._replace(output_symbols=output_symbols)


def _require_end(reader: Reader, size: int, what: str) -> None:
    if reader.at != size:
        raise InputError(
            f"byte {reader.at}: the {what} ends here, but {size - reader.at} more bytes follow"
        )


def _table(symbols: object, name: str, encoding: str | None) -> SymbolTable | None:
    if symbols is None or isinstance(symbols, (Mapping, list, tuple)):
        return as_table(symbols)
    if isinstance(symbols, (str, os.PathLike)):
        return read_symbols(symbols, encoding=encoding)
    raise InputError(
        f"{name} must be a SymbolTable or its file's path, but is {type(symbols).__name__}"
    )

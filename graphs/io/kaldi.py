"""Kaldi's tables of FSTs: archives, and the script files that point into them."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from lattice.errors import InputError
from lattice.graphs.graph import Graph
from lattice.graphs.io import openfst
from lattice.graphs.io.openfst import binary, text
from lattice.graphs.io.openfst.fields import Line, is_index
from lattice.graphs.io.openfst.fst import Fst, LabelMap, read_label_map, to_graph
from lattice.graphs.io.openfst.reader import Reader, narrow
from lattice.graphs.io.streams import LineReader, open_lines, open_reader
from lattice.graphs.io.textfiles import (
    FilePath,
    as_text,
    decoded,
    naming,
    read_bytes,
    read_encoding,
    require_path,
)

_LONGEST_KEY = 4096

_BINARY_MARK = b"\0B"
_KEY = re.compile(rb"([^\x00-\x20]+)[ \t]?")
_SCRIPT_LINE = re.compile(rb"\S+[ \t]+[^\x00-\x20]")


def read_ark(
    path: FilePath, *, label_map: Any = None, encoding: str | None = None
) -> Iterator[tuple[str, Graph]]:
    """Yield `(key, graph)` from a Kaldi archive or script (scp) file, reading one at a time.

    An archive may be binary or text, and gzipped. A line of a script is `key file:offset` or
    `key file`; a command there is refused, never run. `path` may begin with `ark:` or `scp:`.
    `label_map` is as in `read_fst`: training graphs need it to turn transition ids into pdfs.
    `encoding` is as in `read_text`: that of the keys, the files' names and any stored tables.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "graphs.ark")
    ...     _ = path.write_text("one \\n0 1 7 0 0.5\\n1\\n\\ntwo \\n0 0 8 0\\n0\\n\\n")
    ...     graphs = dict(read_ark(path, label_map={7: 0, 8: 1}))
    >>> {key: graph.label.tolist() for key, graph in graphs.items()}
    {'one': [0], 'two': [1]}
    """
    require_path(path)
    name = os.fspath(path)
    if not os.path.exists(name):
        name = re.sub(r"^(?:\w{1,3},)*(?:ark|scp)(?:,\w{1,3})*:", "", name)
        _refuse_command(name)
        os.stat(name)  # A missing file is reported now, not at the first graph.
    return _graphs(Path(name), read_label_map(label_map), read_encoding(encoding))


def _graphs(path: Path, label_map: LabelMap, encoding: str) -> Iterator[tuple[str, Graph]]:
    with naming(path), ExitStack() as files:
        lines = open_lines(path, encoding, files)
        reader = lines.reader
        lines.skip_blanks()
        if reader.peek(len(binary.MAGIC)) == binary.MAGIC:
            raise InputError("this is a single FST with no key: read it with read_fst")
        head = reader.peek(_LONGEST_KEY)
        is_script = _SCRIPT_LINE.match(head) and b"\0" not in head and binary.MAGIC not in head
        entries = _script(lines, path.parent, narrow(encoding)) if is_script else _archive(lines)
        for key, fst in entries:
            with naming(f"key {key!r}"):
                graph = to_graph(fst, label_map)
            yield key, graph


def _archive(lines: LineReader) -> Iterator[tuple[str, Fst]]:
    reader = lines.reader
    while head := reader.peek(_LONGEST_KEY):
        match = _KEY.match(head)
        if match is None or match.end(1) == len(head):
            raise InputError(
                f"byte {reader.at}: a key and its FST should begin here, but {head[:20]!r} does: "
                "the file is truncated or damaged"
            )
        reader.skip(match.end(), "a key")
        # An archive of binary FSTs has no lines.
        key = decoded(match[1], lines.encoding, None if binary.MAGIC in head else lines.number + 1)
        with naming(f"key {key[:80]!r}"):
            fst = _entry(lines, is_key_spaced=match.end() > match.end(1))
            reader.refuse_past_limit()
        yield key, fst
        lines.skip_blanks()
        reader.drop()


def _entry(lines: LineReader, *, is_key_spaced: bool) -> Fst:
    """Read what follows a key: a binary FST, or a line's end and an FST as text."""
    reader = lines.reader
    if reader.peek(len(_BINARY_MARK)) == _BINARY_MARK:
        reader.skip(len(_BINARY_MARK), "the binary mark")
    head = reader.peek(_LONGEST_KEY)
    if head.startswith(binary.MAGIC):
        return binary.parse(reader, lines.encoding)
    if not re.match(rb"[ \t]*[\r\n]", head):
        raise InputError(f"byte {reader.at}: an FST should begin here, but {head[:20]!r} does")
    lines.read()
    # Kaldi prints every FST as a transducer, which settles what four fields are.
    return text.parse(list(_text_lines(lines, is_key_spaced)), acceptor=False)


def _text_lines(lines: LineReader, is_key_spaced: bool) -> Iterator[Line]:
    """Yield lines up to the blank one that a key follows.

    Other blank lines are passed over. Kaldi puts a space after each key, which tells a key that is
    a number from a final state.
    """
    has_gaps = False
    lines.reader.hold_paragraph()
    while True:
        if lines.skip_blanks():
            head = lines.reader.peek(_LONGEST_KEY)
            line = re.split(rb"[\r\n]", head, maxsplit=1)[0]
            first, *rest = line.split() or [b""]
            is_state = first.isdigit() and is_index(first.decode("ascii"))
            if not is_state or binary.MAGIC in head[: len(first) + 7]:
                return
            if not rest and (line.endswith(b" ") or not (is_key_spaced or has_gaps)):
                return
            if not rest and is_key_spaced != has_gaps:
                raise InputError(
                    f"line {lines.number + 1} could be a key or a final state: put a space after "
                    "each key, or remove the blank line before a state"
                )
            has_gaps = True
        if not (line := lines.read()):
            return
        # Only numbers are right here. Anything else is decoded just so that it can be named.
        row = (
            line.decode("ascii") if line.isascii() else as_text(line, lines.encoding, lines.number)
        )
        if fields := row.split():
            yield lines.number, fields


def _script(lines: LineReader, folder: Path, encoding: str) -> Iterator[tuple[str, Fst]]:
    """`encoding` is for the files that the script names."""
    with ExitStack() as files:
        opened = None  # Neighbouring lines mostly name one archive.
        while data := lines.read():
            if line := as_text(data, lines.encoding, lines.number).strip():
                with naming(f"line {lines.number}"):
                    key, path, offset = _target(line, folder)
                    with naming(path):
                        if offset is None:
                            fst = openfst.parse(read_bytes(path), encoding, acceptor=False)
                        else:
                            if path != opened:
                                files.close()
                                opened, reader = path, open_reader(path, files)
                            fst = _entry_at(reader, offset, encoding)
                yield key, fst
            lines.skip_blanks()
            lines.reader.drop()


def _target(line: str, folder: Path) -> tuple[str, Path, int | None]:
    key, *rest = line.strip().split(maxsplit=1)
    if not rest:
        raise InputError(f"the key {key[:80]!r} must be followed by a file")
    _refuse_command(rest[0])
    name, _, digits = rest[0].rpartition(":")
    name, offset = (name, int(digits)) if name and is_index(digits) else (rest[0], None)
    for path in Path(name), folder / name:
        if os.path.isfile(path):
            return key, path, offset
    raise InputError(f"{name[:200]!r} is not a file, from the working folder or from the script's")


def _entry_at(reader: Reader, offset: int, encoding: str) -> Fst:
    reader.seek(offset)
    with (
        naming(f"counting lines from byte {offset}") if reader.peek(1).isspace() else nullcontext()
    ):
        fst = _entry(LineReader(reader, encoding), is_key_spaced=True)
    reader.refuse_past_limit()
    return fst


def _refuse_command(name: str) -> None:
    if name.strip().endswith("|") or name.strip().startswith("|"):
        raise InputError(
            f"{name[:200]!r} is a command, and lattice runs none: write its output to a file "
            "(gzipped files are read as they are)"
        )

"""Kaldi's tables of FSTs: archives, and the script files that point into them."""

import codecs
import gzip
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from lattice.errors import InputError
from lattice.graphs.graph import Graph
from lattice.graphs.io import openfst
from lattice.graphs.io.openfst import binary, text
from lattice.graphs.io.openfst.fields import Line, is_index
from lattice.graphs.io.openfst.fst import Fst, LabelMap, read_label_map, to_graph
from lattice.graphs.io.openfst.reader import Reader
from lattice.graphs.io.textfiles import FilePath, naming, read_bytes

_LONGEST_KEY = 4096
_BINARY_MARK = b"\0B"
_KEY = re.compile(rb"([^\x00-\x20]+)[ \t]?")
_SCRIPT_LINE = re.compile(rb"\S+[ \t]+[^\x00-\x20]")


def read_ark(path: FilePath, *, label_map: Any = None) -> Iterator[tuple[str, Graph]]:
    """Yield `(key, graph)` from a Kaldi archive or script (scp) file, reading one at a time.

    An archive may be binary or text, and gzipped. A line of a script is `key file:offset` or
    `key file`; a command there is refused, never run. `path` may begin with `ark:` or `scp:`.
    `label_map` is as in `read_fst`: training graphs need it to turn transition ids into pdfs.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "graphs.ark")
    ...     _ = path.write_text("one \\n0 1 7 0 0.5\\n1\\n\\ntwo \\n0 0 8 0\\n0\\n\\n")
    ...     graphs = dict(read_ark(path, label_map={7: 0, 8: 1}))
    >>> {key: graph.label.tolist() for key, graph in graphs.items()}
    {'one': [0], 'two': [1]}
    """
    openfst.require_path(path)
    name = os.fspath(path)
    if not os.path.exists(name):
        name = re.sub(r"^(?:\w{1,3},)*(?:ark|scp)(?:,\w{1,3})*:", "", name)
        _refuse_command(name)
        os.stat(name)  # A missing file is reported now, not at the first graph.
    return _graphs(Path(name), read_label_map(label_map))


def _graphs(path: Path, label_map: LabelMap) -> Iterator[tuple[str, Graph]]:
    with naming(path), ExitStack() as files:
        reader = _as_utf8(_open(path, files))
        if reader.peek(len(binary.MAGIC)) == binary.MAGIC:
            raise InputError("this is a single FST with no key: read it with read_fst")
        lines = _Lines(reader)
        lines.skip_blanks()
        head = reader.peek(_LONGEST_KEY)
        is_script = _SCRIPT_LINE.match(head) and b"\0" not in head and binary.MAGIC not in head
        entries = _script(lines, path.parent) if is_script else _archive(lines)
        for key, fst in entries:
            with _at(f"key {key!r}"):
                graph = to_graph(fst, label_map)
            yield key, graph


class _Lines:
    """Counts the lines of a reader."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.number = reader, 0

    def read(self) -> str:
        """Return the next line with its end; nothing after the last."""
        at, line = self.reader.at, self.reader.line()
        self.number += 1
        try:
            return line.decode()
        except UnicodeDecodeError as error:
            raise InputError(f"byte {at + error.start} is neither text nor an FST") from None

    def skip_blanks(self) -> bool:
        """Go to the next field, and return whether a line ended on the way."""
        before = self.number
        while (byte := self.reader.peek(1)).isspace():
            if byte in b"\r\n":
                self.read()
            else:
                self.reader.skip(1, "a space")
        return self.number > before


def _archive(lines: _Lines) -> Iterator[tuple[str, Fst]]:
    reader = lines.reader
    while head := reader.peek(_LONGEST_KEY):
        match = _KEY.match(head)
        if match is None or match.end(1) == len(head):
            raise InputError(
                f"byte {reader.at}: a key and its FST should begin here, but {head[:20]!r} does: "
                "the file is truncated or damaged"
            )
        reader.skip(match.end(), "a key")
        key = match[1].decode(errors="backslashreplace")
        with _at(f"key {key[:80]!r}"):
            fst = _entry(lines, is_key_spaced=match.end() > match.end(1))
        yield key, fst
        lines.skip_blanks()
        reader.drop()


def _entry(lines: _Lines, *, is_key_spaced: bool) -> Fst:
    """Read what follows a key: a binary FST, or a line's end and an FST as text."""
    reader = lines.reader
    if reader.peek(len(_BINARY_MARK)) == _BINARY_MARK:
        reader.skip(len(_BINARY_MARK), "the binary mark")
    head = reader.peek(_LONGEST_KEY)
    if head.startswith(binary.MAGIC):
        return binary.parse(reader)
    if not re.match(rb"[ \t]*[\r\n]", head):
        raise InputError(f"byte {reader.at}: an FST should begin here, but {head[:20]!r} does")
    lines.read()
    # Kaldi prints every FST as a transducer, which settles what four fields are.
    return text.parse(list(_text_lines(lines, is_key_spaced)), acceptor=False)


def _text_lines(lines: _Lines, is_key_spaced: bool) -> Iterator[Line]:
    """Yield lines up to the blank one that a key follows.

    Other blank lines are passed over. Kaldi puts a space after each key, which tells a key that is
    a number from a final state.
    """
    has_gaps = False
    while True:
        if lines.skip_blanks():
            head = lines.reader.peek(_LONGEST_KEY)
            line = re.split(rb"[\r\n]", head, maxsplit=1)[0].decode(errors="replace")
            first, *rest = line.split() or [""]
            if not is_index(first) or binary.MAGIC in head[: len(first) + 7]:
                return
            if not rest and (line.endswith(" ") or not (is_key_spaced or has_gaps)):
                return
            if not rest and is_key_spaced != has_gaps:
                raise InputError(
                    f"line {lines.number + 1} could be a key or a final state: put a space after "
                    "each key, or remove the blank line before a state"
                )
            has_gaps = True
        if not (line := lines.read()):
            return
        if fields := line.split():
            yield lines.number, fields


def _script(lines: _Lines, folder: Path) -> Iterator[tuple[str, Fst]]:
    with ExitStack() as files:
        opened = None  # Neighbouring lines mostly name one archive.
        while line := lines.read():
            lines.reader.drop()
            if not line.strip():
                continue
            with _at(f"line {lines.number}"):
                key, path, offset = _target(line, folder)
                with naming(path):
                    if offset is None:
                        fst = openfst.parse(read_bytes(path), acceptor=False)
                    else:
                        if path != opened:
                            files.close()
                            opened, reader = path, _open(path, files)
                        fst = _entry_at(reader, offset)
            yield key, fst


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


def _entry_at(reader: Reader, offset: int) -> Fst:
    reader.seek(offset)
    with _at(f"counting lines from byte {offset}") if reader.peek(1).isspace() else nullcontext():
        return _entry(_Lines(reader), is_key_spaced=True)


def _refuse_command(name: str) -> None:
    if name.strip().endswith("|") or name.strip().startswith("|"):
        raise InputError(
            f"{name[:200]!r} is a command, and lattice runs none: write its output to a file "
            "(gzipped files are read as they are)"
        )


def _open(path: Path, files: ExitStack) -> Reader:
    file = files.enter_context(path.open("rb"))
    if file.peek(2).startswith(b"\x1f\x8b"):
        return Reader(files.enter_context(gzip.GzipFile(fileobj=file)), None)
    return Reader(file, path.stat().st_size if path.is_file() else None)


def _as_utf8(reader: Reader) -> Reader:
    if reader.peek(3) == codecs.BOM_UTF8:
        reader.skip(3, "the byte order mark")
    elif reader.peek(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        try:
            return Reader.of(b"".join(iter(reader.line, b"")).decode("utf-16").encode())
        except UnicodeDecodeError as error:
            raise InputError(f"byte {error.start} is not UTF-16 text") from None
    return reader


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None

"""Files that are read a piece at a time, and may mix lines of text with binary data."""

import codecs
import gzip
import re
from contextlib import ExitStack
from pathlib import Path

from lattice.errors import InputError
from lattice.graphs.io.openfst.reader import LONGEST_LINE, Reader, narrow
from lattice.graphs.io.textfiles import GZIP_MAGIC, as_text, encoding_of, refuse_other_packers

_HEAD = 16
"""The bytes that tell what kind of file this is."""


class LineReader:
    """Counts the lines of a reader. They are text in `encoding`."""

    def __init__(self, reader: Reader, encoding: str) -> None:
        self.reader, self.encoding, self.number = reader, encoding, 0

    def read(self) -> bytes:
        """Return the next line with its end; nothing after the last."""
        self.number += 1
        line = self.reader.line()
        self.reader.refuse_past_limit()
        return line

    def skip_blanks(self) -> bool:
        """Go to the next field, and return whether a line ended on the way."""
        size = 8
        while len(blanks := self._blanks(size)) > size - len(codecs.BOM_UTF8):
            if size > LONGEST_LINE:
                raise InputError(
                    f"byte {self.reader.at}: over {LONGEST_LINE:,} blank bytes begin here: "
                    "the file is damaged"
                )
            size *= 8
        self.reader.place += len(blanks)
        ends = blanks.count(b"\n") + blanks.count(b"\r") - blanks.count(b"\r\n")
        self.number += ends
        return ends > 0

    def _blanks(self, size: int) -> bytes:
        """Return the blanks that begin the next bytes. The BOM of a joined file is one."""
        pattern = rb"(?:\s+|\xef\xbb\xbf)*" if self.encoding == "utf-8" else rb"\s*"
        return next(re.finditer(pattern, self.reader.peek(size)))[0]


def open_reader(path: Path, files: ExitStack) -> Reader:
    """Return a reader of a file's bytes, unzipped if they are gzip. `files` will close it."""
    file = files.enter_context(path.open("rb"))
    refuse_other_packers(head := file.peek(_HEAD))
    if head.startswith(GZIP_MAGIC):
        return Reader(gzip.GzipFile(fileobj=file), None)
    return Reader(file, path.stat().st_size if path.is_file() else None)


def open_lines(path: Path, encoding: str, files: ExitStack) -> LineReader:
    """Return the lines of a file, in an encoding whose spaces and line ends are ASCII's bytes.

    In UTF-16 and UTF-32 they are not, so such a file is read whole and turned into UTF-8.
    """
    reader = open_reader(path, files)
    encoding = encoding_of(reader.peek(_HEAD), encoding)
    if narrow(encoding) != encoding:
        return LineReader(Reader.of(as_text(reader.rest(), encoding).encode()), "utf-8")
    return LineReader(reader, encoding)

"""Files that are read a piece at a time, and may mix lines of text with binary data."""

import codecs
import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from lattice.errors import InputError
from lattice.graphs.io import gzipped
from lattice.graphs.io.charsets import TextDecoder, byte_order_mark
from lattice.graphs.io.openfst.reader import LONGEST_LINE, Reader
from lattice.graphs.io.textfiles import refuse_other_packers

_BLANK_LINE = re.compile(rb"\n[ \t]*[\r\n]|\r(?:[ \t]*\r|[ \t]+\n)")
_HEAD = 16
"""The bytes that tell what kind of file this is."""


class LineReader:
    """Counts the lines of a reader. `decoder` makes text of them."""

    def __init__(self, reader: Reader, decoder: TextDecoder) -> None:
        self.reader, self.decoder, self.number = reader, decoder, 0

    def read(self) -> bytes:
        """Return the next line with its end; nothing after the last."""
        self.number += 1
        line = self.reader.line()
        self.reader.refuse_past_limit()
        return line

    def skip_blanks(self) -> bool:
        """Go to the next field, and return whether a line ended on the way."""
        size = 1
        while (head := self.reader.peek(size)).isspace() and len(head) == size:
            if size > LONGEST_LINE:
                raise InputError(
                    f"byte {self.reader.at}: over {LONGEST_LINE:,} blank bytes begin here: "
                    "the file is damaged"
                )
            size *= 8
        blanks = head[: len(head) - len(head.lstrip())]
        self.reader.place += len(blanks)
        ends = blanks.count(b"\n") + blanks.count(b"\r") - blanks.count(b"\r\n")
        self.number += ends
        return ends > 0

    def measure_paragraph(self) -> None:
        """Refuse gzipped text if the next blank line is too far, without keeping any of it."""
        scout, before = self.reader.scout(), b"\n"
        while scout is not None and (block := scout.block()):
            if _has_blank_line(before + block):
                return
            self.reader.refuse_past_limit(scout.at - self.reader.at)
            before = block[-_HEAD:]


def open_reader(path: Path, files: ExitStack) -> Reader:
    """Return a reader of a file's bytes, unzipped if they are gzip. `files` will close it."""
    file, is_file = files.enter_context(path.open("rb")), path.is_file()
    refuse_other_packers(head := file.peek(_HEAD))
    if not head.startswith(gzipped.MAGIC):
        return Reader(file, path.stat().st_size if is_file else None)
    reopen = (lambda: open_reader(path, files)) if is_file else None
    return Reader(gzipped.Unzipped(file), None, is_gzipped=True, reopen=reopen)


def open_lines(path: Path, decoder: TextDecoder, files: ExitStack) -> LineReader:
    """Return the lines of a file, in an encoding whose spaces and line ends are ASCII's bytes.

    In UTF-16 and UTF-32 they are not, so such a file is read whole and turned into UTF-8.
    """
    reader = open_reader(path, files)
    mark = byte_order_mark(reader.peek(_HEAD))
    if decoder.is_wide or mark not in (b"", codecs.BOM_UTF8):
        whole = Reader.of(decoder.decode(reader.rest()).encode())
        return LineReader(whole, TextDecoder(str(path), "utf-8"))
    reader.skip(len(mark), "the byte order mark")
    return LineReader(reader, decoder)


def _has_blank_line(text: bytes) -> bool:
    # The pattern is slow, so it runs only where white space follows a line's end.
    codes = np.frombuffer(text, np.uint8)
    ends = codes[:-1] == ord("\n" if b"\n" in text[_HEAD:] else "\r")
    return bool((ends & (codes[1:] <= ord(" "))).any()) and _BLANK_LINE.search(text) is not None

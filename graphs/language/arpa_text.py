"""The one parser of ARPA files. It checks the text, and returns the n-grams as arrays.

Models have millions of lines, so Python never loops over them: a block of lines is split at once,
and its columns are converted together. Only a faulty block is read line by line, to name the fault.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lattice.errors import InputError, warn
from lattice.graphs.core.arcs import FloatArray, IntArray
from lattice.graphs.io.fields import Fields, WordIndex, mixed
from lattice.graphs.io.textfiles import FilePath, as_text, naming, read_bytes, read_encoding

BEGIN, END = "<s>", "</s>"

_COUNT = re.compile(r"ngram(?P<order>[0-9]{1,9})=(?P<count>[0-9]{1,18})")
LARGEST_WEIGHT = 1e-3
"""Toolkits round some log-probabilities of 0 upwards."""
_LARGEST_BACK_OFF = 1e300

_UNKNOWN, _UNKNOWN_FIELD = b"<unk>", re.compile(rb"<unk>(?<=[ \t]<unk>)[ \t\n]")
_UNLISTED_UNKNOWN = -100 * math.log(10)
"""KenLM's weight for an `<unk>` that only longer n-grams list."""

_IRSTLM_HEADER = re.compile(r"iARPA|qARPA(?: [0-9]+)*")
_CONVERT = "convert it with `compile-lm --text=yes IN OUT`"

_FIELD = re.compile(rb"[^ \t\n]+")
"""As in KenLM, only spaces and tabs part fields, so a word may be any other space."""
_OTHER_SPACES = b"\v\f\x1c\x1d\x1e\x1f"
_BLANKS = b" \t" + _OTHER_SPACES
_BLOCK, _ROWS = 1 << 18, 1 << 15
"""The arrays that are made of so many bytes, or so many n-grams, fit the processor's cache."""

_FindWords = Callable[[Fields, IntArray], NDArray[np.int32]]
"""Returns the number of the word in each of some fields, or -1."""


class Listed(NamedTuple):
    """The N n-grams of one order, as the file lists them. Weights are natural logs."""

    words: NDArray[np.int32]  # [N, order] indices of `Arpa.words`
    weight: FloatArray  # [N]
    back_off: FloatArray  # [N]

    def select(self, which: NDArray[np.bool_]) -> "Listed":
        return Listed(self.words[which], self.weight[which], self.back_off[which])


class Arpa(NamedTuple):
    words: list[str]  # The 1-grams in order, and then `<s>` if that is not among them.
    orders: list[Listed]  # Shortest first. No n-gram is there twice.


class _Text(NamedTuple):
    """The lines of `data[begin:end]`. `data` is a whole file, in UTF-8 with Unix line ends."""

    data: bytes
    begin: int
    end: int

    def line(self) -> int:
        """Return the number of the first line."""
        return self.data.count(b"\n", 0, self.begin) + 1

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the number and the fields of each line that is not blank."""
        for line, text in enumerate(self.data[self.begin : self.end].split(b"\n"), self.line()):
            if text.strip(_BLANKS):
                yield line, [_as_text(field) for field in _FIELD.findall(text)]

    def blocks(self) -> Iterator["_Text"]:
        begin = self.begin
        while begin < self.end:
            end = self.data.find(b"\n", begin + _BLOCK, self.end) + 1 or self.end
            yield _Text(self.data, begin, end)
            begin = end


class _Section(NamedTuple):
    title: str
    body: _Text  # It begins with the end of the title's line, so its `line()` is the title's.


def parse(path: FilePath, encoding: str | None) -> Arpa:
    """Return the n-grams of an ARPA file, which may be gzipped."""
    encoding = read_encoding(encoding)
    with naming(path):
        _refuse_binary(data := read_bytes(path))
        data = as_text(data, encoding).encode(errors="surrogatepass")
        words, parts = _read_sections(_plain_lines(data))
        if END not in words:
            hint = f": write {END.upper()} and {BEGIN.upper()} in lower case" * ("</S>" in words)
            raise InputError(f"{END} is not among the 1-grams, so no sentence could end{hint}")
    orders, repeated = [], []
    for listed, body in parts:
        is_repeat = _repeats(listed.words)
        orders.append(listed.select(~is_repeat) if is_repeat.any() else listed)
        repeated += [(body, listed.words[at], at) for at in np.flatnonzero(is_repeat).tolist()]
    if repeated:
        body, ngram, at = repeated[0]
        line = next(itertools.islice(_line_numbers(body), at, None))
        warn(
            f"{path}: line {line}: {' '.join(words[word] for word in ngram)!r} is listed twice. "
            f"As in KenLM, an n-gram's first line holds; left out: {len(repeated)}"
        )
    return Arpa(words, orders)


def _line_numbers(body: _Text) -> Iterator[int]:
    """Yield the number of each line that is not blank, without holding all the lines at once."""
    line = body.line()
    for block in body.blocks():
        lines = body.data[block.begin : block.end].split(b"\n")
        yield from (line + at for at, text in enumerate(lines) if text.strip(_BLANKS))
        line += len(lines) - 1


def _refuse_binary(data: bytes) -> None:
    """Name the binary models that are often mistaken for ARPA files."""
    if data.startswith(b"mmap lm "):
        raise InputError("this is KenLM's binary form: use the ARPA file that it was built from")
    if re.match(rb"Q?blmtI? [0-9]", data):
        raise InputError(f"this is IRSTLM's binary form: {_CONVERT}")


def _as_text(field: bytes) -> str:
    return field.decode(errors="surrogatepass")


def _plain_lines(data: bytes) -> bytes:
    """Return `data` with Unix line ends, and with nothing on the lines that are page breaks."""
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if any(space in data for space in _OTHER_SPACES):
        data = re.sub(b"(?m)^[" + _BLANKS + b"]+$", b"", data)
    return data


def _read_sections(data: bytes) -> tuple[list[str], list[tuple[Listed, _Text]]]:
    """Return the words, and each order's n-grams with the text that they came from."""
    sections = iter(_sections(data))
    header = next(sections).body
    counts = [_count(*row, order) for order, row in enumerate(header.rows(), start=1)]
    if not counts:
        raise InputError(f"line {header.line()}: \\data\\ must be followed by 'ngram 1=COUNT'")
    numbers: dict[bytes, int] = {}

    def add(fields: Fields, which: IntArray) -> NDArray[np.int32]:
        texts = fields.texts(which)
        return np.array([numbers.setdefault(text, len(numbers)) for text in texts], np.int32)

    find: _FindWords = add
    parts = []
    for order, count in enumerate(counts, start=1):
        section = next(sections)
        if section.title == "\\end\\" and not any(counts[order - 1 :]):
            break
        _expect(section, f"\\{order}-grams:")
        blocks = [_read_block(block, order, find) for block in section.body.blocks()]
        listed = Listed(*map(np.concatenate, zip(*blocks, strict=True)))
        if len(listed.weight) != count:
            raise InputError(
                f"line {section.body.line()}: {len(listed.weight)} {order}-grams follow, "
                f"but the header says {count}"
            )
        if order == 1 and _UNKNOWN not in numbers and _UNKNOWN_FIELD.search(data, section.body.end):
            numbers[_UNKNOWN] = len(numbers)
            listed = Listed(
                np.append(listed.words, np.full((1, 1), numbers[_UNKNOWN], np.int32), 0),
                np.append(listed.weight, _UNLISTED_UNKNOWN),
                np.append(listed.back_off, 0.0),
            )
        parts.append((listed, section.body))
        if order == 1:
            numbers.setdefault(BEGIN.encode(), len(numbers))
            find = WordIndex(list(numbers)).find
    else:
        _expect(next(sections), "\\end\\")
    return _as_text(b"\n".join(numbers)).split("\n"), parts


def _sections(data: bytes) -> list[_Section]:
    """Return the sections from `\\data\\` on. Anything may stand before that."""
    titles, end = [], 0
    while (slash := data.find(b"\\", end)) >= 0:
        begin, end = data.rfind(b"\n", 0, slash) + 1, data.find(b"\n", slash) % (len(data) + 1)
        if not _as_text(data[begin:slash]).strip():
            titles.append(_Text(data, begin, end))
    fields = (_FIELD.findall(data, title.begin, title.end) for title in titles)
    names = [_as_text(b"".join(each)).strip().lower() for each in fields]
    if "\\data\\" not in names:
        raise InputError("no line is \\data\\, so this is not an ARPA file")
    first = names.index("\\data\\")
    for line, row in _Text(data, 0, titles[first].begin).rows():
        # These forms look like ARPA, but their numbers are not the n-grams' log-probabilities.
        if _IRSTLM_HEADER.fullmatch(" ".join(row)):
            raise InputError(f"line {line}: {row[0]} is a form of IRSTLM's own: {_CONVERT}")
    if "\\end\\" not in names[first:]:
        line = data.rstrip(_BLANKS + b"\n").count(b"\n") + 1
        raise InputError(f"the file ends at line {line} without \\end\\: it is truncated")
    ends = [*(title.begin for title in titles[1:]), len(data)]
    bodies = (_Text(data, title.end, end) for title, end in zip(titles, ends, strict=True))
    return list(map(_Section, names, bodies))[first:]


def _expect(section: _Section, title: str) -> None:
    if section.title != title:
        raise InputError(
            f"line {section.body.line()} is {section.title}, but by the header it must be {title}"
        )


def _count(line: int, fields: list[str], order: int) -> int:
    match = _COUNT.fullmatch("".join(fields).lower())
    if match is None or int(match["order"]) != order:
        raise InputError(f"line {line} is {' '.join(fields)!r}, but must be 'ngram {order}=COUNT'")
    return int(match["count"])


def _read_block(block: _Text, order: int, find: _FindWords) -> Listed:
    """Return the n-grams of some lines."""
    fields = Fields(block.data[block.begin : block.end])

    def refuse(is_faulty: NDArray[np.bool_], fault: Callable[[int, list[str]], str]) -> None:
        for at in np.flatnonzero(is_faulty)[:1]:
            line, row = next(itertools.islice(block.rows(), at, None))
            raise InputError(f"line {line}{fault(at, row)}")

    has_back_off = fields.count == order + 2
    needs = f"a log-probability, {order} words and perhaps a back-off weight"
    refuse(
        ~has_back_off & (fields.count != order + 1),
        lambda _, row: f" has {len(row)} fields, but needs {needs}: {row!r:.100}",
    )
    places = fields.first + np.arange(1, order + 1)[:, None]
    words = find(fields, places.ravel()).reshape(places.shape)
    refuse(
        words.min(0) < 0,
        lambda at, row: f": {row[1 + words[:, at].argmin()]!r} is not among the 1-grams",
    )
    weight, back_off = fields.numbers(fields.first), np.zeros(len(fields.first))
    back_off[has_back_off] = fields.numbers(fields.first[has_back_off] + order + 1)
    refuse(
        ~(weight <= LARGEST_WEIGHT),
        lambda _, row: f" has {row[0]!r} where a log-probability, 0 or less must be",
    )
    refuse(
        ~(back_off <= _LARGEST_BACK_OFF),
        lambda _, row: f" has {row[-1]!r} where a back-off weight must be",
    )
    with np.errstate(over="ignore"):
        return Listed(words.T, weight * math.log(10), back_off * math.log(10))


def _repeats(words: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Return which rows equal an earlier one. Only those with the same hash are compared."""
    hashes = np.zeros(len(words), np.uint64)
    for begin in range(0, len(words), _ROWS):
        rows = slice(begin, begin + _ROWS)
        for column in words[rows].T:
            hashes[rows] = mixed(hashes[rows] + column.astype(np.uint64))
    ordered = np.sort(hashes)
    suspects = np.flatnonzero(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]]))
    is_repeat = np.zeros(len(words), bool)
    is_repeat[suspects] = True
    is_repeat[suspects[np.unique(words[suspects], axis=0, return_index=True)[1]]] = False
    return is_repeat

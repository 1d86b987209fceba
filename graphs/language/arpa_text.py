"""The text of an ARPA file, checked."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from lattice.errors import InputError
from lattice.graphs.io.textfiles import numbered_fields
from lattice.graphs.language.text import Lines

Ngram = tuple[str, ...]
Entries = dict[Ngram, tuple[float, float]]
"""Each n-gram's weight and back-off weight, as natural logs."""

_COUNT = re.compile(r"ngram(?P<order>[0-9]{1,9})=(?P<count>[0-9]{1,18})")
_ROUNDING = 1e-3
"""Toolkits round some log-probabilities of 0 upwards."""

_IRSTLM_HEADER = re.compile(r"iARPA|qARPA(?: [0-9]+)*")
_CONVERT = "convert it with `compile-lm --text=yes IN OUT`"


class Model(NamedTuple):
    entries: Entries  # Shortest first.
    order: int
    repeats: list[tuple[int, Ngram]]  # Each line that lists an n-gram again, and is left out.


def refuse_binary(data: bytes) -> None:
    """Name the binary models that are often mistaken for ARPA files."""
    if data.startswith(b"mmap lm "):
        raise InputError("this is KenLM's binary form: read the ARPA file that it was built from")
    if re.match(rb"Q?blmtI? [0-9]", data):
        raise InputError(f"this is IRSTLM's binary form: {_CONVERT}")


def parse(text: str) -> Model:
    """Return the n-grams of an ARPA file."""
    sections = _sections(numbered_fields(text))
    line, _, rows = next(sections)
    counts = [_count(*row, order) for order, row in enumerate(rows, start=1)]
    if not counts:
        raise InputError(f"line {line}: \\data\\ must be followed by 'ngram 1=COUNT'")
    entries: Entries = {}
    repeats: list[tuple[int, Ngram]] = []
    for order, count in enumerate(counts, start=1):
        line, title, rows = next(sections)
        if title == "\\end\\" and not any(counts[order - 1 :]):
            return Model(entries, order - 1, repeats)
        _expect(line, title, f"\\{order}-grams:")
        if len(rows) != count:
            raise InputError(
                f"line {line}: {len(rows)} {order}-grams follow, but the header says {count}"
            )
        repeats += _read_rows(rows, order, entries)
    line, title, _ = next(sections)
    _expect(line, title, "\\end\\")
    return Model(entries, len(counts), repeats)


def _sections(lines: Lines) -> Iterator[tuple[int, str, Lines]]:
    """Yield the line, title and rows of each section. Anything may stand before the first."""
    titles = [at for at, (_, fields) in enumerate(lines) if fields[0].lstrip()[:1] == "\\"]
    names = ["".join(lines[at][1]).strip().lower() for at in titles]
    if "\\data\\" not in names:
        raise InputError("no line is \\data\\, so this is not an ARPA file")
    first = names.index("\\data\\")
    for line, fields in lines[: titles[first]]:
        # These forms look like ARPA, but their numbers are not the n-grams' log-probabilities.
        if _IRSTLM_HEADER.fullmatch(" ".join(fields)):
            raise InputError(f"line {line}: {fields[0]} is a form of IRSTLM's own: {_CONVERT}")
    if "\\end\\" not in names[first:]:
        raise InputError(f"the file ends at line {lines[-1][0]} without \\end\\: it is truncated")
    ends = [*titles[1:], len(lines)]
    for at, end, name in zip(titles[first:], ends[first:], names[first:], strict=True):
        yield lines[at][0], name, lines[at + 1 : end]


def _expect(line: int, title: str, expected: str) -> None:
    if title != expected:
        raise InputError(f"line {line} is {title}, but by the header it must be {expected}")


def _count(line: int, fields: list[str], order: int) -> int:
    match = _COUNT.fullmatch("".join(fields).lower())
    if match is None or int(match["order"]) != order:
        raise InputError(f"line {line} is {' '.join(fields)!r}, but must be 'ngram {order}=COUNT'")
    return int(match["count"])


def _read_rows(rows: Lines, order: int, entries: Entries) -> list[tuple[int, Ngram]]:
    """Add the rows to `entries`, and return those that repeat an n-gram."""
    repeats = []
    known = {ngram[0] for ngram in entries if len(ngram) == 1} | {"<s>"}
    for line, fields in rows:
        if not order < len(fields) <= order + 2:
            raise InputError(
                f"line {line} has {len(fields)} fields, but needs a log-probability, {order} words "
                f"and perhaps a back-off weight: {fields!r:.100}"
            )
        ngram = tuple(fields[1 : order + 1])
        if order > 1 and not known.issuperset(ngram):
            raise InputError(f"line {line}: {min(set(ngram) - known)!r} is not among the 1-grams")
        weight = _weight(fields[0], _ROUNDING, line, "a log-probability, 0 or less")
        has_back_off = len(fields) == order + 2
        back_off = _weight(fields[-1], 1e300, line, "a back-off weight") if has_back_off else 0.0
        if ngram in entries:
            repeats.append((line, ngram))
        else:
            entries[ngram] = weight, back_off
    return repeats


def _weight(field: str, most: float, line: int, expected: str) -> float:
    try:
        number = float(field)
    except ValueError:
        number = math.nan
    if not number <= most:
        raise InputError(f"line {line} has {field!r} where {expected} must be")
    return number * math.log(10)

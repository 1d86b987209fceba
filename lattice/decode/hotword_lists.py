"""Hotwords as users give them: lists, dicts and files."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from lattice._checks import instance, number
from lattice.errors import InputError
from lattice.graphs.io.textfiles import LINE_END, FilePath, naming, read_text

GivenHotwords = Iterable[str | tuple[str, float]] | Mapping[str, float] | str | None
BatchHotwords = GivenHotwords | Sequence[GivenHotwords]

_BONUS_FOR_EACH_LETTER, _LARGEST_BONUS = 2.0, 12.0
_PLAIN = re.compile("[!-~\xc0-\u024f]*")
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_WEIGHTED = re.compile(
    rf"(?P<phrase>.*?\S)(?P<gap>\s*\t\s*:?|\s*:\s*|[,;]\s*|\s+)(?P<weight>{_NUMBER})"
)
_ENDS_IN_NUMBERS = re.compile(r"(?:.* )?[0-9]+(?:[,:][0-9]+)+")
"""A phrase such as "John 3:16" or "route 1,000"."""
_DECIMAL_COMMA = re.compile(r".*[^0-9,][\s:;][-+]?[0-9]+,[0-9]{1,2}")
_COLUMNS = re.compile(r'\t|[,;][^\s0-9]|^[\[{]"')
_LARGEST_BARE_WEIGHT = 100
"""After a mere space, a larger number is taken for no weight, as in "Boeing 747"."""


def read_hotwords(
    path: FilePath, *, weights: bool | None = None, encoding: str | None = None
) -> list[str | tuple[str, float]]:
    r"""Read a file with a word or a phrase on each line, as a decoder's `hotwords` takes it.

    A line may end with its bonus, after a colon, a tab or a CSV's comma. Blank lines, and those
    that begin with `# `, are skipped.

    Args:
        weights: whether a number after a mere space is a bonus, as in `Nadia 20`, or part of the
            phrase, as in `Apollo 11`. By default it is a bonus if every line has one, or if any
            has one after a colon or a comma. Otherwise it is refused, unless it is above 100 or the
            phrase is in quotes.
        encoding: as in `read_text`.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "names.txt")
    ...     _ = path.write_text('"Apollo 11"\nNadia,20\nThornton :3.5\n')
    ...     read_hotwords(path)
    ['Apollo 11', ('Nadia', 20.0), ('Thornton', 3.5)]
    """
    text = read_text(path, encoding=encoding)
    with naming(path):
        return _from_lines(text, weights)


def _from_lines(text: str, weights: bool | None = None) -> list[str | tuple[str, float]]:
    lines = {
        at: line
        for at, raw in enumerate(LINE_END.split(text), start=1)
        if (line := raw.strip().rstrip(",;").rstrip()) and not re.match(r"#(\s|#|$)", line)
    }
    rows = {
        at: row
        for at, line in lines.items()
        if not _ENDS_IN_NUMBERS.fullmatch(line) and (row := _WEIGHTED.fullmatch(line))
    }
    bare = {
        at: row
        for at, row in rows.items()
        if re.fullmatch(r"[,;]?[^\S\t]+", row["gap"]) and not row["phrase"].endswith('"')
    }
    small = [at for at, row in bare.items() if float(row["weight"]) <= _LARGEST_BARE_WEIGHT]
    is_column = len(rows) == len(lines) > 1 and "\t" not in text
    # A lone line, or one among others that plainly have weights, has a weight if that is small.
    if weights is None and (len(lines) == 1 or len(rows) > len(bare)) and "\t" not in text:
        bare, small = {at: row for at, row in bare.items() if at not in small}, []
    if weights is None and is_column and len(small) == len(bare):
        weights = len({row["phrase"] for row in bare.values()}) == len(bare) or None
    for at in (list(bare) if is_column else small) if weights is None else ():
        phrase, weight = bare[at]["phrase"], bare[at]["weight"]
        raise InputError(
            f"line {at} is {lines[at]!r}, whose number may be a weight or not: write "
            f'{phrase} :{weight} or "{lines[at]}", or pass read_hotwords weights=True or False'
        )
    found: list[str | tuple[str, float]] = []
    for at, line in lines.items():
        if _DECIMAL_COMMA.fullmatch(line):
            raise InputError(f"line {at} is {line!r}: write a weight with a decimal point")
        row = None if at in bare and not weights else rows.get(at)
        phrase = row["phrase"] if row else line
        if quoted := re.fullmatch(r'"((?:[^"]|"")*)"', phrase):
            phrase = quoted[1].replace('""', '"')
        elif _COLUMNS.search(phrase):
            raise InputError(f"line {at} is {line!r:.60}, but only a weight may follow a hotword")
        phrase = " ".join(phrase.split())
        found.append(
            (phrase, number(float(row["weight"]), f"line {at}'s weight")) if row else phrase
        )
    return found


def for_each_sequence(given: BatchHotwords, size: int) -> list[GivenHotwords]:
    """Return the hotwords of each of `size` sequences, or a list of one if they share them."""

    def is_one(each: object) -> bool:
        if isinstance(each, str) or not isinstance(each, Iterable):
            return True
        is_pair = isinstance(each, Sequence) and len(each) == 2 and isinstance(each[0], str)
        return is_pair and not isinstance(cast(Sequence[object], each)[1], str | tuple | list)

    if not isinstance(given, list | tuple) or not given or any(map(is_one, given)):
        return [cast(GivenHotwords, given)]
    if len(given) != size:
        raise InputError(f"hotwords has {len(given)} lists, but the batch has {size} sequences")
    return list(given)


def bonuses_of(given: GivenHotwords, default: float | None) -> dict[str, float]:
    """Return each hotword's bonus. One string of several lines is read as a file would be."""
    if isinstance(given, str) and given.lower().endswith((".txt", ".csv", ".tsv")):
        raise InputError(f"hotwords is {given!r}: to read a file, pass read_hotwords({given!r})")
    if given is None or isinstance(given, str):
        given = _from_lines(given) if given and LINE_END.search(given) else [given] if given else []
    instance(given, Iterable, "hotwords", "list or a dict, such as read_hotwords returns")
    listed: list[Any] = list(given.items() if isinstance(given, Mapping) else given)
    if set(map(type, listed)) == {str} and _PLAIN.fullmatch("".join(listed)):  # The same, at once.
        usual = np.fromiter(map(len, listed), float) * _BONUS_FOR_EACH_LETTER
        own = (
            usual.clip(max=_LARGEST_BONUS).tolist() if default is None else [default] * len(listed)
        )
        return dict(zip(listed, own, strict=True))
    bonuses = {}
    for each in listed:
        if isinstance(each, str):
            bonuses[each] = _usual_bonus(each) if default is None else default
        elif isinstance(each, Sequence) and len(each) == 2 and isinstance(each[0], str):
            bonuses[each[0]] = number(each[1], f"the weight of the hotword {each[0]!r}")
        else:
            raise InputError(f"the hotword {each!r} must be a string, or one and its weight")
    if "\n" in "".join(bonuses):
        for each in filter(lambda text: "\n" in text.strip(), bonuses):
            raise InputError(f"the hotword {each!r:.60} has several lines: make each a hotword")
    return bonuses


def _usual_bonus(text: str) -> float:
    """A wide character, as of Chinese, is a syllable, and counts as three letters."""
    letters = len("".join(text.split()))
    if not text.isascii():
        letters += 2 * list(map(unicodedata.east_asian_width, text)).count("W")
    return min(_BONUS_FOR_EACH_LETTER * letters, _LARGEST_BONUS)

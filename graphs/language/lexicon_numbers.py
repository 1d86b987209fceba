"""Telling a lexicon's numbers from its phones, which may be digits too, as in X-SAMPA."""

import itertools
import re

from lattice.errors import InputError
from lattice.graphs.language.text import Lines

NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?")

_NOT_FINITE = re.compile(r"[-+]?(?:nan|inf|infinity|1\.#[a-z]+0*)|#?N/A|#DIV/0!", re.IGNORECASE)
"""What programs print for a probability that went wrong. In pinyin, `nan` is a phone."""

_MOST_NUMBERS = 4
"""A probability, and up to three numbers about the silence around the word."""


class NumberColumns:
    """Reads the numbers after each word, in the light of the whole file."""

    def __init__(self, lines: Lines, probabilities: bool | None) -> None:
        rests = [fields[1:] for _, fields in lines if len(fields) > 1]
        # A line's last field is surely a phone, and so is any that follows a sure phone.
        self._phones = {phone for rest in rests for phone in rest[len(_run(rest[:-1])) :]}
        self._has_digit_phones = any(map(str.isdigit, self._phones))
        self._probabilities = self._are_there(rests) if probabilities is None else probabilities

    def _are_there(self, rests: list[list[str]]) -> bool:
        numbered = [rest for rest in rests if NUMBER.fullmatch(rest[0])]
        if any(_is_decimal(field) for rest in rests for field in _run(rest)):
            return True
        firsts = {rest[0] for rest in numbered}
        return firsts == {"1"} and (len(numbered) == len(rests) or not self._has_digit_phones)

    def read(self, fields: list[str], line: int) -> tuple[float, int]:
        """Return the probability, and how many of the `fields` after a word are not phones."""
        count = self._count(fields) if self._probabilities else 0
        if not count:
            return 1.0, 0
        if count > _MOST_NUMBERS:
            raise InputError(f"line {line} has {count} numbers, but {_MOST_NUMBERS} are the most")
        odds = float(fields[0].replace(",", ".")) if NUMBER.fullmatch(fields[0]) else -1
        if not 0 <= odds <= 1:
            raise InputError(
                f"line {line}: the probability is {fields[0]}, but must be 0 to 1 "
                "(if it is a phone, pass probabilities=False)"
            )
        if strange := [field for field in fields[:count] if not NUMBER.fullmatch(field)]:
            raise InputError(f"line {line} has {strange[0]} where a finite number must be")
        return odds, count

    def _count(self, fields: list[str]) -> int:
        """Return how many of the fields after a word are its numbers, and not its phones.

        All fields up to the last decimal are numbers. A whole number after that may be a phone.
        """
        run = _run(fields)
        count = max((at + 1 for at, field in enumerate(run) if _is_decimal(field)), default=0)
        if count > 1 and len(run) >= _MOST_NUMBERS:
            return max(count, _MOST_NUMBERS)
        if run and (NUMBER.fullmatch(run[0]) or run[0] not in self._phones):
            count = max(count, 1)
        if count and not self._has_digit_phones:
            while count < min(len(run), _MOST_NUMBERS) and run[count] in ("0", "1"):
                count += 1
        return count


def _run(fields: list[str]) -> list[str]:
    """Return the first fields, as far as they could be numbers."""
    return list(
        itertools.takewhile(lambda x: NUMBER.fullmatch(x) or _NOT_FINITE.fullmatch(x), fields)
    )


def _is_decimal(field: str) -> bool:
    return NUMBER.fullmatch(field) is not None and not field.isdigit()

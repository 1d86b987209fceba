"""The numbers in OpenFst's text files."""

import math

from lattice.errors import InputError
from lattice.graphs.core.arcs import LARGEST_INDEX

Line = tuple[int, list[str]]
"""A line's number and its fields."""


def is_index(field: str) -> bool:
    return field.isascii() and field.isdigit() and len(field) < 20


def index(field: str, what: str, line: int, hint: str = "") -> int:
    if not is_index(field) or int(field) > LARGEST_INDEX:
        raise InputError(
            f"line {line}: the {what} {field[:40]!r} must be a whole number "
            f"from 0 to {LARGEST_INDEX}{hint}"
        )
    return int(field)


def as_cost(field: str) -> float | None:
    try:
        value = float(field)
    except ValueError:
        return None
    return value if value > -math.inf and "_" not in field else None


def cost(field: str, line: int) -> float:
    value = as_cost(field)
    if value is None:
        raise InputError(f"line {line}: the cost {field[:40]!r} must be a number or Infinity")
    return value

"""OpenFst's text files, with numeric labels.

A line is an arc, `src dst input [output] [cost]`, or a final state, `state [cost]`. The first
line's state is the start.
"""

import codecs
import math
import re

import numpy as np

from lattice.errors import InputError
from lattice.graphs.arcs import LARGEST_INDEX
from lattice.graphs.openfst.fst import Fst

_Line = tuple[int, list[str]]
"""A line's number and its fields."""

_SPARE_STATES = 1_000_000
"""State numbers are kept, so a stray huge one would claim memory for all below it."""


def parse(data: bytes, acceptor: bool | None) -> Fst:
    """Read an acceptor or a transducer. If `acceptor` is None, the lines say which."""
    numbered = enumerate(re.split(r"\r\n?|\n", _decode(data)), start=1)
    lines = [(number, fields) for number, line in numbered if (fields := line.split())]
    if not lines:
        raise InputError("the file is empty")
    if acceptor is None:
        acceptor = _is_acceptor(lines)
    cost_at = 3 if acceptor else 4
    arcs, costs, finals = [], [], {}
    highest = (0, 0)
    for number, fields in lines:
        state = _index(fields[0], "state", number)
        if len(fields) <= 2:
            finals[state] = _cost(fields[1:], number)
        elif cost_at <= len(fields) <= cost_at + 1:
            dst, label = _index(fields[1], "state", number), _index(fields[2], "label", number)
            arcs.append((state, dst, label, _index(fields[cost_at - 1], "label", number)))
            costs.append(_cost(fields[cost_at:], number))
            state = max(state, dst)
        else:
            raise InputError(
                f"line {number} has {len(fields)} fields, but an arc of "
                f"{'an acceptor' if acceptor else 'a transducer'} has {cost_at} or {cost_at + 1}"
            )
        highest = max(highest, (state, number))
    if highest[0] > _SPARE_STATES + 2 * len(lines):
        raise InputError(
            f"line {highest[1]} names state {highest[0]}, but the file has only {len(lines)} "
            "lines: number the states from 0"
        )
    final_cost = np.full(highest[0] + 1, np.inf)
    final_cost[list(finals)] = list(finals.values())
    src, dsts, inputs, outputs = np.array(arcs, np.int64).reshape(-1, 4).T
    return Fst(src, dsts, inputs, outputs, np.array(costs), int(lines[0][1][0]), final_cost)


def _decode(data: bytes) -> str:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"byte {error.start} is not text, and the file does not begin as a binary FST does"
        ) from None


def _is_acceptor(lines: list[_Line]) -> bool:
    widths = [len(fields) for _, fields in lines if len(fields) > 2]
    settled = next((width for width in widths if width != 4), None)
    if settled is not None:
        return settled == 3
    fours = [(number, fields) for number, fields in lines if len(fields) == 4]
    for number, fields in fours:
        _index(fields[2], "label", number)
    if not fours or not all(_is_index(fields[3]) for _, fields in fours):
        return True
    raise InputError(
        f"line {fours[0][0]} has four integers, and no line says whether the last is an "
        "acceptor's cost or a transducer's output label: pass acceptor=True or acceptor=False"
    )


def _is_index(field: str) -> bool:
    return field.isascii() and field.isdigit() and len(field) < 20


def _index(field: str, what: str, line: int) -> int:
    if not _is_index(field) or int(field) > LARGEST_INDEX:
        hint = "; print symbolic labels as numbers, with `fstprint --numeric`" * (what == "label")
        raise InputError(
            f"line {line}: the {what} {field[:40]!r} must be a whole number "
            f"from 0 to {LARGEST_INDEX}{hint}"
        )
    return int(field)


def _cost(fields: list[str], line: int) -> float:
    try:
        cost = float(fields[0]) if fields else 0.0
    except ValueError:
        cost = math.nan
    if not cost > -math.inf:
        raise InputError(f"line {line}: the cost {fields[0][:40]!r} must be a number or Infinity")
    return cost

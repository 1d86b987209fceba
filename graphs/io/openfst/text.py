"""OpenFst's text files, with numbers or symbols as labels.

A line is an arc, `src dst input [output] [cost]`, or a final state, `state [cost]`. The first
line's state is the start.
"""

from collections.abc import Sequence

import numpy as np

from lattice.errors import InputError
from lattice.graphs.core.arcs import IntArray
from lattice.graphs.io.openfst import tables
from lattice.graphs.io.openfst.fields import Line, as_cost, cost, index, is_index
from lattice.graphs.io.openfst.fst import Fst
from lattice.graphs.symbols import SymbolTable
from lattice.limits import require_within

_SPARE_STATES = 1_000_000
"""State numbers are kept unless more than this many are unused, as each would claim memory."""

_INPUT, _OUTPUT = 2, 3
"""Where an arc's line has its labels, after its two states. An acceptor has only the first."""


def parse(
    lines: Sequence[Line],
    acceptor: bool | None,
    symbols: SymbolTable | None = None,
    output_symbols: SymbolTable | None = None,
) -> Fst:
    """Read an acceptor or a transducer. If `acceptor` is None, the lines say which."""
    arcs = [line for line in lines if len(line[1]) > 2]
    finals = [line for line in lines if len(line[1]) <= 2]
    states = _states(lines)
    src, dst, ends = (
        np.array([states[fields[at]] for _, fields in group], np.int64)
        for group, at in [(arcs, 0), (arcs, 1), (finals, 0)]
    )
    _refuse_k2(arcs, symbols)
    reason = ""
    if acceptor is None:
        settling = next((line for line in arcs if len(line[1]) != 4), None)
        if settling is None:
            acceptor = _ends_in_costs(arcs, symbols if output_symbols is None else output_symbols)
        else:
            acceptor = len(settling[1]) == 3
            if len(settling[1]) <= 5:
                reason = f", and line {settling[0]} shows that this is one"
    cost_at = 3 if acceptor else 4
    for number, fields in arcs:
        if not cost_at <= len(fields) <= cost_at + 1:
            raise InputError(
                f"line {number} has {len(fields)} fields, but an arc of "
                f"{'an acceptor' if acceptor else 'a transducer'} has {cost_at} or {cost_at + 1}"
                + reason
            )
    final_cost = np.full(max(states.values(), default=-1) + 1, np.inf)
    final_cost[ends] = _costs(finals, 1)
    inputs = _labels(arcs, _INPUT, symbols, "symbols")
    if output_symbols is None and all(fields[_INPUT] == fields[cost_at - 1] for _, fields in arcs):
        outputs, output_symbols = inputs, symbols
    else:
        if output_symbols is None and _shares_table(arcs, symbols):
            output_symbols = symbols
        outputs = _labels(arcs, cost_at - 1, output_symbols, "output_symbols")
    start = states[lines[0][1][0]] if lines else -1
    costs = np.array(_costs(arcs, cost_at))
    return Fst(src, dst, inputs, outputs, costs, start, final_cost, symbols, output_symbols)


def serialise(fst: Fst) -> bytes:
    """Return numeric text. Every arc has all five fields, so no reader has to guess."""
    size = len(fst.final_cost)
    start = fst.start if fst.start >= 0 else size
    final_cost = np.append(fst.final_cost, [np.inf] * (start == size))
    columns = (
        part.tolist() for part in (fst.src, fst.dst, fst.input_label, fst.output_label, fst.cost)
    )
    lines = list(map("{}\t{}\t{}\t{}\t{!r}\n".format, *columns))
    # A state without arcs gets a line even if it is not final, or it would be lost.
    degree = np.bincount(fst.src, minlength=len(final_cost))
    ends = np.flatnonzero((final_cost < np.inf) | (degree == 0))
    lines += [f"{state}\t{float(final_cost[state])!r}\n" for state in ends.tolist()]
    owner = np.append(fst.src, ends)
    order = np.argsort(np.where(owner == start, -1, owner), kind="stable")
    return "".join([lines[at] for at in order.tolist()]).replace("inf", "Infinity").encode()


def _ends_in_costs(arcs: Sequence[Line], output_symbols: SymbolTable | None) -> bool:
    """Whether arcs that all have four fields are an acceptor's."""
    if not arcs:
        return True
    last = {fields[_OUTPUT] for _, fields in arcs}
    known = {} if output_symbols is None else tables.numbers(output_symbols)
    if strange := [field for field in last if field not in known and not is_index(field)]:
        # These are costs, or else symbols that lack a table. A cost may have a decimal comma.
        return all(as_cost(field.replace(",", ".")) is not None for field in strange)
    if any(as_cost(field) is None for field in last):
        return False
    what = "integers" if all(map(is_index, arcs[0][1])) else "fields"
    raise InputError(
        f"line {arcs[0][0]} has four {what}, and no line says whether the last is an "
        "acceptor's cost or a transducer's output label: pass acceptor=True or acceptor=False"
    )


def _shares_table(arcs: Sequence[Line], symbols: SymbolTable | None) -> bool:
    """Whether the output labels, which have no table of their own, are symbols of the input's."""
    if symbols is None:
        return False
    used = {fields[_OUTPUT] for _, fields in arcs}
    return used <= tables.numbers(symbols).keys() and not all(map(is_index, used))


def _column(lines: Sequence[Line], at: int) -> tuple[list[str], dict[str, int]]:
    """Return a field of each line, and the first line of each value. Values repeat a lot."""
    column = [fields[at] for _, fields in lines]
    first_line: dict[str, int] = {}
    for field, (number, _) in zip(column, lines, strict=True):
        first_line.setdefault(field, number)
    return column, first_line


def _states(lines: Sequence[Line]) -> dict[str, int]:
    """Return the state that each field names: its own number, unless the numbers are sparse."""
    states: dict[str, int] = {}
    for line, fields in lines:
        for field in fields[: 2 if len(fields) > 2 else 1]:
            if field not in states:
                states[field] = int(field) if is_index(field) else index(field, "state", line)
    if max(states.values(), default=0) > _SPARE_STATES + 2 * len(lines):
        # In the order of their first use, as fstcompile numbers them.
        dense = {number: at for at, number in enumerate(dict.fromkeys(states.values()))}
        states = {field: dense[number] for field, number in states.items()}
    size = max(states.values(), default=-1) + 1
    require_within("states", size, "the graph would have {} states")
    return states


def _refuse_k2(arcs: Sequence[Line], symbols: SymbolTable | None) -> None:
    """k2's text looks like OpenFst's, but its labels and its last column mean something else."""
    if symbols is not None and "-1" in tables.numbers(symbols):
        return
    for line, fields in arcs:
        if fields[_INPUT] == "-1":
            raise InputError(
                f"line {line} has the label -1, with which k2 marks a final arc. k2's text is not "
                "read, since it has scores for costs and 0 for the blank: pass its rows to "
                "Graph.from_arcs, which takes labels and scores as they are"
            )


def _labels(arcs: Sequence[Line], at: int, table: SymbolTable | None, argument: str) -> IntArray:
    """A column holds symbols, or else numbers of which none is also a symbol."""
    column, first_line = _column(arcs, at)
    labels = {} if table is None else tables.numbers(table)
    if table is None or all(is_index(field) and field not in labels for field in first_line):
        hint = f"; if it is a symbol, pass its table as {argument}="
        labels = {field: index(field, "label", line, hint) for field, line in first_line.items()}
    for field, line in first_line.items():
        if field not in labels:
            hint = "; if the labels are numbers, name them after reading, with replace"
            raise InputError(
                f"line {line}: the label {field[:40]!r} is not in {argument}"
                + hint * all(map(is_index, first_line))
            )
    return np.array([labels[field] for field in column], np.int64)


def _costs(lines: Sequence[Line], at: int) -> list[float]:
    return [cost(fields[at], number) if len(fields) > at else 0.0 for number, fields in lines]

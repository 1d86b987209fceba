"""Which symbol table a result has, when several graphs bring theirs."""

from lattice.errors import InputError
from lattice.graphs.graph import Graph
from lattice.graphs.symbols import SymbolTable


def output_table(graph: Graph) -> SymbolTable | None:
    """Return the names of what `graph` writes. An acceptor writes what it reads."""
    return graph.symbols if graph._plain.output_labels is None else graph.output_symbols


def merged(first: SymbolTable, second: SymbolTable, names: tuple[str, str]) -> SymbolTable:
    """Return a table with the symbols of both, which must not contradict each other."""
    if first is second:
        return first
    mine, theirs = dict(first), dict(second)
    owner = {label: symbol for symbol, label in mine.items()}
    for symbol, label in theirs.items():
        if mine.get(symbol, label) != label:
            clash = f"{symbol!r} is label {mine[symbol]} in {names[0]}, but {label} in {names[1]}"
        elif owner.get(label, symbol) != symbol:
            clash = f"label {label} is {owner[label]!r} in {names[0]}, but {symbol!r} in {names[1]}"
        else:
            continue
        raise InputError(f"the symbol tables disagree: {clash}; build both graphs with one table")
    if theirs.keys() <= mine.keys():
        return first
    return SymbolTable(mine | theirs, epsilon=first.epsilon)


def common(tables: list[SymbolTable | None], kind: str, name: str) -> SymbolTable | None:
    """Return the table that names the labels of all graphs, or `None` if one graph has none."""
    result = None
    for at, table in enumerate(tables):
        if table is not None:
            names = f"the {kind} of an earlier graph", f"those of {name}[{at}]"
            result = table if result is None else merged(result, table, names)
    return None if any(table is None for table in tables) else result

"""Names for labels."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

from lattice._checks import instance
from lattice.errors import InputError
from lattice.graphs.core.arcs import EPSILON, LARGEST_INDEX


class SymbolTable(Mapping[str, int]):
    """An immutable mapping from symbols to labels, and back.

    A list of symbols gets the labels 0, 1, ... Label -1 is called `epsilon`, and is not counted.
    If a real symbol has that name, epsilon's gets more brackets.

    >>> table = SymbolTable(["a", "b"])
    >>> table["b"], table.symbol(-1), table.encode(["b", "a"]), table.decode([0, -1, 1])
    (1, '<eps>', [1, 0], ['a', 'b'])
    """

    def __init__(
        self, symbols: Iterable[str] | Mapping[str, int], *, epsilon: str = "<eps>"
    ) -> None:
        instance(symbols, Iterable, "symbols", "list or a dict")
        pairs: Iterable[tuple[Any, Any]]
        if isinstance(symbols, Mapping):
            pairs = symbols.items()
        else:
            pairs = ((symbol, label) for label, symbol in enumerate(symbols))
        self._labels: dict[str, int] = {}
        self._symbols: dict[int, str] = {}
        # A file's further symbols for a label, which are never listed.
        self._aliases: dict[str, int] = getattr(symbols, "_aliases", {})
        for symbol, label in pairs:
            if not isinstance(symbol, str):
                raise InputError(f"the symbol {symbol!r} must be a string")
            if not isinstance(label, Integral) or not EPSILON <= int(label) <= LARGEST_INDEX:
                raise InputError(
                    f"the label of {symbol!r} is {label!r}, "
                    f"but must be a whole number from {EPSILON} to {LARGEST_INDEX}"
                )
            if symbol in self._labels:
                raise InputError(f"{symbol!r} has two labels, {self._labels[symbol]} and {label}")
            if int(label) in self._symbols:
                other = self._symbols[int(label)]
                raise InputError(f"label {label} has two symbols, {other!r} and {symbol!r}")
            self._labels[symbol], self._symbols[int(label)] = int(label), symbol
        if EPSILON in self._symbols:
            epsilon = self._symbols[EPSILON]
            del self._labels[epsilon]
        while epsilon in self._labels:  # Else a file could not tell the two apart.
            epsilon = f"<{epsilon}>"
        self._symbols[EPSILON] = epsilon

    @property
    def epsilon(self) -> str:
        """The symbol of label -1."""
        return self._symbols[EPSILON]

    def __getitem__(self, symbol: str) -> int:
        label = self._aliases.get(symbol, EPSILON)
        return self._labels[symbol] if label == EPSILON else label

    def __iter__(self) -> Iterator[str]:
        return iter(self._labels)

    def __len__(self) -> int:
        return len(self._labels)

    def symbol(self, label: int) -> str:
        """Return the symbol of `label`."""
        if int(label) not in self._symbols:
            raise InputError(f"label {int(label)} is not in the symbol table")
        return self._symbols[int(label)]

    def encode(self, symbols: Iterable[str]) -> list[int]:
        """Return the label of each symbol."""
        try:
            return [self[symbol] for symbol in symbols]
        except KeyError as error:
            raise InputError(f"{error.args[0]!r} is not in the symbol table") from None

    def decode(self, labels: Iterable[int]) -> list[str]:
        """Return the symbol of each label, leaving out -1."""
        return [self.symbol(label) for label in labels if label != EPSILON]

    def __repr__(self) -> str:
        first = ", ".join(repr(symbol) for symbol, _ in zip(self, range(4), strict=False))
        return f"SymbolTable({len(self)} symbols: {first}{', ...' * (len(self) > 4)})"

    def __getstate__(self) -> dict[str, Any]:
        return {"labels": self._labels, "epsilon": self.epsilon, "aliases": self._aliases}

    def __setstate__(self, state: dict[str, Any]) -> None:
        SymbolTable.__init__(self, state["labels"], epsilon=state["epsilon"])
        self._aliases = state.get("aliases", {})


def with_aliases(labels: dict[str, int]) -> SymbolTable:
    """Return a table in which a label's first symbol is its name, and the others find it too."""
    names = {label: symbol for symbol, label in reversed(labels.items())}
    table = SymbolTable({symbol: at for symbol, at in labels.items() if names[at] == symbol})
    table._aliases = {symbol: at for symbol, at in labels.items() if names[at] != symbol}
    return table


def as_table(symbols: Iterable[str] | Mapping[str, int] | None) -> SymbolTable | None:
    """Return a list or a dict of symbols as a table."""
    return symbols if symbols is None or isinstance(symbols, SymbolTable) else SymbolTable(symbols)

"""Each column's token, from a list, a dict or a table's file."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from lattice.errors import InputError
from lattice.graphs.io.textfiles import LINE_END, FilePath, naming, read_text
from lattice.graphs.symbols import SymbolTable

_FILE_NAME = re.compile(r"\.(txt|json|model|vocab|syms|gz)$", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)[ \t]+(-?[0-9]+(?:\.[0-9]*)?(?:e[-+]?[0-9]+)?)[ \t]*")


def opened(tokens: Any) -> Any:
    """Return what the file holds, if `tokens` is a path. Any other string lists characters."""
    if isinstance(tokens, str) and not (_FILE_NAME.search(tokens) or os.path.isfile(tokens)):
        if "/" in tokens and len(set(tokens)) < len(tokens):
            raise InputError(f"tokens is {tokens!r}, which is no file: pass the model's tokenizer")
        return tokens
    return _read_file(tokens) if isinstance(tokens, (str, os.PathLike)) else tokens


def _read_file(path: FilePath) -> Any:
    name = os.fspath(path).lower().removesuffix(".gz")
    if name.endswith(".model"):
        raise InputError(f"{path}: pass this SentencePiece model's .vocab file, or its pieces")
    text = read_text(path)
    with naming(path):
        if not name.endswith(".json"):
            return _from_lines(LINE_END.split(text))
        try:
            found = json.loads(text)
        except ValueError as error:
            raise InputError(f"this is not JSON: {error}") from None
        if not (isinstance(found, dict) and "added_tokens" in found and "model" in found):
            return listed(found)
    from tokenizers import Tokenizer

    return Tokenizer.from_str(text)


def listed(tokens: object) -> list[str]:
    """Return the token of each column."""
    if not isinstance(tokens, Iterable) or isinstance(tokens, (set, frozenset)):
        raise InputError(
            f"tokens must be a list, a dict, a file or a tokenizer, but is {type(tokens).__name__}"
        )
    if isinstance(tokens, SymbolTable) and (tokens.epsilon != "<eps>" or "#0" in tokens):
        # It comes from a file, whose token 0 `read_symbols` took as epsilon.
        return [tokens.epsilon, *_from_pairs(list(tokens.items()))]
    names = _from_pairs(list(tokens.items())) if isinstance(tokens, Mapping) else list(tokens)
    for at, name in enumerate(names):
        if not isinstance(name, str):
            raise InputError(f"tokens[{at}] is {name!r}, but must be a string")
    if not names:
        raise InputError("tokens is empty")
    are_lines = 2 * sum(
        bool(name.endswith(("\n", "\r")) or _NUMBERED.fullmatch(name)) for name in names
    )
    if are_lines > len(names) and not isinstance(tokens, str):
        return _from_lines([name.lstrip("\ufeff").rstrip("\r\n") for name in names])
    return names


def _from_pairs(pairs: list[tuple[Any, Any]]) -> list[str]:
    if pairs and all(isinstance(column, Mapping) for _, column in pairs):
        languages = ", ".join(repr(name) for name, _ in pairs[:12]) + ", ..." * (len(pairs) > 12)
        raise InputError(f"tokens has a table for each language ({languages}): pass one of them")
    for name, column in pairs:
        if not isinstance(column, Integral):
            raise InputError(f"tokens must map tokens to columns, but maps {name!r} to {column!r}")
    by_column = {column: name for name, column in pairs}
    if missing := set(range(len(pairs))) - by_column.keys():
        raise InputError(
            f"tokens must map tokens to columns, but none has column {min(missing)}. If the "
            "numbers are counts, or the model adds tokens of its own, list those of all its columns"
        )
    return [by_column[column] for column in range(len(pairs))]


def _from_lines(lines: list[str]) -> list[str]:
    """A line is a token, perhaps with its column or SentencePiece's score. It may be a space."""
    lines = [line if line == " " or line.strip(" \t") else "" for line in lines]
    while lines and not lines[-1]:
        del lines[-1]
    filled = {at: line for at, line in enumerate(lines, start=1) if line.strip(" \t")}
    rows = {at: row for at, line in filled.items() if (row := _NUMBERED.fullmatch(line))}
    if 2 * len(rows) > len(filled):
        for at in sorted(filled.keys() - rows.keys()):
            raise InputError(
                f"line {at} is {filled[at]!r}, but the others are a token and a number"
            )
        pairs = [(row[1].strip(" \t") or " ", float(row[2])) for row in rows.values()]
        if max(number for _, number in pairs) <= 0:
            return [name for name, _ in pairs]
        return _from_pairs([(name, int(n) if n.is_integer() else n) for name, n in pairs])
    names = [line.strip(" \t") or line for line in lines]
    for at, name in enumerate(names, start=1):
        if not name:
            raise InputError(f"line {at} is empty: delete it, or write its token, such as <blank>")
        if re.search(r"\S[ \t,;]+[0-9]+$|\S[ \t]+\S", name) and not re.fullmatch(r"[\W\d]+", name):
            raise InputError(f"line {at} is {name!r}, but must be a token, or one and its column")
    if not names:
        raise InputError("there are no tokens")
    return names

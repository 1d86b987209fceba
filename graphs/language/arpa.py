"""Back-off n-grams as graphs."""

from collections.abc import Iterable, Mapping

import numpy as np

from lattice.errors import InputError, warn
from lattice.graphs.core.arcs import EPSILON, Arcs, FloatArray, IntArray
from lattice.graphs.graph import Graph, builds_graph
from lattice.graphs.io.textfiles import FilePath, decoder_for, naming, read_bytes
from lattice.graphs.language.arpa_text import Entries, Ngram, parse, refuse_binary
from lattice.graphs.language.text import canonical, canonical_labels
from lattice.graphs.symbols import SymbolTable, as_table

_BEGIN, _END = "<s>", "</s>"
_MOST_EXACT_ARCS = 2_000_000


@builds_graph
def read_arpa(
    path: FilePath,
    words: Iterable[str] | Mapping[str, int] | None = None,
    *,
    exact: bool | None = None,
    encoding: str | None = None,
) -> Graph:
    r"""Read an ARPA language model as an acceptor of words. `<s>` and `</s>` are its start and end.

    Args:
        words: the words' labels, such as `lexicon.words`. N-grams with other words are left out,
            with a warning. By default the 1-grams are numbered in order: see `graph.symbols`.
        exact: if true, every history has an arc for every word, and a sentence has one path, with
            the model's score. If false, a history has its own n-grams and an epsilon to back off,
            which a path may take even where the n-gram is listed: a sum then counts too much, and
            a best path does wherever backing off scores higher. By default, true for up to two
            million arcs, and else false with a warning.
        encoding: as in `read_text`.

    >>> import pathlib, tempfile
    >>> lines = ["\\data\\", "ngram 1=2", "\\1-grams:", "-0.3 yes", "-0.3 </s>", "\\end\\"]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "yes.arpa")
    ...     _ = path.write_text("\n".join(lines))
    ...     list(read_arpa(path).symbols)
    ['yes']
    """
    table, decoder = as_table(words), decoder_for(path, encoding)
    with naming(path):
        refuse_binary(data := read_bytes(path))
        entries, order, repeats = parse(decoder.decode(data))
        del data
        if (_END,) not in entries:
            raise InputError(f"{_END} is not among the 1-grams, so no sentence could end")
        own = [ngram[0] for ngram in entries if len(ngram) == 1 and ngram[0] not in (_BEGIN, _END)]
        table = SymbolTable(own) if table is None else table
        labels = _labels(own, table)
        if own and not labels:
            raise InputError(f"words has none of the model's words, such as {own[0]!r}")
    if repeats:
        line, ngram = repeats[0]
        warn(
            f"{path}: line {line}: {' '.join(ngram)!r} is listed twice. As in KenLM, an n-gram's "
            f"first line holds; left out: {len(repeats)}"
        )
    if others := [word for word in own if word not in labels and word.lower() != "<unk>"]:
        warn(f"{path}: left out {len(others)} words that are not in words, such as {others[0]!r}")
    arcs, lengths = _with_back_off(_usable(entries, labels), order, labels)
    if exact is None:
        exact = len(lengths) * len(labels) <= _MOST_EXACT_ARCS or order == 1
        if not exact:
            warn(
                f"{path}: exact scores would take {len(lengths) * len(labels):,} arcs, so backing "
                "off is an epsilon, and scores can be too high. Pass exact=False or True to choose"
            )
    arcs = _spelled_out(arcs, lengths) if exact else arcs
    arcs.final[np.isnan(arcs.final)] = -np.inf
    return Graph(**arcs.select(arcs.weight > -np.inf)._asdict(), symbols=table)


def _labels(words: list[str], table: SymbolTable) -> dict[str, int]:
    """Return the labels of those `words` that `table` has, each label at most once."""
    labels = {word: table[word] for word in words if word in table}
    spare = canonical_labels({word: label for word, label in table.items() if word not in labels})
    for word in words:
        if word not in labels and canonical(word) in spare:
            labels[word] = spare.pop(canonical(word))
    return labels


def _usable(entries: Entries, labels: dict[str, int]) -> Entries:
    """Keep the n-grams that a sentence of these words can meet."""
    inner, first, last = set(labels), {*labels, _BEGIN}, {*labels, _END}
    return {
        ngram: entry
        for ngram, entry in entries.items()
        if (ngram[0] in first and ngram[-1] in last and inner.issuperset(ngram[1:-1]))
        or ngram in ((_BEGIN,), (_END,))
    }


def _with_back_off(entries: Entries, order: int, labels: dict[str, int]) -> tuple[Arcs, IntArray]:
    """Return the graph with back-off epsilons, and the length of each state's history.

    Only a history that some n-gram continues gets a state: after any other, every word backs off.
    A final weight is NaN where the end is not listed, as opposed to listed as impossible.
    """
    histories: dict[Ngram, None] = {(): None}
    for ngram in entries:
        history = ngram[:-1]
        while history not in histories:
            histories[history], history = None, history[:-1]
    state = {history: at for at, history in enumerate(sorted(histories, key=len))}

    def back_off(history: Ngram) -> float:
        return entries[history][1] if len(history) < order and history in entries else 0.0

    def arrive(history: Ngram, weight: float) -> tuple[int, float]:
        while history not in state:
            history, weight = history[1:], weight + back_off(history)
        return state[history], weight

    def score(ngram: Ngram) -> float:
        # Not recursive: a closure that names itself would keep `entries` alive in a cycle.
        passed = []
        while ngram not in entries:
            passed.append(back_off(ngram[:-1]))
            ngram = ngram[1:]
        weight = entries[ngram][0]
        for each in reversed(passed):
            weight += each
        return weight

    start: FloatArray = np.full(len(state), -np.inf)
    final = np.full(len(state), np.nan)
    first, weight = arrive((_BEGIN,), 0.0)
    start[first] = weight
    rows = [(at, EPSILON, *arrive(h[1:], back_off(h))) for h, at in state.items() if h]
    # Pruning can leave an n-gram whose history is not listed. That history needs an arc too.
    for ngram in [*entries, *(history for history in state if history and history not in entries)]:
        if ngram[-1] == _END:
            final[state[ngram[:-1]]] = score(ngram)
        elif ngram[-1] != _BEGIN:
            rows.append((state[ngram[:-1]], labels[ngram[-1]], *arrive(ngram, score(ngram))))
    *indices, weights = np.array(rows).reshape(-1, 4).T
    src, label, dst = (each.astype(np.int64) for each in indices)
    return Arcs(src, dst, label, weights, start, final), np.array([len(h) for h in state])


def _spelled_out(arcs: Arcs, lengths: IntArray) -> Arcs:
    """Replace each back-off epsilon by an arc for every word that its history does not list."""
    listed, back = arcs.select(arcs.label != EPSILON), arcs.select(arcs.label == EPSILON)
    labels, column = np.unique(listed.label, return_inverse=True)
    size, final = len(lengths), arcs.final.copy()
    weight, dst = np.zeros((size, len(labels))), np.zeros((size, len(labels)), np.int64)
    for length in range(lengths.max() + 1):
        step = back.select(lengths[back.src] == length)
        weight[step.src], dst[step.src] = step.weight[:, None] + weight[step.dst], dst[step.dst]
        step = step.select(np.isnan(final[step.src]))
        final[step.src] = step.weight + final[step.dst]
        own = lengths[listed.src] == length
        place = listed.src[own], column[own]
        weight[place], dst[place] = listed.weight[own], listed.dst[own]
    src = np.arange(size).repeat(len(labels))
    return Arcs(src, dst.ravel(), np.tile(labels, size), weight.ravel(), arcs.start, final)

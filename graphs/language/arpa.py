"""Back-off n-grams as graphs."""

from collections.abc import Iterable, Mapping

import numpy as np

from lattice._checks import flag
from lattice.errors import InputError, warn
from lattice.graphs.core.arcs import EPSILON, Arcs, IntArray
from lattice.graphs.graph import Graph, builds_graph
from lattice.graphs.io.textfiles import FilePath
from lattice.graphs.language.arpa_text import BEGIN, END, Arpa, parse
from lattice.graphs.language.back_off import BackOff, build
from lattice.graphs.language.text import canonical, canonical_labels, in_another_case
from lattice.graphs.symbols import SymbolTable, as_table
from lattice.limits import require_within

_MOST_EXACT_ARCS = 10_000_000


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
            a best path does wherever backing off scores higher. By default it is true, but a model
            that needs over ten million arcs is refused.
        encoding: as in `read_text`.

    >>> import pathlib, tempfile
    >>> lines = ["\\data\\", "ngram 1=2", "\\1-grams:", "-0.3 yes", "-0.3 </s>", "\\end\\"]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "yes.arpa")
    ...     _ = path.write_text("\n".join(lines))
    ...     list(read_arpa(path).symbols)
    ['yes']
    """
    table, arpa = as_table(words), parse(path, encoding)
    own = [word for word in arpa.words if word not in (BEGIN, END)]
    table = SymbolTable(own) if table is None else table
    labels = _labels(own, table)
    if own and not labels:
        raise InputError(f"{path}: words has none of the model's words, such as {own[0]!r}")
    if others := [word for word in own if word not in labels and word.lower() != "<unk>"]:
        recased = in_another_case(others, table)
        if len(recased) > len(labels):
            raise InputError(f"{path}: it and words differ in letter case, as in {min(recased)!r}")
        warn(f"{path}: left out {len(others)} words that are not in words, such as {others[0]!r}")
    label = np.array([labels.get(word, EPSILON) for word in arpa.words])
    arcs = _with_epsilons(build(_usable(arpa, label)), label, arpa.words.index(END))
    spelled_out = len(arcs.start) * len(labels)
    if exact is None and spelled_out > _MOST_EXACT_ARCS and len(arpa.orders) > 1:
        raise InputError(
            f"{path}: exact scores would take {spelled_out:,} arcs. To decode or to score, use "
            "lattice.decode.LanguageModel, which is exact at any size. For a graph, pass "
            "exact=True, or exact=False for a small one whose scores can be too high"
        )
    if exact is None or flag(exact, "exact"):
        require_within("arcs", spelled_out, f"{path}: exact scores would take {{}} arcs")
        arcs = _spelled_out(arcs)
    arcs.final[np.isnan(arcs.final)] = -np.inf
    return Graph(**arcs.select(arcs.weight > -np.inf)._asdict(), symbols=table)


def _labels(words: list[str], table: SymbolTable) -> dict[str, int]:
    """Return the labels of those `words` that `table` has, each label at most once."""
    labels = {word: table[word] for word in words if word in table}
    names: dict[int, str] = {}
    for word, label in labels.items():
        if names.setdefault(label, word) != word:
            raise InputError(f"words has one label for the model's {names[label]!r} and {word!r}")
    spare = canonical_labels({word: label for word, label in table.items() if label not in names})
    for word in words:
        if word not in labels and canonical(word) in spare:
            labels[word] = spare.pop(canonical(word))
    return labels


def _usable(arpa: Arpa, label: IntArray) -> Arpa:
    """Keep the n-grams that a sentence of the words that have a `label` can meet."""
    is_inner, word = label != EPSILON, np.arange(len(label))
    may_begin = is_inner | (word == arpa.words.index(BEGIN))
    may_end = is_inner | (word == arpa.words.index(END))
    unigrams, *longer = arpa.orders
    orders = [unigrams.select((may_begin | may_end)[unigrams.words[:, 0]])]
    for listed in longer:
        ends_fit = may_begin[listed.words[:, 0]] & may_end[listed.words[:, -1]]
        orders.append(listed.select(ends_fit & is_inner[listed.words[:, 1:-1]].all(1)))
    return arpa._replace(orders=orders)


def _with_epsilons(model: BackOff, label: IntArray, end: int) -> Arcs:
    """Return the graph in which backing off is an epsilon. `end` is the model's word `</s>`.

    A final weight is NaN where the end is not listed, as opposed to listed as impossible.
    """
    states = np.arange(len(model.shorter))
    src, is_end = states.repeat(np.diff(model.first)), model.word == end
    start, final = np.full(len(states), -np.inf), np.full(len(states), np.nan)
    start[model.start], final[src[is_end]] = model.start_weight, model.weight[is_end]
    is_word = label[model.word] != EPSILON
    return Arcs(
        src=np.concatenate([states[1:], src[is_word]]),
        dst=np.concatenate([model.shorter[1:], model.dst[is_word]], dtype=np.int64),
        label=np.concatenate([np.full(len(states) - 1, EPSILON), label[model.word[is_word]]]),
        weight=np.concatenate([model.back_off[1:], model.weight[is_word]]),
        start=start,
        final=final,
    )


def _spelled_out(arcs: Arcs) -> Arcs:
    """Replace each back-off epsilon by an arc for every word that its history does not list."""
    listed, back = arcs.select(arcs.label != EPSILON), arcs.select(arcs.label == EPSILON)
    labels, column = np.unique(listed.label, return_inverse=True)
    size, final = len(arcs.start), arcs.final.copy()
    weight, dst = np.zeros((size, len(labels))), np.zeros((size, len(labels)), np.int64)
    is_due = np.arange(size) == 0  # A state's turn comes after that of the state it backs off to.
    while is_due.any():
        step = back.select(is_due[back.src])
        weight[step.src], dst[step.src] = step.weight[:, None] + weight[step.dst], dst[step.dst]
        step = step.select(np.isnan(final[step.src]))
        final[step.src] = step.weight + final[step.dst]
        own = is_due[listed.src]
        place = listed.src[own], column[own]
        weight[place], dst[place] = listed.weight[own], listed.dst[own]
        is_due = np.bincount(back.src[is_due[back.dst]], minlength=size) > 0
    src = np.arange(size).repeat(len(labels))
    return Arcs(src, dst.ravel(), np.tile(labels, size), weight.ravel(), arcs.start, final)

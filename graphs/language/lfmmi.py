"""The graphs of LF-MMI training and decoding."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from lattice._checks import flag, instance, require_known_format, whole
from lattice.errors import InputError, warn
from lattice.graphs import topologies
from lattice.graphs.algebra.composition import compose
from lattice.graphs.algebra.draft import draft_of, finish
from lattice.graphs.algebra.tables import merged, output_table
from lattice.graphs.batch import GraphBatch
from lattice.graphs.core.arcs import IntArray
from lattice.graphs.core.building import untraced
from lattice.graphs.graph import FORMAT_VERSION, Graph, builds_graph
from lattice.graphs.language.contexts import shortened_ngram
from lattice.graphs.language.intersection import intersect
from lattice.graphs.language.lexicon import Lexicon, Words
from lattice.graphs.language.ngram import Counts, count_ngrams, estimate_ngram
from lattice.graphs.language.spelling import spell_all
from lattice.graphs.language.text import in_another_case
from lattice.graphs.structure.union import batch_of_union
from lattice.graphs.topology import Topology


class LFMMIGraphs:
    """A denominator, numerators and decoding graphs, whose labels are the same pdfs.

    Args:
        lexicon: spells the words.
        transcripts: those of the training set, each a string or a list of words. Their phones,
            with every choice of pronunciation and silence, give an n-gram.
        order: of that n-gram.
        topology: how a phone spends its frames; by default `topologies.chain()`. Phone i is its
            unit i, except that phones skip a unit that would score the blank's column. Phones
            that the lexicon was given as a table keep their labels.
        smooth: whether every sentence has a path. Otherwise one has none if its phones hold an
            n-gram that was never seen.
        max_states: the most states that `denominator` may have. The histories that matter least
            are shortened until it fits.

    >>> graphs = LFMMIGraphs(Lexicon({"no": "N OW", "on": "AA N"}), ["no no", "on"], order=2)
    >>> graphs.num_pdfs, graphs.denominator.num_states, graphs.numerator("no").num_states
    (6, 7, 5)
    >>> smooth = LFMMIGraphs(graphs.lexicon, ["no no", "on"], smooth=True, max_states=10)
    >>> smooth.denominator.num_states, len(smooth.numerators(["on no", "no on"]))
    (9, 2)
    """

    @untraced
    def __init__(
        self,
        lexicon: Lexicon,
        transcripts: Iterable[Words],
        *,
        order: int = 3,
        topology: Topology | None = None,
        smooth: bool = False,
        max_states: int | None = None,
    ) -> None:
        instance(lexicon, Lexicon, "lexicon")
        instance(topology, Topology | None, "topology", "Topology")
        topology = topologies.chain() if topology is None else topology
        smooth = flag(smooth, "smooth")
        max_states = None if max_states is None else whole(max_states, "max_states", least=1)
        units = _units(lexicon, topology)
        spelled = _spelled(lexicon, transcripts)
        if smooth or max_states is not None:
            labels = np.unique([*lexicon._labels.values()]) if smooth else None
            ngram = _fitted(count_ngrams(spelled, order), labels, topology, max_states)
        else:
            ngram = estimate_ngram(spelled, order)
        self._set(lexicon, topology, units, ngram)

    def _set(
        self, lexicon: Lexicon, topology: Topology, units: IntArray | None, ngram: Graph
    ) -> None:
        self.lexicon, self.topology, self._units = lexicon, topology, units
        self._ngram = ngram.replace(symbols=lexicon.phones)
        self._expanded: tuple[Topology, Graph] | None = None

    @property
    def num_pdfs(self) -> int:
        """How many columns the scores need."""
        last = max(self.lexicon.phones.values()) if self._units is None else int(self._units[-1])
        return self.topology.num_columns(last + 1)

    @property
    @untraced
    def denominator(self) -> Graph:
        """The n-gram, expanded by `topology`. If that is learned, assign a new one at each step."""
        topology = self.topology
        if self._expanded is None or self._expanded[0] is not topology or topology._weight_parts():
            self._expanded = topology, self._expand(self._ngram)
        return self._expanded[1]

    @builds_graph
    def numerator(self, words: Words) -> Graph:
        """Return the denominator's paths that spell `words`, weighted also by the lexicon.

        Its output labels are `lexicon.phones`.
        """
        graph, _ = self._numerators([self.lexicon._encode(words)], "")
        return graph

    @untraced
    def numerators(self, transcripts: Iterable[Words]) -> GraphBatch:
        """Return each transcript's `numerator`, as a batch that is ready for the loss.

        They are built together, which is many times faster than one by one.

        >>> graphs = LFMMIGraphs(Lexicon({"no": "N OW", "on": "AA N"}), ["no no", "on"])
        >>> graphs.numerators(["on", "no no"])[1]
        Graph(9 states, 15 arcs, with output labels)
        """
        encoded = list(_encoded(self.lexicon, transcripts))
        if not encoded:
            return GraphBatch([])
        return batch_of_union(*self._numerators(encoded, "transcripts[{}]: "))

    def _numerators(self, transcripts: Sequence[list[int]], where: str) -> tuple[Graph, IntArray]:
        """Return their `union`, and each one's first state. `where` names one in an error."""
        spelled = spell_all(self.lexicon._spellings, transcripts)
        phones, origin = intersect(spelled.arcs, self._ngram)
        first = origin.searchsorted(spelled.first)
        if (is_empty := first == np.append(first[1:], len(origin))).any():
            at = int(is_empty.argmax())
            words = " ".join(self.lexicon.words.decode(transcripts[at]))
            raise InputError(
                f"{where.format(at)}the denominator has no path for {words!r}: each spelling has "
                "phones in a row that no training transcript has. Pass smooth=True, add it to "
                "transcripts, or lower order"
            )
        graph = self._expand(phones)
        # A part's first state is a start that no arc enters, so it stays one state, and the first.
        return graph, _starts(graph)[_starts(phones).searchsorted(first)]

    @builds_graph
    def decoding_graph(self, grammar: Graph | None = None) -> Graph:
        """Return the graph for `best_path`, which reads pdfs and writes `lexicon.words`.

        `grammar` is a graph of those words; by default a loop in which all are equally likely.
        A `Decoder` that has a language model uses that in the default loop's place. A graph that is
        made from this one, or read from a file, keeps the loop's weights as any grammar's: give a
        loop of weight 0 for that. The phone n-gram has no part in it.
        """
        words = self.lexicon.words
        if grammar is None:
            arcs = [(0, 0, word, -math.log(len(words))) for word in range(len(words))]
            graph = self.decoding_graph(Graph.from_arcs(arcs, final=0))
            graph._word_weight = -math.log(len(words))
            return graph
        instance(grammar, Graph, "grammar")
        if grammar.symbols is not None:
            merged(words, grammar.symbols, ("lexicon.words", "grammar.symbols"))
        if (label := int(grammar._arcs.label.max(initial=0))) >= len(words):
            raise InputError(
                f"grammar has label {label}, but the lexicon has {len(words)} words "
                f"(0 to {len(words) - 1})"
            )
        return self._expand(compose(self.lexicon.graph(), grammar))

    def _expand(self, phones: Graph) -> Graph:
        if self._units is not None:
            draft = draft_of(phones)
            units = np.append(self._units, -1)[draft.label]  # Epsilon picks the last: itself.
            phones = finish(draft._replace(label=units), False, None, output_table(phones))
        return self.topology.expand(phones)

    def __repr__(self) -> str:
        return f"LFMMIGraphs({self.lexicon!r}, {self.num_pdfs} pdfs)"

    def __getstate__(self) -> dict[str, Any]:
        parts = {"lexicon": self.lexicon, "topology": self.topology, "ngram": self._ngram}
        return {"version": FORMAT_VERSION, **parts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(state, "LFMMIGraphs", FORMAT_VERSION)
        lexicon, topology = state["lexicon"], state["topology"]
        self._set(lexicon, topology, _units(lexicon, topology), state["ngram"])


def _starts(graph: Graph) -> IntArray:
    return np.flatnonzero(graph._plain.arcs.start > -np.inf)


def _units(lexicon: Lexicon, topology: Topology) -> IntArray | None:
    """Return each phone's unit, or None if that is its own label."""
    reserved, count = topology._unit.reserved(), len(lexicon.phones)
    if lexicon._table is None:
        units = np.setdiff1d(np.arange(count + len(reserved)), reserved)[:count]
        return units if units[-1] >= count else None
    for phone, label in lexicon._labels.items():
        if label in reserved:
            raise InputError(
                f"{lexicon._describe(phone)}, has label {label} in the lexicon's phones, but that "
                f"unit would score column {topology.blank}, the topology's blank"
            )
    return None


def _fitted(counts: Counts, labels: IntArray | None, topology: Topology, most: int | None) -> Graph:
    """Return a `shortened_ngram` that has at most `most` states once `topology` expands it."""
    if most is None:
        return shortened_ngram(counts, labels=labels, most_states=None)
    # The start stays one state. Each other becomes those of its last phone, and a blank's.
    size = len(topology._unit.scale)
    each = size + (topology.blank is not None)
    ngram = shortened_ngram(counts, labels=labels, most_states=1 + (most - 1) // each)
    if ngram.num_states == 1 and (least := 1 + size * ngram.num_arcs) > most:
        raise InputError(
            f"max_states is {most}, but {ngram.num_arcs} phones need {least} with this topology"
        )
    return ngram


def _encoded(
    lexicon: Lexicon, transcripts: Iterable[Words], lacking: list[str] | None = None
) -> Iterator[list[int]]:
    if isinstance(transcripts, str) or not isinstance(transcripts, Iterable):
        raise InputError(f"transcripts must be a list, but is {type(transcripts).__name__}")
    for at, words in enumerate(transcripts):
        try:
            yield lexicon._encode(words, lacking)
        except InputError as error:
            raise InputError(f"transcripts[{at}]: {error}") from None


def _spelled(lexicon: Lexicon, transcripts: Iterable[Words]) -> Iterator[Graph]:
    """Yield each training transcript's phones. Say so if the lexicon lacks most words."""
    lacking: list[str] = []
    total = 0
    for labels in _encoded(lexicon, transcripts, lacking):
        total += len(labels)
        yield Graph(**spell_all(lexicon._spellings, [labels]).arcs._asdict())
    if 2 * len(lacking) > total:
        message = (
            f"{lexicon._unknown!r} stands for {len(lacking):,} of the transcripts' {total:,} "
            f"words: {lexicon._absence(lacking[0])}"
        )
        if 2 * len(in_another_case(lacking, lexicon.words)) > len(lacking):
            raise InputError(message)
        warn(message)

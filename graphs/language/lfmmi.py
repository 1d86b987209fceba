"""The graphs of LF-MMI training and decoding."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from lattice.errors import InputError
from lattice.graphs import topologies
from lattice.graphs.algebra.composition import compose
from lattice.graphs.algebra.draft import draft_of, finish
from lattice.graphs.algebra.tables import merged, output_table
from lattice.graphs.core.building import untraced
from lattice.graphs.graph import FORMAT_VERSION, Graph, builds_graph, check_version, require_graph
from lattice.graphs.language.lexicon import Lexicon, Words
from lattice.graphs.language.ngram import estimate_ngram
from lattice.graphs.topology import Topology


class LFMMIGraphs:
    """A denominator, numerators and decoding graphs, whose labels are the same pdfs.

    Args:
        lexicon: spells the words.
        transcripts: those of the training set, each a string or a list of words. Their phones,
            with every choice of pronunciation and silence, give an unsmoothed n-gram.
        order: of that n-gram.
        topology: how a phone spends its frames; by default `topologies.chain()`. Phone i is its
            unit i, except that phones skip a unit that would score the blank's column.

    >>> graphs = LFMMIGraphs(Lexicon({"no": "N OW", "on": "AA N"}), ["no no", "on"], order=2)
    >>> graphs.num_pdfs, graphs.denominator.num_states, graphs.numerator("no").num_states
    (6, 7, 5)
    """

    @untraced
    def __init__(
        self,
        lexicon: Lexicon,
        transcripts: Iterable[Words],
        *,
        order: int = 3,
        topology: Topology | None = None,
    ) -> None:
        if not isinstance(lexicon, Lexicon):
            raise InputError(f"lexicon must be a Lexicon, but is {type(lexicon).__name__}")
        if not (topology is None or isinstance(topology, Topology)):
            raise InputError(f"topology must be a Topology, but is {type(topology).__name__}")
        if isinstance(transcripts, str) or not isinstance(transcripts, Iterable):
            raise InputError(f"transcripts must be a list, but is {type(transcripts).__name__}")
        ngram = estimate_ngram(_spelled(lexicon, transcripts), order)
        self._set(lexicon, topologies.chain() if topology is None else topology, ngram)

    def _set(self, lexicon: Lexicon, topology: Topology, ngram: Graph) -> None:
        self.lexicon, self.topology = lexicon, topology
        self._ngram = ngram.replace(symbols=lexicon.phones)
        reserved, count = list(topology._unit.reserved()), len(lexicon.phones)
        self._units = np.setdiff1d(np.arange(count + len(reserved)), reserved)[:count]
        self._denominator: Graph | None = None

    @property
    def num_pdfs(self) -> int:
        """How many columns the scores need."""
        return self.topology.num_columns(int(self._units[-1]) + 1)

    @property
    @untraced
    def denominator(self) -> Graph:
        """The n-gram, expanded by the topology: afresh each time, if that holds tensors."""
        if self._denominator is not None:
            return self._denominator
        graph = self._expand(self._ngram)
        if not self.topology._learned_tensors():
            self._denominator = graph
        return graph

    @builds_graph
    def numerator(self, words: Words) -> Graph:
        """Return the denominator's paths that spell `words`, weighted also by the lexicon.

        Its output labels are `lexicon.phones`.
        """
        phones = compose(self.lexicon.spell(words), self._ngram)
        if phones.num_states == 0:
            raise InputError(
                f"the denominator has no path for {words!r}: each spelling has phones in a row "
                "that no training transcript has. Add it to transcripts, or lower order"
            )
        return self._expand(phones)

    @builds_graph
    def decoding_graph(self, grammar: Graph | None = None) -> Graph:
        """Return the graph for `best_path`, which reads pdfs and writes `lexicon.words`.

        `grammar` is a graph of those words; by default a loop in which all are equally likely.
        The phone n-gram has no part in it.
        """
        words = self.lexicon.words
        if grammar is None:
            arcs = [(0, 0, word, -math.log(len(words))) for word in range(len(words))]
            grammar = Graph.from_arcs(arcs, final=0)
        require_graph(grammar, "grammar")
        if grammar.symbols is not None:
            merged(words, grammar.symbols, ("lexicon.words", "grammar.symbols"))
        if (label := int(grammar._arcs.label.max(initial=0))) >= len(words):
            raise InputError(
                f"grammar has label {label}, but the lexicon has {len(words)} words "
                f"(0 to {len(words) - 1})"
            )
        return self._expand(compose(self.lexicon.graph(), grammar))

    def _expand(self, phones: Graph) -> Graph:
        if self._units[-1] >= len(self._units):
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
        check_version(state["version"])
        self._set(state["lexicon"], state["topology"], state["ngram"])


torch.serialization.add_safe_globals([LFMMIGraphs])


def _spelled(lexicon: Lexicon, transcripts: Iterable[Words]) -> Iterator[Graph]:
    for at, words in enumerate(transcripts):
        try:
            yield lexicon.spell(words)
        except InputError as error:
            raise InputError(f"transcripts[{at}]: {error}") from None

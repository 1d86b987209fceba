"""LF-MMI and CTC: the graphs and the loss of each."""

import math
from collections.abc import Sequence

import torch

import lattice
from lattice import Graph
from lattice.graphs import Lexicon, LFMMIGraphs, topologies
from lattice.losses import lfmmi_loss

Words = tuple[str, ...]
WORD_PENALTY = 2.0  # in decoding, against inserted words


class LFMMI:
    """Two columns for each phone, against a denominator made of a phone trigram."""

    def __init__(self, lexicon: Lexicon, transcripts: Sequence[Words]) -> None:
        self.graphs = LFMMIGraphs(lexicon, transcripts, order=3)
        self.numerators = {words: self.graphs.numerator(words) for words in transcripts}
        self.column_phones = [phone for phone in lexicon.phones for _ in range(2)]

    def __call__(
        self, scores: torch.Tensor, lengths: torch.Tensor, transcripts: Sequence[Words]
    ) -> torch.Tensor:
        """Return [B] losses: `inf`, with gradient 0, where a transcript does not fit."""
        numerators, denominator = [self.numerators[w] for w in transcripts], self.graphs.denominator
        return lfmmi_loss(
            scores, lengths, numerators, denominator, reduction="none", failure_loss=None
        )


class CTC:
    """A column for each phone, and a blank. Graphs let a word have several pronunciations."""

    def __init__(self, lexicon: Lexicon, transcripts: Sequence[Words]) -> None:
        topology = topologies.ctc(blank=len(lexicon.phones))
        self.graphs = LFMMIGraphs(lexicon, transcripts, order=1, topology=topology)  # To decode.
        self.numerators = {words: topology.expand(lexicon.spell(words)) for words in transcripts}
        self.column_phones = [*lexicon.phones, "(blank)"]

    def __call__(
        self, scores: torch.Tensor, lengths: torch.Tensor, transcripts: Sequence[Words]
    ) -> torch.Tensor:
        """Return [B] losses: `inf`, with gradient 0, where a transcript does not fit."""
        numerators = [self.numerators[words] for words in transcripts]
        return -lattice.total_score(scores.log_softmax(2), numerators, lengths)


Objective = LFMMI | CTC


def fits(objective: Objective, words: Words, steps: int) -> bool:
    """Return whether `words` can be said in that many steps."""
    graphs, scores = objective.graphs, torch.zeros(1, steps, len(objective.column_phones))
    graph = objective.numerators.get(words) or graphs.topology.expand(graphs.lexicon.spell(words))
    return bool(lattice.total_score(scores, [graph]).isfinite())


def word_loop(lexicon: Lexicon, transcripts: Sequence[Words]) -> Graph:
    """Return the grammar in which any word of the transcripts may follow any other."""
    words = lexicon.words.encode(sorted({word for words in transcripts for word in words}))
    weight = -math.log(len(words)) - WORD_PENALTY
    return Graph.from_arcs([(0, 0, word, weight) for word in words], final=0)

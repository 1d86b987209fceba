"""The recogniser: the graphs and the loss, the network, and decoding."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from audio import MELS, Samples, log_mel
from torch import nn

import lattice
from lattice import Graph
from lattice.decode import Decoder
from lattice.graphs import Lexicon, LFMMIGraphs, topologies
from lattice.losses import lfmmi_loss

Words = tuple[str, ...]
WORD_PENALTY = 2.0  # in decoding, against inserted words
BEAM = 30.0  # in decoding; wide, as a small vocabulary is cheap to search
STRIDE = 3  # frames for each step of the network's output
DILATIONS = 1, 2, 3, 2
GRAPH_FIELDS = "src", "dst", "label", "weight", "start", "final", "output_labels"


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


def steps(frames: int) -> int:
    return -(-frames // STRIDE)


class TDNN(nn.Module):
    """Maps B utterances' features, each [frames, MELS], to scores [B, T, columns] and B lengths.

    An utterance's scores do not depend on its batch, so processes can share a batch in any way.
    """

    def __init__(self, columns: int, width: int) -> None:
        super().__init__()
        self.first = nn.Linear(5 * MELS, width)
        self.layers = nn.ModuleList(Layer(width, dilation) for dilation in DILATIONS)
        self.norm, self.last = nn.LayerNorm(width), nn.Linear(width, columns)

    def forward(self, features: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        device = self.first.weight.device
        lengths = torch.tensor([steps(len(frames)) for frames in features], device=device)
        padded = nn.utils.rnn.pad_sequence(list(features), batch_first=True).to(device)
        windows = nn.functional.pad(padded, (0, 0, 2, 2)).unfold(1, 5, STRIDE)
        hidden = self.first(windows.flatten(2)).relu()
        is_real = torch.arange(hidden.shape[1], device=device) < lengths[:, None]
        for layer in self.layers:
            hidden = hidden + layer(hidden, is_real)
        return self.last(self.norm(hidden)), lengths


class Layer(nn.Module):
    """A convolution over three steps. As one matrix product it is faster on a CPU than Conv1d."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(3 * width, width)
        self.dilation = dilation

    def forward(self, hidden: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor:
        now, reach = self.norm(hidden) * is_real[:, :, None], self.dilation
        padded = nn.functional.pad(now, (0, 0, reach, reach))
        context = torch.cat([padded[:, : -2 * reach], now, padded[:, 2 * reach :]], 2)
        return torch.relu(self.linear(context))


class Recogniser(NamedTuple):
    """`graph` reads the network's columns, and writes indices of `words`."""

    network: TDNN
    graph: Graph
    words: list[str]

    @torch.no_grad()
    def transcribe(self, recordings: Sequence[Samples], batch_size: int = 16) -> list[list[str]]:
        decoder, hypotheses = Decoder(self.graph, beam=BEAM), []
        for at in range(0, len(recordings), batch_size):
            features = [log_mel(samples) for samples in recordings[at : at + batch_size]]
            scores, lengths = self.network(features)
            # CTC's log-softmax would shift all paths alike, so the best one needs none.
            paths = [found[0].output_labels if found else [] for found in decoder(scores, lengths)]
            hypotheses += [[self.words[word] for word in path] for path in paths]
        return hypotheses

    def state_dict(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "graph": {name: getattr(self.graph, name) for name in GRAPH_FIELDS},
            "words": self.words,
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any], device: torch.device) -> "Recogniser":
        network = TDNN(*state["network"]["last.weight"].shape)
        network.load_state_dict(state["network"])
        return cls(network.to(device).eval(), Graph(**state["graph"]), state["words"])

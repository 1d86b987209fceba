"""From samples to words: a network, and Viterbi decoding through a word graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from audio import Samples, log_mel
from network import TDNN

import lattice

FIELDS = "src", "dst", "label", "weight", "start", "final", "output_labels"


class Recogniser(NamedTuple):
    """`graph` reads the network's columns, and writes indices of `words`."""

    network: TDNN
    graph: lattice.Graph
    words: list[str]

    @torch.no_grad()
    def transcribe(self, recordings: Sequence[Samples], batch_size: int = 16) -> list[list[str]]:
        hypotheses = []
        for at in range(0, len(recordings), batch_size):
            features = [log_mel(samples) for samples in recordings[at : at + batch_size]]
            scores, lengths = self.network(features)
            # CTC's log-softmax would shift all paths alike, so the best one needs none.
            best = lattice.best_path(scores, self.graph, lengths)
            hypotheses += [[self.words[word] for word in path] for path in best.output_labels]
        return hypotheses

    def state_dict(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "graph": {name: getattr(self.graph, name) for name in FIELDS},
            "words": self.words,
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any], device: torch.device) -> "Recogniser":
        network = TDNN(*state["network"]["last.weight"].shape)
        network.load_state_dict(state["network"])
        return cls(network.to(device).eval(), lattice.Graph(**state["graph"]), state["words"])

"""The graph layer's functions, small and large, each beside sorting as many arcs as it handles.

Run it as `python -m benchmarks.building [WORD ...]`. It prints the worst ratios first.
"""

import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import workloads
from benchmarks.wide import Pair, worst_first
from lattice import Graph, GraphBatch, graphs
from lattice.graphs import topologies


def building(is_large: bool) -> Iterator[Pair]:
    count, rng = 20_000 if is_large else 300, np.random.default_rng(0)
    graph = workloads.generated(count, 10 * count, 40, False)
    arcs = [
        *zip(
            *(each.tolist() for each in (graph.src, graph.dst, graph.label, graph.weight)),
            strict=True,
        )
    ]
    spellings = {f"w{at}": [f"p{each}" for each in rng.integers(40, size=6)] for at in range(count)}
    lexicon = graphs.Lexicon({word: " ".join(phones) for word, phones in spellings.items()})
    lines = [[f"w{at}" for at in rng.integers(count, size=10)] for _ in range(count // 10)]
    model, units = graphs.LFMMIGraphs(lexicon, lines), torch.randint(1, 40, (count // 20, 50))
    loop = Graph.from_arcs([(0, 0, label) for label in range(40)], final=0)
    matrix, small = (
        torch.rand(count // 20, count // 20),
        workloads.generated(count // 20, count, 40, False),
    )
    with tempfile.TemporaryDirectory() as folder:
        binary, text, symbols, words, arpa = (Path(folder, name) for name in "abcde")
        words.write_text(
            "".join(f"{word} {' '.join(phones)}\n" for word, phones in spellings.items())
        )
        unigrams = "".join(f"-4 {word} -0.5\n" for word in ["<s>", "</s>", *spellings])
        bigrams = {f"-1 {one} {other}\n" for line in lines for one, other in pairwise(line)}
        arpa.write_text(
            f"\\data\\\nngram 1={count + 2}\nngram 2={len(bigrams)}\n\n"
            f"\\1-grams:\n{unigrams}\n\\2-grams:\n{''.join(bigrams)}\n\\end\\\n"
        )
        works: dict[str, Callable[[], Any]] = {
            "`Graph.from_arcs`": partial(Graph.from_arcs, arcs, final=0),
            "`Graph.replace`": partial(graph.replace, weight=graph.weight),
            "`GraphBatch`": partial(GraphBatch, [graph] * 8),
            "Pickling a `Graph`": lambda: pickle.loads(pickle.dumps(graph)),
            "`closure`": partial(graphs.closure, graph),
            "`compose`": partial(graphs.compose, graph, loop),
            "`concatenate`": partial(graphs.concatenate, graph, graph),
            "`union`": partial(graphs.union, graph, graph),
            "`connect`": partial(graphs.connect, graph),
            "`remove_epsilon`": lambda: graphs.remove_epsilon(graphs.concatenate(loop, small)),
            "`for_chunks`": partial(graphs.for_chunks, graph),
            "`leak_distribution`": lambda: graphs.leak_distribution(graph.replace()),
            "`from_matrix`": partial(graphs.from_matrix, matrix),
            "`to_matrix`": partial(graphs.to_matrix, small),
            "`markov_chain`": partial(graphs.markov_chain, matrix),
            "`transducer_grid`": partial(graphs.transducer_grid, units[:, 0], 50),
            "`Topology.expand`, a graph": partial(topologies.hmm().expand, graph),
            "`Topology.expand`, transcripts": partial(topologies.ctc().expand, units),
            "`estimate_ngram`": partial(graphs.estimate_ngram, units.tolist(), 3),
            "`Lexicon.graph`": lambda: graphs.read_lexicon(words).graph(),
            "`Lexicon.spell`": partial(lexicon.spell, [word for line in lines for word in line]),
            "`LFMMIGraphs`": lambda: graphs.LFMMIGraphs(lexicon, lines).denominator,
            "`LFMMIGraphs.numerators`": partial(model.numerators, lines),
            "`LFMMIGraphs.decoding_graph`": model.decoding_graph,
            "`write_fst`": partial(graphs.write_fst, graph, binary, text=False),
            "`write_fst`, text": partial(graphs.write_fst, graph, text, text=True),
            "`write_symbols`": partial(graphs.write_symbols, lexicon.words, symbols),
            "`read_fst`": partial(graphs.read_fst, binary),
            "`read_fst`, text": partial(graphs.read_fst, text),
            "`read_symbols`": partial(graphs.read_symbols, symbols),
            "`read_lexicon`": partial(graphs.read_lexicon, words),
            "`read_text`": partial(graphs.read_text, words),
            "`read_arpa`": partial(graphs.read_arpa, arpa),
        }
        for name, work in works.items():
            made = work()
            size = max(graph.num_arcs, made.num_arcs if isinstance(made, Graph) else 0)
            yield (
                name,
                work,
                f"sorting {size:,} arcs",
                partial(np.lexsort, rng.integers(count, size=(2, size))),
            )


if __name__ == "__main__":
    worst_first([building], sys.argv[1:])

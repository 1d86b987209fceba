"""Compile the CPU kernels ahead of time, so that no later call pauses for that.

Numba keeps them beside the package, or in NUMBA_CACHE_DIR, for this kind of processor. In a Docker
build that will run on other machines, set NUMBA_CPU_NAME and NUMBA_CPU_FEATURES for both.
"""

import argparse
import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch

from lattice.align import dtw, forced_align
from lattice.decode import LanguageModel, TransducerDecoder, ctc_decoder
from lattice.distributions import MarkovChain, SemiMarkovChain
from lattice.graphs import markov_chain, topologies, transducer_grid
from lattice.graphs.graph import Graph
from lattice.losses import ctc_loss, rnnt_loss, soft_dtw, tdt_loss
from lattice.queries import best_path, entropy, sample_paths, top_paths, total_score
from lattice.semirings import Leaky

Query = Callable[..., torch.Tensor]

_STEPS, _CLASSES = 4, 40
_TARGETS = [[1]], [_STEPS], [1]

_SHIFTS = 0.0, -torch.inf
"""Scores without a path fail a first try, and so need the exact kernels."""


def _ctc(scores: Callable[..., torch.Tensor]) -> None:
    for fused, shift in product((False, True), _SHIFTS):
        ctc_loss(scores(_STEPS, 1, _CLASSES) + shift, *_TARGETS, fused_log_softmax=fused).backward()


def _transducers(scores: Callable[..., torch.Tensor]) -> None:
    for shift in _SHIFTS:
        rnnt_loss(scores(1, _STEPS, 2, _CLASSES) + shift, *_TARGETS).backward()
    # A pick is compiled for its number of columns. These are the usual durations.
    logits = scores(1, _STEPS, 2, _CLASSES + 5)
    tdt_loss(logits, *_TARGETS, durations=[0, 1, 2, 3, 4]).backward()


def _alignment(scores: Callable[..., torch.Tensor]) -> None:
    forced_align(scores(1, _STEPS, _CLASSES).detach(), [[1]])
    best_path(scores(1, _STEPS, 4), transducer_grid(torch.tensor([1]), 1))


def _graphs(scores: Callable[..., torch.Tensor]) -> None:
    for query in total_score, partial(total_score, semiring=Leaky(1e-5)):
        _on_every_layout(query, scores)


def _paths(scores: Callable[..., torch.Tensor]) -> None:
    _on_every_layout(lambda *arguments: best_path(*arguments).score, scores)
    arguments = scores(1, _STEPS, _CLASSES), next(_kinds_of_graph())
    top_paths(*arguments, k=2)
    sample_paths(*arguments)


def _expectations(scores: Callable[..., torch.Tensor]) -> None:
    _on_every_layout(entropy, scores)


def _decoding(scores: Callable[..., torch.Tensor]) -> None:
    decoder, log_probs = ctc_decoder("-|ab"), scores(1, _STEPS, 4)
    decoder(log_probs, nbest=2, hotwords=["ab"])
    LanguageModel.estimate(["a"]).score("a")
    decoder.stream().feed(log_probs[0])
    transducer = TransducerDecoder(lambda y, _: (0 * y[:, None], None), torch.add, "|ab-")
    transducer(log_probs, hotwords=["a"])


def _chains(scores: Callable[..., torch.Tensor]) -> None:
    chain = markov_chain(scores(_CLASSES, _CLASSES))
    best_path(scores(1, _STEPS, _CLASSES), chain)
    total_score(scores(1, _STEPS, _CLASSES), chain).backward()
    for size, shift, band in product((1, 4, 16), _SHIFTS, (None, 1)):
        x, moves = scores(size, _STEPS, 9, 9) + shift, scores(9, 9)
        chains = MarkovChain(x[:, :, 0], x[:, 1:]), SemiMarkovChain(x, moves)
        costs = soft_dtw(-x[:, 0], band=band) + dtw(-x[:, 0], band=band).cost
        torch.stack([costs, *(each.log_prob(each.mode) for each in chains)]).sum().backward()


def _on_every_layout(query: Query, scores: Callable[..., torch.Tensor]) -> None:
    """A shared graph's kernel also depends on whether the batch is tiny, small or large."""
    for graph, size, shift in product(_kinds_of_graph(), (1, 4, 16), _SHIFTS):
        query(scores(size, _STEPS, _CLASSES) + shift, graph).sum().backward()


def _kinds_of_graph() -> Iterator[Graph]:
    """Yield graphs in a band and in none, with labels by state and by arc, and few or many arcs."""
    yield topologies.ctc().expand([[1]])[0]
    yield transducer_grid(torch.tensor([1]), 1)[0]
    yield topologies.hmm().expand([[1]])[0]
    yield topologies.chain().expand([[1, 2]])[0]
    for degree, by_state in (2, True), (12, True), (2, False):
        ends = [(src, (3 * src + k) % 64) for src in range(64) for k in range(degree)]
        arcs = [(src, dst, (dst if by_state else src) % _CLASSES, -1.0) for src, dst in ends]
        yield Graph.from_arcs(arcs, final=range(64))


_PARTS = {
    "ctc": (_ctc, "CTC, and any topology"),
    "transducers": (_transducers, "RNN-T and TDT"),
    "alignment": (_alignment, "forced alignment"),
    "graphs": (_graphs, "LF-MMI, and totals and posteriors of any graph"),
    "paths": (_paths, "best and drawn paths of any graph"),
    "chains": (_chains, "HMMs, CRFs, segments and time warping: totals, posteriors and best paths"),
    "expectations": (_expectations, "entropies, expected costs and second derivatives"),
    "decoding": (_decoding, "the decoders' search"),
}


def _part(name: str) -> str:
    if name not in _PARTS:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(_PARTS)}")
    return name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    listed = "; ".join(f"{name} ({what})" for name, (_, what) in _PARTS.items())
    parser.add_argument("parts", nargs="*", type=_part, help=f"by default all: {listed}")
    parser.add_argument("--float64", action="store_true", help="for float64 scores too")


def run(options: argparse.Namespace) -> int:
    logger = logging.getLogger("lattice")
    level = logger.level
    logger.setLevel(logging.ERROR)  # Its notice would advise this very command.
    try:
        for name in options.parts or _PARTS:
            call, what = _PARTS[name]
            print(f"Compiling {what}...", end=" ", flush=True)
            begin = time.perf_counter()
            for dtype in (torch.float32, torch.float64)[: 1 + options.float64]:
                call(partial(_zeros, dtype))
            print(f"{time.perf_counter() - begin:.0f} s")
    finally:
        logger.setLevel(level)
    return 0


def _zeros(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device="cpu", requires_grad=True)

"""Building LF-MMI graphs, and training with them, on one CPU thread.

`python -m benchmarks.language` prints tables. The first is on 1,252 phones, in transcripts that
contain every pair, so the bigram is as large as one can be. It fails if the process ever holds
2 GB. The others are on CMUdict and read sentences, from the folder that `LATTICE_TEST_DATA` names.
"""

import argparse
import functools
import gzip
import os
import re
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.measure import (
    Work,
    best_times,
    header,
    limit,
    megabytes,
    milliseconds,
    row,
    verdict,
)
from benchmarks.workloads import on_graph
from lattice import InputError
from lattice.graphs import Lexicon, LFMMIGraphs, read_lexicon
from lattice.losses import LFMMILoss

PHONES, LIMIT = 1252, 2e9
SIZE, STEPS, WORDS = 16, 50, 20
HELD_OUT = 200
FRAMES_A_PHONE = 3
"""Read speech has about 11 phones a second, and a chain model 33 frames."""


@functools.cache
def english() -> tuple[Lexicon, list[str]] | None:
    """Return CMUdict without stress and the sentences that it spells, if the data is at hand."""
    folder = Path(os.environ.get("LATTICE_TEST_DATA", ""), "language")
    if not (folder / "cmudict.dict.gz").exists():
        return None
    text = gzip.decompress((folder / "cmudict.dict.gz").read_bytes()).decode()
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "lexicon.txt")
        path.write_text(re.sub(r"(?<=[A-Z])[012]", "", text), encoding="utf-8")
        lexicon = read_lexicon(path, silence="SIL")
    lines = (folder / "sentences.txt").read_text().lower().splitlines()
    return lexicon, [line for line in lines if all(word in lexicon.words for word in line.split())]


@functools.cache
def phone_ngram(order: int, smooth: bool = False, most: int | None = None) -> LFMMIGraphs | None:
    """Return the graphs of the `english` sentences, but for the last `HELD_OUT`."""
    if (data := english()) is None:
        return None
    return LFMMIGraphs(data[0], data[1][:-HELD_OUT], order=order, smooth=smooth, max_states=most)


def is_refused(graphs: LFMMIGraphs, words: str) -> bool:
    try:
        graphs.numerator(words)
    except InputError:
        return True
    return False


def step_times(graphs: LFMMIGraphs, batch: list[str], rounds: int) -> list[float]:
    """Time building the numerators, a step with kept ones, and a step that builds its own."""
    kept, criterion = graphs.numerators(batch), LFMMILoss(graphs.denominator, failure_loss=None)
    lengths = [FRAMES_A_PHONE * shortest_spelling(graphs.lexicon, words) for words in batch]
    scores = torch.randn(len(batch), max(lengths), graphs.num_pdfs, requires_grad=True)

    def step(is_fresh: bool) -> float:
        loss = criterion(scores, lengths, graphs.numerators(batch) if is_fresh else kept)
        torch.autograd.grad(loss, scores)
        return float(loss.detach())

    assert 0 < step(False) == step(True) < np.inf
    works = [lambda: graphs.numerators(batch), lambda: step(False), lambda: step(True)]
    return best_times(works, rounds)


def shortest_spelling(lexicon: Lexicon, words: str) -> int:
    """Return the fewest phones that `words` can have."""
    graph = lexicon.spell(words)
    steps = np.where(graph.start.numpy() > -np.inf, 0, np.inf)
    for src, dst in sorted(zip(graph.src.tolist(), graph.dst.tolist(), strict=True)):
        steps[dst] = min(steps[dst], steps[src] + 1)
    return int(steps[-1])


def numerators(sentences: list[str], rounds: int) -> None:
    """Print what 32 numerators cost beside their loss, for each kind of denominator."""
    print(
        header(
            "Phone n-gram",
            "States",
            "Arcs",
            f"Refused, of {HELD_OUT} held out",
            "32 numerators, ms",
            "Their loss, ms",
            "Both, ms",
            "Numerators over loss",
        )
    )
    for order, smooth, most in (3, False, None), (3, True, None), (4, False, None), (4, True, 4000):
        graphs = phone_ngram(order, smooth, most)
        assert graphs is not None
        times = building, loss, _ = step_times(graphs, sentences[:32], rounds)
        name = f"`order={order}{', smooth=True' * smooth}{f', max_states={most}' * bool(most)}`"
        sizes = f"{graphs.denominator.num_states:,}", f"{graphs.denominator.num_arcs:,}"
        refused = sum(is_refused(graphs, words) for words in sentences[-HELD_OUT:])
        share = f"{building / loss:.2g} (at most 0.25: {verdict(building <= loss / 4)})"
        print(row(name, *sizes, refused, *map(milliseconds, times), share), flush=True)


def four_gram(rounds: int) -> None:
    """Print the 4-gram denominator's time for each arc, over the trigram's."""
    models = {order: phone_ngram(order) for order in (3, 4)}
    print(header("Measure", "Found", "At most"))
    for steps in 50, 150, 400:
        works = [
            on_graph(f"Phone {order}-gram", graphs.denominator, 32, steps, 1e-5)
            for order, graphs in models.items()
            if graphs is not None
        ]
        for work in works:
            work.run()  # The first call lays the graph out.
        times = best_times([work.run for work in works], rounds)
        small, large = (each / work.arc_steps for each, work in zip(times, works, strict=True))
        both = f"{milliseconds(times[1])} ms, over the trigram's {milliseconds(times[0])} ms"
        limit(f"{works[1].name}: {both}, for each arc", large / small, 2)
        if steps == 50:
            works[1].check()


def real_size(rounds: int) -> None:
    """Print the tables on real sentences."""
    if (data := english()) is None:
        print("LF-MMI on real sentences needs language/ in LATTICE_TEST_DATA.")
        return
    numerators(data[1], rounds)
    print()
    four_gram(rounds)


def every_pair(words: list[str]) -> list[list[str]]:
    """Return transcripts of up to `WORDS` words, in which each word follows each word."""
    size = len(words)
    ring = [x for i in range(size) for j in range(i, size) for x in ((i, j) if j > i else (i,))]
    text = [words[at] for at in (*ring, ring[0])]
    return [text[at : at + WORDS] for at in range(0, len(ring), WORDS - 1)]


def peak() -> int:
    """Return the most bytes that this process has held."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def many_phones() -> None:
    print(header("Stage", "CPU seconds", "Peak MB so far"))
    clock = [0.0]

    def done(stage: str) -> None:
        clock.append(time.process_time())
        print(row(stage, f"{clock[-1] - clock[-2]:.2f}", megabytes(peak())), flush=True)

    words = [f"w{at}" for at in range(PHONES)]
    lexicon, transcripts = Lexicon({word: word.upper() for word in words}), every_pair(words)
    done("Importing, and making the transcripts")
    graphs = LFMMIGraphs(lexicon, transcripts, order=2)
    done(f"The bigram of {len(transcripts):,} transcripts")
    den = graphs.denominator
    assert den.num_arcs > 2 * PHONES**2
    done(f"The denominator: {den.num_states:,} states, {den.num_arcs:,} arcs")
    chosen = np.random.default_rng(0).integers(len(transcripts), size=(2, SIZE))
    for name, batch in zip(("The first", "Another"), chosen, strict=True):
        built = graphs.numerators(transcripts[at] for at in batch)
        done(f"{name} {SIZE} numerators")
    scores = torch.randn(SIZE, STEPS, graphs.num_pdfs, requires_grad=True)
    criterion, optimizer = LFMMILoss(den, failure_loss=None), torch.optim.Adam([scores], 0.5)
    losses = []
    for name in "The first training step, with compiling", "Another step":
        optimizer.zero_grad()
        loss = criterion(scores, [STEPS] * SIZE, built)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        done(f"{name}, B={SIZE} T={STEPS}")
    assert 0 < losses[1] < losses[0] < np.inf, losses
    if peak() >= LIMIT:
        sys.exit(f"The process held {megabytes(peak())} MB, but must stay under {LIMIT / 1e9:g} GB")


def main() -> None:
    tables: dict[str, Work] = {"many_phones": many_phones, "real_size": lambda: real_size(3)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(tables), default=list(tables))
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.only:
        torch.manual_seed(0)
        tables[name]()
        print()


if __name__ == "__main__":
    main()

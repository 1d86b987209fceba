"""Building LF-MMI graphs over 1,252 phones, and training with them, on one CPU thread.

Run it as `python -m benchmarks.language`. It fails if the process ever holds 2 GB. The transcripts
contain every pair of phones, so the bigram is as large as one can be.
"""

import resource
import sys
import time

import numpy as np
import torch

from benchmarks.measure import header, megabytes, row
from lattice.graphs import Lexicon, LFMMIGraphs
from lattice.losses import LFMMILoss

PHONES, LIMIT = 1252, 2e9
SIZE, STEPS, WORDS = 16, 50, 20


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


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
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
        numerators = [graphs.numerator(transcripts[at]) for at in batch]
        done(f"{name} {SIZE} numerators")
    scores = torch.randn(SIZE, STEPS, graphs.num_pdfs, requires_grad=True)
    criterion, optimizer = LFMMILoss(den, failure_loss=None), torch.optim.Adam([scores], 0.5)
    losses = []
    for name in "The first training step, with compiling", "Another step":
        optimizer.zero_grad()
        loss = criterion(scores, [STEPS] * SIZE, numerators)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        done(f"{name}, B={SIZE} T={STEPS}")
    assert 0 < losses[1] < losses[0] < np.inf, losses
    if peak() >= LIMIT:
        sys.exit(f"The process held {megabytes(peak())} MB, but must stay under {LIMIT / 1e9:g} GB")


if __name__ == "__main__":
    main()

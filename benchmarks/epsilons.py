"""The best path through a 20,000-word back-off bigram, its lexicon and CTC, on one CPU thread.

Run it as `python -m benchmarks.epsilons DATA/language`, where that folder holds `cmudict.dict.gz`
and `books4.arpa.gz`. It fails if the process ever holds 2 GB, or if the words come out wrong.
"""

import gzip
import sys
import tempfile
import time
from pathlib import Path

import torch

import lattice
from benchmarks.language import LIMIT, peak
from benchmarks.measure import header, megabytes, row
from lattice.graphs import Lexicon, LFMMIGraphs, read_arpa, topologies

WORDS, STEPS = 20_000, 500
SENTENCE = "it was a very long time before she could speak to him again"


def read_pronunciations(path: Path) -> dict[str, list[list[str]]]:
    """Return CMUdict's words, without the marks of stress."""
    found: dict[str, list[list[str]]] = {}
    with gzip.open(path, "rt") as lines:
        for line in lines:
            word, *phones = line.split("#")[0].split()
            found.setdefault(word.split("(")[0], []).append([x.rstrip("012") for x in phones])
    return found


def write_bigram(source: Path, target: Path, known: list[str]) -> list[str]:
    """Write the 1-grams and 2-grams of the likeliest `WORDS` known words, and return those words.

    If the model has too few, other known words are added as rare 1-grams.
    """
    sections: list[list[list[str]]] = []
    with gzip.open(source, "rt") as lines:
        for line in lines:
            if line.startswith("\\3-grams"):
                break
            if line.rstrip().endswith("-grams:"):
                sections.append([])
            elif sections and line.strip():
                sections[-1].append(line.lower().split())
    unigrams, bigrams = sections
    listed = {fields[1]: fields for fields in unigrams}
    words = sorted(known, key=lambda word: -float(listed.get(word, ["-99"])[0]))[:WORDS]
    kept = {word: listed.get(word, ["-7", word]) for word in ("<s>", "</s>", *words)}
    pairs = [f"{p} {a} {b}" for p, a, b, *_ in bigrams if a in kept and b in kept]
    head = ["\\data\\", f"ngram 1={len(kept)}", f"ngram 2={len(pairs)}", "", "\\1-grams:"]
    body = [*map(" ".join, kept.values()), "", "\\2-grams:", *pairs, "", "\\end\\", ""]
    target.write_text("\n".join(head + body))
    return words


def main(folder: Path) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(header("Stage", "CPU seconds", "Peak MB so far"))
    clock = [0.0]

    def done(stage: str) -> None:
        clock.append(time.process_time())
        print(row(stage, f"{clock[-1] - clock[-2]:.2f}", megabytes(peak())), flush=True)

    spellings = read_pronunciations(folder / "cmudict.dict.gz")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "bigram.arpa")
        words = write_bigram(folder / "books4.arpa.gz", path, list(spellings))
        spellings = {word: spellings[word] for word in words}
        lexicon = Lexicon(spellings)
        bigram = read_arpa(path, lexicon.words, exact=False)
    done(f"Importing, and reading {len(words):,} words and {bigram.num_arcs:,} n-grams")
    graphs = LFMMIGraphs(lexicon, [SENTENCE], topology=topologies.ctc())
    graph = graphs.decoding_graph(bigram)
    done(f"Composing and expanding: {graph.num_states:,} states, {graph.num_arcs:,} arcs")

    # Each phone is likely for one frame. Its column is its label plus 1, after the blank's.
    phones = [phone for word in SENTENCE.split() for phone in spellings[word][0]]
    columns = torch.zeros(STEPS, dtype=torch.int64)
    frames = torch.arange(len(phones)) * (STEPS // len(phones))
    columns[frames] = torch.tensor(lexicon.phones.encode(phones)) + 1
    likely = torch.nn.functional.one_hot(columns, graphs.num_pdfs)
    scores = (torch.randn(likely.shape) + 20 * likely).log_softmax(1)[None]
    for name in "The first best path, with folding and compiling", "Another":
        heard = " ".join(lexicon.words.decode(lattice.best_path(scores, graph).output_labels[0]))
        done(f"{name}, T={STEPS}")
        if heard != SENTENCE:
            sys.exit(f"The best path is {heard!r}, but must be {SENTENCE!r}")
    if peak() >= LIMIT:
        sys.exit(f"The process held {megabytes(peak())} MB, but must stay under {LIMIT / 1e9:g} GB")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

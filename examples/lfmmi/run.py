"""Train a speech recogniser from a flat start with LF-MMI, and measure its word error rate.

With no arguments it trains on synthetic digits. Under torchrun the processes share each batch.
"""

import argparse
import hashlib
import sys
import time
from pathlib import Path

import numpy as np
import torch
from model import TDNN, Recogniser, word_loop
from prepare import fingerprint, prepare
from report import report
from training import RANK, device, joined, train

from lattice import InputError
from lattice.graphs import read_arpa

STEPS, SYNTHETIC_STEPS = 2400, 300  # by default, as whole epochs
FEWEST_EPOCHS, MOST_EPOCHS = 10, 200


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="spoken digits (FSDD), or wav.scp and text")
    add("--lexicon", type=Path, metavar="FILE", help="a word and its phones on each line")
    add("--test-data", type=Path, metavar="DIR", help="default: every tenth utterance of wav.scp")
    add("--validation", action="store_true", help="test on FSDD's takes 5 to 9, to tune")
    add("--grammar", type=Path, metavar="ARPA", help="default: a loop of the training words")
    add("--encoding", help="of all the text files, such as gbk; default: Unicode")
    add("--loss", choices=["lfmmi", "ctc"], default="lfmmi", help="default: lfmmi")
    add("--out", type=Path, metavar="DIR", help="a run found there resumes; default: under build/")
    add("--epochs", type=int, help=f"default: about {STEPS} batches, or fewer without --data")
    add("--batch-size", type=int, default=16, help="utterances, over all processes; default: 16")
    add("--width", type=int, default=128, help="of the network; default: 128")
    add("--seed", type=int, default=0, help="default: 0")
    options = parser.parse_args(arguments)
    for name, least in ("epochs", 1), ("batch_size", 1), ("width", 1), ("seed", 0):
        if (value := getattr(options, name)) is not None and value < least:
            parser.error(f"--{name.replace('_', '-')} must be {least} or more")
    return options


def run(options: argparse.Namespace) -> None:
    begin = time.perf_counter()
    say = print if RANK == 0 else lambda *_, **__: None
    say("The first run also compiles lattice's kernels, which are then kept on disk.", flush=True)
    corpus, lexicon, objective = prepare(options)
    transcripts = [one.words for one in corpus.train(np.random.default_rng(0))]
    if options.grammar is None:
        grammar = word_loop(lexicon, transcripts)
    else:
        grammar = read_arpa(options.grammar, lexicon.words, encoding=options.encoding)

    if options.epochs is None:
        batches = max(len(transcripts) // options.batch_size, 1)
        epochs = (STEPS if options.data else SYNTHETIC_STEPS) // batches
        options.epochs = min(max(epochs, FEWEST_EPOCHS), MOST_EPOCHS)
    settings = {
        name: vars(options)[name] for name in ("loss", "epochs", "batch_size", "width", "seed")
    }
    settings["data"] = fingerprint(corpus, lexicon)
    digest = hashlib.sha256(repr(settings).encode()).hexdigest()[:8]
    out = options.out or Path("build", f"{options.loss}-{digest}")
    out.mkdir(parents=True, exist_ok=True)
    say(f"Data: {corpus.description}; {len(transcripts)} utterances to train on")
    say(f"Training with {type(objective).__name__} on {device()}, into {out}", flush=True)

    torch.manual_seed(options.seed)
    network = TDNN(len(objective.column_phones), options.width).to(device())
    recogniser = Recogniser(network, objective.graphs.decoding_graph(grammar), list(lexicon.words))
    with joined():
        history = train(recogniser, objective, corpus, settings, out)
    if RANK == 0:
        report(recogniser, objective.column_phones, corpus, settings, history, out)
        say(f"Finished in {time.perf_counter() - begin:.0f} s: see {out}")


def main(arguments: list[str] | None = None) -> None:
    try:
        run(parse(arguments))
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from the last whole epoch.")


if __name__ == "__main__":
    main()

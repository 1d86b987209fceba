"""From the command line's options to a corpus, its lexicon and its graphs."""

import argparse
import hashlib
import sys
from unicodedata import normalize

import numpy as np
from audio import HOP, RATE
from corpus import Corpus, Utterance, read_kaldi
from digits import PRONUNCIATIONS, read_fsdd, synthetic_digits
from model import CTC, LFMMI, Objective, fits, steps
from training import RANK

from lattice import InputError
from lattice.graphs import Lexicon, read_lexicon

MOST_SHOWN = 20


def read_corpus(options: argparse.Namespace) -> Corpus:
    folder = options.data
    if folder is not None and not folder.is_dir():
        raise InputError(f"--data {folder}: no such folder")
    if folder is not None and any((folder / name).exists() for name in ("wav.scp", "text")):
        if options.lexicon is None:
            raise InputError(f"{folder} is a Kaldi-style folder, which needs --lexicon")
        if options.validation:
            raise InputError("--validation is for spoken digits; name a folder with --test-data")
        return read_kaldi(folder, options.test_data, options.encoding)
    if options.test_data is not None:
        raise InputError("--test-data needs a Kaldi-style folder (wav.scp and text) as --data")
    if folder is None:
        if options.validation:
            raise InputError("--validation needs the spoken digits as --data")
        return synthetic_digits()
    return read_fsdd(folder, validation=options.validation, vary=True)


def prepare(options: argparse.Namespace) -> tuple[Corpus, Lexicon, Objective]:
    """Return the corpus without what cannot be trained on, having named that."""
    silence = "SIL" if options.loss == "lfmmi" else None  # CTC's blank does that job.
    if options.lexicon is None:
        lexicon = Lexicon(PRONUNCIATIONS, silence=silence)
    else:
        lexicon = read_lexicon(options.lexicon, silence=silence, encoding=options.encoding)
    corpus = _respelled(read_corpus(options), lexicon)

    utterances = corpus.train(np.random.default_rng(0))
    known = [one.words for one in utterances if all(word in lexicon.words for word in one.words)]
    objective = (LFMMI if options.loss == "lfmmi" else CTC)(lexicon, known or [()])
    faults = {one.name: fault for one in utterances if (fault := _fault(one, objective))}
    skipped = corpus.skipped + [f"{name}: {fault}" for name, fault in faults.items()]
    _warn("Skipped", skipped)
    if not any(one.words for one in utterances if one.name not in faults):
        raise InputError("no utterance with words is left to train on")
    # Leaving these out would flatter the error rate.
    doomed = [f"{one.name}: {fault}" for one in corpus.test if (fault := _fault(one, objective))]
    _warn("Tested, but bound to have errors:", doomed)

    def train(random: np.random.Generator) -> list[Utterance]:
        return [one for one in corpus.train(random) if one.name not in faults]

    return corpus._replace(train=train, skipped=skipped), lexicon, objective


def _respelled(corpus: Corpus, lexicon: Lexicon) -> Corpus:
    """Write accents as the lexicon does: joined to their letters, or apart."""
    spellings = {normalize("NFC", word): word for word in lexicon.words}

    def respell(utterances: list[Utterance]) -> list[Utterance]:
        return [
            one._replace(words=tuple(spellings.get(normalize("NFC", w), w) for w in one.words))
            for one in utterances
        ]

    test = respell(corpus.test)
    return corpus._replace(train=lambda random: respell(corpus.train(random)), test=test)


def _fault(utterance: Utterance, objective: Objective) -> str | None:
    _, samples, words = utterance
    if unknown := [w for w in dict.fromkeys(words) if w not in objective.graphs.lexicon.words]:
        return f"not in the lexicon: {', '.join(map(repr, unknown))}"
    if not fits(objective, words, steps(1 + len(samples) // HOP)):
        return f"{len(samples) / RATE:.2f} s is too short for its transcript"
    return None


def _warn(prefix: str, lines: list[str]) -> None:
    more = [f"{len(lines) - MOST_SHOWN} more"] if len(lines) > MOST_SHOWN else []
    if RANK == 0:
        for line in lines[:MOST_SHOWN] + more:
            print(prefix, line, file=sys.stderr)


def fingerprint(corpus: Corpus, lexicon: Lexicon) -> str:
    """Return a digest of what is learned from, wherever its files lie."""
    digest = hashlib.sha256(repr([list(lexicon.words), list(lexicon.phones)]).encode())
    graph = lexicon.graph()
    for part in graph.src, graph.dst, graph.label, graph.weight.round(decimals=6):
        digest.update(part.numpy().tobytes())
    for name, samples, words in corpus.train(np.random.default_rng(0)):
        digest.update(repr((name, words, len(samples))).encode())
        # Coarsely, as the last bits of resampled audio differ between machines.
        digest.update(f"{samples.std():.1e}".encode())
    return digest.hexdigest()[:12]

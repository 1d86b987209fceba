"""Decoding the test, and writing what came of a run."""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

import picture
import ranks
import torch
from checkpoint import write
from corpus import Corpus, word_error_rate
from recogniser import Recogniser


def report(
    recogniser: Recogniser,
    column_phones: list[str],
    corpus: Corpus,
    settings: dict[str, Any],
    history: list[dict[str, float]],
    out: Path,
) -> None:
    recogniser.network.eval()
    references = [list(utterance.words) for utterance in corpus.test]
    hypotheses = recogniser.transcribe([utterance.samples for utterance in corpus.test])
    for file, rows in ("references.txt", references), ("hypotheses.txt", hypotheses):
        lines = [" ".join([one.name, *row]) for one, row in zip(corpus.test, rows, strict=True)]
        write(out / file, "\n".join([*lines, ""]).encode())

    labels = recogniser.graph.output_labels
    assert labels is not None
    written = {recogniser.words[label] for label in labels.tolist() if label >= 0}
    unknown = sorted({word for words in references for word in words} - written)
    if unknown:
        print(
            f"{len(unknown)} of the test's words are not in the lexicon or the grammar, and count "
            f"as errors: {', '.join(map(repr, unknown[:20]))}",
            file=sys.stderr,
        )
    wer, words = word_error_rate(references, hypotheses), sum(map(len, references))
    share = statistics.median(epoch["lattice_share"] for epoch in history)
    lowest = min(epoch["lowest_loss"] for epoch in history)
    results = {
        "wer": wer,
        "test_words": words,
        "data": corpus.description,
        "settings": settings,
        "loss": history[-1]["loss"],
        "lowest_loss": lowest,
        "lattice_share": share,
        "training_seconds": sum(epoch["seconds"] for epoch in history),
        "device": str(ranks.device()),
        "processes": ranks.COUNT,
        "threads": torch.get_num_threads(),
        "skipped": corpus.skipped,
        "unknown_test_words": unknown,
        "epochs": history,
    }
    write(out / "results.json", json.dumps(results, indent=2).encode() + b"\n")

    title = f"{settings['loss']} on {corpus.description}: WER {wer:.2f}%"
    shown = min(corpus.test, key=lambda utterance: abs(len(utterance.words) - 5))
    losses = [epoch["loss"] for epoch in history]
    write(out / "picture.png", picture.draw(title, losses, recogniser, column_phones, shown))
    print(f"Loss for each frame: {losses[0]:.4f} -> {losses[-1]:.4f}; lowest ever {lowest:.1e}")
    print(f"lattice's share of a training step: {share:.0%}")
    print(f"Word error rate: {wer:.2f}% of {words} words ({corpus.description})")

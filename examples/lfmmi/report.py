"""Decoding the test, and writing what came of a run: the figures, the words and a picture."""

import io
import json
import statistics
import sys
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
import torch
from audio import HOP, MELS, RATE, log_mel
from checkpoint import write
from corpus import Corpus, Utterance, word_error_rate
from matplotlib.figure import Figure
from model import STRIDE, Recogniser
from training import RANKS, device

import lattice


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
        "device": str(device()),
        "processes": RANKS,
        "threads": torch.get_num_threads(),
        "skipped": corpus.skipped,
        "unknown_test_words": unknown,
        "epochs": history,
    }
    write(out / "results.json", json.dumps(results, indent=2).encode() + b"\n")

    title = f"{settings['loss']} on {corpus.description}: WER {wer:.2f}%"
    shown = min(corpus.test, key=lambda utterance: abs(len(utterance.words) - 5))
    losses = [epoch["loss"] for epoch in history]
    write(out / "picture.png", _picture(title, losses, recogniser, column_phones, shown))
    print(f"Loss for each frame: {losses[0]:.4f} -> {losses[-1]:.4f}; lowest ever {lowest:.1e}")
    print(f"lattice's share of a training step: {share:.0%}")
    print(f"Word error rate: {wer:.2f}% of {words} words ({corpus.description})")


@torch.no_grad()
def _picture(
    title: str,
    losses: list[float],
    recogniser: Recogniser,
    column_phones: list[str],
    utterance: Utterance,
) -> bytes:
    """Return a PNG file: the loss curve, and a spectrogram over the decoding graph's posteriors."""
    features = log_mel(utterance.samples)
    scores, _ = recogniser.network([features])
    rows: dict[str, torch.Tensor] = {}
    posteriors = lattice.posteriors(scores, recogniser.graph)[0].cpu()
    for phone, column in zip(column_phones, posteriors.T, strict=True):
        rows[phone] = rows.get(phone, 0) + column
    # The phones that were heard, in the order in which they first were.
    heard = [phone for phone, row in rows.items() if row.max() > 0.05] or list(rows)
    heard.sort(key=lambda phone: int((rows[phone] > rows[phone].max() / 2).int().argmax()))

    with matplotlib.rc_context({"text.parse_math": False}):  # A word may hold dollar signs.
        figure = Figure(figsize=(8, 7.5), layout="constrained")
        curve, sound, phones = figure.subplots(3, height_ratios=[2, 2, 4])
        curve.plot(range(1, len(losses) + 1), losses, marker=".")
        curve.set(title=title, xlabel="epoch", ylabel="loss for each frame", ylim=(0, None))
        extent = -0.5 / STRIDE, (len(features) - 0.5) / STRIDE, 0, MELS
        sound.imshow(features.numpy().T, origin="lower", aspect="auto", extent=extent)
        said = textwrap.shorten(f"{utterance.name}: {' '.join(utterance.words)}", 80)
        sound.set(title=said, ylabel="mel band")
        sound.sharex(phones)
        shares = torch.stack([rows[phone] for phone in heard], 1)
        lattice.plot_posteriors(shares, symbols=heard, axes=phones)
        phones.set(title="phone posteriors, from 0 (white) to 1", ylabel="phone")
        phones.set(xlabel=f"steps of {1000 * STRIDE * HOP // RATE} ms")
        file = io.BytesIO()
        figure.savefig(file, format="png")
    return file.getvalue()

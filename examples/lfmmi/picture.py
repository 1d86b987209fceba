"""The loss curve, and one utterance's spectrogram over its phone posteriors."""

import io
import textwrap

import matplotlib
import torch
from audio import HOP, MELS, RATE, log_mel
from corpus import Utterance
from matplotlib.figure import Figure
from network import STRIDE
from recogniser import Recogniser

import lattice


@torch.no_grad()
def draw(
    title: str,
    losses: list[float],
    recogniser: Recogniser,
    column_phones: list[str],
    utterance: Utterance,
) -> bytes:
    """Return a PNG file. The posteriors are those of the decoding graph."""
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

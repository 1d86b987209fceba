"""Train a small transducer on strings of digits, and measure its word error rate.

With no arguments it trains on synthetic digits. The data and features are the LF-MMI recipe's.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import trange

from lattice import InputError, losses
from lattice.decode import TransducerDecoder

sys.path.insert(0, str(Path(__file__).parent / "lfmmi"))

from audio import MELS, log_mel
from augment import augmented_features
from corpus import Corpus, Utterance, word_error_rate
from digits import WORDS, read_fsdd, synthetic_digits

BLANK = len(WORDS)  # A token is a word.
WIDTH, BATCH_SIZE = 128, 16
LEARNING_RATE, WARM_UP, WEIGHT_DECAY = 3e-3, 0.1, 0.05
STEPS, SYNTHETIC_STEPS = 2000, 400
WINDOW, DURATIONS = 3, [1, 2, 3, 4]
# Every token moves on to a later frame. If it stayed, the joiner could not tell the word that it
# has just emitted from the same word said again, and greedy decoding would drop repeated digits.
VARIANT = "modified"


class Encoder(nn.Module):
    """Convolutions that look a little ahead and leave a frame for every 60 ms, then an LSTM."""

    def __init__(self) -> None:
        super().__init__()
        self.strides = 3, 2, 1
        self.layers = nn.ModuleList(nn.Linear(5 * size, WIDTH) for size in (MELS, WIDTH, WIDTH))
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.last = nn.Linear(WIDTH, WIDTH)

    def forward(self, features: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return [B, T, WIDTH] and B lengths, given each utterance's [frames, MELS]."""
        hidden = nn.utils.rnn.pad_sequence(features, batch_first=True).to(self.last.weight.device)
        lengths = torch.tensor([len(frames) for frames in features], device=hidden.device)
        for layer, stride in zip(self.layers, self.strides, strict=True):
            is_real = torch.arange(hidden.shape[1], device=hidden.device) < lengths[:, None]
            padded = nn.functional.pad(hidden * is_real[:, :, None], (0, 0, 2, 2))
            hidden = layer(padded.unfold(1, 5, stride).flatten(2)).relu()
            hidden, lengths = nn.functional.layer_norm(hidden, [WIDTH]), -(-lengths // stride)
        return self.last(hidden + self.lstm(hidden)[0]), lengths


class Joiner(nn.Module):
    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(WIDTH, outputs)

    def forward(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        logits: Tensor = self.linear((encoded + predicted).tanh())
        return logits


class Transducer(nn.Module):
    """The predictor is stateless: it sees only the last token, or the blank at the start."""

    def __init__(self, loss: str) -> None:
        super().__init__()
        self.loss = loss
        self.encoder, self.predictor = Encoder(), nn.Embedding(BLANK + 1, WIDTH)
        nn.init.normal_(self.predictor.weight, std=0.1)
        self.joiner = Joiner(BLANK + 1 + (len(DURATIONS) if loss == "tdt" else 0))
        if loss == "pruned":
            self.am, self.lm = nn.Linear(WIDTH, BLANK + 1), nn.Linear(WIDTH, BLANK + 1)

    def forward(self, features: list[Tensor], transcripts: list[Tensor]) -> Tensor:
        """Return the mean loss."""
        encoded, lengths = self.encoder(features)
        counts = [len(tokens) for tokens in transcripts]
        targets = nn.utils.rnn.pad_sequence(transcripts, batch_first=True).to(encoded.device)
        predicted = self.predictor(nn.functional.pad(targets, (1, 0), value=BLANK))
        if self.loss == "exact":
            return losses.joint_rnnt_loss(
                encoded, predicted, self.joiner, targets, lengths, counts, variant=VARIANT
            )
        if self.loss == "tdt":
            logits = self.joiner(encoded[:, :, None], predicted[:, None])
            return losses.tdt_loss(logits, targets, lengths, counts, DURATIONS, sigma=0.05)
        am, lm = self.am(encoded), self.lm(predicted)
        simple, ranges = losses.simple_rnnt_loss(
            am, lm, targets, lengths, counts, window=WINDOW, variant=VARIANT
        )
        logits = self.joiner(*losses.gather_ranges(encoded, predicted, ranges))
        pruned = losses.pruned_rnnt_loss(logits, targets, ranges, lengths, counts, variant=VARIANT)
        return simple / 2 + pruned

    @torch.no_grad()
    def decode(self, features: list[Tensor]) -> list[list[str]]:
        """Return each utterance's words, from a greedy search."""
        is_tdt = self.loss == "tdt"
        decoder = TransducerDecoder(
            lambda tokens, _: (self.predictor(tokens), None),
            self.joiner,
            [f" {word}" for word in WORDS],
            blank=BLANK,
            durations=DURATIONS if is_tdt else None,
            variant="regular" if is_tdt else VARIANT,
        )
        return [found[0].words for found in decoder.greedy(*self.encoder(features))]


def batches(corpus: Corpus, random: np.random.Generator) -> Iterator[list[Utterance]]:
    """Yield utterances of similar length, epoch after epoch."""
    while True:
        epoch = sorted(corpus.train(random), key=lambda x: len(x.samples) * random.uniform(1, 1.2))
        for begin in random.permutation(range(0, len(epoch), BATCH_SIZE)):
            yield epoch[begin : begin + BATCH_SIZE]


def train(model: Transducer, corpus: Corpus, steps: int, random: np.random.Generator) -> None:
    optimiser = torch.optim.AdamW(
        model.parameters(), betas=(0.9, 0.98), weight_decay=WEIGHT_DECAY, fused=True
    )
    bar, history = trange(steps, mininterval=1, unit="step"), []
    for step, batch in zip(bar, batches(corpus, random), strict=False):
        done = (step + 0.5) / steps
        rate = LEARNING_RATE * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))
        optimiser.param_groups[0]["lr"] = rate
        features = [augmented_features(one.samples, random) for one in batch]
        transcripts = [torch.tensor([WORDS.index(word) for word in one.words]) for one in batch]
        loss = model(features, transcripts)
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        optimiser.step()
        history.append(loss.item())
        bar.set_postfix_str(f"loss {np.mean(history[-50:]):.3f}", refresh=False)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="the Free Spoken Digit Dataset")
    add("--validation", action="store_true", help="test on its takes 5 to 9, to tune")
    add("--loss", choices=["exact", "pruned", "tdt"], default="exact", help="default: exact")
    add("--steps", type=int, help=f"default: {STEPS}, or {SYNTHETIC_STEPS} without --data")
    add("--seed", type=int, default=0, help="default: 0")
    options = parser.parse_args(arguments)
    steps = (STEPS if options.data else SYNTHETIC_STEPS) if options.steps is None else options.steps
    if steps < 1 or options.seed < 0:
        parser.error("--steps must be 1 or more, and --seed 0 or more")
    if options.validation and not options.data:
        parser.error("--validation needs --data")

    begin = time.perf_counter()
    try:
        if options.data:
            corpus = read_fsdd(options.data, validation=options.validation)
        else:
            corpus = synthetic_digits()
    except InputError as error:
        sys.exit(f"error: {error}")
    for cause in corpus.skipped:
        print(f"Skipped {cause}", file=sys.stderr)
    print(f"Data: {corpus.description}")
    print("The first run also compiles lattice's kernels, which are then kept on disk.", flush=True)

    torch.manual_seed(options.seed)
    model = Transducer(options.loss).to("cuda" if torch.cuda.is_available() else "cpu")
    train(model, corpus, steps, np.random.default_rng(options.seed))
    model.eval()
    references = [one.words for one in corpus.test]
    hypotheses = []
    for first in range(0, len(corpus.test), BATCH_SIZE):
        batch = corpus.test[first : first + BATCH_SIZE]
        hypotheses += model.decode([log_mel(one.samples) for one in batch])
    for reference, hypothesis in itertools.islice(zip(references, hypotheses, strict=True), 3):
        print(f"  said:  {' '.join(reference)}\n  heard: {' '.join(hypothesis)}")
    print(
        f"Word error rate with the {options.loss} loss: "
        f"{word_error_rate(references, hypotheses):.2f}% of {sum(map(len, references))} words, "
        f"after {steps} steps and {time.perf_counter() - begin:.0f} s"
    )


if __name__ == "__main__":
    main()

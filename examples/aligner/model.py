"""A Hugging Face CTC model: its tokens, and its scores for audio of any length."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from aligner.sound import Samples
from lattice import InputError

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"
WINDOW = 20.0
"""The seconds that the model hears at once."""

BLANK, ANYTHING = 0, 1
"""The first columns of `Model.scores`. `ANYTHING` matches whatever is heard, or silence."""

COST_OF_ANYTHING = 0.25
"""For each frame. It keeps that column from spreading over the pauses and words beside it."""

_CONTEXT = 0.1
"""The share of a window at each end that is only context: its frames come from a neighbour."""

_PROBE = 10_240
"""Samples. The usual lengths of a frame all divide this."""


class Model:
    """`name` is a model of the Hugging Face Hub, or a folder that holds one.

    Attributes:
        rate: the samples in a second that it expects.
        hop: the samples of a frame.
        tokens: the name of each of its C classes.
        blank: the blank's class.
        delimiter: the token between words, or None if it has none, as with word pieces.
        tokenizer: its Hugging Face tokenizer.
    """

    def __init__(self, name: str, device: str = "cpu") -> None:
        self._network, self._features, self.tokenizer = _load(name)
        try:
            self._network.to(device)
        except (AssertionError, RuntimeError) as error:
            raise InputError(f"--device is {device!r}, which torch refuses: {error}") from None
        self.rate: int = self._features.sampling_rate
        # Configs state the length of a frame in many ways, and some not at all, so measure it.
        short, long = (self._run(np.zeros(size, np.float32)) for size in (_PROBE, 2 * _PROBE))
        self.hop = round(_PROBE / (len(long) - len(short)))

        # A tokenizer may have tokens that the network has no class for, and the other way round.
        names = {at: token for token, at in self.tokenizer.get_vocab().items()}
        self.tokens: list[str] = [names.get(at, f"<{at}>") for at in range(short.shape[1])]
        named = getattr(self.tokenizer, "word_delimiter_token", None)
        delimiters = [] if named is None else [str(named), " "]
        self.delimiter = next((each for each in delimiters if each in self.tokens), None)
        self.blank, *self._other_blanks = self._find_blanks()

    def _find_blanks(self) -> list[int]:
        """The blank is the padding token, but models converted from fairseq may use `<s>`."""
        tokenizer, config = self.tokenizer, self._network.config
        named = config.pad_token_id, tokenizer.pad_token_id, tokenizer.bos_token_id
        known = {at: self.tokens[at] for at in named if at in range(len(self.tokens))}
        letters = {token for token in known.values() if len(token) == 1 and token.isalpha()}
        if blanks := [at for at, token in known.items() if token not in {*letters, self.delimiter}]:
            return blanks
        raise InputError("the model names no padding token, so its blank is unknown")

    def log_probs(self, samples: Samples, window: float = WINDOW) -> torch.Tensor:
        """Return [T, C] log-probabilities of `tokens`. Frame t begins at sample `t * hop`."""
        return torch.cat(list(self.listen(samples, window)))

    def scores(self, samples: Samples, labels: Sequence[int], window: float) -> torch.Tensor:
        """Return some of `log_probs`, [T, 2 + len(labels)]: `BLANK`, `ANYTHING`, `labels`."""
        parts = []
        for heard in self.listen(samples, window):
            anything = heard.amax(1, keepdim=True) - COST_OF_ANYTHING
            parts.append(torch.cat([heard[:, [self.blank]], anything, heard[:, labels]], 1))
        return torch.cat(parts)

    def listen(self, samples: Samples, window: float = WINDOW) -> Iterator[torch.Tensor]:
        """Yield `log_probs` piece by piece, with a progress bar.

        Each window of `window` seconds begins on a frame, so however many there are, no time is
        gained or lost.
        """
        frames = math.ceil(len(samples) / self.hop)
        size = max(round(window * self.rate / self.hop), 1)
        context, done = math.ceil(size * _CONTEXT), 0
        seconds = math.ceil(len(samples) / self.rate)
        with tqdm(total=seconds, desc="Listening", unit="s") as progress:
            while done < frames:
                # The last window reaches back, as a model hears little in a short one.
                first = max(min(done - context, frames - size), 0)
                end = frames if first + size >= frames else first + size - context
                heard = self._run(samples[first * self.hop : (first + size) * self.hop])
                if end <= done or (end < frames and len(heard) < end - first):
                    raise InputError(f"--window is {window}, which is too short for this model")
                heard = heard[done - first : end - first]
                heard[:, self.blank] = heard[:, [self.blank, *self._other_blanks]].logsumexp(1)
                heard[:, self._other_blanks] = -math.inf
                yield heard
                done = end
                progress.update(seconds * done // frames - progress.n)

    @torch.no_grad()
    def _run(self, samples: Samples) -> torch.Tensor:
        samples = np.pad(samples, (0, max(_PROBE - len(samples), 0)))
        inputs = self._features(samples, sampling_rate=self.rate, return_tensors="pt")
        logits: torch.Tensor = self._network(**inputs.to(self._network.device)).logits
        return logits[0].log_softmax(1).cpu()


def _load(name: str) -> tuple[Any, Any, Any]:
    if name.startswith((".", "~", os.sep)) and not os.path.isdir(name):
        raise InputError(f"--model is {name}, but there is no such folder")
    import transformers  # This takes seconds, so mistakes in the other arguments are found first.

    transformers.logging.set_verbosity_error()
    options = {"trust_remote_code": False}
    try:
        network, report = transformers.AutoModelForCTC.from_pretrained(
            name, output_loading_info=True, **options
        )
        features = transformers.AutoFeatureExtractor.from_pretrained(name, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    except Exception as error:  # Each missing or damaged file raises a type of its own.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name}: not loadable as a CTC model: {reason}") from None
    if any("head" in key for key in report["missing_keys"]):
        raise InputError(f"{name} has no CTC head: choose a model that is fine-tuned for CTC")
    return network.float().eval(), features, tokenizer

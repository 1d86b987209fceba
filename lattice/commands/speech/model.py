"""A Hugging Face CTC model or Parakeet transducer: its tokens, and its frames for some audio."""

import math
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from tqdm import tqdm

from lattice.commands.speech.sound import Recording, Samples
from lattice.errors import InputError

_TRANSDUCERS = {"parakeet_rnnt": "ParakeetForRNNT", "parakeet_tdt": "ParakeetForTDT"}

_CONTEXT = 0.1
"""The share of a window at each end that is only context: its frames come from a neighbour."""

_PROBE = 10_240
"""Samples. The usual lengths of a frame all divide this."""


class Model:
    """`name` is a model of the Hugging Face Hub, or a folder that holds one.

    Attributes:
        network, tokenizer: as transformers loads them.
        rate: the samples in a second that it expects.
        hop: the samples of a frame.
        tokens: the name of each of its C classes.
        blank: the blank's class.
        delimiter: the token between words, or None if it has none, as with word pieces.
    """

    def __init__(self, name: str, device: str | None = None) -> None:
        self.network, self._features, self.tokenizer = _load(name)
        config = self.network.config
        self.is_transducer = config.model_type in _TRANSDUCERS
        try:
            self.network.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        except (AssertionError, RuntimeError) as error:
            raise InputError(f"--device is {device!r}, which torch refuses: {error}") from None
        self.rate: int = self._features.sampling_rate
        # Configs state the length of a frame in many ways, and some not at all, so measure it.
        short, long = (self._run(np.zeros(size, np.float32)) for size in (_PROBE, 2 * _PROBE))
        self.hop = round(_PROBE / (len(long) - len(short)))

        # A tokenizer may have tokens that the network has no class for, and the other way round.
        names = {at: token for token, at in self.tokenizer.get_vocab().items()}
        classes = config.vocab_size if self.is_transducer else short.shape[1]
        self.tokens: list[str] = [names.get(at, f"<{at}>") for at in range(classes)]
        named = getattr(self.tokenizer, "word_delimiter_token", None)
        delimiters = [] if named is None else [str(named), " "]
        self.delimiter = next((each for each in delimiters if each in self.tokens), None)
        self.blank, *self._other_blanks = self._find_blanks()

    def _find_blanks(self) -> list[int]:
        """The blank is the padding token, but models converted from fairseq may use `<s>`."""
        tokenizer, config = self.tokenizer, self.network.config
        if (blank := getattr(config, "blank_token_id", None)) is not None:
            return [blank]
        named = config.pad_token_id, tokenizer.pad_token_id, tokenizer.bos_token_id
        known = {at: self.tokens[at] for at in named if at in range(len(self.tokens))}
        letters = {token for token in known.values() if len(token) == 1 and token.isalpha()}
        if blanks := [at for at, token in known.items() if token not in {*letters, self.delimiter}]:
            return blanks
        raise InputError("the model names no padding token, so its blank is unknown")

    def hear(self, samples: Samples) -> torch.Tensor:
        """Return [T, C] log-probabilities of `tokens`, or a transducer's [T, H] encoded frames.

        Frame t begins at sample `t * hop`.
        """
        heard = self._run(samples)[: math.ceil(len(samples) / self.hop)]
        if not self.is_transducer:
            heard[:, self.blank] = heard[:, [self.blank, *self._other_blanks]].logsumexp(1)
            heard[:, self._other_blanks] = -math.inf
        return heard

    def listen(self, recording: Recording, window: float) -> Iterator[torch.Tensor]:
        """Yield what `hear` makes of a whole recording, piece by piece.

        Each window of `window` seconds begins on a frame, so however many there are, no time is
        gained or lost.
        """
        read = recording.reader(self.rate)
        frames = math.ceil(recording.size_at(self.rate) / self.hop)
        size = max(round(window * self.rate / self.hop), 1)
        context, done = math.ceil(size * _CONTEXT), 0
        with progress_bar(recording, recording.path.name) as progress:
            while done < frames:
                # The last window reaches back, as a model hears little in a short one.
                first = max(min(done - context, frames - size), 0)
                end = frames if first + size >= frames else first + size - context
                heard = self.hear(read(first * self.hop, (first + size) * self.hop))
                if end <= done or (end < frames and len(heard) < end - first):
                    raise InputError(f"--window is {window}, which is too short for this model")
                yield heard[done - first : end - first]
                done = end
                progress.update(progress.total * done // frames - progress.n)

    @torch.no_grad()
    def _run(self, samples: Samples) -> torch.Tensor:
        samples = np.pad(samples, (0, max(_PROBE - len(samples), 0)))
        inputs = self._features(samples, sampling_rate=self.rate, return_tensors="pt")
        inputs = inputs.to(self.network.device)
        if self.is_transducer:
            encoded: torch.Tensor = self.network.get_audio_features(**inputs).pooler_output
            return encoded[0]
        logits: torch.Tensor = self.network(**inputs).logits
        return logits[0].log_softmax(1).cpu()


def progress_bar(recording: Recording, title: str) -> Any:
    """It counts the seconds of audio, and shows only on a terminal."""
    return tqdm(total=math.ceil(recording.seconds), desc=title, unit="s", leave=False, disable=None)


def _load(name: str) -> tuple[Any, Any, Any]:
    if name.startswith((".", "~", os.sep)) and not os.path.isdir(name):
        raise InputError(f"--model is {name}, but there is no such folder")
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    options = {"trust_remote_code": False}
    try:
        kind = transformers.AutoConfig.from_pretrained(name, **options).model_type
        loader = getattr(transformers, _TRANSDUCERS.get(kind, "AutoModelForCTC"))
        network, report = loader.from_pretrained(name, output_loading_info=True, **options)
        features = transformers.AutoFeatureExtractor.from_pretrained(name, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    except Exception as error:  # Each missing or damaged file raises a type of its own.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name}: not loadable as a CTC model or a Parakeet: {reason}") from None
    if any("head" in key for key in report["missing_keys"]):
        raise InputError(f"{name} has no CTC head: choose a model that is fine-tuned for CTC")
    return network.float().eval(), features, tokenizer

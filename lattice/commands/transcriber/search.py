"""The decoder that suits a model, as a function from its frames to words."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lattice.commands.speech.model import Model
from lattice.commands.speech.timing import Word
from lattice.commands.speech.transcript import is_unspaced
from lattice.decode import Hypothesis, LanguageModel, TransducerDecoder, ctc_decoder

Search = Callable[[Tensor], list[Word]]
"""The words' times count the frames."""

_STOPS = ".,;:!?…»\u3001\u3002\uff01\uff0c\uff1f"


def make_search(
    model: Model, lm: LanguageModel | None, hotwords: Sequence[Any], tuning: dict[str, Any]
) -> Search:
    make = _transducer_decoder if model.is_transducer else _ctc_decoder
    decoder = make(model, lm, tuning)

    @torch.no_grad()
    def search(frames: Tensor) -> list[Word]:
        (found,) = decoder(frames[None], hotwords=hotwords)
        return _words(found[0]) if found else []

    return search


def _ctc_decoder(model: Model, lm: LanguageModel | None, tuning: dict[str, Any]) -> Any:
    """The tokenizer spells best, but a network may have classes that it lacks."""
    if len(model.tokens) - (model.blank == len(model.tokenizer)) <= len(model.tokenizer):
        return ctc_decoder(model.tokenizer, lm, blank=model.blank, **tuning)
    delimiter = model.delimiter
    return ctc_decoder(model.tokens, lm, blank=model.blank, word_delimiter=delimiter, **tuning)


def _transducer_decoder(model: Model, lm: LanguageModel | None, tuning: dict[str, Any]) -> Any:
    network = model.network

    def predictor(tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
        """The search wants the hypotheses on a state's first axis, and an LSTM on its second."""
        state = state and tuple(each.transpose(0, 1).contiguous() for each in state)
        output, state = network.decoder.lstm(network.decoder.embedding(tokens[:, None]), state)
        projected = network.decoder.decoder_projector(output[:, 0])
        return projected, tuple(each.transpose(0, 1) for each in state)

    def joiner(frames: Tensor, outputs: Tensor) -> Any:
        return network.joint(encoder_hidden_states=frames, decoder_hidden_states=outputs)

    tuning = {
        "blank": model.blank,
        "durations": getattr(network.config, "durations", None),
        **tuning,
    }
    return TransducerDecoder(predictor, joiner, model.tokenizer, lm, **tuning)


def _words(found: Hypothesis) -> list[Word]:
    """A word is shown after a space if the text has one there."""
    words, at = list[Word](), 0
    for word, (start, end), score in zip(found.words, found.spans, found.confidences, strict=True):
        begin, at = at, found.text.index(word, at) + len(word)
        is_apart = found.text[begin].isspace() if begin else not is_unspaced(word[0])
        shown = " " * is_apart + word
        if words and not word.strip(_STOPS):  # As in French, where a space comes before some.
            words[-1] = words[-1]._replace(shown=words[-1].shown + shown)
        else:
            words.append(Word(word, start, end, round(score, 3), shown))
    return words

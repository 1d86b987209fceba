"""A transducer's decoder and its streams: their options, their input, and their results."""

import math
import sys
from typing import Any, NoReturn

import torch
from torch import Tensor

from lattice._checks import (
    Integers,
    flag,
    floating,
    length_vector,
    number,
    one_of,
    require_known_format,
    whole,
)
from lattice.decode.decoder import read_beam
from lattice.decode.hotword_lists import BatchHotwords, GivenHotwords, for_each_sequence
from lattice.decode.hypothesis import Hypothesis
from lattice.decode.language_model import LanguageModel
from lattice.decode.text import Text
from lattice.decode.token_scorer import TokenScorer
from lattice.decode.transducer.batch import search_batch
from lattice.decode.transducer.model import Joiner, Model, Predictor
from lattice.decode.transducer.results import Transcript, best_hypotheses
from lattice.decode.transducer.search import BeamSearch, GreedySearch, Rules
from lattice.engine.validation import on_host, require_lengths
from lattice.errors import InputError
from lattice.graphs.io.textfiles import FilePath
from lattice.losses.transducer.skipping import (
    Durations,
    read_tdt_durations,
    refuse_beside_durations,
)

FORMAT_VERSION = 1
"""Of a pickled decoder. Every earlier version must stay readable."""

_BEAM_FOR_EACH_ACTIVE = 1.5
_USUAL_COSTS = {"word": 5.0, "token": 3.0}
"""About the nats that a language model takes from each."""


class TransducerDecoder:
    """Greedy and beam search for any transducer, with language models and hotwords.

    `decoder(encoded, lengths=None, *, nbest=1, hotwords=())` takes the encoder's [B, T, H] frames,
    and returns for each sequence a list of up to `nbest` hypotheses with distinct words, best
    first. A hypothesis scores the sum of its surviving paths, and its bonuses. Tokens, `lm`,
    hotwords and their options are those of `ctc_decoder`, with lower weights for `lm` by default.

    Args:
        predictor: from [N] tokens and a state to an [N, H] output and the next state. It begins
            with blanks and None. A state is a nest of tensors whose axis 0 is the hypothesis.
        joiner: from [N, H] frames and [N, H] outputs to [N, V] logits, and then those of the
            `durations`.
        durations: those of a token-and-duration transducer, as in `tdt_loss`.
        variant: "regular", or "modified" if a token also advances the frame.
        max_active: a node is dropped if so many that are as far on score more. With `None`, the
            search is by default exhaustive.
        beam: and so is one that lies more than this below the best of those. By default it is 1.5
            times `max_active`.
        token_credit: while pruning, a token is forgiven the cost of the likeliest one, up to this
            much. In noise, a path that has fallen silent would otherwise win.
        max_symbols: the most tokens at one frame.
        exact_end: whether TDT's paths must end with a blank that lands on the length, as in its
            loss, and not with any move that gets there or further. By default, if `max_active` is
            `None`.
        word_score: by default it offsets the usual cost of `lm`: 5 times `lm_weight` for a word,
            or 3 times for a token.
        lodr: a model of tokens, whose log-probabilities are subtracted with `lodr_weight`.

    >>> def predictor(tokens, state):  # It knows only the last token, and forbids that one.
    ...     return -99.0 * (torch.eye(3) * torch.tensor([1, 1, 0]))[tokens], None
    >>> decoder = TransducerDecoder(predictor, torch.add, ["▁a", "b", "<blank>"])
    >>> encoded = torch.tensor([[[9.0, 0, 5], [0, 0, 9], [0, 9, 5]]])
    >>> decoder(encoded)[0][0].text, decoder.greedy(encoded)[0][0].spans
    ('ab', [(0, 3)])
    """

    __slots__ = "_model", "_rules", "_texts"  # So that `decoder.beam = 5` is an error.

    def __init__(
        self,
        predictor: Predictor,
        joiner: Joiner,
        tokens: Any,
        lm: LanguageModel | FilePath | None = None,
        *,
        blank: int | None = -1,
        durations: Durations | None = None,
        variant: str = "regular",
        max_active: int | None = 4,
        beam: float | None = None,
        token_credit: float = 1.0,
        max_symbols: int = 10,
        exact_end: bool | None = None,
        word_delimiter: str | None = "|",
        lm_unit: str = "word",
        lm_weight: float = 0.2,
        word_score: float | None = None,
        unknown_score: float = -0.25,
        hotword_weight: float | None = None,
        lodr: LanguageModel | FilePath | None = None,
        lodr_weight: float = 0.1,
    ) -> None:
        for name, each in ("predictor", predictor), ("joiner", joiner):
            if not callable(each):
                raise InputError(
                    f"{name} must be a module or a function, but is {type(each).__name__}"
                )
        is_modified = one_of(variant, "variant", ("regular", "modified")) == "modified"
        skips = () if durations is None else read_tdt_durations(durations)
        refuse_beside_durations(variant=is_modified and bool(skips))
        most = math.inf if max_active is None else whole(max_active, "max_active", least=1)
        is_exact = max_active is None if exact_end is None else flag(exact_end, "exact_end")
        lm_weight = number(lm_weight, "lm_weight", least=0)
        if word_score is None and lm is not None:
            word_score = lm_weight * _USUAL_COSTS[one_of(lm_unit, "lm_unit", tuple(_USUAL_COSTS))]
        spelling: dict[str, Any] = {"blank": blank, "word_delimiter": word_delimiter}
        text = Text(
            tokens,
            lm,
            **spelling,
            lm_unit=lm_unit,
            lm_weight=lm_weight,
            word_score=word_score,
            unknown_score=unknown_score,
            hotword_weight=hotword_weight,
        )
        text.refuse_doubts()
        texts, weight = [text], -number(lodr_weight, "lodr_weight", least=0)
        if lodr is not None:
            texts.append(
                Text(tokens, lodr, **spelling, lm_unit="token", lm_weight=weight, word_score=0.0)
            )
            texts[1].refuse_doubts()
        rules = Rules(
            blank=text.tokens.blank,
            durations=skips,
            token_frames=int(is_modified),
            max_symbols=whole(max_symbols, "max_symbols", least=1),
            beam=_BEAM_FOR_EACH_ACTIVE * most if beam is None else read_beam(beam),
            max_active=int(min(most, sys.maxsize)),
            exact_end=is_exact and bool(skips),
            token_credit=number(token_credit, "token_credit", least=0),
        )
        self._set_up(predictor, joiner, texts, rules)

    def _set_up(
        self, predictor: Predictor, joiner: Joiner, texts: list[Text], rules: Rules
    ) -> None:
        self._model = Model(predictor, joiner, texts[0].tokens, len(rules.durations))
        self._texts, self._rules = texts, rules

    def __call__(
        self,
        encoded: Tensor,
        lengths: Integers | None = None,
        *,
        nbest: int = 1,
        hotwords: BatchHotwords = (),
    ) -> list[list[Hypothesis]]:
        return self._decode(BeamSearch, encoded, lengths, hotwords, whole(nbest, "nbest", least=1))

    def greedy(
        self, encoded: Tensor, lengths: Integers | None = None, *, hotwords: BatchHotwords = ()
    ) -> list[list[Hypothesis]]:
        """Take the best class at each node, and apart from that the best duration.

        Each list has one hypothesis, which scores its one path. Bonuses choose among the tokens,
        but never between a token and the blank.
        """
        return self._decode(GreedySearch, encoded, lengths, hotwords, 1)

    def stream(self, hotwords: GivenHotwords = (), *, greedy: bool = False) -> "TransducerStream":
        """Begin a sequence whose frames come in chunks."""
        stream = TransducerStream()
        stream._search = self._start(
            GreedySearch if flag(greedy, "greedy") else BeamSearch, hotwords
        )
        stream._model, stream._transcript = self._model, Transcript(self._texts[0])
        return stream

    def _start(self, kind: type[BeamSearch], hotwords: GivenHotwords) -> BeamSearch:
        text, *subtracted = self._texts
        return kind(
            self._rules,
            [TokenScorer(text, hotwords), *[TokenScorer(each, ()) for each in subtracted]],
        )

    def _decode(
        self,
        kind: type[BeamSearch],
        encoded: Tensor,
        lengths: Integers | None,
        hotwords: BatchHotwords,
        nbest: int,
    ) -> list[list[Hypothesis]]:
        ends = _read_frames(encoded, lengths, "encoded", "B, T, H")
        lists = for_each_sequence(hotwords, len(ends))
        searches = [self._start(kind, lists[at % len(lists)]) for at in range(len(ends))]
        search_batch(self._model, searches, encoded, 0, ends)
        return [best_hypotheses(each, end, nbest) for each, end in zip(searches, ends, strict=True)]

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "predictor": self._model.predictor,
            "joiner": self._model.joiner,
            "texts": [each.arguments for each in self._texts],
            "rules": self._rules._asdict(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(state, "decoder", FORMAT_VERSION)
        texts = [Text(**each) for each in state["texts"]]
        self._set_up(state["predictor"], state["joiner"], texts, Rules(**state["rules"]))


class TransducerStream:
    """One sequence, decoded in chunks of any size. `TransducerDecoder.stream` makes it.

    The result is that of decoding all the chunks at once. It belongs to one thread at a time, and
    does not pickle.

    >>> def predictor(tokens, state):
    ...     return torch.zeros(len(tokens), 3), None
    >>> tokens, encoded = ["▁a", "b", "<blank>"], 9 * torch.eye(3)[[0, 2, 1]]
    >>> stream = TransducerDecoder(predictor, torch.add, tokens, variant="modified").stream()
    >>> stream.feed(encoded[:1]).text, stream.feed(encoded[1:]).text, stream.finish()[0].text
    ('a', 'ab', 'ab')
    """

    _model: Model
    _search: BeamSearch
    _transcript: Transcript
    _frames, _is_open = 0, True

    def feed(self, chunk: Tensor) -> Hypothesis:
        """Take [T, H] more frames, and return the best hypothesis so far.

        Later chunks may change any of its words, and its score is provisional. A refused chunk
        leaves the stream as it was, but an error in the predictor or the joiner ends it.
        """
        self._require_open()
        (count,) = _read_frames(chunk, None, "chunk", "T, H")
        self._is_open = False
        search_batch(self._model, [self._search], chunk[None], self._frames, [self._frames + count])
        self._frames, self._is_open = self._frames + count, True
        return self._transcript.best_so_far(self._search, self._frames)

    def finish(self, nbest: int = 1) -> list[Hypothesis]:
        """End the sentence, and return up to `nbest` hypotheses, best first."""
        nbest = whole(nbest, "nbest", least=1)
        self._require_open()
        self._is_open = False
        return best_hypotheses(self._search, self._frames, nbest)

    def _require_open(self) -> None:
        if not self._is_open:
            raise InputError("this stream is finished: make another with decoder.stream()")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a stream cannot be pickled or copied, but its decoder and results can")


def _read_frames(encoded: Tensor, lengths: Integers | None, name: str, axes: str) -> list[int]:
    """Return each sequence's length. Without a B among the `axes`, there is one."""
    is_batch = axes.startswith("B")
    frames = floating(encoded, name, axes) if is_batch else floating(encoded, name, axes)[None]
    size, count, _ = frames.shape
    given = length_vector([count] * size if lengths is None else lengths, "lengths", size)
    sizes, is_nan = on_host(given, frames.detach().amax(2).isnan())
    require_lengths(sizes, "lengths", count, f"{name} has {{}} frames")
    for at in (
        (is_nan & (torch.arange(count, device="cpu") < sizes[:, None])).nonzero()[:1].tolist()
    ):
        raise InputError(f"{name}{at[not is_batch :]} has NaN")
    return list(sizes.tolist())

"""The decoder of a CTC model, set up from its tokens."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from lattice._checks import number
from lattice.decode.decoder import Decoder
from lattice.decode.hotwords import MOST_HOPE
from lattice.decode.language_model import LanguageModel
from lattice.decode.search_graph import collapsing
from lattice.decode.text import Text
from lattice.graphs.io.textfiles import FilePath
from lattice.graphs.language.lexicon import Lexicon

_BEAM, _NARROWING = 8.0, 0.5
"""The default with a language model: see `narrowing` in `Problem`."""


def ctc_decoder(
    tokens: Iterable[str] | Mapping[str, int] | FilePath | Any,
    lm: LanguageModel | FilePath | None = None,
    *,
    lexicon: Lexicon | FilePath | Mapping[str, Any] | Iterable[str] | None = None,
    blank: int | None = None,
    word_delimiter: str | None = "|",
    lm_unit: str = "word",
    lm_weight: float = 0.5,
    word_score: float | None = None,
    unknown_score: float = -1.5,
    beam: float | None = None,
    max_active: int | None = 100,
    hotword_weight: float | None = None,
) -> Decoder:
    """Return a `Decoder` of a CTC model's log-probabilities. Its other options are as there.

    Args:
        tokens: a Hugging Face tokenizer, each column's token, a dict from tokens to columns, or a
            file such as `tokens.txt` or `vocab.json`. Those such as `<pad>` spell nothing.
        lm: a `LanguageModel`, or an ARPA file's path.
        lexicon: the only words that may be found, besides hotwords: a list or a file of them, or a
            `Lexicon` whose phones are tokens, or a file or dict of such spellings. Without it,
            any spelling is a word.
        blank: the blank's column. It may count from the end, or be `len(tokens)`. By default it is
            the token with a name such as `<blank>` or `<pad>`, or else a table's first.
        word_delimiter: a table's token between words. `"|"` is an ordinary character where a space
            or the pieces mark words. `None` says that nothing does. Words then end wherever `lm`
            or `lexicon` finds best, as they always may in a script such as Chinese.
        lm_unit: `"word"`, or `"token"` if `lm` is a model of the letters or pieces.
        word_score: the bonus for each of those units, which offsets their cost in `lm`. By default
            it is 1.5 for a word, 0.75 for a token, and 0 without `lm`.
        unknown_score: a word that `lm` lacks scores as a rare word would, and this for each of its
            letters, unless it is a hotword or in `lexicon`. `-math.inf` forbids such words.
        beam: by default it is 8, and with `lm` it narrows by up to half as the candidates near
            `max_active`. One that you give is kept.

    >>> scores = torch.tensor([[[0.1, 0, 0.9, 0], [0.6, 0, 0, 0.4]]]).log()
    >>> decoder = ctc_decoder(["<pad>", "|", "a", "b"])
    >>> decoder(scores)[0][0].text, decoder(scores, hotwords=["ab"])[0][0].text
    ('a', 'ab')
    """
    decoder = Decoder.__new__(Decoder)
    text = set_up_for_ctc(
        decoder,
        _BEAM if beam is None else beam,
        max_active,
        _NARROWING if beam is None and lm is not None and lm_weight != 0 else 0.0,
        tokens=tokens,
        lm=lm,
        lexicon=lexicon,
        blank=blank,
        word_delimiter=word_delimiter,
        lm_unit=lm_unit,
        lm_weight=number(lm_weight, "lm_weight", least=0),
        word_score=word_score,
        unknown_score=unknown_score,
        hotword_weight=hotword_weight,
    )
    text.refuse_doubts()
    return decoder


def set_up_for_ctc(
    decoder: Decoder, beam: float, max_active: int | None, narrowing: float = 0.0, **given: Any
) -> Text:
    """Its graph writes tokens, and the text makes words of them as they come."""
    decoder._set_limits(beam, max_active)
    text = Text(**given)
    decoder._graph = collapsing(text.outputs, text.tokens.blank, text.is_silent)
    decoder._hotwords = text.hotwords
    text.hotwords.most_hope = min(beam / 2, MOST_HOPE)  # More costs time, and finds no more.
    decoder._arguments |= text.arguments | {"narrowing": narrowing}
    return text


_CTCDecoder = Decoder  # The name that format 1 has for what `ctc_decoder` returns.
torch.serialization.add_safe_globals([(Decoder, f"{__name__}._CTCDecoder")])

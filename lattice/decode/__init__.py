"""From scores to words: a pruned search over any graph, with a language model and hotwords."""

from lattice.decode.ctc import ctc_decoder
from lattice.decode.decoder import Decoder
from lattice.decode.hotword_lists import read_hotwords
from lattice.decode.hypothesis import Hypothesis
from lattice.decode.language_model import LanguageModel
from lattice.decode.mwer import mwer_loss
from lattice.decode.prefix_scorer import CTCPrefixScorer
from lattice.decode.stream import Stream
from lattice.decode.transducer.decoder import TransducerDecoder, TransducerStream
from lattice.decode.wer import word_errors

__all__ = [
    "CTCPrefixScorer",
    "Decoder",
    "Hypothesis",
    "LanguageModel",
    "Stream",
    "TransducerDecoder",
    "TransducerStream",
    "ctc_decoder",
    "mwer_loss",
    "read_hotwords",
    "word_errors",
]

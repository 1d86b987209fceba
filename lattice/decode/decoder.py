"""The decoder of any graph."""

import functools
import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, TypeVar

import numpy as np
import torch

from lattice._checks import Integers, instance, length_vector, number, require_known_format, whole
from lattice.decode.decoding import Decoding, in_blocks, read_scores
from lattice.decode.hotword_lists import BatchHotwords, GivenHotwords, for_each_sequence
from lattice.decode.hotwords import MOST_HOPE, HotwordCompiler
from lattice.decode.hypothesis import Hypothesis
from lattice.decode.keys import alphabet
from lattice.decode.language_model import LanguageModel, as_language_model, doubt_own_scores
from lattice.decode.scoring import Weights, WordScorer, check_words
from lattice.decode.search_graph import arrange
from lattice.decode.stream import Stream, open_stream
from lattice.decode.tree import BARE
from lattice.decode.vocabulary import Vocabulary
from lattice.engine.backends import searcher
from lattice.engine.validation import require_lengths
from lattice.errors import InputError, warn
from lattice.graphs.core.arcs import EPSILON, LARGEST_INDEX, Arcs
from lattice.graphs.graph import Graph, word_weight_of
from lattice.graphs.io.textfiles import FilePath
from lattice.kernels.interface.search import NONE, Array, Problem, Spelling
from lattice.limits import limit_on, size_limits

FORMAT_VERSION = 1
"""Of a pickled decoder. Every earlier version must stay readable."""

Result = TypeVar("Result")


_WHOLE_WORDS = Spelling(
    has_letters=np.zeros(0, bool),
    form=np.zeros(0, np.uint8),
    first=np.zeros(2, np.int32),
    text=np.zeros(0, np.int32),
    alphabet=alphabet(" ", False, False),
    tree=BARE,
    has_quotes=False,
    letter_weight=-np.inf,
    unlisted_guess=0.0,
)


class Decoder:
    """A pruned search for the best words that a graph writes.

    A hypothesis scores its best path, plus `lm_weight` times the natural log of its probability in
    `lm`, plus `word_score` for each word, plus its hotwords' bonuses. The search runs on the CPU,
    with a batch's sequences on as many threads as torch uses. Scores on a GPU are copied.

    `decoder(scores, lengths=None, *, nbest=1, hotwords=())` takes [B, T, C] scores, and returns for
    each sequence a list of up to `nbest` hypotheses with distinct texts, best first. If the beam
    loses every path that can end, the search is repeated more widely. The list is
    empty if there is no path. A hotword is a word or a phrase, or a pair of that and its bonus.
    `hotwords` is one list of them, or B lists.

    Args:
        graph: its output labels are the words, or its labels if it has none. It may have epsilons.
            Its weights are read now, so make a new decoder when learned ones have changed.
        lm: a `LanguageModel` or an ARPA file's path. Words are matched by the graph's symbols.
        beam: at each step, what lies more than this below the best is dropped.
        max_active: and so is all but this many. `None` sets no limit.
        hotword_weight: the bonus of a hotword that has none of its own. By default it is 2 for each
            letter, up to 12, as a short word with a large bonus is heard everywhere. Over
            a graph, a bonus counts at most as much as `beam`, or 12 if that is more.
        silence: labels that belong to no word, such as a blank. A word's span runs from the arc
            that writes it to its last other label before the next word.

    >>> arcs = [(0, 0, 0), (0, 1, 1), (1, 1, 1), (1, 0, 0)]
    >>> graph = Graph.from_arcs(arcs, final=0, output_labels=[-1, 0, -1, -1], output_symbols=["hi"])
    >>> scores = torch.tensor([[[0.0, -2], [-1, 0], [0, -3]]])
    >>> Decoder(graph)(scores, nbest=2)
    [[Hypothesis('hi', score=0), Hypothesis('', score=-1)]]
    """

    __slots__ = "_arguments", "_graph", "_hotwords"  # So that `decoder.beam = 5` is an error.

    def __init__(
        self,
        graph: Graph,
        lm: LanguageModel | FilePath | None = None,
        *,
        lm_weight: float = 1.0,
        word_score: float = 0.0,
        beam: float = 16.0,
        max_active: int | None = 2000,
        hotword_weight: float | None = None,
        silence: Iterable[int] = (),
    ) -> None:
        for doubt in doubt_own_scores(lm := as_language_model(lm)):
            raise InputError(doubt)
        self._set_up(graph, lm, lm_weight, word_score, beam, max_active, hotword_weight, silence)

    def _set_up(
        self,
        graph: Graph,
        lm: LanguageModel | None,
        lm_weight: float,
        word_score: float,
        beam: float,
        max_active: int | None,
        hotword_weight: float | None,
        silence: Iterable[int],
    ) -> None:
        instance(graph, Graph, "graph")
        weights = Weights(number(lm_weight, "lm_weight", least=0), number(word_score, "word_score"))
        self._set_limits(beam, max_active)
        if not isinstance(silence, Iterable):
            raise InputError(f"silence is {silence!r}, but must be a list of labels")
        silence = [whole(label, "a label in silence") for label in silence]
        arcs = Arcs(*(getattr(graph, name).numpy(force=True) for name in Arcs._fields))
        outputs, vocabulary = _words_of(graph, lm, weights)
        if lm is not None:
            arcs = arcs._replace(weight=arcs.weight - word_weight_of(graph) * (outputs >= 0))
        self._graph = arrange(arcs, outputs, silence, None if lm else weights.word_score)
        self._hotwords = HotwordCompiler(vocabulary, hotword_weight)
        # A graph may write a word before it is heard, so a larger bonus would prune all else.
        self._hotwords.most_bonus = max(self._arguments["beam"], MOST_HOPE)
        self._arguments |= {"hotword_weight": self._hotwords.weight}
        self._arguments |= {"lm_weight": weights.lm_weight, "word_score": weights.word_score}
        self._arguments |= {"graph": graph, "lm": lm, "silence": silence}

    def _set_limits(self, beam: float, max_active: int | None) -> None:
        self._arguments: dict[str, Any] = {
            "beam": read_beam(beam),
            "max_active": None if max_active is None else whole(max_active, "max_active", least=1),
        }

    def __call__(
        self,
        scores: torch.Tensor,
        lengths: Integers | None = None,
        *,
        nbest: int = 1,
        hotwords: BatchHotwords = (),
    ) -> list[list[Hypothesis]]:
        nbest = whole(nbest, "nbest", least=1)
        finish = functools.partial(Decoding.hypotheses, nbest=nbest)
        return self._search(scores, lengths, hotwords, nbest, finish)

    def lattices(
        self,
        scores: torch.Tensor,
        lengths: Integers | None = None,
        *,
        beam: float | None = None,
        hotwords: BatchHotwords = (),
    ) -> list[Graph]:
        """Return for each sequence an acceptor of the words that came within `beam` of the best.

        It has no cycles or epsilons. A hypothesis has one path, whose weights add up to its score.
        `beam` is at most the search's. One that would make a vast lattice is refused. By default,
        each lattice has the widest that does not, and a warning says if that is narrower.
        """
        wanted = min(self._arguments["beam"], math.inf if beam is None else read_beam(beam))
        finish = functools.partial(Decoding.lattice, beam=wanted)
        found = self._search(scores, lengths, hotwords, None, finish)
        if narrowed := [each.beam for each in found if each.beam < wanted]:
            vast = f"at a beam of {wanted:g}, {len(narrowed)} of the lattices would be vast"
            if beam is not None:
                raise InputError(f"{vast}: pass beam={min(narrowed):.2g}, or none")
            warn(f"{vast}, so they have a narrower one, down to {min(narrowed):.2g}")
        return [each.graph for each in found]

    def stream(self, hotwords: GivenHotwords = ()) -> Stream:
        """Begin a sequence whose scores come in chunks."""
        return open_stream(*self._setup(hotwords))

    def _setup(self, hotwords: GivenHotwords) -> tuple[Problem, Vocabulary]:
        setup, beam = self._hotwords(hotwords), self._arguments["beam"]
        most = min(self._arguments["max_active"] or LARGEST_INDEX, LARGEST_INDEX)
        problem = setup.problem(self._graph, beam, most)
        # Where any text may be written, no score of the text is worth an unlikely token.
        if problem.spelling.letter_weight > -math.inf:
            problem = problem._replace(column_beam=beam)
        problem = problem._replace(narrowing=self._arguments.get("narrowing", 0.0))
        return problem, setup.vocabulary

    def _search(
        self,
        given: torch.Tensor,
        lengths: Integers | None,
        hotwords: BatchHotwords,
        nbest: int | None,
        finish: Callable[[Decoding], Result],
    ) -> list[Result]:
        width, tokens = len(self._graph.is_silence), self._hotwords.plain.vocabulary.tokens
        scores = read_scores(given, "scores", "B, T, C", width, tokens)
        size, steps, _ = scores.shape
        counts = [steps] * size
        if lengths is not None:
            values = length_vector(lengths, "lengths", size).numpy(force=True)
            require_lengths(values, "lengths", steps, f"scores has {steps} steps")
            counts = values.tolist()
        setups = [self._setup(own) for own in for_each_sequence(hotwords, size)]
        room = limit_on("candidates")
        todo = iter(sorted(range(size), key=lambda at: -counts[at]))
        results: dict[int, Result] = {}

        def work(is_stopped: Callable[[], bool]) -> None:
            # Each thread has limits of its own.
            with nullcontext() if limit_on("candidates") == room else size_limits(candidates=room):
                for at in todo:
                    decoding = Decoding(*setups[at % len(setups)], nbest, counts[at])
                    row = scores[at] if counts[at] == steps else scores[at, : counts[at]]
                    blocks = functools.partial(in_blocks, row, f"scores[{at}, ")
                    for block in blocks():
                        decoding.advance(block, is_stopped)
                    decoding.finish(blocks, is_stopped)
                    if is_stopped():
                        return
                    results[at] = finish(decoding)

        searcher().in_parallel(work, size, sum(counts))
        return [results[at] for at in range(size)]

    def __repr__(self) -> str:
        shown = (each for each in self._arguments.items() if each[0] not in ("tokens", "spelling"))
        options = (f"{name}={value!r:.80}" for name, value in shown)
        return f"Decoder({', '.join(options)})"

    def __getstate__(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "arguments": self._arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(state, "decoder", FORMAT_VERSION)
        from lattice.decode.ctc import set_up_for_ctc

        set_up = set_up_for_ctc if "tokens" in state["arguments"] else Decoder._set_up
        set_up(self, **state["arguments"])


def read_beam(beam: float) -> float:
    if not number(beam, "beam", finite=False) > 0:
        raise InputError(f"beam is {beam!r}, but must be positive")
    return float(beam)


def _words_of(graph: Graph, lm: LanguageModel | None, weights: Weights) -> tuple[Array, Vocabulary]:
    """Return the number of the word that each arc writes, or NONE, and the words."""
    written, symbols = graph.output_labels, graph.output_symbols
    if written is None:
        written, symbols = graph.label, graph.symbols
    labels, outputs = np.unique(np.append(EPSILON, written.numpy(force=True)), return_inverse=True)
    labels = labels[1:].tolist()
    names = {label: name for name, label in (symbols or {}).items()}
    words = [names.get(label, str(label)) for label in labels]
    if lm is not None:
        check_words(words, lm, "graph" if symbols else "graph, which has no output_symbols")
    scorer = WordScorer(lm, weights)
    scoring, guesses = scorer(words)
    return outputs[1:] + NONE, Vocabulary(
        words, scoring, guesses, scorer, _WHOLE_WORDS, labels, symbols
    )

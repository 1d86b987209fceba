"""What a search is given, and what it stores."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from lattice.kernels.cpu.arrays import Array

NONE = -1
"""No output, no word, or no event."""
UNLISTED = -2
"""A word that the vocabulary lacks, and that only its spelling names."""

wide = cast(Callable[[Any], int], np.int64)
"""Widens a stored index, as Numba would compile a function again for each type of integer."""


def _record(**fields: str) -> "np.dtype[np.void]":
    return np.dtype(list(fields.items()), align=True)


STATE = _record(
    first="i4",  # Arcs `first` to `end` take a step, sorted by label. States may share them.
    end="i4",
    epsilons_end="i4",  # Its epsilons run from `end` to here.
    rank="i4",  # No epsilon lowers it. The states of a cycle of epsilons have the same.
    rounds="i4",  # The most epsilons to follow, in one step, among the states of that rank.
    best_weight="f8",  # of the arcs that take a step
    final="f8",
)
ARC = _record(dst="i4", label="i4", output="i4", weight="f8")


class SearchGraph(NamedTuple):
    """The last state is the start. Its arcs have label 0, and are taken before the first step."""

    states: Array  # [S + 1] STATE
    arcs: Array  # [A] ARC
    is_silence: Array  # [C] bool: whether a step on that label belongs to no word
    loops_write: bool  # If not, an arc from a state to itself has no output, whatever it says.


class Automaton(NamedTuple):
    """Scores words one by one. A word that has no arc at a state is tried at `shorter`.

    One that has none at state 0 scores 0, and stays there.
    """

    first: Array  # [S + 1] int32: where each state's arcs begin
    word: Array  # [A] int32, rising within a state
    weight: Array  # [A] float64
    dst: Array  # [A] int32
    shorter: Array  # [S] int32
    back_off: Array  # [S] float64: the weight of going to `shorter`


NODE = _record(
    first_child="i4",  # The next node's is the end of its children.
    first_word="i4",  # Likewise, for the words that are spelled by the way to this node.
    advance="f8",  # A guess at the word's score, which is paid early and taken back at its end.
)
OUTSIDE = 1
"""The node of every spelling that a tree lacks. The root is node 0."""


class Tree(NamedTuple):
    """Spellings, in which words with the same beginning share nodes."""

    nodes: Array  # [N + 1] NODE
    letter: Array  # [N] int32: the last on the way to each node, rising among siblings
    word: Array  # [E] int32
    weight: Array  # [E] float64: of spelling the word that way


class Spelling(NamedTuple):
    """How the graph's P outputs spell words. If P is 0, each output is a whole word."""

    ends_word: Array  # [P] bool: whether the word before ends here, ahead of the output's letters
    first: Array  # [P + 1] int32: where each output's letters begin
    letters: Array  # int32
    tree: Tree
    letter_weight: float  # Any other spelling is a word too, with this weight for each letter.
    unlisted_guess: float  # about what such a word scores besides


class Scoring(NamedTuple):
    """What each of W words scores. Entry W serves all others."""

    model: Automaton
    model_word: Array  # [W + 1] int32: the word as the language model numbers it
    bonus: Array  # [W + 1] float64: what it scores besides
    model_weight: float
    end: int  # the model's word for the end of a sentence
    start: int  # the model's first state
    start_score: float


class Hotwords(NamedTuple):
    phrases: Automaton  # Its weights are the bonuses.
    tree: Tree  # The spellings of the phrases' words, which may be numbered from W on.
    model_word: Array  # int32: as in `Scoring`, for those from W on
    bonus: Array  # float64: likewise
    gain: float  # the most that one output can add to a score through these


class Problem(NamedTuple):
    """Everything that a search is given, but for the scores."""

    graph: SearchGraph
    spelling: Spelling
    scoring: Scoring
    hotwords: Hotwords
    gain: float  # An arc is not tried if it is outside the beam even with this much for its output.
    beam: float
    max_active: int


CANDIDATE = _record(
    score="f8",
    # Where it is. Candidates that agree in these five have the same future.
    state="i4",
    node="i4",  # in `Spelling.tree`
    hot_node="i4",  # in `Hotwords.tree`
    history="i4",  # the state of `Scoring.model`
    phrase="i4",  # the state of `Hotwords.phrases`
    # How it came there.
    letters="i4",  # of the word that is being spelled
    event="i4",  # its last in the trace
    end="i4",  # one more than its last step that was not silence
    sounded="i4",  # how many such steps it has taken since its last output
    heard="f4",  # the sum of their labels' probabilities
    shape="u8",  # a hash of its outputs and rivals, without their steps
)

EVENT = _record(
    before="i4",  # the event before this one, which is stored before it
    rival="i4",  # in a meeting, the last event of the way that lost
    output="i4",  # or MEETING, or NONE at the end of the sequence
    word="i4",  # that ended here, or NONE
    step="i4",  # at which the output was written, or after which the ways met
    end="i4",  # the candidate's until then; in a meeting, the rival's
    sounded="i4",  # likewise; in a meeting, the rival's less the winner's
    heard="f4",  # likewise
    serial="i4",  # tells it from the other events of its step, however the trace is moved
    deficit="f8",  # how far behind the rival was; for an output, the closest that differs there
)
MEETING = -2

PROGRESS = _record(
    step="i8",  # the next to take; -1 for the start's arcs
    live="i8",  # how many of `Memory.live` are in use
    fresh="i8",  # and so on
    events="i8",
    queued="i8",
    serial="i8",  # of the next event
    collect_at="i8",  # the number of events at which the trace is next cleaned
    # Only while a step is being taken.
    best="f8",  # among the fresh candidates that can go on
    cutoff="f8",  # A lower score cannot survive.
    trim_at="i8",  # the number of fresh candidates at which `max_active` next raises the cutoff
)


class Memory(NamedTuple):
    """There is room for N candidates."""

    progress: Array  # [1] PROGRESS
    live: Array  # [N] CANDIDATE: after the last step, best first
    fresh: Array  # [N] CANDIDATE: after the step that is being taken
    table: Array  # [2N] int32: finds a fresh candidate by where it is; N is a power of two
    slots: Array  # [N] int32: each fresh candidate's place in the table
    turns: Array  # [N] int64: when its epsilons are due, or NONE
    queue: Array  # [N] int32: a heap of the fresh candidates whose epsilons are due
    scratch: Array  # [N] float64
    columns: Array  # [C] int32: the step's likeliest, in falling order
    odds: Array  # [C] float32: each column's probability at this step, over the likeliest's
    trace: Array  # EVENT


# Why a kernel returned.
DONE, PAUSED, NEEDS_CANDIDATES, NEEDS_EVENTS = range(4)

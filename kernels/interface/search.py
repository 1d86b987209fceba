"""The pruned search: what it is given, what it finds, and what a back end offers for it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

NONE = -1
"""No output, no word, or no event."""
UNLISTED = -2
"""A word that the vocabulary lacks, and that only its spelling names."""


def record(**fields: str) -> "np.dtype[np.void]":
    """An index is unsigned where it can be, which spares the test for counting from the end."""
    return np.dtype(list(fields.items()), align=True)


STATE = record(
    first="i4",  # Arcs `first` to `end` take a step, sorted by label. States may share them.
    end="i4",
    epsilons_end="i4",  # Its epsilons run from `end` to here.
    level="i4",  # No epsilon lowers it. The states of a cycle of epsilons have the same.
    rounds="i4",  # The most epsilons to follow, in one step, among the states of that level.
    best_weight="f8",  # of the arcs that take a step
    final="f8",
)
ARC = record(dst="i4", label="i4", output="i4", weight="f8")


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


NODE = record(
    first_child="u4",  # The next node's is the end of its children.
    first_word="u4",  # Likewise, for the words that are spelled by the way to this node.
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


LETTER, UNSPACED, MARK, APOSTROPHE, SPACE, CUT, BYTE = range(7)
"""The kinds of character. UNSPACED is a letter of a script without spaces, and MARK is punctuation.
CUT ends a word where the text shows nothing. A BYTE is part of a character in UTF-8, and is held as
the lone surrogate U+DC80 to U+DCFF."""
CHARACTER = record(
    kind="i4",
    first="i4",  # where its letters begin in `Alphabet.letters`
    size="i4",  # how many they are, or 0 if its one letter is itself
)
PLAIN, SPACED, OTHER = range(3)
"""An output has only characters of the kind LETTER, or has a space before those, or neither."""
BOUNDARY, OPENING = ord(" "), 0xD800
"""The letter between words, and that after which a spelling names the mark that it opens with."""


class Alphabet(NamedTuple):
    """The letters by which each character is matched."""

    characters: Array  # [U] CHARACTER, by code point
    letters: Array  # int32


class Spelling(NamedTuple):
    """The text of the graph's P outputs, and its words. If P is 0, each output is a whole word.

    A word ends at a SPACE or a CUT. It also ends between a MARK and a letter, and where the script
    changes, unless a listed word goes on there. The marks around a word are no part of it, unless
    it is listed with them.
    """

    has_letters: Array  # [P] bool: whether an output writes more than space
    form: Array  # [P] uint8: PLAIN, SPACED or OTHER
    first: Array  # [P + 2] int32: where each output's text begins. Output P is a space.
    text: Array  # int32 code points
    alphabet: Alphabet
    tree: Tree
    has_quotes: bool  # If not, an APOSTROPHE is part of its word wherever it stands.
    letter_weight: float  # Any other spelling is a word too, with this weight for each letter.
    unlisted_guess: float  # about what such a word scores besides


class Scoring(NamedTuple):
    """What each of W words or P outputs scores. Entry W serves all other words."""

    model: Automaton
    model_word: Array  # [W + 1] int32: the word as the language model numbers it, or NONE
    bonus: Array  # [W + 1] float64: what it scores besides
    best: Array  # [W + 1] float64: the most that it scores in all, after any history
    model_output: Array  # [P] int32: likewise, for a model of tokens; otherwise [0]
    output_bonus: Array  # [P] or [0] float64
    model_weight: float
    end: int  # the model's word for the end of a sentence, or NONE
    start: int  # the model's first state
    start_weight: float


PHRASE = record(
    first_child="u4",  # The next state's is the end of its children.
    shorter="u4",  # the state of its longest proper suffix
    depth="i4",  # its letters, without boundaries
    finished="i4",  # likewise, of the longest phrase that it ends with, or 0
    earned="f8",  # the bonuses of all phrases that it ends with
    hope="f8",  # see CANDIDATE
)


class Phrases(NamedTuple):
    """Aho and Corasick's automaton: a state is the longest beginning of a phrase that the text ends
    with. State 0 is the empty one."""

    states: Array  # [S + 1] PHRASE
    symbol: Array  # [S] int32: the last of each state, rising among siblings


class Hotwords(NamedTuple):
    """Phrases earn their bonus when they are finished, and are spared `letter_weight`."""

    phrases: Phrases
    gain: float  # about the most that an output adds to a score and its hope through these
    letter_gain: float  # the same, for one that only spells on
    reads_text: bool  # If so, symbols are letters, marks and BOUNDARY. Otherwise they are words.
    alphabet: Alphabet  # for those letters
    tree: Tree  # Spellings for a closed vocabulary. Words that it lacks are numbered from W on.
    hope: Array  # [N] float64: at each node of that tree
    model_word: Array  # int32: as in `Scoring`, for the words from W on
    bonus: Array  # float64: likewise


class Problem(NamedTuple):
    """Everything that a search is given, but for the scores."""

    graph: SearchGraph
    spelling: Spelling
    scoring: Scoring
    hotwords: Hotwords
    gain: float  # An arc is not tried if it is outside the beam even with this much for its output.
    first_gain: float  # the same for the first letters of a word, once the word before is scored
    inner_gain: float  # the same for later letters
    beam: float
    column_beam: float  # Nor is a column further below its step's best.
    narrowing: float  # A step's beam loses this share, times the root of how full the last was.
    max_active: int


CANDIDATE = record(
    score="f8",
    hope="f8",  # An unfinished hotword lets it lie this much further behind than the beam allows.
    # Where it is. Candidates that agree in these two have the same future.
    place="u8",  # a hash of the fields from `node` to `letters`
    state="u4",
    node="u4",  # in `Spelling.tree`, or 0 between words
    core="u4",  # likewise, without the marks after the word
    hot_node="u4",  # in `Hotwords.tree`
    history="u4",  # the state of `Scoring.model`
    phrase="u4",  # the state of `Hotwords.phrases`
    opening="i4",  # the mark before the word, or 0
    pending="i4",  # the bits of an unfinished character, times 4, plus the bytes that it lacks
    last="i4",  # the kind of the last character
    credit="i4",  # letters of the phrase's earlier words that `letter_weight` was charged for
    letters="i4",  # of the word that is being spelled, less those of finished hotwords
    # How it came there.
    in_debt="i4",  # whether only hope has kept it, so that it must finish its phrase or be dropped
    event="i4",  # its last in the trace
    end="i4",  # one more than its last step that was not silence
    sounded="i4",  # how many such steps it has taken since its last output
    heard="f4",  # the sum of their labels' probabilities
    modelled="f8",  # the language model's weight for its last output
    shape="u8",  # a hash of its outputs and rivals, without their steps
)

EVENT = record(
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
    bonus="f8",  # what the output added to the score, beyond its arc's weight and column
    modelled="f8",  # the language model's weight in that, before `model_weight`
)
MEETING = -2


def first_candidates(problem: Problem, count: int) -> Array:
    """Return `count` times the CANDIDATE with which a search begins."""
    scoring, starts = problem.scoring, np.zeros(count, CANDIDATE)
    starts["state"], starts["event"], starts["last"] = len(problem.graph.states) - 1, NONE, SPACE
    starts["history"], starts["score"] = scoring.start, scoring.model_weight * scoring.start_weight
    return starts


class Search(Protocol):
    """A search through one sequence. Its results do not depend on how the steps are fed.

    A way is an int32 array of events, the last first, with the meetings among them.
    """

    complete_within: float
    """No rival that was less than this behind has been dropped."""

    @property
    def steps(self) -> int:
        """How many it has taken."""

    @property
    def best(self) -> Any:
        """The best CANDIDATE, or None if none has survived."""

    def advance(self, frames: Array, is_stopped: Callable[[], bool] = bool) -> None:
        """Take a step for each row of `frames`: [T, C] contiguous float64, below `+inf`."""

    def finish(self) -> bool:
        """End the search, which leaves one candidate at most. Return whether its state is final."""

    def passes(self, step: int, serial: int) -> bool:
        """Return whether the best way has the event with that `step` and `serial`."""

    def best_way(self, step: int = ..., serial: int = ...) -> Array:
        """Return the best candidate's way, back to the start or to an event that it `passes`."""

    def events_on(self, way: Array) -> Array:
        """Return the outputs of `way` in order, with the meetings at which it was the rival.

        An output's deficit is its lead over the closest rival that differs there.
        """

    def collect(self) -> Array:
        """Drop the events on no way within the beam, and the furthest rivals. Return the rest."""


class BestClasses(NamedTuple):
    """Some float64 log-probabilities of N rows. `others[:, 0]` is NaN where a softmax fails."""

    first: Array  # [N + 1] where each row's classes begin
    columns: Array  # each row's, best first. Of equal ones, the lowest comes first.
    scores: Array  # theirs
    others: Array  # [N, 1 + D]: of the class that is apart, and of the D further logits


class Searcher(Protocol):
    """A back end's part in decoding."""

    def start(self, problem: Problem, most_rivals: float, check: Callable[[int], None]) -> Search:
        """Begin a search, whose trace keeps the closest rivals, and some for each candidate.

        `check` is given each number of candidates or events before there is room for it.
        """

    def total_weight(self, automaton: Automaton, state: int, words: Array) -> tuple[float, int]:
        """Return what `words` score from `state` on, and the state after them."""

    def phrases(
        self, symbols: Array, first: Array, bonuses: Array, hopes: Array, boundary: int
    ) -> Phrases:
        """Return the automaton of H sorted, distinct phrases, none of them empty.

        Phrase h is `symbols[first[h] : first[h + 1]]`. Its hope grows to `hopes[h]` with each
        symbol that is not the `boundary`.
        """

    def extend(self, problem: Problem, readings: Array, outputs: Array) -> Array:
        """Return the readings of N texts after one more token each, without a graph or scores.

        A text has a row of `readings`, [N, K] CANDIDATE: its best ways to be cut into words, best
        first, and then ones that score `-inf`. Its token is any of its row of `outputs`, [N, M]
        int32 and padded with NONE. A row that begins with NONE ends the sentence.
        """

    def best_classes(
        self, logits: Array, classes: int, apart: int, most: int, reach: float
    ) -> BestClasses:
        """Return each row's `most` best classes but `apart`, if within `reach` of the best of all.

        `logits` are [N, classes + D], float32 or float64. The last D have a softmax of their own.
        """

    def in_parallel(
        self, work: Callable[[Callable[[], bool]], None], most: int, steps: int
    ) -> None:
        """Call `work` on 1 to `most` threads. Its argument tells whether to give up."""

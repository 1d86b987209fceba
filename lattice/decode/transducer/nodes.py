"""What a transducer's search keeps: token sequences, and the frames at which they stand."""

import math
from typing import Any

from lattice.decode.transducer.model import Choices
from lattice.engine.validation import Array

Trace = tuple[Any, int, int, int, float] | None
"""The trace before a path's last token; that token, its frame, duration and log-probability."""

Offer = tuple[float, float, tuple[Array, ...], int]
"""A token's bonus and hope, and the text's states after it: each scorer's array, and a row."""


class Prefix:
    """A sequence of tokens, and all that depends on it alone.

    It keeps its children, so that each sequence exists once. Nothing keeps its parent.
    """

    __slots__ = (
        "before", "bonuses", "children", "choices", "credit", "gains", "hope", "length", "offers",
        "prediction", "text", "token",
    )  # fmt: skip

    def __init__(self, parent: "Prefix | None", token: int, gain: float) -> None:
        self.token, self.hope, self.bonuses = token, 0.0, 0.0
        self.length: int = parent.length + 1 if parent else 0
        # `bonuses` are what the text adds to a result, and `gains` what counts while pruning.
        self.gains: float = parent.gains + gain if parent else 0.0
        self.prediction: Any = None
        self.before: Any = parent and parent.prediction  # until the predictor has run
        self.text: list[Array]  # each scorer's state, if there are bonuses
        self.credit: float | None = None  # what the next token is forgiven
        self.offers: dict[int, Offer] = {}
        self.children: dict[int, Prefix] = {}
        self.choices: dict[int, Choices] = {}  # by frame


class Node:
    """A prefix at a frame. Nodes are taken in the order of their `place`."""

    __slots__ = "best", "by_blank", "frame", "place", "prefix", "score", "symbols", "trace"

    def __init__(
        self, frame: int, prefix: Prefix, score: float, trace: Trace, symbols: int
    ) -> None:
        self.frame, self.prefix, self.place = frame, prefix, (frame, prefix.length)
        self.score = score  # of all its paths, with the prefix's gains
        self.best, self.trace = score, trace  # of the likeliest move into it
        self.symbols = symbols  # the fewest tokens that a path has emitted at this frame
        self.by_blank = -math.inf  # for an exact end, the score of the paths that end in a blank

    @property
    def acoustic(self) -> float:
        return self.score - self.prefix.gains

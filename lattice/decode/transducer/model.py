"""Calling a user's predictor and joiner on rows from many hypotheses at once."""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lattice._checks import floating
from lattice._tensors import moved, widened
from lattice.decode.tokens import Tokens
from lattice.engine.backends import searcher
from lattice.engine.validation import Array, on_host
from lattice.errors import InputError

Predictor = Callable[[Tensor, Any], tuple[Tensor, Any]]
Joiner = Callable[[Tensor, Tensor], Tensor]

_FIRST_ROWS = 7
"""The first call has so many, so that an axis of layers is not taken for that of hypotheses."""


Prediction = tuple[Any, ...]
"""One hypothesis's row of the predictor's output, its rows of the state's tensors, and last the
state with a shape in place of each tensor."""

Choices = tuple[list[tuple[float, int]], float, list[float]]
"""A node's log-probabilities: some tokens' with their classes, best first; the blank's; and the
durations'."""


class Model(NamedTuple):
    predictor: Predictor
    joiner: Joiner
    tokens: Tokens
    durations: int  # how many

    def predict(
        self, before: list[Any], tokens: list[int], device: torch.device
    ) -> list[Prediction]:
        """Return the predictions after one more token each, or if all `before` are None the first.

        States of like shapes share a call.
        """
        if before[0] is None:
            blanks = torch.full((_FIRST_ROWS,), self.tokens.blank, device=device)
            return _rows(self.predictor(blanks, None), _FIRST_ROWS)[:1] * len(before)
        nests = [each[-1] for each in before]
        if nests.count(nests[0]) == len(nests):
            _, *parts, _ = zip(*before, strict=True)
            state = _mapped(nests[0], lambda _: torch.stack(parts.pop(0)))
            return _rows(self.predictor(indices(tokens, device), state), len(tokens))
        found: dict[int, Prediction] = {}
        kinds = [nests.index(each) for each in nests]
        for kind in dict.fromkeys(kinds):
            alike = [at for at, each in enumerate(kinds) if each == kind]
            some = self.predict([before[at] for at in alike], [tokens[at] for at in alike], device)
            found.update(zip(alike, some, strict=True))
        return [found[at] for at in range(len(before))]

    def join(self, frames: Tensor, predictions: list[Prediction]) -> Array:
        """Return the logits on the host."""
        logits = self.joiner(frames, torch.stack([each[0] for each in predictions]))
        count, width = floating(logits, "joiner(...)", "N, V").shape
        if count != len(predictions):
            raise InputError(
                f"joiner(...) has shape {[count, width]}, but was given {len(predictions)} rows"
            )
        name = f"joiner(...)[:, :-{self.durations}]" if self.durations else "joiner(...)"
        self.tokens.require_width(width - self.durations, name)
        return widened(on_host(logits)[0]).numpy()

    def choices(self, logits: Array, most: int, reach: float) -> list[Choices]:
        """Return each row's `most` best tokens, if within `reach` of its best class.

        The blank is NaN in a row that cannot be normalised.
        """
        classes, blank = logits.shape[1] - self.durations, self.tokens.blank
        first, columns, scores, others = searcher().best_classes(
            logits, classes, blank, most, reach
        )
        pairs = list(zip(scores.tolist(), columns.tolist(), strict=True))
        rows = zip(itertools.pairwise(first.tolist()), others.tolist(), strict=True)
        return [(pairs[begin:end], row[0], row[1:]) for (begin, end), row in rows]


def _rows(result: Any, count: int) -> list[Prediction]:
    if not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise InputError(
            f"predictor must return a pair of its output and its state, but returned a "
            f"{type(result).__name__}"
        )
    parts: list[tuple[Tensor, ...]] = []

    def split(value: object, name: str = "state") -> torch.Size:
        if not isinstance(value, Tensor):
            raise InputError(
                f"predictor's {name} holds a {type(value).__name__}, but must be made of tensors"
            )
        if value.shape[:1] != (count,):
            raise InputError(
                f"predictor's {name} has a tensor of shape {list(value.shape)} for {count} tokens, "
                "but its axis 0 must be the batch of hypotheses"
                + ": transpose an LSTM's [layers, N, H]"
                * (value.shape[1:2] == (count,))
            )
        parts.append(value.unbind())
        return value.shape[1:]

    split(result[0], "output")
    nest = _mapped(result[1], split)
    return list(zip(*parts, [nest] * count, strict=True))


def _mapped(nest: Any, change: Callable[[Any], Any]) -> Any:
    """Return tuples, lists and dicts like `nest`, with each leaf changed unless it is None."""
    if isinstance(nest, dict):
        # Rows of dicts share a call only if their keys, and so their tensors, are in one order.
        return OrderedDict((key, _mapped(each, change)) for key, each in nest.items())
    if isinstance(nest, (tuple, list)) and not isinstance(nest, torch.Size):
        return getattr(nest, "_make", type(nest))([_mapped(each, change) for each in nest])
    return None if nest is None else change(nest)


def indices(values: list[int], device: torch.device) -> Tensor:
    return moved(torch.from_numpy(np.array(values, np.int64)), device)

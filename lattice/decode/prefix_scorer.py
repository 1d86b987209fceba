"""CTC's probability that a transcript begins with some tokens (Watanabe et al., 2017).

A prefix g has, for each t, the totals of the paths of t frames that spell g and end in a token, or
in a blank. Token c can follow at frame t after either, or after the blank alone if it repeats g's
last. Summing that over t is one matrix product for all c, and only a chosen c needs a sweep.
"""

import functools
import math
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lattice._checks import (
    Integers,
    class_index,
    length_vector,
    refuse_probabilities,
    scores_tensor,
    shaped_integers,
)
from lattice._tensors import columns_at, moved, widened
from lattice.engine.call import result_type, to_working_device
from lattice.engine.validation import Array, arrays_on_host, on_host, require_lengths
from lattice.errors import InputError
from lattice.graphs.graph import Graph
from lattice.queries import forward_scores

_FLOAT32_RANGE, _FLOAT64_RANGE = 60.0, 660.0
"""Underflow takes nothing that matters from a sum which lies at most this many nats below 1."""
_NEGLIGIBLE = 40.0
"""Terms that lie so many nats below their sum can be left out."""
_MOST_TERMS = 2**22
"""How many terms are summed in logs at a time."""


class _Prefixes(NamedTuple):
    """K prefixes of each sequence. Totals are [B, K, T + 1] float64 logs, by number of frames."""

    tokens: Array  # [B, K, L]
    total: Tensor
    in_blank: Tensor


@functools.cache
def _one_more_token() -> Graph:
    """The states are before the token, in it, and in the blanks after it."""
    return Graph.from_arcs([(0, 0, 0), (0, 1, 1), (1, 1, 2), (1, 2, 3), (2, 2, 3)], final=[1, 2])


class CTCPrefixScorer:
    """CTC's opinion of every next token, for joint decoding with an attention decoder.

    It serves one batch, belongs to one thread at a time, and does not pickle.

    Args:
        log_probs: [B, T, C] log-probabilities or logits, with any padding.
        lengths: [B] frames of each sequence. By default, all.
        blank: the blank's class. A negative one counts from the end.
        eos: the class that ends a transcript, which may be the blank. If it is not, each frame is
            normalised without it.

    >>> scorer = CTCPrefixScorer(torch.zeros(1, 2, 3), eos=0)
    >>> scorer([[[1], [2]]]).exp()  # Three paths spell "1", and one "1 2".
    tensor([[[0.7500, 0.0000, 0.2500],
             [0.7500, 0.2500, 0.0000]]])
    """

    def __init__(
        self, log_probs: Tensor, lengths: Integers | None = None, *, blank: int = 0, eos: int
    ) -> None:
        size, frames, classes = scores_tensor(log_probs, "log_probs", "B, T, C").shape
        self._blank = class_index(blank, "blank", classes, "log_probs", from_end=True)
        self._eos = class_index(eos, "eos", classes, "log_probs", from_end=True)
        self._result = log_probs.device, result_type(log_probs)
        given = length_vector([frames] * size if lengths is None else lengths, "lengths", size)
        (sizes,) = on_host(given)
        require_lengths(sizes, "lengths", frames, "log_probs has {} frames")
        scores = to_working_device(log_probs.detach()[:, : max(sizes.tolist(), default=0)])
        if size:
            refuse_probabilities(scores[0, : sizes[0]], "log_probs")

        # Padding becomes certain blanks. One more such frame keeps the axis from being empty.
        scores, count = pad(widened(scores), (0, 0, 0, 1)), scores.shape[1] + 1
        self._is_padding = moved(torch.arange(count, device="cpu") >= sizes[:, None], scores.device)
        scores.masked_fill_(self._is_padding[:, :, None], -math.inf)
        scores[:, :, self._blank].masked_fill_(self._is_padding, 0.0)
        if self._eos != self._blank:
            scores[:, :, self._eos] = -math.inf
        self._scores = scores = scores.log_softmax(2)
        self._blanks = scores[:, None, :, self._blank].double()

        self._tops = tops = scores.amax(1, keepdim=True)
        lows = scores.masked_fill(self._is_padding[:, :, None], math.inf).amin(1, keepdim=True)
        ranges, is_nan = on_host((tops - lows).nan_to_num(0).amax(2), self._blanks[:, 0].isnan())
        for at in is_nan.nonzero()[:1].tolist():
            raise InputError(f"log_probs{at} has NaN or +inf, or no class that is possible")
        # A sum has a term that is at least its class's lowest probability, over the highest.
        self._range = min(max([0, *ranges.flatten().tolist()]), _FLOAT64_RANGE)
        dtype = torch.float64 if self._range > _FLOAT32_RANGE else scores.dtype
        self._shares = scores.to(dtype, copy=True).sub_(tops.nan_to_num(neginf=0)).exp_()

        silence = pad(self._blanks.cumsum(2), (1, 0))
        self._empty = self._last = _Prefixes(np.zeros((size, 1, 0), np.int64), silence, silence)

    def __call__(self, prefixes: Integers) -> Tensor:
        """Return [B, K, C]: the log-probability of each next token, given [B, K, L] `prefixes`.

        That of `eos` is for the transcript to end here. A prefix that holds `eos` has ended: what
        follows is ignored, and `eos` is certain. One that CTC cannot spell has `-inf` throughout.
        A call is quickest if each prefix extends one of the call before, in any order.
        """
        tokens, has_ended = self._read(prefixes)
        found = self._ancestors(tokens)
        while found.tokens.shape[2] < tokens.shape[2]:
            found = self._extended(found, tokens[:, :, : found.tokens.shape[2] + 1])
        self._last, result = found, self._begins(found)
        if tokens.shape[2]:
            last = self._on_device(tokens[:, :, -1:])
            repeats = found.in_blank[:, :, :-1] + self._scores_of(last)
            result.scatter_(2, last, repeats.logsumexp(2, keepdim=True))
        result[:, :, self._blank] = -math.inf
        result[:, :, self._eos] = found.total[:, :, -1]
        if (is_over := has_ended | (tokens == self._blank).any(2)).any():
            result.masked_fill_(self._on_device(is_over[:, :, None]), -math.inf)
            result[:, :, self._eos].masked_fill_(self._on_device(has_ended), 0.0)
        result = result.log_softmax(2).nan_to_num_(-math.inf, neginf=-math.inf)
        return result.to(self._result[1]).to(self._result[0])

    def __reduce__(self) -> NoReturn:
        raise TypeError("a scorer cannot be pickled or copied: make another from its log_probs")

    def _read(self, prefixes: object) -> tuple[Array, Array]:
        """Return the tokens, with only `eos` after an `eos`, and [B, K] whether each has ended."""
        size, _, classes = self._scores.shape
        (given,) = arrays_on_host(shaped_integers(prefixes, "prefixes", "B, K, L"))
        if len(given) != size:
            raise InputError(
                f"prefixes has shape {list(given.shape)}, but log_probs has {size} sequences"
            )
        is_past = np.logical_or.accumulate(given == self._eos, axis=2)
        tokens = np.where(is_past, self._eos, given)
        for at in np.argwhere((tokens < 0) | (tokens >= classes))[:1].tolist():
            raise InputError(
                f"prefixes{at} is {tokens[tuple(at)]}, but log_probs has {classes} classes "
                f"(0 to {classes - 1})"
            )
        return tokens, np.asarray(is_past.any(2))

    def _ancestors(self, tokens: Array) -> _Prefixes:
        """Return a beginning of each prefix: the last call's if all have one there, or none."""
        (size, count, _), known = tokens.shape, self._last
        numbers = [{row.tobytes(): at for at, row in enumerate(rows)} for rows in known.tokens]
        pairs = zip(numbers, tokens[:, :, : known.tokens.shape[2]], strict=True)
        found = [own.get(row.tobytes(), -1) for own, rows in pairs for row in rows]
        parents = np.array(found, np.int64).reshape(size, count, 1)
        if -1 in found or not found:
            known, parents = self._empty, np.zeros_like(parents)
        index = self._on_device(parents).expand(-1, -1, known.total.shape[2])
        totals = (each.gather(1, index) for each in known[1:])
        return _Prefixes(tokens[:, :, : known.tokens.shape[2]], *totals)

    def _extended(self, parents: _Prefixes, tokens: Array) -> _Prefixes:
        """The `tokens` are those of the `parents`, and one more."""
        is_repeat = (parents.tokens[:, :, -1:] == tokens[:, :, -1:]).any(2, keepdims=True)
        before = torch.where(self._on_device(is_repeat), parents.in_blank, parents.total)
        own = self._scores_of(self._on_device(tokens[:, :, -1:]))
        columns = torch.zeros_like(own), before[:, :, :-1] + own, own, self._blanks.expand_as(own)
        alpha = forward_scores(
            torch.stack(columns, 3).flatten(0, 1), _one_more_token(), validate=False
        )
        _, in_token, in_blank = alpha.view(*before.shape, 3).unbind(3)
        return _Prefixes(tokens, torch.logaddexp(in_token, in_blank), in_blank)

    def _begins(self, prefixes: _Prefixes) -> Tensor:
        """Return [B, K, C] totals of the paths that begin with a prefix and another token."""
        before = prefixes.total[:, :, :-1].masked_fill(self._is_padding[:, None], -math.inf)
        peaks = before.amax(2, keepdim=True)
        with torch.autocast(peaks.device.type, enabled=False):
            logs = self._product(before - peaks.nan_to_num(neginf=0)).double().log_()
        scales = peaks + self._tops
        result = logs + scales
        if self._range == _FLOAT64_RANGE:
            is_doubtful = (logs < -_FLOAT64_RANGE) & (scales > -math.inf)
            for places in is_doubtful.nonzero().split(_MOST_TERMS // before.shape[2] + 1):
                b, k, c = places.unbind(1)
                result[b, k, c] = (before[b, k] + self._scores[b, :, c]).logsumexp(1)
        return result

    def _product(self, before: Tensor) -> Tensor:
        """Return `exp(before) @ shares`, where `before` [B, K, T] peaks at 0."""
        weights = before.exp().to(self._shares.dtype)
        if not before.is_cpu:
            return weights @ self._shares
        # A prefix ends near one frame. Leaving out those far away would synchronise a GPU.
        sums = weights.new_empty(*before.shape[:2], self._shares.shape[2])
        for at, matters in enumerate((before > -self._range - _NEGLIGIBLE).any(1).numpy()):
            near = slice(matters.argmax(), len(matters) - matters[::-1].argmax())
            torch.mm(weights[at, :, near], self._shares[at, near], out=sums[at])
        return sums

    def _scores_of(self, tokens: Tensor) -> Tensor:
        """Return [B, K, T] float64, given [B, K, 1] classes."""
        return columns_at(self._scores, tokens[:, :, 0]).mT.double()

    def _on_device(self, values: Array) -> Tensor:
        return moved(torch.from_numpy(values), self._scores.device)

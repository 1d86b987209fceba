"""The fields of many lines of text, converted together.

Making a Python object of each field would take five times as long.
"""

import math

import numpy as np
from numpy.typing import NDArray

from lattice.graphs.core.arcs import FloatArray, IntArray

_PLAIN = 15
"""A decimal of this many characters is the quotient of two integers that float64 holds exactly."""
_POWERS = 10.0 ** np.arange(_PLAIN + 1)
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_LONG = 64
"""Bytes. Python hashes the rest of a longer field, so that one such field cannot slow all."""


class Fields:
    """The fields of `text`, numbered in order. Only spaces, tabs and line feeds part them.

    Attributes:
        first: for each line that has fields, the number of its first.
        count: how many each of those lines has.
    """

    def __init__(self, text: bytes) -> None:
        self._text = b"\n" + text + b"\n" * (_PLAIN + 1)  # Reads may run past the last field.
        self._codes = codes = np.frombuffer(self._text, np.uint8)
        is_line_end = codes == ord("\n")
        is_gap = is_line_end | (codes == ord(" ")) | (codes == ord("\t"))
        edges = np.flatnonzero(is_gap[:-1] != is_gap[1:]) + 1
        self._begin, self._size = edges[::2].copy(), edges[1::2] - edges[::2]
        before = self._begin.searchsorted(np.flatnonzero(is_line_end))
        count = np.diff(before)
        self.first, self.count = before[:-1][count > 0], count[count > 0]

    def texts(self, which: IntArray) -> list[bytes]:
        places = zip(self._begin[which].tolist(), self._size[which].tolist(), strict=True)
        return [self._text[begin : begin + size] for begin, size in places]

    def numbers(self, which: IntArray) -> FloatArray:
        """Return what `float` makes of each field, or NaN."""
        begin, size = self._begin[which], self._size[which]
        columns = np.arange(min(size.max(initial=1), _PLAIN))[:, None]
        codes = self._codes.take(begin + columns) * (columns < size)  # [characters, fields]
        digits = codes - np.uint8(ord("0"))
        is_point = codes == ord(".")
        is_negative = codes[0] == ord("-")
        is_digit = digits < 10
        whole, decimals = np.zeros(len(which)), np.zeros(len(which), np.uint8)
        points = np.zeros_like(decimals)
        for column in range(len(codes)):
            whole *= is_digit[column] * np.uint8(9) + np.uint8(1)
            whole += digits[column] * is_digit[column]
            points += is_point[column]
            decimals += is_digit[column] & (points > 0)
        count = is_digit.sum(0, dtype=np.uint8)
        numbers: FloatArray = np.where(is_negative, -whole, whole) / _POWERS.take(decimals)
        others = (count + points + is_negative != size) | (points > 1) | (count == 0)
        numbers[others] = [_as_number(text) for text in self.texts(which[others])]
        return numbers

    def hashes(self, which: IntArray) -> NDArray[np.uint64]:
        """Return 64 bits for each field. As in KenLM, words with the same bits count as equal."""
        eights: NDArray[np.uint64] = np.ndarray(len(self._text) - 7, "<u8", self._text, 0, (1,))
        begin, size = self._begin[which], self._size[which]
        hashes = mixed(eights[begin] & _LOW_BYTES.take(size, mode="clip")) + size.view(np.uint64)
        left, done = np.flatnonzero(size > 8), 8
        while len(left) and done < _LONG:
            eight = eights[begin[left] + done] & _LOW_BYTES.take(size[left] - done, mode="clip")
            hashes[left] = mixed(hashes[left] ^ eight)
            done += 8
            left = left[size[left] > done]
        hashes[left] ^= np.array(list(map(hash, self.texts(which[left]))), np.int64).view(np.uint64)
        return hashes


def _as_number(text: bytes) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def mixed(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return a one-to-one function of `bits`, in which each bit depends on all."""
    bits = bits * np.uint64(0x9E3779B97F4A7C15)
    bits ^= bits >> np.uint64(32)
    bits *= np.uint64(0xD6E8FEB86659FD93)
    return bits ^ (bits >> np.uint64(32))


class WordIndex:
    """Finds fields among `words`, of which there must be at least one."""

    def __init__(self, words: list[bytes]) -> None:
        fields = Fields(b"\n".join(words))
        self._hashes = fields.hashes(fields.first)
        # A hash table. A word's first bits choose its bucket, whose words are linked by `_next`.
        bits = len(words).bit_length() + 2
        self._shift, self._first = np.uint64(64 - bits), np.full(1 << bits, -1, np.int32)
        order = self._buckets(self._hashes).argsort(kind="stable")
        buckets = self._buckets(self._hashes)[order]
        is_linked = buckets[1:] == buckets[:-1]
        self._next = np.full(len(words), -1, np.int32)
        self._next[order[:-1][is_linked]] = order[1:][is_linked]
        self._first[buckets[::-1]] = order[::-1]

    def _buckets(self, hashes: NDArray[np.uint64]) -> IntArray:
        return (hashes >> self._shift).view(np.int64)

    def find(self, fields: Fields, which: IntArray) -> NDArray[np.int32]:
        """Return each field's index in `words`, or -1."""
        hashes = fields.hashes(which)
        found = self._first.take(self._buckets(hashes))
        wrong = np.flatnonzero((self._hashes.take(found) != hashes) & (found >= 0))
        while len(wrong):
            found[wrong] = again = self._next.take(found[wrong])
            wrong = wrong[(self._hashes.take(again) != hashes[wrong]) & (again >= 0)]
        return found

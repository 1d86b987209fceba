"""A back-off automaton as the text of an ARPA file."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lattice.errors import InputError
from lattice.graphs.core.arcs import FloatArray
from lattice.graphs.language.arpa_text import BEGIN, LARGEST_WEIGHT
from lattice.graphs.language.back_off import BackOff

_LINES = 1 << 17


def arpa_blocks(model: BackOff, words: list[str], order: int) -> Iterator[bytes]:
    """Yield the file in parts. Each line is joined from strings that many lines share."""
    if model.weight.max() > LARGEST_WEIGHT * math.log(10):
        raise InputError("this model's back-off weights make a probability greater than 1")
    # The first arc into a state is the n-gram that the state stands for.
    entry = np.full(len(model.shorter), len(model.dst), np.int32)
    np.minimum.at(entry, model.dst, np.arange(len(model.dst), dtype=np.int32))
    entry[0], ends = -1, [0]
    for _ in range(order):
        ends.append(int(model.first[entry.searchsorted(np.int32(ends[-1]))]))
    src = np.arange(len(entry), dtype=np.int32).repeat(np.diff(model.first))
    begin = words.index(BEGIN)
    lacks_begin = begin not in model.word[: ends[1]]
    counts = np.diff(ends) + lacks_begin * (np.arange(order) == 0)
    yield "".join(["\\data\\\n", *map("ngram {}={}\n".format, itertools.count(1), counts)]).encode()

    firsts, laters = (np.array([gap + word for word in words], object) for gap in "\t ")
    digits = np.array([*map("{:04}".format, range(10**4)), ""], object)
    for length, (low, high) in enumerate(itertools.pairwise(ends), start=1):
        yield f"\n\\{length}-grams:\n".encode()
        if length == 1 and lacks_begin:
            yield f"-99\t{BEGIN}\n".encode()
        for at in range(low, high, _LINES):
            arcs = earlier = np.arange(at, min(at + _LINES, high), dtype=np.int32)
            fields = np.full((len(arcs), length + 5), "", object)
            fields[:, 0], fields[:, 1] = _decimals(model.weight[arcs], "", digits)
            for place in range(length, 0, -1):
                fields[:, 1 + place] = (laters if place > 1 else firsts)[model.word[earlier]]
                earlier = entry[src[earlier]]
            back_off = np.where(entry[model.dst[arcs]] == arcs, model.back_off[model.dst[arcs]], 0)
            if length == 1:
                back_off[model.word[arcs] == begin] += model.start_weight
            has = back_off != 0
            fields[has, -3], fields[has, -2] = _decimals(back_off[has], "\t", digits)
            fields[:, -1] = "\n"
            yield "".join(fields.ravel().tolist()).encode(errors="surrogatepass")
    yield b"\n\\end\\\n"


def _decimals(logs: FloatArray, gap: str, digits: NDArray[Any]) -> tuple[Any, Any]:
    """Return natural logs in base 10, as the text up to three decimals, and four more."""
    is_finite = np.isfinite(logs)
    head, tail = np.divmod(np.rint(np.where(is_finite, abs(logs), 0) * (1e7 / math.log(10))), 1e4)
    # Half is added so that -0.000 keeps its sign.
    heads, which = np.unique(np.where(is_finite, np.copysign(head + 0.5, logs), logs), False, True)
    texts = np.array([f"{gap}{each / 1000:.3f}" for each in np.trunc(heads).tolist()], object)
    return texts[which], digits[np.where(is_finite, tail, -1).astype(np.int64)]

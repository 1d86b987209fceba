"""Limits on sizes, so that absurd input is refused at once instead of filling the memory."""

import contextlib
import threading
from collections.abc import Iterator

from lattice._checks import number
from lattice.errors import InputError


class _InForce(threading.local):
    def __init__(self) -> None:
        self.unzipped_bytes: float = 2**31
        self.states: float = 10**8
        self.arcs: float = 10**8
        self.folded_arcs: float = 2 * 10**7
        self.duration: float = 1000
        self.ngram_order: float = 100
        self.candidates: float = 10**7


_limits = _InForce()


@contextlib.contextmanager
def size_limits(
    *,
    unzipped_bytes: float | None = None,
    states: float | None = None,
    arcs: float | None = None,
    duration: float | None = None,
    ngram_order: float | None = None,
    candidates: float | None = None,
    folded_arcs: float | None = None,
) -> Iterator[None]:
    """Change the sizes past which this thread's calls raise `InputError`. `math.inf` lifts one.

    A limit that is left out stays as it is. The contract lists the defaults.

    Args:
        unzipped_bytes: of a gzipped file, or of one entry of a gzipped archive.
        states: of a graph whose size follows from a state's number, or that is computed.
        arcs: made by folding epsilons, composing, expanding or counting n-grams, and of all the
            paths that `sample_paths` or `top_paths` returns.
        duration: the frames of a TDT duration or a big blank.
        ngram_order: of `estimate_ngram`.
        candidates: that a decoder has room for at one step, or in its trace of earlier steps.
        folded_arcs: made by folding epsilons, each of which takes about 200 bytes meanwhile.

    >>> with lattice.size_limits(states=9):
    ...     lattice.Graph.from_arcs([(0, 9, 0)], final=0)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    lattice.InputError: the graph would have 10 states, but the limit is 9: ...
    """
    given = {
        "unzipped_bytes": unzipped_bytes,
        "states": states,
        "arcs": arcs,
        "folded_arcs": folded_arcs,
    }
    given.update(duration=duration, ngram_order=ngram_order, candidates=candidates)
    changes = {
        name: number(value, name, least=0, finite=False)
        for name, value in given.items()
        if value is not None
    }
    before = dict(vars(_limits))
    vars(_limits).update(changes)
    try:
        yield
    finally:
        vars(_limits).update(before)


def limit_on(name: str) -> float:
    """Return this thread's limit, by the name of its argument of `size_limits`."""
    limit: float = getattr(_limits, name)
    return limit


def require_within(name: str, size: float, what: str) -> None:
    """Refuse a `size` past the limit called `name`. `what` has `{}` where it names the size."""
    if size > limit_on(name):
        raise InputError(
            f"{what.replace('{}', f'{int(size):,}')}, but the limit is {int(limit_on(name)):,}: "
            f"if that is meant, raise it with `lattice.size_limits({name}=...)`"
        )

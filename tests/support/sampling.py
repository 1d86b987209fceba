"""Running a sample that covers every pair of options, or with LATTICE_TEST_FULL everything."""

import itertools
import os

import pytest

FULL = bool(os.environ.get("LATTICE_TEST_FULL"))


def covering(*options):
    """Return a few combinations in which every pair of values of two options occurs."""
    everything = list(itertools.product(*(range(len(values)) for values in options)))

    def pairs(row):
        return set(itertools.combinations(enumerate(row), min(2, len(row))))

    missing, rows = set().union(*map(pairs, everything)), []
    while missing:
        rows.append(max(everything, key=lambda row: len(pairs(row) & missing)))
        missing -= pairs(rows[-1])
    return [tuple(values[at] for values, at in zip(options, row, strict=True)) for row in rows]


def needless_on_triton(items):
    """Return the tests of the Triton back end, slow without a GPU, that a sample can do without.

    Where a test also runs on another back end, that one covers the pairs of its other options.
    Triton then needs each value of each option only once.
    """
    by_test, needless = {}, []
    for item in items:
        if "backend" in getattr(getattr(item, "callspec", None), "params", ()):
            by_test.setdefault(item.nodeid.partition("[")[0], []).append(item)

    def values(item):
        return {(name, repr(value)) for name, value in item.callspec.params.items()}

    for cases in by_test.values():
        left = [item for item in cases if item.callspec.params["backend"] == "triton"]
        if left and len(left) < len(cases) and not left[0].get_closest_marker("unsampled"):
            missing = set().union(*map(values, left))
            while missing:
                best = max(left, key=lambda item, missing=missing: len(values(item) & missing))
                missing -= values(best)
                left.remove(best)
            needless += left
    return needless


def combinations(**options):
    """Parametrise a test over a covering sample of `options`, or over all their combinations."""
    rows = list(itertools.product(*options.values())) if FULL else covering(*options.values())
    names = ["-".join(str(value).replace("torch.", "") for value in row) for row in rows]
    return pytest.mark.parametrize(tuple(options), rows, ids=names)

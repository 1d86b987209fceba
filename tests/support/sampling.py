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


def combinations(**options):
    """Parametrise a test over a covering sample of `options`, or over all their combinations."""
    rows = list(itertools.product(*options.values())) if FULL else covering(*options.values())
    names = ["-".join(str(value).replace("torch.", "") for value in row) for row in rows]
    return pytest.mark.parametrize(tuple(options), rows, ids=names)

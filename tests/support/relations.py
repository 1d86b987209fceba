"""What a graph means, found by walking its paths: a weight for each input and output."""

import contextlib
import gzip
import math
import warnings
from collections import defaultdict

import numpy as np
import pytest

from lattice import Graph, InputError


def arc_list(graph):
    output = graph.label if graph.output_labels is None else graph.output_labels
    fields = graph.src, graph.dst, graph.label, output, graph.weight
    return list(zip(*(field.tolist() for field in fields), strict=True))


def paths(graph, most=math.inf):
    """Return (input, output, weight) for each path with up to `most` labels on each side."""
    leaving, final, found = defaultdict(list), graph.final.tolist(), []
    for src, *arc in arc_list(graph):
        leaving[src].append(arc)

    def walk(state, read, written, weight):
        if weight == -math.inf or max(len(read), len(written)) > most:
            return
        if final[state] > -math.inf:
            found.append((read, written, weight + final[state]))
        for dst, label, output, more in leaving[state]:
            labels = read + (label,) * (label >= 0), written + (output,) * (output >= 0)
            walk(dst, *labels, weight + more)

    for state, weight in enumerate(graph.start.tolist()):
        walk(state, (), (), weight)
    return found


def summed(listed):
    """Return {(input, output): probability}."""
    total = defaultdict(float)
    for read, written, weight in listed:
        total[read, written] += math.exp(weight)
    return dict(total)


def assert_same_paths(actual, expected):
    actual, expected = sorted(actual), sorted(expected)
    assert [path[:2] for path in actual] == [path[:2] for path in expected]
    assert [path[2] for path in actual] == pytest.approx([path[2] for path in expected])


def random_transducer(rng, *, acceptor=False, epsilons=True, cycles=False, states=5, arcs=9):
    """Several starts and finals, labels 0 and 1, and weights low enough for cycles to converge."""
    src, dst = rng.integers(states, size=(2, arcs))
    if not cycles:
        src = rng.integers(states - 1, size=arcs)
        dst = rng.integers(src + 1, states)
    ends = np.where(rng.random((2, states)) < 0.3, rng.normal(size=(2, states)), -np.inf)
    ends[0, 0], ends[1, -1] = rng.normal(size=2)
    return Graph(
        src=src,
        dst=dst,
        label=rng.integers(-epsilons, 2, size=arcs),
        weight=np.log(rng.uniform(0.2, 0.9, arcs) / np.bincount(src)[src]),
        start=ends[0],
        final=ends[1],
        output_labels=None if acceptor else rng.integers(-1, 2, size=arcs),
    )


def line(labels):
    return Graph.from_arcs([(i, i + 1, y) for i, y in enumerate(labels)], final=len(labels))


def mutations(data, count, seed=0):
    """Yield `data` cut short, with bytes changed, and with pieces moved or put in."""
    rng = np.random.default_rng(seed)
    pieces = [b"nan", b"inf", b"-", b"9" * 30, b"\\", b"#", b"\n", b" ", b"\0", b"<s>", b"</s>"]
    for _ in range(count):
        at, other = rng.integers(len(data), size=2)
        middle = [b"", rng.bytes(1), data[other : other + 9], pieces[other % len(pieces)]]
        rest = data[at + rng.integers(4) :] if rng.random() < 0.9 else b""
        yield data[:at] + middle[rng.integers(4)] + rest


@contextlib.contextmanager
def read_or_refused(path):
    """Allow no fault but an `InputError` that names `path`."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        try:
            yield
        except InputError as error:
            assert str(error).startswith(f"{path}: ")


def as_users_save(text):
    """Yield the bytes of `text` in forms that must all read alike."""
    yield text.replace("\n", "\r\n").encode("utf-8-sig")
    yield text.replace(" ", "\t").replace("\n", " \n\n").encode()
    yield text.replace("\t", "  ").rstrip().encode("utf-16")
    yield gzip.compress(text.encode())

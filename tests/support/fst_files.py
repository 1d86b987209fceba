"""One small FST in OpenFst's forms, laid out without lattice; and ways to damage a file."""

import math
import shutil
import struct
import subprocess

import numpy as np
import pytest

TEXT = "2 0 3 5 0.5\n0 0 1 0\n0 1 0 2 Infinity\n1 1.25\n0\n"
ARCS = [[(1, 0, 0.0, 0), (0, 2, math.inf, 1)], [], [(3, 5, 0.5, 0)]]
FINALS = [0.0, 1.25, math.inf]


def binary(kind="vector", arc_type="standard", states=3, tables=()):
    """The FST of `TEXT`, as OpenFst lays it out."""
    strings = b"".join(struct.pack("<i", len(word)) + word.encode() for word in (kind, arc_type))
    header = struct.pack("<i", 2125659606) + strings
    header += struct.pack("<iiQqqq", 2, 2 ** len(tables) - 1, 0, 2, states, 3)
    header += b"".join(map(binary_table, tables))
    cost = "d" if arc_type == "log64" else "f"
    spare = "4x" if (kind, cost) == ("const", "d") else ""
    arcs = [b"".join(struct.pack(f"<ii{cost}i{spare}", *arc) for arc in own) for own in ARCS]
    if kind == "const":
        table = zip(FINALS, [0, 2, 2], map(len, ARCS), strict=True)
        return header + b"".join(
            [*(struct.pack(f"<{cost}IIII", *row, 0, 0) for row in table), *arcs]
        )
    rows = zip(FINALS, ARCS, arcs, strict=True)
    return header + b"".join(
        struct.pack(f"<{cost}q", final, len(own)) + data for final, own, data in rows
    )


def binary_table(entries):
    rows = (struct.pack(f"<i{len(name)}sq", len(name), name, number) for name, number in entries)
    return struct.pack("<ii1sqq", 2125658996, 1, b"t", 9, len(entries)) + b"".join(rows)


def arcs_of(graph):
    """Return sorted (src, dst, label, output label, weight). An acceptor outputs its labels."""
    outputs = graph.label if graph.output_labels is None else graph.output_labels
    parts = graph.src, graph.dst, graph.label, outputs, graph.weight
    return sorted(zip(*(part.tolist() for part in parts), strict=True))


def mutations(clean, count=400):
    """Yield seeded copies of `clean` in which runs of bytes are changed, lost, added or cut off."""
    rng = np.random.default_rng(0)
    clean = clean.encode() if isinstance(clean, str) else clean
    runs = b"", b"\xff" * 8, b"\xff\xff\xff\x7f", bytes(4), b"\n", b"\n\n", b" ", b"-", b"9" * 12
    for _ in range(count):
        data = bytearray(clean)
        for _ in range(rng.integers(1, 4)):
            run = rng.bytes(1) if rng.random() < 0.5 else runs[rng.integers(len(runs))]
            at = rng.integers(len(clean))
            data[at : at + rng.choice([len(run), len(run), 0, 3])] = run
        yield bytes(data[: rng.choice([len(data), len(data), rng.integers(len(clean))])])


def tool(*command, given=None):
    """Return what a system program prints, or skip the test if it is not installed."""
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    return subprocess.run(command, input=given, capture_output=True, check=True, timeout=60).stdout

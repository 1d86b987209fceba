"""Reading OpenFst's files."""

import gzip
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lattice.errors import InputError
from lattice.graphs import values
from lattice.graphs.arcs import EPSILON, Integers
from lattice.graphs.graph import Graph
from lattice.graphs.openfst import binary, text
from lattice.graphs.openfst.fst import Fst


def read_fst(
    path: str | os.PathLike[str], *, acceptor: bool | None = None, label_map: Any = None
) -> Graph:
    """Read an OpenFst file: binary (vector or const) or numeric text, gzipped or not.

    State numbers are kept, weights are minus the costs, and every label drops by 1, so that
    OpenFst's epsilon becomes -1. `label_map`, a mapping or a vector, gives the column of each of
    the file's input labels instead (Kaldi's transition ids to pdfs, say); 0 stays epsilon.

    `acceptor` settles whether a text line of four integers is an acceptor's arc with a cost or a
    transducer's arc without one, where no other line does.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "one.txt")
    ...     _ = path.write_text("0 1 3 3 0.5\\n1\\n")
    ...     graph = read_fst(path)
    >>> graph.label, graph.weight
    (tensor([2]), tensor([-0.5000], dtype=torch.float64))
    """
    if not isinstance(path, (str, os.PathLike)):
        raise InputError(f"path must be a file's path, but is {type(path).__name__}")
    data = Path(path).read_bytes()
    try:
        data = _unzip(data)
        fst = binary.parse(data) if data.startswith(binary.MAGIC) else text.parse(data, acceptor)
        return _to_graph(fst, label_map)
    except InputError as error:
        raise InputError(f"{os.fspath(path)}: {error}") from None


def _unzip(data: bytes) -> bytes:
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"the gzip data is damaged: {error}") from None


def _to_graph(fst: Fst, label_map: Any) -> Graph:
    is_acceptor = np.array_equal(fst.input_label, fst.output_label)
    return Graph(
        src=fst.src,
        dst=fst.dst,
        label=fst.input_label - 1 if label_map is None else _map(fst.input_label, label_map),
        weight=0.0 - fst.cost,
        start=np.where(np.arange(len(fst.final_cost)) == fst.start, 0.0, -np.inf),
        final=0.0 - fst.final_cost,
        output_labels=None if is_acceptor and label_map is None else fst.output_label - 1,
    )


def _map(labels: Integers, label_map: Any) -> Integers:
    if not isinstance(label_map, Mapping):
        label_map = dict(enumerate(values.indices(label_map, "label_map", low=EPSILON).tolist()))
    used, place = np.unique(labels, return_inverse=True)
    for label in used.tolist():
        if label != 0 and label not in label_map:
            raise InputError(f"the file has input label {label}, but label_map does not")
    columns = [label_map[label] if label else EPSILON for label in used.tolist()]
    return values.indices(columns, "the columns of label_map", low=EPSILON)[place]

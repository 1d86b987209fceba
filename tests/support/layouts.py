"""A look inside a batch of graphs, as a back end with every layout would get it."""

import torch

from lattice.graphs.batch import read_graphs
from lattice.graphs.expand.periodic import Period
from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.dense import Dense
from lattice.graphs.layouts.sparse import Sparse
from lattice.graphs.structure.base import Target
from lattice.semirings import Folding


def compiled_of(graphs):
    batch, weights, _ = read_graphs(graphs, "graphs", len(graphs))
    target = Target(
        (Band, Dense, Sparse), Period.compiled, torch.device("cpu"), Folding(), *[False] * 2
    )
    return batch.structure.compile(batch, weights, target)[0]


def layout_of(graphs):
    return compiled_of(graphs).tensors.arcs.name

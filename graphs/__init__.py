"""Building, combining, reading and writing graphs."""

from lattice.graphs import topologies
from lattice.graphs.leak import for_chunks, leak_distribution
from lattice.graphs.openfst import read_fst
from lattice.graphs.symbols import SymbolTable
from lattice.graphs.topology import Topology
from lattice.graphs.transducer import transducer_grid

__all__ = [
    "SymbolTable",
    "Topology",
    "for_chunks",
    "leak_distribution",
    "read_fst",
    "topologies",
    "transducer_grid",
]

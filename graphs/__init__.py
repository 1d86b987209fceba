"""Building and reading graphs."""

from lattice.graphs.leak import for_chunks, leak_distribution
from lattice.graphs.openfst import read_fst
from lattice.graphs.transducer import transducer_grid

__all__ = ["for_chunks", "leak_distribution", "read_fst", "transducer_grid"]

"""Building, combining, reading and writing graphs."""

from lattice.graphs import topologies
from lattice.graphs.algebra.composition import compose
from lattice.graphs.algebra.matrices import from_matrix, to_matrix
from lattice.graphs.algebra.rational import closure, concatenate, union
from lattice.graphs.algebra.simplify import connect, remove_epsilon
from lattice.graphs.io.kaldi import read_ark
from lattice.graphs.io.openfst import read_fst, read_symbols, write_fst, write_symbols
from lattice.graphs.io.textfiles import read_text
from lattice.graphs.language.arpa import read_arpa
from lattice.graphs.language.lexicon import Lexicon
from lattice.graphs.language.lexicon_file import read_lexicon
from lattice.graphs.language.lfmmi import LFMMIGraphs
from lattice.graphs.language.ngram import estimate_ngram
from lattice.graphs.leak import for_chunks, leak_distribution
from lattice.graphs.markov import markov_chain
from lattice.graphs.symbols import SymbolTable
from lattice.graphs.topology import Topology
from lattice.graphs.transducer import transducer_grid

__all__ = [
    "LFMMIGraphs",
    "Lexicon",
    "SymbolTable",
    "Topology",
    "closure",
    "compose",
    "concatenate",
    "connect",
    "estimate_ngram",
    "for_chunks",
    "from_matrix",
    "leak_distribution",
    "markov_chain",
    "read_ark",
    "read_arpa",
    "read_fst",
    "read_lexicon",
    "read_symbols",
    "read_text",
    "remove_epsilon",
    "to_matrix",
    "topologies",
    "transducer_grid",
    "union",
    "write_fst",
    "write_symbols",
]

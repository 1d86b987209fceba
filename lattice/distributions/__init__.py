"""Distributions over sequences of states and of segments, for `torch.distributions` and Pyro."""

from lattice.distributions.markov import MarkovChain
from lattice.distributions.semi_markov import SemiMarkovChain

__all__ = ["MarkovChain", "SemiMarkovChain"]

"""The parts of `lattice wer`."""

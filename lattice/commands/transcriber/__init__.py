"""The parts of `lattice transcribe`."""

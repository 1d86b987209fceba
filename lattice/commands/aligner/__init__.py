"""The parts of `lattice align`."""

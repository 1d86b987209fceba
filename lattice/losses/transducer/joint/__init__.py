"""The exact transducer loss of any joiner, computed a tile of nodes at a time."""

"""The transducer losses. Node (t, u) of a grid is frame t at position u: with u labels emitted."""

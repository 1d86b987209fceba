"""What a `Graph` is made of, and what is computed from one graph on the host."""

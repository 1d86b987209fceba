"""What a batch of graphs is without its weights, and how weights are laid out in it."""

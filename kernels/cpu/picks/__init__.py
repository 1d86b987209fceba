"""The fused log-softmax and pick, and its gradient. `Pick` defines the terms.

`launch.py` has the back end's two functions. `tiles.py` divides the logits among threads,
`kernels.py` works on one tile, `softmax.py` on one node, and `short.py` on several that are short.

A sweep over [B, T, C] logits uses the same tiles and softmax, with each frame as a single node.
`logits.py` has `normalise` and `spread_less_softmax`, and `frames.py` their kernels.

`sums.py` picks from logits that are the sums of two terms.
"""

"""The fused log-softmax and pick, and its gradient. `Pick` in `interface.py` defines the terms.

`launch.py` has the back end's two functions. `tiles.py` divides the logits among threads,
`kernels.py` works on one tile, and `softmax.py` on one frame's nodes.
"""

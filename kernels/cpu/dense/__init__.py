"""The kernels of the dense layout, where a step is a matrix product.

| File | What it holds |
|---|---|
| `sums.py`, `maxima.py` | The back end's functions for `Log` and for `Tropical` |
| `pointers.py` | The best path among a few states |
| `by_step.py` | A first try for a chain with a matrix of transitions at each step |
| `task.py` | Their kernels' arguments and scratch memory |
| `matrix.py`, `product.py` | The weights as matrices, and products with them |
| `forward.py`, `backward.py`, `counts.py` | The two sweeps of `Log`, and the arcs' counts |
| `logs.py` | The exact way, for states whose probabilities are too small for float64 |
"""

"""The kernels of the dense layout in `Log`: `sums.py` launches the two sweeps in `sweeps.py`."""

"""Walking K paths of each sequence back through alpha, for any layout.

`launch.py` has the back end's functions, `draw.py` and `best.py` their kernels, and `step.py` what
both need.
"""

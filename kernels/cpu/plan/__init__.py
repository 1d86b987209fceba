"""A compiled batch of graphs, regrouped as the CPU's sweeps read it.

`plan.py` defines the `Plan`, and assembles a sparse layout's from the arcs of `slots.py` and the
places of `indices.py`. `fans.py` regroups some graphs further. `band.py` makes a band's. `kept.py`
keeps plans from call to call. `counts.py` takes results for each arc back to the batch's own order.
`mixing.py` measures a graph for `formats/scaled.py`.
"""

"""A compiled batch of graphs, regrouped as the CPU's sweeps read it.

`plan.py` assembles the `Plan`, from the arcs of `slots.py` and the places of `indices.py`.
`fans.py` regroups some graphs further.
`kept.py` keeps its parts from call to call. `counts.py` takes results for each arc back to the
batch's own order. `mixing.py` measures a graph for `formats/scaled.py`.
"""

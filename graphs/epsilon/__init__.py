"""Folding epsilon arcs away, and finding them again on the paths of the folded graph."""

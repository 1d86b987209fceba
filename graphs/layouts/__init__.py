"""Graphs compiled into the tensors that kernels read."""

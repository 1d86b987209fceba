"""Torch operators over the kernels, their derivatives, and the checks of their arguments."""

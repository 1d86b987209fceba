"""How a score of NaN or `+inf` travels through a sweep."""

POISON = 1e250
"""The log or exponent that such a score becomes.

It outweighs every path without it, and vanishes with every impossible one, as a real NaN would not.
A result above half of it is poisoned by NaN, and `to_log` returns NaN.
"""

"""The first try for a band in `Log`: plain float64 probabilities, with one kernel for a whole call.

A block of states shares one binary exponent, which is chosen anew every few steps: an *epoch*.
Within an epoch the exponents are part of the weights, so an arc is one multiply-add. Beta is held
in the inverse units, and over the total, so that alpha times beta is a posterior as it is.

Underflow could lose paths that matter later. So `FLOOR`, which is more than underflow can take, is
added to every alpha at every step. The sweep then sums over the true paths, and over made-up ones
that begin in mid-sequence. Those have `FLOOR` times the sum of all betas as their share of the
total. If that is negligible, so is every error. If not, or on NaN, the sequence has *failed*, and
is swept again in the exact format.

| Part | What it holds |
|---|---|
| `launch.py` | The back end's `first_try`, and the kernel's loop over sequences |
| `memory.py` | The memory that a thread works in |
| `graph.py` | One sequence's graph, laid out for vectors |
| `frames.py` | A frame's scores on their way in, and its posteriors on their way out |
| `epochs.py` | Choosing the exponents |
| `sweeps.py` | Alpha and beta |
"""

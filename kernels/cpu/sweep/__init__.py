"""The sweeps: one source for every number format and layout.

`variants.py` compiles a copy of the source for each choice of `constants.py`. `driver.py` packs a
`Sweep` into the records of `task.py`, and calls the kernel in `work.py` on each thread.

| Module | What it holds |
|---|---|
| `forward.py`, `backward.py`, `trace.py` | The loops over the steps |
| `window.py` | Which states a step must visit |
| `frames.py` | A frame's scores on their way in, and its posteriors on their way out |
| `tiles.py` | Several frames at once, from scores whose steps lie side by side |
| `pull.py`, `plain.py` | One step along the arcs |
| `shares.py` | The backward step's posteriors and counts |
| `rows.py`, `logs.py` | Other passes over a row, and its conversion from and to logs |

A *row* is alpha or beta at one step. It is named by where it begins in `rows`, the storage of them
all. A *block* is one vector of a row, and a pass visits the blocks `low` to `high`. `base` is the
number, in the `Plan`, of the first block of the graph and direction at hand.

An *item* of work is the `LANES // SPAN` sequences that fill a vector. Both sweeps of an item run
back to back, so alpha lives in scratch memory that is reused, and stays near the processor.
"""

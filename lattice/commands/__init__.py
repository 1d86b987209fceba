"""The commands of `python -m lattice`, one module each.

A module's name is its command's, and the first line of its docstring is its help. It defines
`add_arguments(parser)`, and `run(options)`, which returns the exit status.
"""

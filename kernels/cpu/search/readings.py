"""Reading tokens for a search that is not this one, and that adds one token at a time."""

import numpy as np

from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import Launcher, inline, kernel
from lattice.kernels.cpu.search.records import wide
from lattice.kernels.cpu.search.text import read_end, read_output
from lattice.kernels.interface.search import CANDIDATE, NONE, Problem


def extend(problem: Problem, readings: Array, outputs: Array) -> Array:
    """The interface's `Searcher.extend`."""
    result = np.zeros((len(readings), readings.shape[1] + 1), CANDIDATE)
    _launcher[None](problem, np.require(readings, CANDIDATE, ["C", "W"]), outputs, result)
    return result[:, :-1]


@kernel
def _extend(problem: Problem, readings: Array, outputs: Array, result: Array) -> None:
    """`result` is [N, K + 1]: a draft is made in the last place of its row."""
    for row in range(len(readings)):
        kept = result[row]
        for at in range(len(kept)):
            kept[at].score = -np.inf
        for at in range(readings.shape[1]):
            for way in range(outputs.shape[1]):
                output, choice = wide(outputs[row, way]), 0
                choices = int(readings[row, at].score > -np.inf and (way == 0 or output != NONE))
                while choice < choices:
                    kept[-1] = readings[row, at]
                    if output == NONE:
                        _, choices = read_end(problem, kept[-1], choice, False)
                    else:
                        _, choices = read_output(problem, kept[-1], output, choice)
                    choice += 1
                    _insert(kept)


@inline
def _insert(kept: Array) -> None:
    """Sort the draft in among the others. It replaces one that is at its place, or the worst."""
    draft, at = kept[-1], 0
    while at < len(kept) - 2 and kept[at].place != draft.place:
        at += 1
    if draft.score > kept[at].score:
        while at and draft.score > kept[at - 1].score:
            kept[at] = kept[at - 1]
            at -= 1
        kept[at] = draft


_launcher = Launcher(_extend)

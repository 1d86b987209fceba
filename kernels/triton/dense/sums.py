"""The back end's sweeps for the dense layout in `Log`. See `Backend` for what each returns."""

import math
from typing import Any

import torch
from torch import Tensor

from lattice.kernels.interface.sweeps import Posteriors, Sweep
from lattice.kernels.triton import arguments
from lattice.kernels.triton.buffers import with_sums
from lattice.kernels.triton.dense.sweeps import dense_backward, dense_forward, exponentiate_matrix
from lattice.kernels.triton.formats import format_for
from lattice.kernels.triton.jit import Arguments, cdiv, launch, size_class
from lattice.kernels.triton.logits import normalise as normalise

_BLOCKS = (32, 128)
_THREADS_A_COLUMN = 2


def total(sweep: Sweep) -> Tensor:
    totals: Tensor = _forward(sweep, kept=2)["totals"]
    return totals


def alphas(sweep: Sweep) -> Tensor:
    found = _forward(sweep, kept=sweep.scores.shape[1] + 1)
    step = torch.arange(found["kept"], device=sweep.scores.device)
    is_padding = step > sweep.lengths.clamp(min=0)[:, None]
    alpha = _with_nan(found["logs"] + found["offsets"][:, :, None])
    return alpha.masked_fill_(is_padding[:, :, None], -math.inf)


def advance(sweep: Sweep, later_steps: int) -> Tensor:
    found, is_odd = _forward(sweep, kept=2), sweep.lengths.clamp(0, sweep.scores.shape[1]) % 2 > 0
    even, odd = (found["logs"] + found["offsets"][:, :, None]).unbind(1)
    return _with_nan(torch.where(is_odd[:, None], odd, even))


def row_bytes(sweep: Sweep) -> int:
    return 5 * torch.float64.itemsize * len(sweep.scores) * sweep.start.shape[1]


def posteriors(sweep: Sweep, width: int, budget: float, with_beta: bool) -> Posteriors:
    size, steps, _ = sweep.scores.shape
    given, numbers = _forward(sweep, kept=steps + 1), format_for(sweep.semiring, sweep.precise)
    totals, states, entered = given["totals"], given["states"], given["entered"]
    values, sums = with_sums(sweep, numbers)
    beta = totals.new_empty(size, states)
    all_counts = totals.new_empty(size, states * (2 + entered * sweep.counts))
    given |= {"posteriors": values, "sums": sums, "numbers": numbers, "beta": beta}
    given |= {"all_counts": all_counts, "has_counts": int(sweep.counts)}
    launch(dense_backward, size, given)
    if not sweep.counts:
        return Posteriors(totals, values, None, beta, None)
    counts = all_counts.narrow(1, 2 * states, states * entered)
    pairs = torch.bmm(given["alpha"].mT, given["ratios"].narrow(2, 0, entered))
    counts.view(pairs.shape).addcmul_(given["matrix"], pairs)
    return Posteriors(totals, values, None, beta, counts, all_counts)


def _forward(sweep: Sweep, kept: int) -> Arguments:
    """Return the arguments of all the kernels, among which are their results."""
    arcs: Any = sweep.graphs.tensors.arcs
    size, (graphs, states, entered) = sweep.scores.shape[0], arcs.weight.shape
    given, block = arguments.batch(sweep), size_class(states, _BLOCKS)
    weight = arcs.weight.contiguous()
    logs, alpha, inverse, arrived, ratios = weight.new_zeros(5, size, kept, states).unbind()
    given |= arguments.with_strides(start=sweep.start, final=sweep.final, label=arcs.label)
    given |= {
        "threads": block * _THREADS_A_COLUMN,
        "entered": entered,
        "has_own_arcs": int(graphs > 1),
        "weight": weight,
        "shift": weight.new_empty(graphs, entered),
        "matrix": weight.new_empty(graphs, states, entered),
        "transposed": weight.new_empty(graphs, entered, states),
        "kept": kept,
        "offsets": weight.new_empty(size, kept),
        "logs": logs,
        "alpha": alpha,
        "inverse": inverse,
        "arrived": arrived,
        "ratios": ratios,
        "has_untrusted": weight.new_empty(size, kept, dtype=torch.int32),
        "totals": weight.new_empty(size),
        "shares": weight.new_empty(size, 2, states),
        "BLOCK": block,
    }
    launch(exponentiate_matrix, graphs * cdiv(entered, block), given)
    launch(dense_forward, size, given)
    return given


def _with_nan(logs: Tensor) -> Tensor:
    return logs.masked_fill_(logs.isposinf(), math.nan)

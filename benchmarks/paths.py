"""Ranked and drawn paths, monotonic alignment and ASG, on one thread.

    python -m benchmarks.paths

`maximum_path` is timed beside the Cython original if monotonic-alignment-search is installed.
"""

import argparse
import importlib
import importlib.util
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import lattice
from benchmarks import measure
from benchmarks.measure import Work, best_times, header, milliseconds, row
from lattice.align import maximum_path
from lattice.graphs import markov_chain, topologies

Tensor = torch.Tensor
Table = dict[str, Work]
"""Works that are timed together. The first is the yardstick."""


def several_paths() -> Table:
    """CTC with T=500, B=32, C=32 and U=150."""
    scores, targets = torch.randn(32, 500, 32).log_softmax(2), torch.randint(1, 32, (32, 150))
    ctc = topologies.ctc()
    return {
        "`best_path`": lambda: lattice.best_path(scores, ctc.expand(targets)),
        "`top_paths`, k=10": lambda: lattice.top_paths(scores, ctc.expand(targets), k=10),
        "`sample_paths`, 100 samples": lambda: lattice.sample_paths(
            scores, ctc.expand(targets), samples=100
        ),
    }


def monotonic_alignment() -> Table:
    """B=32, with 75 to 150 tokens and 400 to 800 frames."""
    share = torch.linspace(1, 0.5, 32)[:, None, None]
    mask = ((torch.arange(150)[:, None] < 150 * share) & (torch.arange(800) < 800 * share)).float()
    value = torch.randn(mask.shape)
    works: Table = {"`maximum_path`": lambda: maximum_path(value, mask)}
    if importlib.util.find_spec("monotonic_alignment_search"):
        original = importlib.import_module("monotonic_alignment_search").maximum_path_cython
        # It adds up in float32, so it can only be held to the score, and not to the very path.
        totals = [(each(value, mask) * value).sum((1, 2)) for each in (maximum_path, original)]
        torch.testing.assert_close(totals[0], totals[1])
        works["The Cython original"] = lambda: original(value, mask)
    return works


def asg() -> Table:
    """Loss and gradients, with T=500, B=32, C=30 and U=100."""
    scores = torch.randn(32, 500, 30, requires_grad=True)
    transitions = torch.randn(30, 30, requires_grad=True)
    targets = torch.randint(1, 30, (32, 100)).cumsum(1) % 30
    batch = scores, transitions, targets, torch.full((32,), 500), torch.full((32,), 100)
    from_arcs = _documented_asg()
    torch.testing.assert_close(from_arcs(*batch), _asg_from_a_list(*batch))

    def step(loss: Callable[..., Tensor]) -> Work:
        return lambda: torch.autograd.grad(loss(*batch).sum(), (scores, transitions))

    return {
        "ASG with `GraphBatch.from_arcs`": step(from_arcs),
        "ASG with a list of `Graph`s": step(_asg_from_a_list),
    }


def _documented_asg() -> Any:
    page = (Path(__file__).parents[1] / "docs/hmm.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names: dict[str, Any] = {}
    exec(next(code for code in blocks if "def asg_loss" in code), names)
    return names["asg_loss"]


def _asg_from_a_list(
    scores: Tensor, transitions: Tensor, targets: Tensor, lengths: Tensor, target_lengths: Tensor
) -> Tensor:
    graphs = []
    for padded, count in zip(targets, target_lengths.tolist(), strict=True):
        own, state = padded[:count], torch.arange(1, count + 1)
        weights = transitions[own, own], transitions.new_zeros(1), transitions[own[:-1], own[1:]]
        ends = torch.eye(count + 1)[[0, -1]].log()
        arcs = {
            "src": torch.cat([state, state - 1]),
            "dst": state.repeat(2),
            "label": own.repeat(2),
        }
        graphs.append(
            lattice.Graph(**arcs, weight=torch.cat(weights), start=ends[0], final=ends[1])
        )
    everything = lattice.total_score(scores, markov_chain(transitions), lengths)
    return everything - lattice.total_score(scores, graphs, lengths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    options = parser.parse_args()
    if options.cpu_time:
        measure.clock = time.process_time
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for make in several_paths, monotonic_alignment, asg:
        works = make()
        times = best_times(list(works.values()), options.rounds)
        print(f"\n{make.__doc__}\n\n{header('Work', 'ms', 'Times the first')}")
        for name, seconds in zip(works, times, strict=True):
            print(row(name, milliseconds(seconds), f"{seconds / times[0]:.2f}"))


if __name__ == "__main__":
    main()

"""The oracle for questions about single paths: each one's arcs, and its score under autograd."""

import math
from typing import NamedTuple

import torch


class Walk(NamedTuple):
    first: int
    arcs: tuple  # epsilons included
    last: int
    leaked: float  # the weight of its jumps


def walks(graph, steps, leak=0.0):
    """Return every walk of `steps` steps from a start to a final state. Epsilons form no cycle."""
    arcs = list(
        enumerate(zip(*(x.tolist() for x in (graph.src, graph.dst, graph.label)), strict=True))
    )
    shares = graph.leak.tolist() if leak else []
    jumps = [(state, math.log(leak * share)) for state, share in enumerate(shares) if share]
    final = graph.final.tolist()

    def extend(walk, left, may_jump):
        for target, weight in jumps if may_jump else []:
            yield from extend(walk._replace(last=target, leaked=walk.leaked + weight), left, False)
        if left == 0 and final[walk.last] > -math.inf:
            yield walk
        for arc, (src, dst, label) in arcs:
            if src == walk.last and (label < 0 or left > 0):
                longer = walk._replace(arcs=(*walk.arcs, arc), last=dst)
                yield from extend(longer, left - (label >= 0), label >= 0)

    firsts = [state for state, weight in enumerate(graph.start.tolist()) if weight > -math.inf]
    return [walk for first in firsts for walk in extend(Walk(first, (), first, 0.0), steps, True)]


def score_walks(scores, graph, leak=0.0):
    """Return the possible walks over [T, C] scores, their [N, T] labels and their [N] scores."""
    found, label = walks(graph, len(scores), leak), graph.label.tolist()
    labels = [[label[arc] for arc in walk.arcs if label[arc] >= 0] for walk in found]
    labels = torch.tensor(labels, dtype=torch.long).reshape(len(found), len(scores))
    longest = max((len(walk.arcs) for walk in found), default=0)
    arcs = [[*walk.arcs, *[-1] * (longest - len(walk.arcs))] for walk in found]
    arcs = torch.tensor(arcs, dtype=torch.long).reshape(len(found), longest)
    totals = (
        scores.double()[torch.arange(len(scores)), labels].sum(1)
        + torch.nn.functional.pad(graph.weight, (0, 1))[arcs].sum(1)
        + graph.start[[walk.first for walk in found]]
        + graph.final[[walk.last for walk in found]]
        + torch.tensor([walk.leaked for walk in found], dtype=torch.float64)
    )
    possible = totals > -math.inf
    kept = [walk for walk, keep in zip(found, possible, strict=True) if keep]
    return kept, labels[possible], totals[possible]


def enumerated(query, scores, graphs, lengths, costs=None, leak=0.0):
    """Return [B]: "total", "best", "entropy" or "cost", differentiable any number of times."""
    results = []
    for at, (graph, length) in enumerate(zip(graphs, lengths, strict=True)):
        _, labels, totals = score_walks(scores[at, :length], graph, leak)
        if len(totals) == 0:
            results.append(totals.sum() - (math.inf if query in ("total", "best") else 0))
        elif query in ("total", "best"):
            results.append(totals.logsumexp(0) if query == "total" else totals.max())
        else:
            logs = totals.log_softmax(0)
            each = -logs if query == "entropy" else costs[at, torch.arange(length), labels].sum(1)
            results.append((logs.exp() * each).sum())
    return torch.stack(results)

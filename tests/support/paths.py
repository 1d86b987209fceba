"""The independent oracle: walking every path of a graph, one at a time."""

import math

import torch


def all_paths(graph, steps, leak=0.0):
    """Yield (labels, last state, weight before the final one) for each walk of `steps` steps.

    A leak is one optional jump between any two states, before each step and after the last.
    Epsilons must form no cycle.
    """
    arcs = list(
        zip(*(x.tolist() for x in (graph.src, graph.dst, graph.label, graph.weight)), strict=True)
    )
    jumps = (
        [(s, math.log(leak * p)) for s, p in enumerate(graph.leak.tolist()) if p] if leak else []
    )

    def walk(state, labels, weight, may_jump):
        if may_jump:
            for target, cost in jumps:
                yield from walk(target, labels, weight + cost, False)
        if len(labels) == steps:
            yield labels, state, weight
        for src, dst, label, cost in arcs:
            if src == state and cost > -math.inf:
                if label < 0:
                    yield from walk(dst, labels, weight + cost, False)
                elif len(labels) < steps:
                    yield from walk(dst, (*labels, label), weight + cost, True)

    for state, weight in enumerate(graph.start.tolist()):
        if weight > -math.inf:
            yield from walk(state, (), weight, True)


def sum_paths(scores, paths):
    """Return the logsumexp over (labels, weight) pairs on [T, C] scores, differentiably."""
    nothing = scores.double().nan_to_num(0, 0, 0).sum() * 0
    if not paths:
        return nothing - math.inf
    labels = torch.tensor([labels for labels, _ in paths], dtype=torch.long)
    weights = torch.tensor([weight for _, weight in paths], dtype=torch.float64)
    totals = scores.double()[torch.arange(labels.shape[1]), labels].sum(1) + weights
    totals = totals[totals != -math.inf]
    return nothing + (totals.logsumexp(0) if len(totals) else -math.inf)


def enumerated_total(scores, graph, leak=0.0):
    final = graph.final.tolist()
    walks = all_paths(graph, len(scores), leak)
    return sum_paths(scores, [(labels, weight + final[state]) for labels, state, weight in walks])


def enumerated_alpha(scores, graph, leak=0.0):
    """Return [S]: alpha after all the steps of `scores`."""
    walks = list(all_paths(graph, len(scores), leak))
    by_state = [
        [(labels, w) for labels, end, w in walks if end == s] for s in range(graph.num_states)
    ]
    return torch.stack([sum_paths(scores, paths) for paths in by_state])


def enumerated_transducer(log_probs, targets, blank, variant="regular", delay_penalty=0.0):
    """Return the total of one sequence's [T, U + 1, V] log-probabilities."""
    steps, totals = len(log_probs), []

    def walk(t, u, score):
        if t == steps:
            if u == len(targets) and score > -math.inf:
                totals.append(score)
            return
        walk(t + 1, u, score + log_probs[t, u, blank])
        if u < len(targets):
            score = score + log_probs[t, u, targets[u]] + delay_penalty * ((steps - 1) / 2 - t)
            if variant == "constrained":
                score = score + log_probs[t, u + 1, blank]
            walk(t + (variant != "regular"), u + 1, score)

    nothing = log_probs.nan_to_num(0, 0, 0).sum() * 0
    walk(0, 0, nothing)
    return torch.stack(totals).logsumexp(0) if totals else nothing - math.inf

"""From paths through stand-ins to paths through the graphs with epsilons. It runs on the host."""

import math

import numpy as np
import torch

from lattice.engine.best_path import Decoded
from lattice.engine.walks import Walked
from lattice.graphs.core.detours import Detours
from lattice.graphs.core.stand_ins import StandIn, epsilons_of
from lattice.graphs.core.tape import TapedGraph
from lattice.graphs.layouts.compiled import CompiledBatch

Tensor = torch.Tensor


def stand_ins(batch: CompiledBatch, size: int) -> dict[int, StandIn]:
    """Return, by sequence, the graphs that stand for one with epsilons."""
    graphs = () if batch.graphs is None else batch.distinct_graphs()
    if not any(isinstance(graph, StandIn) for graph in graphs):
        return {}
    listed = enumerate(graphs * (size // len(graphs)))
    return {at: graph for at, graph in listed if isinstance(graph, StandIn)}


def with_drawn_routes(found: Walked, folded: dict[int, StandIn], seeds: Tensor) -> Walked:
    """Draw the epsilons of each path, which changes only its score, and take it out of any hub."""
    host = Walked(*(part.cpu() for part in found))
    for at, graph in folded.items():
        assert isinstance(graph, TapedGraph)
        ends = host.first[at, :, None], host.last[at, :, None]
        places = torch.cat([*ends, host.arcs[at]], 1).numpy()
        shift = np.minimum(np.arange(places.shape[1]), 2) * graph.num_states
        random = np.random.default_rng(int(seeds[at, 0]))
        choices = graph.draw_routes(np.where(places < 0, -1, places + shift), random)
        host.score[at] += torch.from_numpy(choices)
    return _in_own_states(host, folded, found.score.device)


def with_detours(found: Walked, folded: dict[int, StandIn], best: Decoded | None) -> Walked:
    """Return the K best paths, given the K best that take the best epsilons between their steps.

    If there is a `best` path, it comes first.
    """
    size, count = found.score.shape
    host = Walked(*(part.cpu() for part in found))
    which, score = torch.arange(count, device="cpu").repeat(size, 1), host.score.clone()
    if best is not None:  # It is path K. Only graphs with epsilons pick it, and they need no ends.
        extra = best.total, best.first, best.first, best.labels, best.states, best.arcs.int()
        pairs = zip(host, extra, strict=True)
        host = Walked(*(torch.cat([part, more.cpu()[:, None]], 1) for part, more in pairs))
    detours = {id(graph): Detours(epsilons_of(graph), count) for graph in folded.values()}
    for at, graph in folded.items():
        order = [*range(count, host.score.shape[1]), *range(count)]
        scores, arcs = host.score[at].tolist(), host.arcs[at].numpy()
        if not (order := [path for path in order if math.isfinite(scores[path])]):
            continue
        paths = [graph.origin[arcs[path][arcs[path] >= 0]] for path in order]
        ranked = detours[id(graph)].ranked(paths, [scores[path] for path in order])
        # Each of the stand-in's paths is at least one of the graph's, so none is left over.
        which[at, : len(ranked)] = torch.tensor([order[path] for path, _ in ranked], device="cpu")
        score[at, : len(ranked)] = score.new_tensor([own for _, own in ranked])
    return _in_own_states(host.picked(which)._replace(score=score), folded, found.score.device)


def _in_own_states(host: Walked, folded: dict[int, StandIn], device: torch.device) -> Walked:
    """An arc into a hub is a copy of one into a state of the user's, which the path reports."""
    for at, graph in folded.items():
        arcs, states = host.arcs[at].numpy(), host.states[at].numpy()
        states[arcs >= 0] = graph.unfolded.dst[graph.origin[arcs[arcs >= 0]]]
    return Walked(*(part.to(device) for part in host))

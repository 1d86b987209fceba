"""From paths through stand-ins to paths through the graphs with epsilons. It runs on the host."""

import math

import numpy as np
import torch
from torch import Tensor

from lattice.engine.prepared import Prepared
from lattice.engine.queries.walks import FoundPaths
from lattice.graphs.epsilon.detours import Detours
from lattice.graphs.epsilon.stand_ins import StandIn


def stand_ins(prepared: Prepared) -> dict[int, StandIn]:
    """Return, by sequence, the graphs that stand for one with epsilons."""
    graphs = prepared.arc_map.graphs
    if not graphs or not prepared.batch.structure.has_epsilons:
        return {}
    listed = enumerate([*graphs] * (len(prepared.sweep.scores) // len(graphs)))
    return {at: graph for at, graph in listed if isinstance(graph, StandIn)}


def own_states(states: Tensor, arcs: Tensor, folded: dict[int, StandIn]) -> Tensor:
    """Return paths' `states` without hubs: an arc into a hub copies one into a user's state."""
    with_hubs = {at: graph for at, graph in folded.items() if graph.folded.entries}
    if not with_hubs:
        return states
    own, numbers = states.cpu().numpy(), arcs.cpu().numpy()
    for at, graph in with_hubs.items():
        is_step = numbers[at] >= 0
        own[at][is_step] = graph.unfolded.dst[graph.folded.origin[numbers[at][is_step]]]
    return torch.from_numpy(own).to(states.device)


def with_drawn_routes(found: FoundPaths, folded: dict[int, StandIn], seeds: Tensor) -> FoundPaths:
    """Draw the epsilons of each path, which changes only its score."""
    host = FoundPaths(*(part.cpu() for part in found))
    for at, graph in folded.items():
        ends = host.first[at, :, None], host.last[at, :, None]
        places = torch.cat([*ends, host.arcs[at]], 1).numpy()
        shift = np.minimum(np.arange(places.shape[1]), 2) * graph.num_states
        random = np.random.default_rng(int(seeds[at, 0]))
        choices = graph.unfolding.draw_routes(np.where(places < 0, -1, places + shift), random)
        host.score[at] += torch.from_numpy(choices)
    return found._replace(score=host.score.to(found.score.device))


def with_detours(found: FoundPaths, folded: dict[int, StandIn]) -> FoundPaths:
    """Return the K best paths, given the K best that take the best epsilons between their steps."""
    (size, count), device = found.score.shape, found.score.device
    score, arcs = found.score.cpu().clone(), found.arcs.cpu().numpy()
    which = torch.arange(count, device="cpu").repeat(size, 1)
    detours = {id(graph): Detours(graph.epsilons, count) for graph in folded.values()}
    for at, graph in folded.items():
        scores = [each for each in score[at].tolist() if math.isfinite(each)]
        paths = [graph.folded.origin[path[path >= 0]] for path in arcs[at, : len(scores)]]
        # Each of the stand-in's paths is at least one of the graph's, so none is left over.
        ranked = detours[id(graph)].ranked(paths, scores)
        which[at, : len(ranked)] = which.new_tensor([path for path, _ in ranked])
        score[at, : len(ranked)] = score.new_tensor([own for _, own in ranked])
    return found.picked(which.to(device))._replace(score=score.to(device))

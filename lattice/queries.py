"""Questions about all the paths through a batch of graphs."""

from typing import Any

import torch

from lattice._checks import Integers, flag, length_vector, require_like_scores, scores_tensor, whole
from lattice.engine.call import Query, make_query, needs_gradient, result_for, to_working_device
from lattice.engine.operators.refusal import no_gradient
from lattice.engine.queries import alpha_beta, counts, expectations, paths
from lattice.engine.queries.best_path import BestPath, as_best_path, viterbi
from lattice.engine.queries.paths import Paths
from lattice.engine.queries.totals import totals
from lattice.engine.validation import checked_graphs, checked_lengths
from lattice.errors import InputError
from lattice.graphs.batch import Graphs
from lattice.graphs.graph import Graph
from lattice.graphs.leak import with_jumps
from lattice.limits import require_within
from lattice.semirings import LOG, TROPICAL, Expectation, Selective, Semiring


def total_score(
    scores: torch.Tensor,
    graphs: Graphs,
    lengths: Integers | None = None,
    *,
    semiring: Semiring = LOG,
    validate: bool = True,
    dtype: torch.dtype | None = None,
    fused_log_softmax: bool = False,
) -> torch.Tensor:
    """Return [B]: the log of the summed probabilities of each sequence's paths.

    Its gradient by `scores` is `posteriors`, and by a learned weight that weight's expected count.
    A sequence without a path has total `-inf` and gradient 0.

    Args:
        scores: [B, T, C] log scores, normalised or not. An arc's label is a column.
        graphs: one `Graph` for the whole batch, a list of B graphs, or a `GraphBatch`.
        lengths: [B] steps of each sequence; T by default. Later steps are never read.
        semiring: `Log()`, `Leaky(coefficient)`, or `Tropical()` for the best path alone.
        validate: whether to check lengths and labels, which synchronises a GPU.
        dtype: the result's type; by default float64 for float64 scores, and else float32. Totals
            are added up in float64, so `torch.float64` keeps digits that a later difference or sum
            may need. `torch.float32` lets float64 scores use the faster kernels of float32.
        fused_log_softmax: whether `scores` holds logits, to be normalised over each step's columns.
            No log-probabilities are stored. It serves `Log` and `Leaky`.

    >>> graph = lattice.Graph.from_arcs([(0, 0, 0), (0, 1, 1), (1, 1, 1)], final=1)
    >>> lattice.total_score(torch.zeros(1, 3, 2), graph).exp()  # 001, 011 and 111
    tensor([3.])
    """
    normalise = flag(fused_log_softmax, "fused_log_softmax")
    if normalise and isinstance(semiring, Selective):
        raise InputError(f"fused_log_softmax serves Log and Leaky, but semiring is {semiring!r}")
    query = _read(scores, graphs, lengths, semiring, validate, dtype, normalise)
    if isinstance(semiring, Selective) and any(map(needs_gradient, (scores, query.weights))):
        return result_for(scores, viterbi(query).total, dtype)
    return result_for(scores, totals(query)[0], dtype)


def posteriors(
    scores: torch.Tensor,
    graphs: Graphs,
    lengths: Integers | None = None,
    *,
    semiring: Semiring = LOG,
    validate: bool = True,
) -> torch.Tensor:
    """Return [B, T, C]: the probability that a path takes each label at each step.

    Padding, and a sequence without a path, are 0. The arguments are those of `total_score`. The
    result is differentiable, but in `Tropical` it is a constant: 1 along the best path.

    >>> graph = lattice.Graph.from_arcs([(0, 0, 0), (0, 1, 1), (1, 1, 1)], final=1)
    >>> lattice.posteriors(torch.zeros(1, 2, 2), graph)
    tensor([[[0.5000, 0.5000],
             [0.0000, 1.0000]]])
    """
    return total_and_posteriors(scores, graphs, lengths, semiring=semiring, validate=validate)[1]


def total_and_posteriors(
    scores: torch.Tensor,
    graphs: Graphs,
    lengths: Integers | None = None,
    *,
    semiring: Semiring = LOG,
    validate: bool = True,
    dtype: torch.dtype | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `total_score` and `posteriors`, for the price of the second alone.

    The arguments are those of `total_score`. `dtype` is the type of the totals, and with
    `torch.float32` the posteriors of float64 scores are also only as accurate as float32's.

    >>> graph = lattice.Graph.from_arcs([(0, 0, 0), (0, 1, 1), (1, 1, 1)], final=1)
    >>> total, shares = lattice.total_and_posteriors(torch.zeros(1, 2, 2), graph)
    >>> total.exp(), shares[0, 0]
    (tensor([2.]), tensor([0.5000, 0.5000]))
    """
    query = _read(scores, graphs, lengths, semiring, validate, dtype)
    if isinstance(semiring, Selective):
        path = viterbi(query)
        columns = torch.arange(scores.shape[2], device=path.labels.device)
        total, shares = path.total, path.labels[:, :, None] == columns
    else:
        total, shares = totals(query, with_posteriors=True)
    return result_for(scores, total, dtype), result_for(scores, shares)


def forward_scores(
    scores: torch.Tensor,
    graphs: Graphs,
    lengths: Integers | None = None,
    *,
    semiring: Semiring = LOG,
    validate: bool = True,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Return alpha, [B, T + 1, S]: the total of the paths that reach each state in t steps.

    S is the most states of any graph, and padding is `-inf`. In `Leaky`, step t's leak is included.
    Epsilons count towards the arc or final weight that follows them. The arguments are those of
    `total_score`. A backward pass through the result raises. These logs grow with t, so to compare
    states, as `.softmax(2)` does, ask for `dtype=torch.float64`.

    >>> graph = lattice.Graph.from_arcs([(0, 0, 0), (0, 1, 1), (1, 1, 1)], final=1)
    >>> lattice.forward_scores(torch.zeros(1, 2, 2), graph).exp()
    tensor([[[1., 0.],
             [1., 1.],
             [1., 2.]]])
    """
    query = _read(scores, graphs, lengths, semiring, validate, dtype)
    return result_for(scores, alpha_beta.alphas(query, _structure(query).most_states), dtype)


def backward_scores(
    scores: torch.Tensor,
    graphs: Graphs,
    lengths: Integers | None = None,
    *,
    semiring: Semiring = LOG,
    validate: bool = True,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Return beta, [B, T + 1, S]: the total of the ways from each state, after t steps, to the end.

    It includes the final weight, the epsilons that leave the state and, in `Leaky`, step t's leak.
    In `Log`, `(alpha + beta).logsumexp(2)` is the total at every step, and padding is `-inf`. The
    arguments are those of `total_score`. A backward pass through the result raises.

    >>> graph = lattice.Graph.from_arcs([(0, 0, 0), (0, 1, 1), (1, 1, 1)], final=1)
    >>> lattice.backward_scores(torch.zeros(1, 2, 2), graph).exp()
    tensor([[[2., 1.],
             [1., 1.],
             [0., 1.]]])
    """
    query = _read(scores, graphs, lengths, semiring, validate, dtype)
    return result_for(scores, alpha_beta.betas(query, _structure(query).most_states), dtype)


def arc_counts(
    scores: torch.Tensor,
    graphs: Graphs,
    lengths: Integers | None = None,
    *,
    semiring: Semiring = LOG,
    validate: bool = True,
) -> torch.Tensor:
    """Return [B, N]: how often a path is expected to take each arc, epsilons included.

    That is the total's gradient by the arc's weight, which need not be learned. Row b follows the
    order of its graph's `src`, `dst` and `label`, and is padded with 0. A sequence without a path
    is 0. The result is differentiable, but in `Tropical` it is a constant: the best path's counts.
    The arguments are those of `total_score`.

    >>> graph = lattice.Graph.from_arcs([(0, 0, 0), (0, 1, 1), (1, 1, 1)], final=1)
    >>> lattice.arc_counts(torch.zeros(1, 2, 2), graph)  # 01 and 11
    tensor([[0.5000, 1.0000, 0.5000]])
    """
    query = _read(scores, graphs, lengths, semiring, validate)
    return result_for(scores, counts.counts(query, _structure(query).most_arcs))


def best_path(
    scores: torch.Tensor,
    graphs: Graphs,
    lengths: Integers | None = None,
    *,
    validate: bool = True,
    dtype: torch.dtype | None = None,
) -> BestPath:
    """Return each sequence's best path: its `score`, `labels`, `states` and `output_labels`.

    Of equal paths, it is the one that ends in the lowest state and, going back from there, takes
    the arc with the lowest index at each step. In a large graph with epsilons, that choice is
    repeatable but unspecified. Memory stays within `memory_budget`. The arguments are those of
    `total_score`.

    >>> graph = lattice.Graph.from_arcs(
    ...     [(0, 0, 0), (0, 1, 1), (1, 1, 1)], final=1, output_labels=[-1, 7, -1]
    ... )
    >>> path = lattice.best_path(torch.tensor([[[2.0, 0.0], [0.0, 1.0], [5.0, 1.0]]]), graph)
    >>> path.score, path.labels, path.output_labels
    (tensor([4.]), tensor([[0, 1, 1]]), [[7]])
    """
    query = _read(scores, graphs, lengths, TROPICAL, validate, dtype)
    found = viterbi(query)
    return as_best_path(found, _structure(query), result_for(scores, found.total, dtype))


def top_paths(
    scores: torch.Tensor,
    graphs: Graphs,
    lengths: Integers | None = None,
    *,
    k: int,
    semiring: Semiring = TROPICAL,
    validate: bool = True,
    dtype: torch.dtype | None = None,
) -> Paths:
    """Return each sequence's `k` best paths, best first, beginning with that of `best_path`.

    Two paths are different if their arcs are, even only in their epsilons, or in one of two
    parallel arcs. Where paths run out, scores are `-inf`. The other arguments are those of
    `total_score`. `Log` has the paths of `Tropical`, and `Leaky` also those that jump.

    >>> graph = lattice.Graph.from_arcs([(0, 0, 0), (0, 1, 1), (1, 1, 1)], final=1)
    >>> paths = lattice.top_paths(torch.tensor([[[2.0, 0.0], [0.0, 1.0]]]), graph, k=3)
    >>> paths.score, paths.labels.tolist()
    (tensor([[3., 1., -inf]]), [[[0, 1], [1, 1], [-1, -1]]])
    """
    query, zero = _read_for_paths(scores, graphs, lengths, semiring, TROPICAL, validate, dtype)
    return _paths_for(scores, paths.top(query, _path_count(k, "k", scores)), zero, dtype)


def sample_paths(
    scores: torch.Tensor,
    graphs: Graphs,
    lengths: Integers | None = None,
    *,
    samples: int = 1,
    generator: torch.Generator | None = None,
    semiring: Semiring = LOG,
    validate: bool = True,
    dtype: torch.dtype | None = None,
) -> Paths:
    """Return `samples` paths of each sequence, drawn independently from its posterior.

    A path's log-probability is its `score` less `total_score`. The same state of `generator`, or
    else of torch's own for the scores' device, gives the same paths. The other arguments are those
    of `total_score`. In `Tropical`, every sample is the best path.

    >>> graph = lattice.Graph.from_arcs([(0, 0, 0), (0, 1, 1), (1, 1, 1)], final=1)
    >>> paths = lattice.sample_paths(torch.zeros(1, 2, 2), graph, samples=100)
    >>> paths.labels[0].unique(dim=0).tolist()
    [[0, 1], [1, 1]]
    """
    sums = semiring if isinstance(semiring, Selective) else LOG
    query, zero = _read_for_paths(scores, graphs, lengths, semiring, sums, validate, dtype)
    if not (generator is None or isinstance(generator, torch.Generator)):
        raise InputError(f"generator is {generator!r}, but must be a torch.Generator or None")
    found = paths.sampled(query, _path_count(samples, "samples", scores), generator)
    return _paths_for(scores, found, zero, dtype)


def entropy(
    scores: torch.Tensor, graphs: Graphs, lengths: Integers | None = None, *, validate: bool = True
) -> torch.Tensor:
    """Return [B], differentiable: the entropy, in nats, of the posterior over a sequence's paths.

    Paths that differ only in their epsilons count as different. A sequence without a path has
    entropy 0. The arguments are those of `total_score`.

    >>> graph = lattice.Graph.from_arcs([(0, 0, 0), (0, 1, 1), (1, 1, 1)], final=1)
    >>> lattice.entropy(torch.zeros(1, 3, 2), graph).exp()  # Three paths, equally likely
    tensor([3.])
    """
    query = _read(scores, graphs, lengths, LOG, validate)
    return result_for(scores, expectations.means(query, None))


def expected_cost(
    scores: torch.Tensor,
    costs: torch.Tensor,
    graphs: Graphs,
    lengths: Integers | None = None,
    *,
    validate: bool = True,
) -> torch.Tensor:
    """Return [B], differentiable: the posterior mean of a path's summed `costs[step, label]`.

    `costs` is [B, T, C], like `scores`. A sequence without a path costs 0. The other arguments are
    those of `total_score`.

    >>> graph = lattice.Graph.from_arcs([(0, 0, 0), (0, 1, 1), (1, 1, 1)], final=1)
    >>> ones = torch.tensor([0.0, 1.0]).expand(1, 3, 2)  # 001, 011 and 111 cost 1, 2 and 3
    >>> lattice.expected_cost(torch.zeros(1, 3, 2), ones, graph)
    tensor([2.])
    """
    query = _read(scores, graphs, lengths, LOG, validate)
    require_like_scores(costs, "costs", "B, T, C", scores)
    costs = costs.to(query.scores.device)
    mean = expectations.means(query, costs)
    if needs_gradient(costs):  # This term is 0, and its gradient by the costs is the posteriors.
        shares = totals(query, with_posteriors=True)[1]
        change = torch.where(costs.isfinite(), costs - costs.detach(), 0.0)
        mean = mean + (shares.nan_to_num(0) * change).sum((1, 2))
    return result_for(scores, mean)


def _path_count(count: object, name: str, scores: torch.Tensor) -> int:
    count = whole(count, name)
    if not torch.compiler.is_compiling():
        arcs = count * max(scores.shape[0], 1) * max(scores.shape[1], 1)
        require_within("arcs", arcs, f"with {name}={count}, the paths would have {{}} arcs")
    return count


def _read_for_paths(
    scores: torch.Tensor,
    graphs: Graphs,
    lengths: Integers | None,
    semiring: Semiring,
    sums: Semiring,
    validate: bool,
    dtype: object,
) -> tuple[Query, torch.Tensor | None]:
    """Return a query in `sums` about the paths of `semiring`, which may have a leak's jumps.

    Those are epsilons, beside which no weight is learned. So there is also a zero for the paths'
    scores, whose gradient by the weights raises.
    """
    _require_semiring(semiring)
    query = _read(scores, graphs, lengths, sums, validate, dtype)
    if not semiring.leak:
        return query, None
    what = "gradient of a path by learned weights in Leaky"
    zero = no_gradient(query.scores.detach(), query.weights, what)
    listed = [graphs] if isinstance(graphs, Graph) else list(graphs)
    jumping = [with_jumps(graph, semiring.leak) for graph in listed]
    graphs = jumping[0] if len(jumping) == 1 else jumping
    return _read(scores, graphs, lengths, sums, False, dtype), zero


def _paths_for(
    scores: torch.Tensor, found: Paths, zero: torch.Tensor | None, dtype: torch.dtype | None
) -> Paths:
    score = result_for(scores, found.score if zero is None else found.score + zero, dtype)
    return Paths(score, found.labels.to(scores.device), found.states.to(scores.device))


def _require_semiring(semiring: object) -> None:
    if not isinstance(semiring, Semiring) or isinstance(semiring, Expectation):
        raise InputError(
            f"semiring is {semiring!r}, but must be Log(), Leaky(coefficient) or Tropical()"
        )


def _read(
    scores: torch.Tensor,
    graphs: Graphs,
    lengths: Integers | None,
    semiring: Semiring,
    validate: bool,
    dtype: object = None,
    normalise: bool = False,
) -> Query:
    scores = to_working_device(scores_tensor(scores, "scores", "B, T, C"))
    size, steps, _ = scores.shape
    _require_semiring(semiring)
    if dtype not in (None, torch.float32, torch.float64):
        raise InputError(f"dtype is {dtype!r}, but must be torch.float32, torch.float64 or None")
    batch = checked_graphs(graphs, "graphs", scores)
    if lengths is None:
        lengths = scores.new_full((size,), steps, dtype=torch.int64)
    lengths = length_vector(lengths, "lengths", size, meta=scores.is_meta)
    precise = scores.dtype == torch.float64 and dtype != torch.float32
    if flag(validate, "validate"):
        lengths = checked_lengths(scores, batch, lengths)
    return make_query(scores, batch, lengths, semiring, precise, normalise)


def _structure(query: Query) -> Any:
    return query.call.graphs[0]

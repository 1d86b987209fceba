"""The dense layout and `markov_chain`, beside a loop of float64 logsumexps and all paths."""

import itertools
import math
import pickle

import pytest
import torch

import lattice
from lattice import Graph, GraphBatch, InputError, Leaky, Log, Tropical, total_score
from lattice.engine.queries import totals
from lattice.graphs import from_matrix, markov_chain
from tests.support.backends import assert_accurate, running_on
from tests.support.layouts import layout_of
from tests.support.sampling import combinations

INF = math.inf


def logsumexp(values, axis):
    """torch's own has a NaN gradient where every term is `-inf`."""
    is_empty = (values == -INF).all(axis, keepdim=True)
    return values.masked_fill(is_empty, 0).logsumexp(axis).masked_fill(is_empty.squeeze(axis), -INF)


def looped(scores, transitions, start, final, lengths):
    scores, transitions, start, final = (x.double() for x in (scores, transitions, start, final))
    alpha = start + scores[:, 0]
    for step in range(1, scores.shape[1]):
        moved = logsumexp(alpha[:, :, None] + transitions, 1) + scores[:, step]
        alpha = torch.where(step < lengths[:, None], moved, alpha)
    return torch.where(lengths > 0, logsumexp(alpha + final, 1), 0.0)


def chained(scores, transitions, start, final, lengths, **options):
    return total_score(scores, markov_chain(transitions, start, final), lengths, **options)


def differentiated(function, tensors, lengths, device="cpu"):
    leaves = [each.detach().clone().requires_grad_() for each in tensors]
    total = function(*(each.to(device) for each in leaves), lengths.to(device)).cpu()
    upstream = torch.linspace(1, 0.5, len(total), dtype=total.dtype)
    return total.detach(), torch.autograd.grad(total, leaves, upstream)


def check(backend, tensors, lengths, function=chained):
    lengths = torch.as_tensor(lengths)
    with running_on(backend) as device:
        total, found = differentiated(function, tensors, lengths, device)
        with torch.no_grad():
            alone = function(*(each.to(device) for each in tensors), lengths.to(device)).cpu()
    true_total, expected = differentiated(looped, [each.double() for each in tensors], lengths)
    assert_accurate((total, found[0]), (true_total, expected[0]))
    assert_accurate((alone, found[0]), (true_total, expected[0]))
    for counts, true_counts in zip(found[1:], expected[1:], strict=True):
        scale = max(1.0, float(true_counts.max()))
        assert_accurate((total, counts), (true_total, true_counts), scale)


def model(size, steps, states, dtype=torch.float64, each=False):
    batch = (size,) * each
    shapes = (size, steps, states), (*batch, states, states), (*batch, states), (states,)
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


@combinations(
    backend=("reference", "cpu", "triton"),
    states=(1, 4, 12, 35, 140),
    dtype=(torch.float32, torch.float64),
    each=(False, True),
)
def test_totals_and_all_gradients(backend, states, dtype, each):
    check(backend, model(7, 5, states, dtype, each), [3, 5, 0, 1, 5, 2, 5])


def _forbidden(scores, transitions, start, final):
    for each in scores, transitions, start, final:
        each[torch.rand(each.shape) < 0.4] = -INF


def _masked(scores, transitions, start, final):
    transitions[torch.rand(transitions.shape) < 0.4] = -1e30
    transitions[:, 1], start[2], final[3], scores[:, 2, 4] = -1e9, -1e30, -1e30, -1e38


def _confident(scores, transitions, start, final):
    scores *= 400
    scores -= scores.amax(2, keepdim=True)
    transitions += torch.ones_like(transitions).triu().log()


def _unreachable_favourite(scores, transitions, start, final):
    transitions[:, 0], transitions[0], start[0] = -INF, 1e30, -INF
    transitions[0, 0], scores[:, :, 0] = 0, 1e30


def _comeback(scores, transitions, start, final):
    """One state lies far behind at both ends, so a scaled sweep loses it in either direction."""
    transitions += torch.eye(len(start)).log()
    scores[:, 1, 5], scores[:, 3, 5], scores[:, 5, 5] = -1000, 2003, -1000


def _fading(scores, transitions, start, final):
    """Rows lose so much mass at each step that they are rescaled."""
    transitions *= 60
    scores *= 60


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "change", [_forbidden, _masked, _confident, _unreachable_favourite, _comeback, _fading]
)
def test_nothing_underflows(backend, change, dtype):
    tensors = model(5, 8, 13, dtype)
    change(*tensors)
    check(backend, tensors, [8, 8, 3, 7, 8])


def test_slow_mixing_does_not_drift():
    scores = torch.tensor([-1e-4, -3e-4] * 5).expand(1, 4000, 10).clone()
    transitions = (torch.eye(10) * 17.3).log_softmax(1)
    check("cpu", [scores, transitions, torch.zeros(10).log_softmax(0), torch.zeros(10)], [4000])


@pytest.mark.parametrize("change", [_forbidden, _confident])
def test_checkpoints_change_nothing(backend, change):
    tensors = model(3, 11, 6)
    change(*tensors)
    with lattice.memory_budget(0):
        check(backend, tensors, [11, 2, 7])


def test_nan_and_no_path_stay_in_their_sequence(backend):
    scores, *weights = model(5, 4, 5)
    scores[0, 1, 2], scores[1, 2, 0], scores[2, 1], scores[3, 3] = math.nan, INF, -INF, math.nan
    lengths = torch.tensor([3, 4, 4, 3, 4])
    with running_on(backend) as device:
        total, (by_scores, *_) = differentiated(chained, [scores, *weights], lengths, device)
        _, rest = differentiated(lambda *x: chained(*x)[2:], [scores, *weights], lengths, device)
        weights[0][1, 2] = math.nan
        spoilt, _ = differentiated(chained, [scores[4:], *weights], lengths[4:], device)
    assert total[:2].isnan().all() and total[2] == -INF and total[3:].isfinite().all()
    assert by_scores[0, :3].isnan().all() and not by_scores[0, 3].any() and not by_scores[2].any()
    assert all(each.isfinite().all() for each in rest) and spoilt.isnan().all()


def test_every_query_agrees_with_all_paths(backend):
    scores, transitions, start, final = tensors = model(1, 4, 3)
    transitions[0, 1] = -INF
    paths = torch.tensor(list(itertools.product(range(3), repeat=4)))

    def weigh(scores, transitions, start, final):
        moves = transitions[paths[:, :-1], paths[:, 1:]].sum(1)
        return start[paths[:, 0]] + moves + final[paths[:, -1]] + scores[0, range(4), paths].sum(1)

    def entropy(*given):
        logs = weigh(*given[:4]).log_softmax(0)
        return -(logs.exp() * logs.masked_fill(logs == -INF, 0)).sum()[None]

    pairs = [
        (lambda x, *w: lattice.entropy(x, markov_chain(*w[:3])), entropy),
        (lambda *x: chained(*x, semiring=Tropical()), lambda *x: weigh(*x[:4]).max()[None]),
    ]
    lengths = torch.tensor([4])
    with running_on(backend) as device:
        for ours, theirs in pairs:
            found = differentiated(ours, tensors, lengths, device)
            torch.testing.assert_close(found, differentiated(theirs, tensors, lengths))
        chain = markov_chain(transitions, start, final)
        path = lattice.best_path(scores.to(device), chain)
        alpha = lattice.forward_scores(scores.to(device), chain).cpu()
    best = paths[weigh(*tensors).argmax()].tolist()
    assert path.labels.tolist() == path.states.tolist() == path.output_labels == [best]
    assert alpha[0, 0].tolist() == [-INF, -INF, -INF, 0]
    torch.testing.assert_close(alpha[0, 1, :3], start + scores[0, 0])
    torch.testing.assert_close((alpha[0, 4, :3] + final).logsumexp(0), weigh(*tensors).logsumexp(0))


@pytest.mark.parametrize("budget", [0, INF])
def test_best_paths_and_alphas_are_the_references(backend, budget):
    scores, *weights = tensors = [each.round() for each in model(6, 7, 14)]  # With many ties.
    _forbidden(*tensors)
    scores[1, 2], scores[2, 3] = -INF, math.nan
    chain, lengths = markov_chain(*weights), [7, 7, 7, 0, 3, 7]

    def answers(name):
        with running_on(name) as device, lattice.memory_budget(budget):
            given = scores.to(device), chain, lengths
            path = lattice.best_path(*given)
            alphas = [lattice.forward_scores(*given, semiring=each) for each in (Log(), Tropical())]
            return [each.cpu() for each in (path.score, path.labels, *(x[3:] for x in alphas))]

    torch.testing.assert_close(answers(backend), answers("reference"), equal_nan=True)


def test_ties_go_to_the_lowest_states(backend):
    transitions = torch.zeros(20, 20)
    transitions[0, 0] = -INF
    with running_on(backend) as device:
        path = lattice.best_path(
            torch.zeros(2, 3, 20).to(device), markov_chain(transitions), [3, 2]
        )
    assert path.labels.tolist() == [[0, 1, 0], [1, 0, -1]]


def dense_and_sparse(states, classes):
    """Return one graph in two layouts: the second has an arc split in two."""
    matrix = torch.rand(states, states, dtype=torch.float64) * (torch.rand(states, states) < 0.8)
    graph = from_matrix(matrix, start=[0, 2], labels=torch.randint(classes, (states,)))
    return graph, split(graph, graph.weight)


def split(graph, weight):
    arcs = {name: getattr(graph, name) for name in ("src", "dst", "label")}
    arcs = {name: torch.cat([each, each[:1]]) for name, each in arcs.items()}
    half = weight[:1] - math.log(2)
    weight = torch.cat([half, weight[1:], half])
    return Graph(**arcs, weight=weight, start=graph.start, final=graph.final)


@combinations(
    backend=("reference", "cpu", "triton"),
    classes=(3, 30),
    options=({}, {"fused_log_softmax": True}, {"semiring": Leaky(0.1)}),
    shared=(False, True),
    learned=(False, True),
)
def test_a_full_graph_is_dense_and_gives_the_same(backend, classes, options, shared, learned):
    sizes = (10,) if shared else (10, 8)
    dense, sparse = zip(*(dense_and_sparse(size, classes) for size in sizes), strict=True)
    assert layout_of(GraphBatch(dense)) == "dense"
    assert layout_of(GraphBatch(sparse)) in ("sparse", "shared")
    tensors = [torch.randn(classes, 4, 2, dtype=torch.float64).permute(2, 1, 0)]
    tensors += [graph.weight for graph in dense if learned]

    def total(rebuild, fixed):
        def function(scores, *rest):
            graphs = list(map(rebuild, dense, rest[:-1])) or list(fixed)
            return total_score(scores, graphs * (1 + shared), rest[-1], **options)

        return function

    lengths = torch.tensor([4, 3])
    with running_on(backend) as device:
        found = total(lambda graph, weight: graph.replace(weight=weight), dense)
        found = differentiated(found, tensors, lengths, device)
    with running_on("reference"):
        expected = differentiated(total(split, sparse), tensors, lengths)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-11)


def test_second_derivatives(backend):
    tensors = [each.requires_grad_() for each in model(2, 3, 3)]
    lengths = torch.tensor([3, 2])

    def product(function, device):
        total = function(*(each.to(device) for each in tensors), lengths.to(device))
        first = torch.autograd.grad(total.cpu().square().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(each.sin().sum() for each in first), tensors)

    with running_on(backend) as device:
        found = product(chained, device)
    torch.testing.assert_close(found, product(looped, "cpu"))


def test_the_same_bits_in_any_group_of_sequences():
    scores, *weights = model(9, 140, 30)
    lengths, chain = torch.randint(141, (9,)), markov_chain(*weights)
    together = lattice.total_and_posteriors(scores, chain, lengths)
    for at in range(9):
        alone = lattice.total_and_posteriors(scores[at : at + 1], chain, lengths[at : at + 1])
        assert all(torch.equal(one[0], many[at]) for one, many in zip(alone, together, strict=True))
    check("cpu", [scores, *weights], lengths)


@pytest.mark.parametrize("each", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_compiles_whole_and_maps(each):
    torch.compiler.reset()
    function = torch.compile(chained, backend="aot_eager", fullgraph=True, dynamic=each)
    check("cpu", model(3, 4, 5, each=each), [4, 1, 3], function)
    scores, _, start, final = model(3, 4, 5, each=each)
    matrices, lengths = torch.randn(2, 5, 5, dtype=torch.float64), torch.tensor([4, 1, 3])

    def results(function):
        def total(matrix):
            return function(scores, matrix, start, final, lengths).sum()

        return torch.vmap(total)(matrices), torch.vmap(torch.func.grad(total))(matrices)

    torch.testing.assert_close(results(chained), results(looped))


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_chain_that_is_built_at_each_step_trains(is_compiled):
    weights, final = torch.nn.Parameter(torch.randn(4, 3)), torch.randn(3)
    scores, lengths, kept = torch.randn(2, 5, 3), torch.tensor([5, 3]), final.clone()
    optimiser = torch.optim.SGD([weights], 1)

    def totals(scores):
        chain = markov_chain(weights[:3].T, weights[3], own := final.clone())
        own += 7
        return total_score(scores, chain, lengths)

    if is_compiled:
        totals = torch.compile(totals, fullgraph=True, backend="aot_eager")
    for _ in range(3):
        optimiser.zero_grad()
        found, expected = totals(scores), looped(scores, weights[:3].T, weights[3], kept, lengths)
        found.sum().backward()
        torch.testing.assert_close(found, expected.float())
        torch.testing.assert_close(weights.grad, torch.autograd.grad(expected.sum(), weights)[0])
        optimiser.step()
    assert repr(markov_chain(weights[:3])) == "GraphBatch(1 graph, dense layout, on cpu)"


def test_a_chain_refuses_columns_that_it_would_ignore():
    weights = torch.nn.Parameter(torch.zeros(3, 3))
    chain = markov_chain(weights.log_softmax(1))
    with pytest.raises(InputError, match="50 columns, but the chain has 3 states"):
        total_score(torch.zeros(2, 3, 50), chain, validate=False)


def test_a_chain_pickles_and_lists_its_arcs_row_by_row():
    scores, transitions, start, final = model(3, 4, 4)
    transitions[1, 2] = -INF
    chain = markov_chain(transitions.numpy(), start, final)
    assert torch.equal(chain[0].weight, torch.cat([transitions.flatten(), start]))
    for twin in pickle.loads(pickle.dumps(chain)), chain[0]:
        torch.testing.assert_close(total_score(scores, twin), total_score(scores, chain))
    assert total_score(scores[:0], chain).shape == (0,)
    assert total_score(scores[:0], markov_chain(torch.zeros(0, 4, 4))).shape == (0,)
    assert total_score(scores[:, :0].requires_grad_(), chain).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: markov_chain(torch.zeros(2, 3)), r"square.*\[2, 3\]"),
        (lambda: markov_chain(torch.zeros(3)), r"\[S, S\] or \[B, S, S\]"),
        (lambda: markov_chain(torch.eye(3).long()), "transitions must be a dense float"),
        (lambda: markov_chain(torch.eye(3), torch.zeros(2)), r"start has shape \[2\]"),
        (lambda: markov_chain(torch.zeros(2, 3, 3), None, torch.zeros(4, 3)), "one batch size"),
        (lambda: total_score(torch.zeros(1, 1, 2), markov_chain(torch.eye(3))), "has label 2"),
        (lambda: total_score(torch.zeros(3, 1, 2), markov_chain(torch.zeros(2, 2, 2))), "2 graphs"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("states", [1, 3, 4, 9, 15, 16])
@pytest.mark.parametrize("is_chain", [True, False])
def test_few_states_tie_as_the_reference_does(states, is_chain):
    scores, matrix = torch.randint(2, (5, 30, states)).float(), torch.randint(2, (states, states))
    scores[3, 7, 0], scores[4, 9] = math.nan, -INF
    arcs = [(s, d, d, float(matrix[s, d])) for s, d in torch.ones_like(matrix).nonzero().tolist()]
    shuffled = Graph.from_arcs([arcs[at] for at in torch.randperm(len(arcs))], final=range(states))
    graph, lengths = markov_chain(matrix.float()) if is_chain else shuffled, [30, 0, 1, 20, 30]
    found = lattice.best_path(scores, graph, lengths)
    with running_on("reference"):
        expected = lattice.best_path(scores, graph, lengths)
    assert torch.equal(found.states, expected.states)
    torch.testing.assert_close(found.score, expected.score, equal_nan=True)


@pytest.mark.parametrize("is_chain", [True, False])
def test_many_short_sequences_count_a_shared_graph_in_parts(is_chain, monkeypatch):
    scores, matrix = torch.randn(9, 2, 20).double(), torch.randn(20, 20).double()
    scores[4, 0, 0] = math.nan
    upstream = torch.randn(9).double().index_fill(0, torch.tensor(4), 0)
    src, dst = torch.ones(20, 20).nonzero().T

    def derivatives():
        leaves, lengths = (
            [x.clone().requires_grad_() for x in (scores, matrix)],
            torch.arange(9) % 3,
        )
        arcs = {"src": src, "dst": dst, "label": src, "weight": leaves[1].flatten()}
        graph = (
            markov_chain(leaves[1])
            if is_chain
            else Graph(**arcs, start=scores[0, 0], final=scores[0, 1])
        )
        total, shares = lattice.total_and_posteriors(leaves[0], graph, lengths)
        first = torch.autograd.grad(total, leaves, upstream, create_graph=True)
        return first, torch.autograd.grad(first[1].square().sum() + shares[2, 0, 0], leaves)

    expected, sizes, whole = derivatives(), [], totals.weighted_counts
    monkeypatch.setattr(totals, "_MOST_COUNTS", 850)
    monkeypatch.setattr(
        totals, "weighted_counts", lambda x, *a, **k: sizes.append(len(x)) or whole(x, *a, **k)
    )
    torch.testing.assert_close(derivatives(), expected)
    assert max(sizes) == (1 if is_chain else 2)

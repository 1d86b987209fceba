"""Each topology beside its definition in words, over every labelling of the frames."""

import gc
import io
import itertools
import math
from collections import defaultdict
from copy import deepcopy

import numpy as np
import pytest
import torch

from lattice import Graph, InputError, Leaky, total_score
from lattice.graphs import Topology, topologies
from lattice.losses import LFMMILoss, TopologyLoss
from tests.support.backends import assert_accurate, is_interpreted, on, value_and_gradient
from tests.support.paths import enumerated_total, sum_paths
from tests.support.relations import arc_list, line, paths, random_transducer, summed

HALF = math.log(0.5)
TARGETS, COUNTS, LENGTHS = [[1, 1], [2, 1], [2, -100], [-100, -100]], [2, 2, 1, 0], [7, 6, 4, 0]


def splits(steps, parts, least=1):
    """Yield every way to share `steps` frames among `parts`."""
    return (
        each
        for each in itertools.product(range(least, steps + 1), repeat=parts)
        if sum(each) == steps
    )


def ctc_paths(self_loops, blank_between_repeats):
    def paths(targets, steps):
        for sizes in splits(steps, 2 * len(targets) + 1, least=0):
            tokens, gaps = sizes[1::2], sizes[2:-1:2]
            repeats = [a == b and blank_between_repeats for a, b in itertools.pairwise(targets)]
            if all(size == 1 or (size > 1 and self_loops) for size in tokens) and all(
                gap or not repeat for gap, repeat in zip(gaps, repeats, strict=True)
            ):
                labels = [targets[at // 2] if at % 2 else 0 for at in range(len(sizes))]
                yield (
                    [label for label, size in zip(labels, sizes, strict=True) for _ in range(size)],
                    0.0,
                )

    return paths


def chain_paths(targets, steps):
    for sizes in splits(steps, len(targets)):
        pairs = zip(targets, sizes, strict=True)
        yield (
            [2 * phone + (frame > 0) for phone, size in pairs for frame in range(size)],
            steps * HALF,
        )


def hmm_paths(targets, steps):
    columns = [3 * phone + state for phone in targets for state in range(3)]
    for sizes in splits(steps, len(columns)):
        yield [c for c, size in zip(columns, sizes, strict=True) for _ in range(size)], steps * HALF


def swing_paths(targets, steps):
    for sizes in splits(steps, len(targets)):
        pairs = zip(targets, sizes, strict=True)
        labels = [2 * unit + (frame + 1) % 2 for unit, size in pairs for frame in range(size)]
        yield labels, sum(-0.3 - 0.5 * ((size - 1) // 2) - 0.7 * (size % 2) for size in sizes)


SWING = Topology(
    labels=[0, 1],
    stride=2,
    arcs=[(1, 0), (0, 1, -0.5)],
    enter={1: -0.3},
    leave={0: 0.0, 1: -0.7},
)
CASES = {
    "standard": (topologies.ctc(), ctc_paths(True, True)),
    "compact": (topologies.ctc(blank_between_repeats=False), ctc_paths(True, False)),
    "selfless": (topologies.ctc(self_loops=False), ctc_paths(False, True)),
    "minimal": (
        topologies.ctc(self_loops=False, blank_between_repeats=False),
        ctc_paths(False, False),
    ),
    "chain": (topologies.chain(), chain_paths),
    "hmm": (topologies.hmm(3), hmm_paths),
    "backward arcs": (SWING, swing_paths),
}


@pytest.mark.parametrize("name", CASES)
def test_a_whole_batch_matches_the_definition(backend, name):
    topology, paths = CASES[name]
    scores = torch.randn(4, 7, 9)
    wide = scores.double().requires_grad_()
    rows = zip(wide, TARGETS, COUNTS, LENGTHS, strict=True)
    expected = torch.stack([sum_paths(x[:n], list(paths(y[:count], n))) for x, y, count, n in rows])
    assert expected.isfinite().all()
    batch = topology.expand(torch.tensor(TARGETS), torch.tensor(COUNTS))
    assert "band layout" in repr(batch)
    truth = expected.detach(), torch.autograd.grad(expected.sum(), wide)[0]
    assert_accurate(value_and_gradient(backend, total_score, scores, batch, LENGTHS), truth)


def test_an_expanded_batch_leaks_as_its_graphs_do(backend):
    batch = topologies.chain().expand(torch.tensor(TARGETS), torch.tensor(COUNTS))
    scores = torch.randn(4, 2, 9)
    expected = torch.stack(
        [enumerated_total(x, graph, 0.1) for x, graph in zip(scores, batch, strict=True)]
    )
    torch.testing.assert_close(
        on(backend, total_score)(scores, batch, semiring=Leaky(0.1)), expected.float()
    )


def random_description(rng):
    """Up to three states, with arcs in any direction, blanks inside, and weights for each unit."""
    size, blank = rng.integers(1, 4), rng.choice([None, 0, 12, 12])

    def weight():
        return [0.0, rng.normal(), torch.tensor(rng.normal()), torch.tensor(rng.normal(size=4))][
            rng.integers(4)
        ]

    def some(always):
        return {i: weight() for i in range(size) if i == always or rng.random() < 0.3}

    pairs = itertools.product(range(size), repeat=2)
    return {
        "labels": [
            "blank" if blank is not None and rng.random() < 0.2 else rng.integers(3)
            for _ in range(size)
        ],
        "arcs": [(i, j, weight()) for i, j in pairs if j == i + 1 or rng.random() < 0.4],
        "enter": some(0),
        "leave": some(size - 1),
        "stride": 3,
        "blank": blank,
        "blank_between_repeats": blank is not None and rng.random() < 0.5,
    }


def described_paths(description, units, steps):
    """Yield (columns, weight, the frames where units begin), by the words of the docs."""
    labels, arcs, enter, leave, stride, blank, between = description.values()

    def of(weight, y):
        return weight[y] if np.ndim(weight) else weight

    def spend(at, state, columns, weight, begins):
        y = units[at]
        columns += (blank if labels[state] == "blank" else y * stride + labels[state],)
        if state in leave:
            repeats = between and units[at + 1 : at + 2] == units[at : at + 1]
            yield from gap(at + 1, columns, weight + of(leave[state], y), begins, repeats)
        for src, dst, more in arcs:
            if src == state and len(columns) < steps:
                yield from spend(at, dst, columns, weight + of(more, y), begins)

    def gap(at, columns, weight, begins, needs_blank):
        if len(columns) == steps:
            yield from [(columns, weight, begins)] * (at == len(units))
            return
        if blank is not None:
            yield from gap(at, (*columns, blank), weight, begins, False)
        if at < len(units) and not needs_blank:
            for state, more in enter.items():
                now = (*begins, len(columns))
                yield from spend(at, state, columns, weight + of(more, units[at]), now)

    return gap(0, (), 0.0, (), False)


def masses(weighted):
    found = defaultdict(float)
    for key, weight in weighted:
        found[key] += math.exp(weight)
    return dict(found)


def test_batches_and_graphs_have_the_described_paths():
    rng, seen = np.random.default_rng(0), 0
    for _ in range(40):
        description = random_description(rng)
        topology, rows = Topology(**description), [[], [3], [1, 1], [1, 2], [2, 2, 1], [1, 2, 2]]
        for units, in_batch in zip(rows, topology.expand(rows), strict=True):
            walks = [x for steps in range(5) for x in described_paths(description, units, steps)]
            expected = masses(walk[:2] for walk in walks)
            for graph in in_batch, topology.expand(line(units)):
                found = masses((x, weight) for x, _, weight in paths(graph, 4))
                assert found == pytest.approx(expected)
            seen += len(expected)
    assert seen > 1000


def test_a_graph_of_units_is_the_sum_of_its_transcripts():
    rng, seen = np.random.default_rng(1), 0
    for at in range(60):
        description, cycles = random_description(rng), at % 3 == 0
        graph = random_transducer(rng, acceptor=at % 2, epsilons=not cycles, cycles=cycles)
        fields = {name: getattr(graph, name) for name in ("src", "dst", "weight", "start", "final")}
        label = graph.label + (graph.label >= 0)
        graph = Graph(**fields, label=label, output_labels=graph.output_labels)
        expected = masses(
            ((columns, written), before + weight)
            for units, written, before in paths(graph, 4)
            for steps in range(5)
            for columns, weight, _ in described_paths(description, units, steps)
        )
        assert summed(paths(Topology(**description).expand(graph), 4)) == pytest.approx(expected)
        seen += len(expected)
    assert seen > 1000


def described_losses(description, scores, penalty):
    losses = []
    for x, y, count, steps in zip(scores, TARGETS, COUNTS, [5, 4, 3, 0], strict=True):
        totals = [
            x[range(steps), columns].sum() + weight + penalty * sum(steps // 2 - t for t in begins)
            for columns, weight, begins in described_paths(description, y[:count], steps)
        ]
        losses.append(-torch.stack([*totals, scores.new_tensor(-math.inf)]).logsumexp(0))
    return torch.stack(losses)


def test_the_loss_of_any_topology_with_a_delay_penalty(backend):
    rng = np.random.default_rng(2)
    for _ in range(2 if is_interpreted(backend) else 12):
        description, scores = random_description(rng), torch.randn(4, 5, 13)
        wide = scores.double().requires_grad_()
        expected = described_losses(description, wide, 0.3)
        truth = expected.detach(), torch.autograd.grad(expected[expected < math.inf].sum(), wide)[0]
        loss = TopologyLoss(Topology(**description), "none", delay_penalty=0.3)
        found = value_and_gradient(backend, loss, scores, TARGETS, [5, 4, 3, 0], COUNTS)
        assert_accurate(found, truth)


def test_learned_weights_get_their_gradients(backend):
    rng, seen = np.random.default_rng(4), 0
    for _ in range(4 if is_interpreted(backend) else 12):
        description, scores = random_description(rng), torch.randn(4, 5, 13, dtype=torch.float64)
        given = [*(arc[2] for arc in description["arcs"])]
        given += [*description["enter"].values(), *description["leave"].values()]
        weights = [each.requires_grad_() for each in given if torch.is_tensor(each)]
        if not weights:
            continue
        topology, upstream = Topology(**description), torch.randn(4, dtype=torch.float64)
        loss, lengths = TopologyLoss(topology, "none", delay_penalty=0.3), [5, 4, 3, 0]
        graphs = [topology.expand(line(y[:n])) for y, n in zip(TARGETS, COUNTS, strict=True)]
        for found, penalty in [
            (on(backend, loss)(scores, TARGETS, lengths, COUNTS), 0.3),
            (-on(backend, total_score)(scores, graphs, lengths), 0.0),
        ]:
            expected = described_losses(description, scores, penalty)
            torch.testing.assert_close(found, expected)
            anchor, real = 0 * sum(each.sum() for each in weights), expected < math.inf
            gradients = [
                torch.autograd.grad((each * upstream)[real].sum() + anchor, weights, None, True)
                for each in (found, expected)
            ]
            torch.testing.assert_close(*gradients)
            seen += sum(each.count_nonzero() for each in gradients[0])
    assert seen > 4


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_bad_weight_shows_only_where_it_is_used(backend, bad):
    stay = torch.tensor([0.0, bad, 0.0], requires_grad=True)
    loss = TopologyLoss(Topology(labels=[0], arcs=[(0, 0, stay)]), "none")
    losses = on(backend, loss)(torch.zeros(2, 3, 3), [[1, 0], [2, 1]], [3, 3], [1, 1])
    assert losses[0] == math.inf if bad == -math.inf else losses[0].isnan()
    assert losses[1] == 0
    assert torch.autograd.grad(losses[1], stay)[0].tolist() == [0, 0, -2]


@pytest.mark.parametrize("penalty", [0.0, 0.1])
def test_compact_ctc_matches_k2(data, backend, penalty):
    golden = {k: torch.tensor(v) for k, v in np.load(data / "golden/k2_ctc.npz").items()}
    batch = [golden[key] for key in ("log_probs", "targets", "input_lengths", "target_lengths")]
    loss = TopologyLoss(topologies.ctc(blank_between_repeats=False), "none", delay_penalty=penalty)
    expected = tuple(golden[f"compact/delay{penalty}/{field}"] for field in ("loss", "grad"))
    torch.testing.assert_close(value_and_gradient(backend, loss, *batch), expected)
    assert not torch.allclose(expected[0], golden[f"standard/delay{penalty}/loss"])


def test_skips_jump_over_one_state():
    graph = topologies.hmm(3, skips=True).expand([[1]])[0]
    expected = {(3, 4): 1 / 9, (3, 5): 1 / 6, (3, 3, 4): 1 / 27, (3, 4, 4): 1 / 27}
    expected |= {(3, 3, 5): 1 / 18, (3, 4, 5): 1 / 18, (3, 5, 5): 1 / 12}
    assert masses((x, weight) for x, _, weight in paths(graph, 3)) == pytest.approx(expected)
    assert topologies.hmm(3).num_columns(5) == topologies.ctc(14).num_columns(5) == 15


def test_forms_of_arguments():
    topology = Topology(labels=np.arange(2), arcs=torch.tensor([[0, 1]]), enter=torch.tensor(0))
    expected = [arc_list(graph) for graph in topology.expand([[2, 1], [1, 7]], [2, 1])]
    for targets in [[2, 1], [1]], (torch.tensor([2, 1]), np.array([1], np.uint8)):
        assert [arc_list(graph) for graph in topology.expand(targets)] == expected
    assert arc_list(topology.expand(torch.tensor([[2, 1]], dtype=torch.int8))[0]) == expected[0]
    assert (len(topology.expand([])), topology.expand([[]])[0].num_states) == (0, 1)


def test_symbols_stay_where_they_name_every_column():
    named = line([1, 2]).replace(symbols="-ab")
    assert topologies.ctc().expand(named).symbols == named.symbols
    for topology in topologies.ctc(3), topologies.chain():
        graph = topology.expand(named)
        assert (graph.symbols, graph.output_symbols) == (None, named.symbols)


def test_a_learned_topology_expands_a_graph_with_epsilons():
    stay = torch.zeros((), requires_grad=True)
    graph = Topology(labels=[0], arcs=[(0, 0, stay)]).expand(line([-1, 1, -1, -1, 0, -1]))
    assert summed(paths(graph, 2)) == {((1, 0), (1, 0)): 1}
    assert torch.autograd.grad(graph.weight.sum(), stay)[0] == 2


def learned_loss():
    table = torch.nn.Parameter(torch.arange(6.0).view(3, 2).T)
    stay, go = table
    return TopologyLoss(Topology(labels=[0], arcs=[(0, 0, stay)], leave={0: go[2]}), "sum")


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=not isinstance(value, torch.nn.Module))


def assigned(loss):
    loss.load_state_dict({"weights.0": loss.weights[0].detach().clone()}, assign=True)
    return loss


@pytest.mark.parametrize("change", [torch.nn.Module.double, deepcopy, saved_and_loaded, assigned])
def test_slices_of_a_parameter_follow_it(change):
    loss = change(learned_loss())
    (table,) = loss.parameters()
    with torch.no_grad():
        table *= 10
    graph = loss.topology.expand(line([1]))
    assert paths(graph, 2) == [((1,), (1,), 50), ((1, 1), (1,), 70)]
    assert torch.autograd.grad(graph.weight.sum(), table)[0].tolist() == [[0, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize("change", [torch.nn.Module.double, deepcopy, saved_and_loaded, assigned])
def test_a_graphs_slices_of_a_parameter_follow_it_too(change):
    table = torch.nn.Parameter(torch.arange(6.0).view(2, 3))
    graph = Graph.from_arcs([(0, 1, 0, table[1, 2]), (1, 1, 0, -1.0)], final=1)
    loss = change(LFMMILoss(graph.replace(final=table[:, 1])))
    with torch.no_grad():
        loss.weights[0].mul_(10)
    assert (loss.den_graph.weight.tolist(), loss.den_graph.final.tolist()) == ([50, -1], [10, 40])


def test_a_module_uses_the_parameters_that_torch_puts_in():
    loss, batch = learned_loss(), (torch.zeros(1, 2, 3), [[1]], [2], [1])
    assert torch.func.functional_call(loss, {"weights.0": torch.ones(2, 3)}, batch) == -2
    assert loss(*batch) == -7
    assert not TopologyLoss(topologies.chain()).state_dict()


def test_storing():
    topology = Topology(**random_description(np.random.default_rng(3)))
    for copy in saved_and_loaded(topology), deepcopy(topology):
        assert repr(copy) == repr(topology)
        assert arc_list(copy.expand([[1, 1, 2]])[0]) == arc_list(topology.expand([[1, 1, 2]])[0])
    assert repr(eval(repr(topologies.chain()))) == repr(topologies.chain())


def test_the_first_stored_form_stays_readable():
    description = {
        "labels": [0, "blank"],
        "arcs": [(0, 1, [torch.tensor([-1.0, -2.0]), None])],
        "enter": {0: -0.5},
        "leave": {1: [torch.tensor([[0.0, -4.0]]), torch.tensor([1])]},
        "stride": 1,
        "blank": 2,
        "blank_between_repeats": False,
    }
    topology = Topology.__new__(Topology)
    topology.__setstate__({"version": 2, "description": description})
    assert paths(topology.expand([[1]])[0], 2) == [((1, 2), (1, 2), -6.5)]


def test_topologies_with_new_numbers_leave_nothing_behind():
    def tensors_after(penalties):
        for penalty in penalties:
            for leave in 0.0, torch.zeros(()):
                Topology(labels=[0], arcs=[(0, 0, penalty)], leave={0: leave}).expand([[1]])
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    assert tensors_after([-1.0]) >= tensors_after([-0.1, -0.2, -0.3])


BY_UNIT = Topology(labels=[0], arcs=[(0, 0, torch.zeros(2))])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Topology(labels=3), "labels is 3, but must be a list"),
        (lambda: Topology(labels=[-1]), r"labels\[0\] is -1"),
        (lambda: Topology(labels=["<blk>"]), "an integer or 'blank'"),
        (lambda: Topology(labels=[0, "blank"]), "blank is None"),
        (lambda: Topology(labels=[0], blank_between_repeats=True), "blank is None"),
        (lambda: Topology(labels=[0, 0]), r"no arcs lead from enter \(states \[0\]\) to leave"),
        (lambda: Topology(labels=[0], arcs=[(0, 1)]), r"arcs\[0\] is 1, .* from 0 to 0"),
        (lambda: Topology(labels=[0], arcs=[(0, 0, 1, 0.5)]), r"\(src, dst\[, weight\]\)"),
        (lambda: Topology(labels=[0], arcs=[(0, 0), (0, 0)]), "a second arc"),
        (lambda: Topology(labels=[0], enter={0: math.nan}), r"enter\[0\] is nan"),
        (lambda: Topology(labels=[0], enter={0: torch.zeros(2, 2)}), "one for each unit"),
        (
            lambda: Topology(labels=[0], enter={0: torch.zeros(2)}, leave={0: torch.zeros(3)}),
            r"equally many, but are \[2, 3\]",
        ),
        (lambda: topologies.ctc(-1), "blank is -1"),
        (lambda: topologies.ctc(self_loops="no"), "self_loops is 'no'"),
        (lambda: topologies.hmm(0), "states is 0"),
        (lambda: topologies.ctc().expand([[1], [2, 0]]), r"targets\[1, 1\] is 0, .* the blank"),
        (lambda: topologies.ctc().expand(line([1, 0])), "arc 1 has label 0, .* the blank"),
        (lambda: topologies.ctc().expand([1, 2]), r"targets\[0\] must be integers of shape \[U\]"),
        (lambda: topologies.ctc().expand([[1]], [2]), r"target_lengths\[0\] is 2"),
        (lambda: topologies.ctc().expand([[1]], [1, 1]), "2 values for 1 transcripts"),
        (lambda: topologies.ctc().expand(torch.ones(1, 1)), "must be integers"),
        (lambda: topologies.chain().expand([[-100]]), "cannot be negative"),
        (lambda: topologies.hmm().expand([[2**62]]), "column would be too large"),
        (lambda: BY_UNIT.expand([[2]]), "the weights are for 2 units"),
        (lambda: TopologyLoss("ctc"), "topology must be a Topology"),
        (lambda: TopologyLoss(BY_UNIT)(torch.zeros(1, 2, 5), [[2]], [2], [1]), "serve 2 units"),
        (
            lambda: TopologyLoss(topologies.hmm())(torch.zeros(1, 3, 8), [[2]], [3], [1]),
            r"targets\[0, 0\] is 2, but the 8 columns of scores .* 2 units",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()

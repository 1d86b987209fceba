import copy
import pickle

import numpy as np
import pytest
import torch

from lattice import InputError, Leaky, total_score
from lattice.compat.pychain import ChainFunction, ChainGraph, ChainGraphBatch, ChainLoss
from lattice.losses import lfmmi_loss
from tests.support.backends import value_and_gradient
from tests.support.losses import LFMMI

NUMS = [LFMMI.numerator(targets) for targets in ([1, 2], [3], [2, 2, 1])]
LENGTHS = torch.tensor([4, 2, 5])


@pytest.mark.parametrize(
    ("case", "file", "options", "leak"),
    [
        ("den_leaky", "den", {}, 1e-5),
        ("den_chunk", "den", {"initial_mode": "leaky", "final_mode": "ones"}, 0.1),
        ("den_log", "den", {"log_domain": True}, 1e-5),
        ("num_log", "num", {"log_domain": True}, 1e-5),
    ],
)
def test_matches_pychain(data, case, file, options, leak):
    golden = {k: torch.tensor(v) for k, v in np.load(data / "golden/pychain_wsj.npz").items()}
    graphs = ChainGraphBatch(ChainGraph(data / f"wsj/{file}_fsm_wsj.fst", **options), 2)
    total, gradient = value_and_gradient(
        "cpu", ChainFunction.apply, golden["scores"], golden["lengths"], graphs, leak
    )
    assert total == pytest.approx(golden[f"{case}/total"].sum().item(), abs=5e-4)
    torch.testing.assert_close(gradient, golden[f"{case}/grad"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("initial_mode", ["fst", "leaky"])
@pytest.mark.parametrize("final_mode", ["fst", "ones"])
def test_each_mode_changes_only_its_own_weights(initial_mode, final_mode):
    graph, scores = NUMS[2], torch.randn(3, 5, 4) * 30
    expected = graph.replace(
        start=graph.leak.log() if initial_mode == "leaky" else graph.start,
        final=torch.zeros(4) if final_mode == "ones" else graph.final,
        leak=graph.leak,
    )
    found = ChainFunction.apply(
        scores, LENGTHS, ChainGraphBatch(ChainGraph(graph, initial_mode, final_mode), 3), 0.1
    )
    torch.testing.assert_close(
        found, total_score(scores.clamp(-30, 30), expected, LENGTHS, semiring=Leaky(0.1)).sum()
    )


@pytest.mark.parametrize("avg", [True, False])
def test_the_loss_is_lfmmi(backend, avg):
    scores, module = torch.randn(3, 5, 4), ChainLoss(ChainGraph(LFMMI.den), 0.1, avg)
    batch = ChainGraphBatch([ChainGraph(graph, log_domain=True) for graph in NUMS], None, 7, 4)
    expected = value_and_gradient(
        backend, lfmmi_loss, scores, LENGTHS, NUMS, LFMMI.den, 0.1, "mean" if avg else "sum"
    )
    for twin in module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        torch.testing.assert_close(
            value_and_gradient(backend, twin, scores, LENGTHS, copy.deepcopy(batch)), expected
        )


def test_reorder():
    scores, order = torch.randn(3, 5, 4), torch.tensor([2, 0])
    batch = ChainGraphBatch([ChainGraph(graph, log_domain=True) for graph in NUMS])
    assert (batch.batch_size, batch.num_states, batch.log_domain) == (3, 4, True)
    batch.reorder(order)
    expected = total_score(scores, NUMS, LENGTHS)[order].sum()
    torch.testing.assert_close(ChainFunction.apply(scores[order], LENGTHS[order], batch), expected)


def test_bad_input_is_named():
    graph = ChainGraph(NUMS[0])
    faults = [
        (lambda: ChainGraph(3), "fst must be a Graph or a file's path"),
        (lambda: ChainGraph(NUMS[0], "ones"), "initial_mode is 'ones'"),
        (lambda: ChainGraphBatch(graph), "batch_size is None"),
        (lambda: ChainGraphBatch([graph], 2), "batch_size is 2, but there are 1 graphs"),
        (lambda: ChainGraphBatch(NUMS), "graphs must be a ChainGraph or a list"),
        (
            lambda: ChainGraphBatch([graph, ChainGraph(NUMS[0], log_domain=True)]),
            "agree on log_domain",
        ),
        (lambda: ChainGraphBatch(graph, 2).reorder([2]), r"new_order is \[2\]"),
        (lambda: ChainLoss(NUMS[0]), "den_graph must be a ChainGraph"),
        (
            lambda: ChainLoss(graph)(torch.zeros(1, 2, 4), [2], [graph]),
            "num_graphs must be a ChainGraphBatch",
        ),
    ]
    for fault, message in faults:
        with pytest.raises(InputError, match=message):
            fault()

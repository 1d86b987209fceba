import math
import warnings
from types import ModuleType

import pytest
import torch

from lattice import Graph, GraphBatch, InputError, Leaky, posteriors, total_score
from lattice.graphs import read_fst
from lattice.graphs.layouts.sparse import Sparse
from lattice.losses import LFMMILoss, lfmmi_loss
from tests.support.backends import assert_accurate, on, running_on, value_and_gradient
from tests.support.losses import LFMMI

DEN = LFMMI.den
NUMS = [LFMMI.numerator(targets) for targets in ([1, 2], [3], [2, 2, 1])]
LENGTHS = [4, 2, 5]
IS_REAL = (torch.arange(5) < torch.tensor(LENGTHS)[:, None])[..., None]


def run(backend, scores, lengths=LENGTHS, graphs=NUMS, **options):
    options = {"reduction": "none", **options}
    return value_and_gradient(backend, lfmmi_loss, scores, lengths, graphs, DEN, **options)


@pytest.mark.parametrize("leak", [0.0, 0.1])
def test_it_is_the_difference_of_two_totals(leak):
    scores = torch.randn(3, 5, 4)
    expected = total_score(scores, DEN, LENGTHS, semiring=Leaky(leak)) - total_score(
        scores, NUMS, LENGTHS
    )
    for reduction, reduced in (
        ("none", expected),
        ("sum", expected.sum()),
        ("mean", expected.sum() / 11),
    ):
        torch.testing.assert_close(
            LFMMILoss(DEN, leak, reduction)(scores, LENGTHS, GraphBatch(NUMS)), reduced
        )


def test_the_gradient_passes_through_the_clamp(backend):
    scores = torch.randn(3, 5, 4) * 40
    torch.testing.assert_close(
        run(backend, scores), run(backend, scores.clamp(-30, 30)), rtol=0, atol=0
    )


def test_a_nearly_solved_sample_is_subtracted_in_float64(backend):
    den = Graph.from_arcs([(0, 0, 0), (0, 0, 1)], final=0)
    num, scores = Graph.from_arcs([(0, 0, 0)], final=0), torch.tensor([29.0, 17.0]).expand(1, 20, 2)
    loss, gradient = value_and_gradient(backend, lfmmi_loss, scores, [20], [num], den, 0.0, "sum")
    assert loss == pytest.approx(20 * math.log1p(math.exp(-12)), rel=1e-4)
    torch.testing.assert_close(
        gradient[0, :, 1], torch.full((20,), math.exp(-12)), rtol=1e-3, atol=0
    )


@pytest.mark.parametrize("cause", ["no path", "NaN"])
def test_a_failed_sequence_is_counted_named_and_left_out(backend, cause):
    scores, options = torch.randn(3, 5, 4), {"l2": 0.1, "out_of_range": 0.1, "xent": 0.1}
    options["xent_scores"] = torch.randn(3, 5, 4).log_softmax(2)
    good = run(backend, scores, **options)
    graphs = [NUMS[0], NUMS[2] if cause == "no path" else NUMS[1], NUMS[2]]
    if cause == "NaN":
        scores[1, 0] = math.nan
    with pytest.warns(
        RuntimeWarning, match=rf"10 a frame.*sequence 1 \(2 frames\).*{cause}"
    ) as caught:
        losses, gradient = run(backend, scores, graphs=graphs, **options)
    assert len(caught) == 1
    assert "tests" in caught[0].filename
    assert losses[1] == 20
    assert not gradient[1].any()
    assert torch.equal(losses[::2], good[0][::2])
    assert torch.equal(gradient[::2], good[1][::2])

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert run(backend, scores, graphs=graphs, validate=False, failure_loss=3)[0][1] == 6
        through = run(backend, scores, graphs=graphs, failure_loss=None)[0][1]
    assert through == math.inf if cause == "no path" else through.isnan()


def test_l2_and_out_of_range(backend):
    scores = (torch.randn(3, 5, 4, dtype=torch.float64) * 25).masked_fill(~IS_REAL, math.nan)
    scores[0, 0, 3] = -math.inf
    plain, real = run(backend, scores), scores.nan_to_num(0, 0, 0)
    excess = (real.abs() - 30).clamp(min=0)
    assert excess.any()
    losses = plain[0] + (0.5 * 0.3 * real**2 + 0.5 * 0.7 * excess**2).sum((1, 2))
    gradient = plain[1] + 0.3 * real + 0.7 * excess * real.sign()
    assert_accurate(run(backend, scores, l2=0.3, out_of_range=0.7), (losses, gradient))


def test_xent_trains_only_the_second_head(backend):
    scores = torch.randn(3, 5, 4, requires_grad=True)
    shares = on("reference", posteriors)(scores.detach(), NUMS, LENGTHS)
    head = torch.randn(3, 5, 4).log_softmax(2).masked_fill(shares == 0, -math.inf)
    head = head.masked_fill(~IS_REAL, math.nan).requires_grad_()
    with running_on(backend):
        losses = on(backend, LFMMILoss(DEN, reduction="none", xent=0.2))(
            scores, LENGTHS, NUMS, xent_scores=head
        )
        losses.sum().backward()
    plain = run(backend, scores)
    torch.testing.assert_close(
        losses, plain[0] - 0.2 * (shares * head.nan_to_num(0, 0, 0)).sum((1, 2))
    )
    torch.testing.assert_close((scores.grad, head.grad), (plain[1], -0.2 * shares))


def test_the_wsj_graphs_take_the_tuned_path(data):
    den, num = (read_fst(data / f"wsj/{name}_fsm_wsj.fst") for name in ("den", "num"))
    scores, batch = torch.randn(5, 200, 84) * 2, ([200, 170, 199, 180, 166], [num] * 5)
    module = LFMMILoss(den, reduction="none")
    found = value_and_gradient("cpu", module, scores, *batch)
    formats = {
        key.numbers.__name__.rpartition(".")[2]
        for key in den._plain.arcs_cache[(Sparse, "own"), scores.device][0][1]
        if isinstance(key, ModuleType)
    }
    assert formats == {"scaled"}
    assert_accurate(found, value_and_gradient("reference", module, scores.double(), *batch))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_graphs": NUMS[:2]}, "num_graphs has 2 graphs, but the batch has 3 sequences"),
        (
            {"num_graphs": [NUMS[0], "num.fst", NUMS[0]]},
            r"num_graphs\[1\] must be a Graph, but is str",
        ),
        ({"num_graphs": None}, "num_graphs must be a Graph, a list of Graphs or a GraphBatch"),
        ({"den_graph": "den.fst"}, "den_graph must be a Graph, but is str"),
        ({"den_graph": LFMMI.numerator([9])}, "den_graph has label 9, but scores has 4 columns"),
        ({"leaky_coefficient": -1}, "leaky_coefficient is -1"),
        ({"l2": -1}, "l2 is -1"),
        ({"failure_loss": math.nan}, "failure_loss is nan"),
        ({"xent": 0.1}, "xent_scores must be a tensor, but is NoneType"),
        (
            {"xent": 0.1, "xent_scores": torch.zeros(3, 5, 2)},
            "xent_scores must have the shape of scores",
        ),
    ],
)
def test_bad_input_is_named(changes, message):
    good = {
        "scores": torch.zeros(3, 5, 4),
        "lengths": LENGTHS,
        "num_graphs": NUMS,
        "den_graph": DEN,
    }
    with pytest.raises(InputError, match=message):
        lfmmi_loss(**{**good, **changes})

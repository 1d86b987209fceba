"""`soft_dtw` and `dtw`, beside all paths of small matrices and a float64 loop on larger ones."""

import functools
import math
import pickle

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lattice
from lattice import InputError
from lattice.align import dtw
from lattice.losses import SoftDTWLoss, soft_dtw
from tests.support.backends import assert_accurate, on, running_on, value_and_gradient

MOVES = (1, 1), (1, 0), (0, 1)
SIZES = [5, 4, 1, 0, 0, 2, 3], [6, 2, 3, 0, 1, 0, 4]
shapes = pytest.mark.parametrize(
    ("is_tall", "band"), [(False, None), (True, None), (False, 0), (True, 1), (True, 3)]
)


@functools.cache
def paths_to(i, j):
    """In the order in which `dtw` prefers them."""
    if min(i, j) < 0:
        return [[]] if i == j else []
    return [[*path, (i, j)] for a, b in MOVES for path in paths_to(i - a, j - b)]


def priced_paths(costs, rows, columns, band):
    paths = paths_to(rows - 1, columns - 1)
    paths = [each for each in paths if band is None or all(abs(i - j) <= band for i, j in each)]
    prices = [sum((costs[cell] for cell in path), costs[:0].sum()) for path in paths]
    return paths, torch.stack([*prices, costs[:0].sum() + math.inf])


def enumerated(costs, lengths, others, gamma=1.0, band=None):
    prices = [priced_paths(*each, band)[1] for each in zip(costs, lengths, others, strict=True)]
    return torch.stack([-gamma * (-each / gamma).logsumexp(0) for each in prices])


def looped(costs, gamma, band=None):
    """Return one matrix's result and gradient, by the two recursions in float64."""

    def totals(scores):
        found = np.full(np.add(scores.shape, 1), -np.inf)
        found[0, 0] = 0
        for diagonal in range(sum(scores.shape) - 1):
            i = np.arange(max(diagonal - scores.shape[1] + 1, 0), min(diagonal + 1, len(scores)))
            j = diagonal - i
            before = [found[i, j], found[i + 1, j], found[i, j + 1]]
            found[i + 1, j + 1] = scores[i, j] + np.logaddexp.reduce(before)
        return found[1:, 1:]

    own = costs.detach().double().numpy() / -gamma
    is_outside = abs(np.subtract(*np.indices(own.shape))) > (math.inf if band is None else band)
    scores = np.where(is_outside, -np.inf, own)
    alpha, beta = totals(scores), totals(scores[::-1, ::-1])[::-1, ::-1]
    shares = np.exp(alpha + beta - own - alpha[-1, -1])
    return torch.tensor(-gamma * alpha[-1, -1]), torch.tensor(shares)


def padded(is_tall, dtype=torch.float32):
    costs = torch.randn(7, 5, 6).to(dtype)
    for matrix, rows, columns in zip(costs, *SIZES, strict=True):
        matrix[rows:], matrix[:, columns:] = math.nan, -math.inf
    return (costs.mT, *SIZES[::-1]) if is_tall else (costs, *SIZES)


@shapes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_soft_dtw_matches_all_paths(backend, is_tall, band, dtype):
    (costs, *sizes), upstream = padded(is_tall, dtype), torch.randn(7)
    options = {"gamma": 0.7, "band": band, "upstream": upstream}
    found = value_and_gradient(backend, soft_dtw, costs, *sizes, **options)
    assert found[0].dtype == found[1].dtype == dtype
    assert_accurate(found, value_and_gradient("cpu", enumerated, costs.double(), *sizes, **options))


@shapes
@pytest.mark.parametrize("has_ties", [False, True])
def test_dtw_is_the_first_cheapest_path(backend, is_tall, band, has_ties):
    costs, *sizes = padded(is_tall)
    costs = costs.clamp(min=0).round() if has_ties else costs
    with running_on(backend) as device:
        cost, path = dtw(costs.requires_grad_().to(device), *sizes, band=band)
        (gradient,) = torch.autograd.grad(cost.sum(), costs)
    for at, matrix in enumerate(costs.detach().double()):
        paths, prices = priced_paths(matrix, sizes[0][at], sizes[1][at], band)
        best = [list(cell) for cell in [*paths, []][prices.argmin()]]
        assert cost[at].item() == pytest.approx(prices.min().item(), abs=1e-6)
        assert path[at].tolist() == best + [[-1, -1]] * (10 - len(best))
        assert gradient[at].nonzero().tolist() == best


@pytest.mark.core
def test_both_run_on_every_back_end(backend):
    costs = torch.randn(1, 3, 4)
    expected = enumerated(costs, [3], [4], band=1), enumerated(costs, [3], [4], 1e-6)
    found = on(backend, soft_dtw)(costs, band=1), on(backend, lambda x: dtw(x).cost)(costs)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("gamma", [10.0, 0.1, 0.001])
@pytest.mark.parametrize(
    ("shape", "band"), [((7, 210, 200), None), ((3, 90, 1000), None), ((2, 900, 890), 80)]
)
def test_large_batches_are_accurate_at_any_gamma(shape, band, gamma):
    """These go a few matrices at a time."""
    costs = 1 + torch.rand(shape) * gamma * 3  # Many paths compete, and their totals are large.
    upstream = torch.linspace(0, 1, shape[0])
    options = {"gamma": gamma, "band": band}
    found = value_and_gradient("cpu", soft_dtw, costs, upstream=upstream, **options)
    totals, shares = map(torch.stack, zip(*(looped(each, **options) for each in costs)))  # noqa: B905
    assert_accurate(found, (totals, shares * upstream[:, None, None]))
    assert torch.equal(soft_dtw(costs, **options), found[0])
    hard = dtw(costs, band=band)
    cells = hard.path[0][hard.path[0, :, 0] >= 0]
    assert set(map(tuple, cells.diff(dim=0).tolist())) <= set(MOVES)
    torch.testing.assert_close(costs[0][tuple(cells.T)].double().sum().float(), hard.cost[0])
    torch.testing.assert_close(hard.cost[0], looped(costs[0], 1e-10, band)[0].float())


def test_a_small_gamma_is_accurate_on_every_back_end(backend):
    costs = 900 + torch.rand(1, 14, 13) * 0.003
    total, shares = looped(costs[0], 0.001)
    found = value_and_gradient(backend, soft_dtw, costs, gamma=0.001)
    assert_accurate(found, (total[None], shares[None]))


@pytest.mark.parametrize("size", [4, 400])
def test_infinities_and_nan_stay_in_their_matrix(size):
    costs = torch.rand(5, size, size)
    good = value_and_gradient("cpu", soft_dtw, costs)
    costs[0, 1], costs[1, 2, 2], costs[2, 2, 2], costs[3, 1, 1] = (
        math.inf,
        math.nan,
        -math.inf,
        math.inf,
    )
    value, gradient = value_and_gradient(
        "cpu", soft_dtw, costs, upstream=torch.tensor([1, 1, 0, 1, 1])
    )
    assert value[:3].tolist() == pytest.approx([math.inf, math.nan, math.nan], nan_ok=True)
    assert not gradient[[0, 2]].any() and gradient[1].isnan().all()
    assert value[3] > good[0][3] and gradient[3, 1, 1] == 0 and gradient[3].isfinite().all()
    torch.testing.assert_close((value[4], gradient[4]), (good[0][4], good[1][4]))
    assert (dtw(costs).path[:3] == -1).all()


@pytest.mark.parametrize("size", [4, 400])
def test_second_derivatives_checkpoints_and_half_types(size):
    costs = torch.rand(3, size, size + 1, dtype=torch.float64, requires_grad=True)
    direction, run = torch.randn_like(costs), functools.partial(value_and_gradient, "cpu")
    ahead, behind = (run(soft_dtw, costs + step * direction)[1] for step in (1e-6, -1e-6))
    found = torch.autograd.functional.vhp(lambda x: soft_dtw(x).sum(), costs, direction)[1]
    torch.testing.assert_close(found, (ahead - behind) / 2e-6, atol=1e-6, rtol=1e-5)
    expected = run(soft_dtw, costs)
    again = run(lambda x: checkpoint(soft_dtw, x, use_reentrant=False), costs)
    torch.testing.assert_close(again, expected)
    torch.testing.assert_close(torch.func.grad(lambda x: soft_dtw(x).sum())(costs), expected[1])
    rows = torch.autograd.grad(soft_dtw(costs), costs, torch.eye(3).double(), is_grads_batched=True)
    torch.testing.assert_close(rows[0].sum(0), expected[1])
    (value, gradient), wide = (
        run(soft_dtw, costs.bfloat16()),
        run(soft_dtw, costs.bfloat16().float()),
    )
    torch.testing.assert_close((value, gradient), (wide[0], wide[1].bfloat16()))
    with torch.inference_mode(), torch.autocast("cpu"):
        torch.testing.assert_close(soft_dtw(costs.float()), expected[0].float())


@pytest.mark.parametrize("band", [None, 1])
def test_vmap(band):
    costs, lengths = torch.rand(3, 2, 4, 5), torch.randint(3, 5, (3, 2))

    def both(x, rows):
        return soft_dtw(x, rows, [4, 3], band=band), *dtw(x, rows, [4, 3], band=band)

    for axes in (0, 0), (0, None), (None, 0):
        given = [x if axis == 0 else x[:1].expand_as(x) for x, axis in zip((costs, lengths), axes)]  # noqa: B905
        expected = [torch.stack(each) for each in zip(*map(both, *given), strict=True)]
        own = [x if axis == 0 else x[0] for x, axis in zip(given, axes, strict=True)]
        torch.testing.assert_close(list(torch.vmap(both, axes)(*own)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("band", [None, 2])
def test_compiles_whole_with_changing_shapes(band):
    def both(costs, lengths):
        best = dtw(costs, lengths, band=band)
        return SoftDTWLoss(gamma=0.5, band=band)(costs, lengths) + best.cost * best.path[:, 2, 0]

    torch.compiler.reset()
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    for at, (size, rows) in enumerate([(2, 6), (3, 8), (4, 9)]):
        given = torch.rand(size, rows, rows + 1), torch.randint(rows - 1, rows + 1, (size,))
        with torch.compiler.set_stance("fail_on_recompile" if at > 1 else "default"):
            found = value_and_gradient("cpu", compiled, *given)
        torch.testing.assert_close(found, value_and_gradient("cpu", both, *given))


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 0), (2, 0, 3), (2, 3, 0)])
@pytest.mark.parametrize("band", [None, 0])
def test_empty_shapes(shape, band):
    expected = [0.0 if shape[1] == shape[2] else math.inf] * shape[0]
    value, gradient = value_and_gradient("cpu", soft_dtw, torch.zeros(shape), band=band)
    cost, path = dtw(torch.zeros(shape), band=band)
    assert value.tolist() == cost.tolist() == expected
    assert (gradient.shape, path.shape) == (shape, (shape[0], max(sum(shape[1:]) - 1, 0), 2))


def test_a_matrix_whose_alpha_is_kept_in_part_has_the_same_gradient():
    costs = torch.rand(1, 1100, 1000).requires_grad_()
    found = torch.autograd.grad(soft_dtw(costs, [1050]) * 2, costs)
    torch.testing.assert_close(
        found[0], torch.func.grad(lambda x: soft_dtw(x, [1050])[0] * 2)(costs)
    )


def test_the_module_and_a_memory_budget():
    costs, module = torch.rand(2, 40, 50), SoftDTWLoss(gamma=0.1, band=12)
    expected = value_and_gradient("cpu", soft_dtw, costs, [40, 9], [50, 3], gamma=0.1, band=12)
    path = dtw(costs).path
    with lattice.memory_budget(2000):
        found = value_and_gradient(
            "cpu", pickle.loads(pickle.dumps(module)), costs, [40, 9], [50, 3]
        )
        assert torch.equal(dtw(costs).path, path)
    torch.testing.assert_close(found, expected)


def test_bad_input_is_named():
    costs = torch.zeros(2, 3, 4)
    faults = [
        ((costs[0],), {}, r"costs must have shape \[B, N, M\]"),
        ((costs.long(),), {}, "costs must be a dense float32"),
        ((costs, [3, 4]), {}, r"lengths\[1\] is 4, but costs has 3 rows"),
        ((costs, None, [-1, 4]), {}, r"other_lengths\[0\] is -1"),
        ((costs, [3]), {}, r"lengths must have shape \[2\]"),
        ((costs,), {"band": -1}, "band is -1"),
        ((costs,), {"band": 0.1}, "band is 0.1, but must be an integer"),
    ]
    for arguments, options, message in faults:
        for function in soft_dtw, dtw:
            with pytest.raises(InputError, match=message):
                function(*arguments, **options)
    for gamma in 0, -1.0, math.nan, math.inf, torch.ones((), requires_grad=True):
        with pytest.raises(InputError, match="gamma is"):
            soft_dtw(costs, gamma=gamma)
    wild = soft_dtw(costs, [3, 2**62], [4, -(2**63)], validate=False)
    assert wild[0] == soft_dtw(costs)[0]

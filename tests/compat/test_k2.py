"""k2's four functions, against k2's stored results and a plain recursion."""

import numpy as np
import pytest
import torch

from lattice import InputError
from lattice.compat import k2
from lattice.losses import pruned_rnnt_loss, rnnt_loss, simple_rnnt_loss

VARIANTS = "regular", "modified", "constrained"


@pytest.mark.parametrize("variant", VARIANTS)
def test_k2s_results(data, variant):
    golden = {k: torch.from_numpy(v) for k, v in np.load(data / "golden/k2_rnnt.npz").items()}
    am, lm, logits = (golden[name].requires_grad_() for name in ("am", "lm", "logits"))
    symbols, boundary = golden["targets"], torch.zeros(3, 4, dtype=torch.int64)
    boundary[:, 2], boundary[:, 3] = golden["target_lengths"], golden["logit_lengths"]

    def check(case, loss, **inputs):
        found = loss, *torch.autograd.grad(loss.sum(), [*inputs.values()])
        expected = tuple(golden[f"{case}/{variant}/{name}"] for name in ("loss", *inputs))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)

    for case, scale in ("smoothed", 0.25), ("simple", 0):
        loss, arcs = k2.rnnt_loss_smoothed(
            lm, am, symbols, 0, scale, 0, boundary, variant, 0, "none", True
        )
        check(case, loss, grad_am=am, grad_lm=lm)
    ranges = k2.get_rnnt_prune_ranges(*arcs, boundary, 3)
    assert torch.equal(ranges, golden[f"pruned/{variant}/ranges"])

    kept = logits.take_along_dim(ranges[..., None], 2)
    loss = k2.rnnt_loss_pruned(kept, symbols, ranges, 0, boundary, variant, 0, "none")
    check("pruned", loss, grad=logits)
    left, right = k2.do_rnnt_pruning(am=am, lm=lm, ranges=ranges)
    whole = am[:, :, None] + lm[:, None]
    assert torch.equal(left + right, whole.take_along_dim(ranges[..., None], 2))

    everything = torch.arange(7).expand(3, 14, 7)
    loss = k2.rnnt_loss_pruned(logits, symbols, everything, 0, boundary, variant, 0.1, "none")
    torch.testing.assert_close(loss, golden[f"full/{variant}/delay0.1/loss"])


def arc_posteriors(log_probs, symbols, variant):
    """Return the gradients of one sequence's total by its symbols' arcs and its blanks'."""
    frames, positions, _ = log_probs.shape
    py = log_probs[:, :, 0].T.clone()
    px = log_probs[:, range(positions - 1), symbols].T + (variant == "constrained") * py[1:]
    px, py, alpha = px.requires_grad_(), py.requires_grad_(), {(0, 0): 0.0}
    for t in range(frames + 1):
        for u in range(positions):
            before = t if variant == "regular" else t - 1
            ways = [alpha[t - 1, u] + py[u, t - 1]] if (t - 1, u) in alpha else []
            if (before, u - 1) in alpha and before < frames:
                ways.append(alpha[before, u - 1] + px[u - 1, before])
            if ways:
                alpha[t, u] = torch.stack(ways).logsumexp(0)
    return torch.autograd.grad(alpha[frames, positions - 1], [px, py])


@pytest.mark.parametrize(
    ("variant", "frames", "count"), [*((each, 7, 4) for each in VARIANTS), ("regular", 3, 260)]
)
def test_the_returned_gradients_are_the_arcs_posteriors(variant, frames, count):
    am, lm = torch.randn(2, frames, 5).double(), torch.randn(2, count + 1, 5).double()
    symbols, boundary = torch.randint(1, 5, (2, count)), [[0, 0, count, frames], [0, 0, 2, 3]]
    _, found = k2.rnnt_loss_smoothed(lm, am, symbols, 0, 0, 0, boundary, variant, return_grad=True)
    px = am.new_zeros(2, count, frames + (variant == "regular"))
    py = am.new_zeros(2, count + 1, frames)
    for b, (_, _, u, t) in enumerate(boundary):
        log_probs = (am[b, :t, None] + lm[b, : u + 1]).log_softmax(2)
        px[b, :u, :t], py[b, : u + 1, :t] = arc_posteriors(log_probs, symbols[b, :u], variant)
    torch.testing.assert_close(found, (px, py))

    lengths = [frames, 3], [count, 2]
    ranges = simple_rnnt_loss(am, lm, symbols, *lengths, 0, variant=variant, window=2)[1]
    assert torch.equal(k2.get_rnnt_prune_ranges(*found, boundary, 2), ranges)


def test_the_unigram_counts_padded_rows_as_k2s_does():
    am, lm = (torch.randn(2, 4, 5).double().requires_grad_() for _ in range(2))
    symbols, boundary = torch.randint(1, 5, (2, 3)), [[0, 0, 3, 4], [0, 0, 1, 3]]
    joint, unigram = (am[:, :, None] + lm[:, None]).log_softmax(3), lm.softmax(2).mean((0, 1))
    am_alone = (am + unigram.log()).log_softmax(2)[:, :, None]
    scores = 0.5 * joint + 0.2 * lm.log_softmax(2)[:, None] + 0.3 * am_alone
    losses = (
        k2.rnnt_loss_smoothed(lm, am, symbols, 0, 0.2, 0.3, boundary),
        rnnt_loss(scores, symbols, [4, 3], [3, 1], 0, fused_log_softmax=False),
    )
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, [am, lm])) for loss in losses))


def test_k2s_defaults():
    am, lm, symbols = torch.randn(2, 6, 5), torch.randn(2, 4, 5), torch.randint(1, 5, (2, 3))
    batch, scales = ([6, 6], [3, 3], 0), {"lm_only_scale": 0.1, "am_only_scale": 0.1}
    expected, ranges = simple_rnnt_loss(am, lm, symbols, *batch, **scales, window=2)
    torch.testing.assert_close(k2.rnnt_loss_smoothed(lm, am, symbols, 0), expected)
    logits = torch.randn(2, 6, 2, 5)
    for hat in False, True:
        found = k2.rnnt_loss_pruned(logits, symbols, ranges, 0, use_hat_loss=hat)
        assert found == pruned_rnnt_loss(logits, symbols, ranges, *batch, hat=hat)


@pytest.mark.parametrize("boundary", [[[1, 0, 2, 4]], [[0, 0, 4, 2]], [[0, 0, 2, -1]], [[2, 4]]])
def test_a_wrong_boundary_is_named(boundary):
    lm, am = torch.zeros(1, 3, 5), torch.zeros(1, 4, 5)
    with pytest.raises(InputError, match=r"^boundary"):
        k2.rnnt_loss_smoothed(lm, am, [[1, 2]], 0, boundary=boundary)


def test_swapped_gradients_are_named():
    with pytest.raises(InputError, match=r"px_grad has shape \[1, 3, 4\]"):
        k2.get_rnnt_prune_ranges(torch.zeros(1, 3, 4), torch.zeros(1, 2, 5), None, 2)

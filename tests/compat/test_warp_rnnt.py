import pytest
import torch

from lattice import InputError
from lattice.compat.warp_rnnt import rnnt_loss
from tests.support.backends import assert_accurate, value_and_gradient

A = [[0.1, 0.6, 0.1, 0.1, 0.1], [0.1, 0.1, 0.6, 0.1, 0.1], [0.1, 0.1, 0.2, 0.8, 0.1]]
B = [[0.1, 0.6, 0.1, 0.1, 0.1], [0.1, 0.1, 0.2, 0.1, 0.1], [0.7, 0.1, 0.2, 0.1, 0.1]]
FRAMES = torch.tensor([A, B, A]).log_softmax(2)
# warp-rnnt's own test values: the loss, and minus the gradient by (blank, label) at each node.
KNOWN = {
    1: (4.274244594423859, [[(0, 1), (0, 1), (1, 0)]]),
    2: (
        4.495666773770733,
        [
            [(0.308198, 0.691802), (0.308198, 0.383604), (0.383604, 0)],
            [(0, 0.308198), (0, 0.616396), (1, 0)],
        ],
    ),
    3: (
        5.7367250428101615,
        [
            [(0.459209, 0.540791), (0.323925, 0.216867), (0.216867, 0)],
            [(0.135284, 0.323925), (0.299376, 0.348473), (0.565340, 0)],
            [(0, 0.135284), (0, 0.434660), (1, 0)],
        ],
    ),
}
COLUMNS = torch.tensor([[0, 1], [0, 2], [0, 3]])


def known(steps, padded_to):
    loss, shares = KNOWN[steps]
    gradient = torch.zeros(padded_to, 3, 5)
    gradient[:steps].scatter_(2, COLUMNS.expand(steps, 3, 2), -torch.tensor(shares).float())
    return torch.tensor(loss), gradient


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


def test_no_labels(backend):
    found = value_and_gradient(backend, rnnt_loss, FRAMES[None, :1, :1], [[]], [1], [0])
    assert_close(
        found, (torch.tensor([1.7314291957733714]), torch.tensor([[[[-1.0, 0, 0, 0, 0]]]]))
    )


@pytest.mark.parametrize("lengths", [[1], [2], [3], [2, 3]])
@pytest.mark.parametrize("gather", [False, True])
def test_known_values(backend, lengths, gather):
    size, steps = len(lengths), max(lengths)
    log_probs, batch = (
        FRAMES[:steps].expand(size, -1, -1, -1),
        ([[1, 2]] * size, lengths, [2] * size),
    )
    expected = [torch.stack(part) for part in zip(*(known(n, steps) for n in lengths), strict=True)]
    assert_close(value_and_gradient(backend, rnnt_loss, log_probs, *batch, gather=gather), expected)


def test_the_gathered_form(backend):
    gathered = FRAMES[:2].gather(2, COLUMNS.expand(2, 3, 2))[None]
    loss, gradient = value_and_gradient(backend, rnnt_loss, gathered, [[7, 0]], [2], [2], blank=-1)
    assert_close((loss[0], -gradient[0]), tuple(map(torch.tensor, KNOWN[2])))


@pytest.mark.parametrize("gathered", [False, True])
def test_the_compact_form(backend, gathered):
    log_probs = torch.randn(4, 4, 4, 2 if gathered else 5)
    labels, lengths, counts = (
        torch.randint(1, 5, (4, 3)),
        torch.tensor([2, 4, 0, 3]),
        torch.tensor([3, 0, 0, 2]),
    )
    is_real = (torch.arange(4)[:, None] < lengths[:, None, None]) & (
        torch.arange(4) <= counts[:, None, None]
    )
    options = {"blank": -1 if gathered else 0, "fastemit_lambda": 0.3, "average_frames": True}
    loss, gradient = value_and_gradient(
        backend, rnnt_loss, log_probs, labels, lengths, counts, **options
    )
    compact = log_probs[is_real], labels[torch.arange(3) < counts[:, None]], lengths, counts
    found = value_and_gradient(backend, rnnt_loss, *compact, compact=True, **options)
    assert_close(found, (loss, gradient[is_real]))


def test_options():
    arguments = FRAMES.expand(2, -1, -1, -1), [[1, 2]] * 2, [2, 3], [2, 2]
    losses, gradient = value_and_gradient("cpu", rnnt_loss, *arguments, reduction=None)
    assert_close(rnnt_loss(*arguments, True, "sum"), losses[0] / 2 + losses[1] / 3)
    assert_close(rnnt_loss(*arguments, reduction="mean"), losses.mean())
    gain = torch.tensor([1, 1.5, 1.5, 1.5, 1.5])
    assert_close(
        value_and_gradient("cpu", rnnt_loss, *arguments, fastemit_lambda=0.5),
        (losses, gradient * gain),
    )


def test_a_large_ragged_batch():
    log_probs = torch.randn(128, 100, 90, 3).log_softmax(3)
    batch = (
        torch.randint(1, 3, (128, 89)).int(),
        torch.full((128,), 100).int(),
        torch.randint(0, 90, (128,)).int(),
    )
    expected = value_and_gradient("reference", rnnt_loss, log_probs.double(), *batch)
    assert_accurate(value_and_gradient("cpu", rnnt_loss, log_probs, *batch), expected)


def test_bad_input_is_named():
    with pytest.raises(InputError, match=r"gathered log_probs with 2 columns.*blank=4"):
        rnnt_loss(FRAMES[None], [[1, 2]], [3], [2], blank=-1)
    with pytest.raises(InputError, match=r"log_probs has 9 rows, but .* add up to 6"):
        rnnt_loss(FRAMES.flatten(0, 1), [1, 2], [2], [2], compact=True)
    with pytest.raises(InputError, match=r"labels\[1\], in sequence 0, is 5"):
        rnnt_loss(FRAMES.flatten(0, 1), [1, 5], [3], [2], compact=True)

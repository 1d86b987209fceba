"""`maximum_path`, beside trying every set of durations."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from lattice import InputError
from lattice.align import maximum_path
from tests.support.backends import on

SIZES = [(4, 7), (1, 1), (0, 0), (3, 3), (1, 5), (2, 6)]


def mask_of(sizes):
    tokens, frames = torch.tensor(sizes).T[:, :, None, None]
    return (torch.arange(4)[:, None] < tokens) & (torch.arange(7) < frames)


def enumerated(value, tokens, frames):
    """Of equal paths, this keeps the first, whose tokens begin soonest."""
    paths = []
    for cuts in itertools.combinations(range(1, frames), tokens - 1) if tokens else []:
        paths.append(torch.zeros_like(value))
        for token, (begin, end) in enumerate(itertools.pairwise([0, *cuts, frames])):
            paths[-1][token, begin:end] = 1
    return max(
        paths, key=lambda path: value[path == 1].double().sum(), default=torch.zeros_like(value)
    )


@pytest.mark.parametrize(
    ("dtype", "mask_type", "spread"),
    [
        (torch.float32, torch.float32, 1),
        (torch.float64, torch.bool, 0),
        (torch.bfloat16, torch.int64, 1),
    ],
)
def test_it_finds_the_best_alignment_and_reads_no_padding(backend, dtype, mask_type, spread):
    mask = mask_of(SIZES)
    value = (spread * torch.randn(mask.shape)).to(dtype).masked_fill(~mask, math.nan)
    found = on(backend, maximum_path)(value.requires_grad_(), mask.to(mask_type))
    expected = [enumerated(own, *size) for own, size in zip(value.detach(), SIZES, strict=True)]
    assert_close(found, torch.stack(expected))
    assert not found.requires_grad


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int32])
def test_more_frames_than_the_masks_type_can_count(dtype):
    path = maximum_path(torch.zeros(1, 2, 301), torch.ones(1, 2, 301, dtype=dtype))
    assert path.sum(2).tolist() == [[1, 300]]


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 0, 0)])
def test_nothing_to_align(shape):
    assert maximum_path(torch.zeros(shape), torch.ones(shape)).shape == shape


def test_what_cannot_be_aligned_is_refused_or_else_left_0():
    value, mask = torch.zeros(2, 4, 7), mask_of([(4, 7), (4, 3)])
    with pytest.raises(InputError, match=r"mask\[1\] has 4 tokens and 3 frames"):
        maximum_path(value, mask)
    assert maximum_path(value, mask, validate=False).sum((1, 2)).tolist() == [7, 0]
    with pytest.raises(InputError, match="mask must have the shape of value"):
        maximum_path(value, mask[0])
    for token, frame in (0, 0), (1, 1), (2, 2), (2, 6), (3, 4), (0, 4), (0, 1), (1, 0):
        holed = mask_of([(2, 2), (3, 5)])
        holed[1, token, frame] ^= True
        with pytest.raises(InputError, match=r"mask\[1\] must be a rectangle"):
            maximum_path(value, holed)
    with pytest.raises(InputError, match=r"mask\[0\] must be a rectangle"):
        maximum_path(torch.zeros(1, 2, 6), torch.tensor([[[1, 1, 1, 1, 0, 0], [1, 1, 0, 1, 0, 1]]]))
    with pytest.raises(InputError, match=r"mask\[0\] must be a rectangle"):
        maximum_path(value, torch.ones(2, 4, 7).triu(-1).tril(3))
    value[1, 0, 0] = math.nan
    with pytest.raises(InputError, match=r"value\[1\] has NaN"):
        maximum_path(value, torch.ones(2, 4, 7))


@pytest.mark.slow
def test_torch_compile_and_vmap():
    value, mask = torch.randn(2, len(SIZES), 4, 7), mask_of(SIZES)
    expected = torch.stack([maximum_path(each, mask) for each in value])
    compiled = torch.compile(maximum_path, fullgraph=True, backend="aot_eager")
    assert_close(compiled(value[0], mask), expected[0])
    assert_close(torch.vmap(maximum_path, (0, None))(value, mask), expected)

"""The graphs that docs/structures.md writes out, beside their recursions."""

import re
from pathlib import Path

import torch

import lattice

PAGE = Path(__file__).parents[2] / "docs/structures.md"


def function_on_the_page(name):
    namespace = {"torch": torch, "lattice": lattice}
    exec(re.search(rf"def {name}\(.*?\n\n\n", PAGE.read_text(), re.DOTALL)[0], namespace)
    return namespace[name]


def test_ctc_crf_loss():
    scores, targets = torch.randn(2, 6, 80).double(), torch.randint(4, (2, 5))
    found = function_on_the_page("ctc_crf_loss")(scores, targets, torch.tensor([5, 3]), 2)
    for frames, bases, loss in zip(scores, [targets[0], targets[1, :3]], found, strict=True):
        by_pair = torch.ones(4, 4).double()  # By the older base, and the newer.
        by_place = torch.eye(len(bases) - 1).double()[0]
        for frame in frames.exp().view(6, 4, 4, 5):
            by_pair = by_pair * frame[..., 0] + torch.einsum("da,abd->ab", by_pair, frame[..., 1:])
            moved = by_place[:-1] * frame[bases[1:-1], bases[2:], bases[:-2] + 1]
            by_place = by_place * frame[bases[:-1], bases[1:], 0]
            by_place[1:] += moved
        torch.testing.assert_close(loss, (by_pair.sum() / by_place[-1]).log() / len(bases))


def test_needleman_wunsch():
    similarity, gap = torch.randn(3, 4, 5).double(), torch.tensor(-0.5)
    lengths = torch.tensor([4, 2, 0]), torch.tensor([3, 5, 2])

    def total(matrix, i, j):
        if not (i and j):
            return gap.double() * (i + j)
        ways = [total(matrix, i - 1, j) + gap, total(matrix, i, j - 1) + gap]
        return torch.stack([*ways, total(matrix, i - 1, j - 1) + matrix[i - 1, j - 1]]).logsumexp(0)

    found = function_on_the_page("needleman_wunsch")(similarity, gap, *lengths)
    torch.testing.assert_close(found, torch.stack([*map(total, similarity, *lengths)]))

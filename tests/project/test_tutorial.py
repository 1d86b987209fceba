"""Each example of docs/topologies.md beside its definition, over every labelling of the frames.

`python -m tests.project.test_tutorial` draws the page's pictures again.
"""

import itertools
import re
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

from lattice import total_score
from lattice.losses import TopologyLoss
from tests.support.paths import sum_paths

DOCS = Path(__file__).parents[2] / "docs"


def run_page():
    """Return what the page defines, and its pictures by their files."""
    names, pictures, text = {}, {}, (DOCS / "topologies.md").read_text()
    for code, file in re.findall(r"```python\n(.*?)```\s+!\[.*?\]\((.*?)\)", text, re.DOTALL):
        exec(code, names)
        pictures[DOCS / file] = names["picture"]
    return SimpleNamespace(**names), pictures


@pytest.fixture(scope="module")
def ran():
    pytest.importorskip("graphviz")
    return run_page()


@pytest.fixture
def page(ran):
    return ran[0]


def assert_sums(total, scores, weigh, *more):
    """`weigh` gives the weight of a labelling of [T, C] `scores`, or None if it is not allowed."""
    every = itertools.product(range(scores.shape[1]), repeat=len(scores))
    allowed = [(labels, weight) for labels in every if (weight := weigh(labels)) is not None]
    assert len(allowed) > 3
    expected = sum(
        (sum_paths(scores, [(labels, 0.0)]) + weight).exp() for labels, weight in allowed
    ).log()
    torch.testing.assert_close(total.sum(), expected)
    gradients = (torch.autograd.grad(each.sum(), [scores, *more]) for each in (total, expected))
    torch.testing.assert_close(*gradients)


def random_scores(steps, classes):
    return torch.randn(steps, classes, dtype=torch.float64, requires_grad=True)


def runs(labels):
    """Return (label, frames) for each run that is not blank."""
    return [(label, len(list(run))) for label, run in itertools.groupby(labels) if label]


def total_of(topology, scores, targets):
    return -TopologyLoss(topology, "sum")(scores[None], [targets], [len(scores)], [len(targets)])


@pytest.mark.parametrize("targets", [[1, 2, 2], [2]])
def test_ctc_from_scratch(page, targets):
    def weigh(labels):
        return 0.0 if [y for y, _ in runs(labels)] == targets else None

    scores = random_scores(6, 3)
    assert_sums(total_of(page.ctc, scores, targets), scores, weigh)


@pytest.mark.parametrize("targets", [[1, 2], [1, 1]])
def test_a_minimum_duration(page, targets):
    def weigh(labels):
        found = runs(labels)
        return 0.0 if [y for y, _ in found] == targets and all(n >= 3 for _, n in found) else None

    scores = random_scores(8, 3)
    assert_sums(total_of(page.slow, scores, targets), scores, weigh)


@pytest.mark.parametrize(("targets", "classes"), [([3, 1], 4), ([2, 2], 4), ([], 3), ([1], 2)])
def test_star_temporal_classification(page, targets, classes):
    def weigh(labels):
        """The targets are among the letters, in order, and each other letter pays."""
        letters = [y for y in labels if y]
        is_among = tuple(targets) in itertools.combinations(letters, len(targets))
        return -0.5 * (len(letters) - len(targets)) if is_among else None

    scores = random_scores(4, classes)
    total = total_score(page.with_stars(scores[None]), page.partial(targets, classes, -0.5))
    assert_sums(total, scores, weigh)


def test_alternative_spellings(page):
    for graph, steps, spellings in [
        (page.grey, 5, {"gray", "grey"}),
        (page.ctc.expand(page.transcript(["ea", "ee"], ["", "a"])), 4, {"ea", "ee", "eaa", "eea"}),
    ]:

        def weigh(labels, spellings=spellings):
            return (
                0.0
                if "".join(page.letters.decode(y for y, _ in runs(labels))) in spellings
                else None
            )

        scores = random_scores(steps, len(page.letters))
        assert_sums(total_score(scores[None], graph), scores, weigh)


def test_an_hmm_with_learned_transitions(page):
    scores, odds = random_scores(9, 6), random_scores(3, 2)
    columns, totals = [3, 4, 5, 0, 1, 2], []
    for cuts in itertools.combinations(range(1, 9), 5):
        total = 0
        for column, (begin, end) in zip(columns, itertools.pairwise([0, *cuts, 9]), strict=True):
            stay = odds[column % 3, column // 3].sigmoid()
            total += (
                scores[begin:end, column].sum() + (stay ** (end - begin - 1) * (1 - stay)).log()
            )
        totals.append(total)
    both = total_of(page.hmm(odds), scores, [1, 0]), torch.stack(totals).logsumexp(0)
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(each, [scores, odds]) for each in both))
    likeliest = torch.tensor([[3 / 4, 1 / 2], [1 / 2, 4 / 5], [1 / 2, 3 / 4]])
    torch.testing.assert_close(page.odds.detach().sigmoid(), likeliest, rtol=0, atol=1e-4)


def test_the_pictures_show_the_examples(ran):
    assert sorted(ran[1]) == sorted((DOCS / "topologies").iterdir())
    for file, picture in ran[1].items():
        drawn = [
            (edge.findtext("{*}title"), edge.findtext("{*}text", ""))
            for edge in ElementTree.parse(file).iterfind(".//{*}g[@class='edge']")
        ]
        arcs = re.findall(r'(\w+) -> (\w+)(?: \[label="?(.*?)"?\])?\n', picture.source)
        assert sorted(drawn) == sorted((f"{a}->{b}", label) for a, b, label in arcs), file


if __name__ == "__main__":
    for file, picture in run_page()[1].items():
        file.write_bytes(picture.pipe())

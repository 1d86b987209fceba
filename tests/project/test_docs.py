"""All code in the README, the docs and the docstrings runs."""

import doctest
import re
import sys
from pathlib import Path

import pytest
import torch

import lattice
from tests.project import reference
from tests.releases.samples import public

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages_run_and_their_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(code, str(page), "exec"), namespace)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), (target, anchor)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("name", dict(reference.entries()))
def test_docstring_examples(name):
    """They see torch and the public names."""
    value = dict(reference.entries())[name]
    own = vars(
        sys.modules[
            dict(public())[name if name in dict(public()) else name.rpartition(".")[0]].__module__
        ]
    )
    names = {**vars(lattice), **own, "torch": torch, "lattice": lattice}
    example = doctest.DocTestParser().get_doctest(reference.docstring(value), names, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0


def test_every_public_name_and_member_has_a_docstring_of_its_own():
    assert [name for name, value in reference.entries() if not reference.docstring(value)] == []


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.make_page(), "run `make reference`"


def test_every_public_name_is_named_in_the_manual():
    """As code, and on a page besides the reference."""
    text = "".join(page.read_text() for page in PAGES if page != reference.PAGE)
    code = " ".join(re.findall(r"```.*?```|`[^`]*`", text, re.DOTALL))
    assert {name.rpartition(".")[2] for name, _ in public()} - set(
        re.findall(r"\w+", code)
    ) == set()


def test_the_tour_names_functions_that_exist():
    """It writes each stop as `function` in `file`."""
    stops = re.findall(r"`([\w.]+)`\s+in\s+`([\w/]+\.py)`", (ROOT / "docs/tour.md").read_text())
    assert len(stops) > 15
    for name, file in stops:
        pattern = rf"(def|class) {name.rpartition('.')[2]}\b"
        assert re.search(pattern, (ROOT / file).read_text()), (name, file)

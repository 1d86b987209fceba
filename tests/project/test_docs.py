"""All code in the README, the docs and the docstrings runs."""

import doctest
import importlib
import re
import types
from pathlib import Path

import pytest

import lattice

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def public(module=lattice):
    for name in module.__all__:
        value = getattr(module, name)
        yield from public(value) if isinstance(value, types.ModuleType) else [(name, value)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages_run_and_their_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(code, str(page), "exec"), namespace)
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("module", sorted({value.__module__ for _, value in public()}))
def test_docstring_examples(module):
    assert doctest.testmod(importlib.import_module(module)).failed == 0


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name, value in public() if name not in text or not value.__doc__] == []

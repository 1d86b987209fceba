"""`python -m lattice check`."""

import pytest
import torch

from lattice.__main__ import main
from lattice.commands import check
from lattice.engine.call import backend_for


@pytest.fixture
def small(monkeypatch):
    cases = check._cases
    monkeypatch.setattr(check, "_cases", lambda size, steps: cases(2, 8))
    monkeypatch.setattr(check, "_TIMED_SECONDS", 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def verdicts(printed):
    return [line.split("|")[-2].strip() for line in printed.splitlines() if "| cpu |" in line]


@pytest.mark.slow
def test_it_prints_versions_and_a_row_for_each_case(small, capsys):
    assert main(["check"]) == 0
    printed = capsys.readouterr().out
    assert f"torch {torch.__version__}" in printed
    assert verdicts(printed) == ["right"] * 4


def test_it_goes_on_after_a_wrong_result_or_an_error(small, monkeypatch, capsys):
    def broken(x):
        raise RuntimeError("no kernel\nfor this")

    def off_by(value, gradient):
        def loss(x):
            error = value + (x - x.detach()) * gradient
            return (x if backend_for(x) == "reference" else x + error).sum(1)

        return loss

    losses = off_by(1e-3, 0), broken, off_by(0, 1e-4), off_by(torch.nan, 0), off_by(0, 0)
    cases = [check._Case("case", torch.ones(2, 3), loss) for loss in losses]
    monkeypatch.setattr(check, "_cases", lambda size, steps: cases)
    assert main(["check"]) == 1
    failure = "FAILED: RuntimeError: no kernel for this"
    assert verdicts(capsys.readouterr().out) == ["WRONG", failure, "WRONG", "WRONG", "right"]


def test_it_fails_if_the_back_end_asked_for_is_not_at_hand(small, capsys):
    assert main(["check", "--backend", "triton"]) == 1
    assert "triton: torch finds no GPU" in capsys.readouterr().out

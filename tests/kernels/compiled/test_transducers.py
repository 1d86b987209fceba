"""The widest picks and bands that the transducers launch compile for a real target."""

import os

import pytest
import torch

import lattice
from lattice.losses import multi_blank_rnnt_loss, simple_rnnt_loss, tdt_loss

pytest.importorskip("triton")
if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("needs a process with TRITON_INTERPRET=0", allow_module_level=True)

from tests.kernels.compiled.test_compile import check
from tests.support.driver import compiling_for


@pytest.mark.parametrize(
    ("loss", "durations"), [(tdt_loss, [0, 1, 2, 3, 4]), (multi_blank_rnnt_loss, [2, 4, 8])]
)
def test_countdown_grids_for_sm_90(loss, durations):
    logits = torch.zeros(2, 3, 105, 505, requires_grad=True)
    with compiling_for("sm_90") as driver, lattice.use_backend("triton"):
        loss(logits, torch.zeros(2, 104).long(), [3, 3], [104, 9], durations).backward()
    assert any("unpick" in variant.name for variant in driver.variants)


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("sm_90", torch.float32), ("sm_89", torch.bfloat16), ("gfx942", torch.float16)],
)
def test_the_simple_loss_and_its_ranges(target, dtype):
    def step():
        am, lm = (torch.zeros(2, rows, 9, dtype=dtype, requires_grad=True) for rows in (3, 4))
        loss, _ = simple_rnnt_loss(am, lm, [[1, 2, 3]] * 2, [3, 2], [3, 1], window=3)
        loss.backward()

    assert {"exponentiate_rows", "add_picks", "connect_windows"} <= set(
        check(target, step).launches
    )

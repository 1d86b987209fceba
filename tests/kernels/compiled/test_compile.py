"""Triton compiles every launch for real targets. `make test` runs this with TRITON_INTERPRET=0."""

import importlib.util
import os
import random
from pathlib import Path

import pytest
import torch

import lattice
from tests.support import launches
from tests.support.sampling import FULL, combinations, covering

triton = pytest.importorskip("triton")
if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("needs a process with TRITON_INTERPRET=0", allow_module_level=True)

from tests.support.driver import compiling_for, resources  # noqa: E402

SWEEPS = {
    "layout": ("neighbours", "band", "sparse", "shared"),
    "by_state": (True, False),
    "leak": (0.0, 0.1),
    "dtype": launches.SCORE_TYPES,
}
FLOAT64 = ("logs", "dual")
STATES = (9, 200, 500, 1000, 1100)


def check(target, launch, *args, **options):
    """Compile the launches, and hold the new sm_90 kernels to their limits."""
    with compiling_for(target) as driver, lattice.use_backend("triton"):
        launch(*args, **options)
    assert driver.launches
    for variant in driver.variants if target == "sm_90" else []:
        used = resources(variant)
        numbers = variant.constants.get("numbers")
        is_float64 = variant.score_type == "fp64" or (numbers and numbers.name in FLOAT64)
        assert is_float64 or used["spills"] == 0, (variant[:3], used)
        if variant.name == "band_sweep":
            assert 0 < max(barriers for _, barriers in used["loops"]) <= 2, (variant[:3], used)
    return driver


@pytest.mark.parametrize("dtype", SWEEPS["dtype"])
@pytest.mark.parametrize("leak", SWEEPS["leak"])
@pytest.mark.parametrize("by_state", SWEEPS["by_state"])
@pytest.mark.parametrize("layout", SWEEPS["layout"])
def test_every_semiring_layout_and_type_for_sm_90(layout, by_state, leak, dtype):
    check("sm_90", launches.sweep, layout, by_state, leak, dtype, 500, "gradient")


@combinations(
    **{**SWEEPS, "dtype": launches.SCORE_TYPES[:2]}, states=STATES, query=launches.QUERIES
)
def test_every_size_and_query_for_sm_90(layout, by_state, leak, dtype, states, query):
    check("sm_90", launches.sweep, layout, by_state, leak, dtype, states, query)


@combinations(
    layout=SWEEPS["layout"] if FULL else ("neighbours", "shared"),
    by_state=SWEEPS["by_state"],
    dtype=launches.SCORE_TYPES[:2],
    question=launches.QUESTIONS,
)
def test_best_paths_expectations_and_counts_for_sm_90(layout, by_state, dtype, question):
    check("sm_90", launches.ask, layout, by_state, dtype, 1000, question)


@pytest.mark.parametrize(("target", "count"), [("sm_90", 10), ("sm_90", 1000), ("gfx942", 10)])
def test_walks(target, count):
    assert {"draw", "rank"} <= set(check(target, launches.walk, torch.float32, count).launches)


@pytest.mark.parametrize("layout", ["ctc", "grid"])
def test_a_band_of_1024_states_is_swept_in_registers_by_one_launch(layout):
    driver = check("sm_90", launches.sweep, layout, None, 0.0, torch.float32, 1024, "gradient")
    assert driver.launches == ["band_sweep", "finish", "scale_frames"]


@combinations(
    classes=(3, 28, 100, 5000), dtype=launches.SCORE_TYPES, fused=(True, False), dense=(True, False)
)
def test_every_pick_for_sm_90(classes, dtype, fused, dense):
    check("sm_90", launches.rnnt, 1, 2, 3, classes, dtype, dense, fused_log_softmax=fused)
    check("sm_90", launches.ctc, 2, 1, classes, 1, dtype, fused_log_softmax=fused)


@pytest.mark.parametrize(
    ("target", "states", "dtype"),
    [("sm_90", states, dtype) for states in (9, 400) for dtype in launches.SCORE_TYPES[:2]]
    + [("gfx942", 400, torch.float32)],
    ids=str,
)
def test_the_dense_kernels_never_spill(target, states, dtype):
    driver = check(target, launches.chain, states, dtype)
    assert driver.launches[:2] == ["dense_forward", "dense_backward"]
    for variant in driver.variants if target == "sm_90" else []:
        assert resources(variant)["spills"] == 0, variant[:3]


@pytest.mark.parametrize("target", ["sm_80", "sm_100", "gfx942"])
def test_a_sample_for_other_targets(target):
    sizes = {"neighbours": 1000, "sparse": 1100}
    for layout, by_state, leak, dtype, query in covering(
        tuple(sizes), (True, False), (0.0, 0.1), launches.SCORE_TYPES[:2], launches.QUERIES[::2]
    ):
        check(target, launches.sweep, layout, by_state, leak, dtype, sizes[layout], query)
    for classes, dtype in zip((500, 3, 28, 100), launches.SCORE_TYPES, strict=True):
        check(target, launches.rnnt, 1, 2, 3, classes, dtype)
    check(target, launches.ctc, 2, 1, 5, 500)
    for question in launches.QUESTIONS[:2]:
        check(target, launches.ask, "neighbours", True, torch.float32, 200, question)


def test_a_stream_of_batches_compiles_few_variants():
    from lattice.kernels.triton import (
        band_sweep,
        convert,
        fixed_point,
        gradient,
        picks,
        tiled_sweep,
    )

    kernels = [band_sweep.band_sweep, tiled_sweep.tiled_sweep, convert.encode, fixed_point.finish]
    kernels += [gradient.scale_frames, picks.pick_nodes, picks.unpick_nodes]
    for kernel in kernels:
        kernel.device_caches.clear()
    rng = random.Random(0)

    def stream():
        for _ in range(200):
            size, steps, width = (
                rng.randint(1, 33),
                rng.randint(1, 40),
                int(2 ** rng.uniform(0, 11)) - 1,
            )
            launches.ctc(steps, size, 32, width)
            launches.rnnt(size % 3 + 1, steps, width, 32)

    names = [variant.name for variant in check("sm_90", stream).variants]
    assert set(names) == {kernel.__name__ for kernel in kernels}
    assert max(map(names.count, names)) <= 12


def test_the_key_of_a_compiled_kernel_follows_its_formats_source(tmp_path):
    from lattice.kernels.triton import convert, formats

    def key(numbers):
        signature = {"logs": "*fp64", "words": "*i64", "count": "i64", "numbers": "constexpr"}
        return triton.compiler.ASTSource(convert.encode, signature, {"numbers": numbers}).hash()

    def edited(old, new):
        source = Path(formats.FORMATS["split"].module.__file__).read_text()
        assert old in source
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.py"
        path.write_text(source.replace(old, new))
        spec = importlib.util.spec_from_file_location("split", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return formats.Format("split", module)

    assert key(edited("WORDS", "WORDS")) == key(formats.FORMATS["split"])
    edits = [("(1 << 19)", "(1 << 18)"), ("2.0**110", "2.0**100"), ("WORDS = 1", "WORDS = 2")]
    distinct = [*formats.FORMATS.values(), *(edited(*edit) for edit in edits)]
    assert len(set(map(key, distinct))) == len(distinct)


def test_cpu_tensors_without_the_interpreter_are_refused():
    with (
        lattice.use_backend("triton"),
        pytest.raises(lattice.InputError, match="TRITON_INTERPRET=1"),
    ):
        launches.ctc(2, 1, 5, 1)

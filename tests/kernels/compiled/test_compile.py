"""Triton compiles every launch for real targets. It needs TRITON_INTERPRET=0."""

import importlib.util
import os
import random
from collections import Counter
from pathlib import Path

import pytest
import torch

import lattice
from tests.support import launches
from tests.support.sampling import FULL, combinations, covering

triton = pytest.importorskip("triton")
if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("needs a process with TRITON_INTERPRET=0", allow_module_level=True)

from tests.support.driver import compiling_for, inner_loops, usage  # noqa: E402

WITHOUT_SPILLS = ("sm_90", "sm_89")
SWEEPS = {
    "target": WITHOUT_SPILLS,
    "layout": ("neighbours", "band", "sparse", "shared"),
    "by_state": (True, False),
    "leak": (0.0, 0.1),
}
FLOAT64 = ("logs", "wide", "dual")


def check(target, launch, *args, **options):
    """Compile the launches. For some targets, a new kernel may spill only if it is float64."""
    with compiling_for(target) as driver, lattice.use_backend("triton"):
        launch(*args, **options)
    assert driver.launches
    for variant in driver.variants if target in WITHOUT_SPILLS else []:
        numbers = variant.constants.get("numbers")
        is_float64 = numbers.name in FLOAT64 if numbers else variant.score_type == "fp64"
        assert is_float64 or usage(variant)["spilled"] == 0, f"{variant[:4]}: {usage(variant)}"
    return driver


@combinations(**SWEEPS, states=(500, 1000, 4100), query=launches.QUERIES[: 3 if FULL else 1])
def test_the_sweeps_with_the_fewest_registers(target, layout, by_state, leak, states, query):
    check(target, launches.sweep, layout, by_state, leak, torch.float32, states, query)


@combinations(
    **{**SWEEPS, "layout": SWEEPS["layout"] if FULL else ("neighbours", "shared")},
    dtype=launches.SCORE_TYPES[: 4 if FULL else 2],
    states=(9, 200, 1000) if FULL else (1000,),
    query=launches.QUERIES,
)
def test_every_type_and_query(target, layout, by_state, leak, dtype, states, query):
    check(target, launches.sweep, layout, by_state, leak, dtype, states, query)


@combinations(
    target=WITHOUT_SPILLS,
    layout=SWEEPS["layout"] if FULL else ("neighbours", "shared"),
    by_state=SWEEPS["by_state"],
    dtype=launches.SCORE_TYPES[: 2 if FULL else 1],
    question=launches.QUESTIONS,
)
def test_best_paths_expectations_and_counts(target, layout, by_state, dtype, question):
    check(target, launches.ask, layout, by_state, dtype, 1000, question)


@pytest.mark.parametrize(("target", "count"), [("sm_90", 10), ("sm_90", 1000), ("gfx942", 10)])
def test_walks(target, count):
    assert {"draw", "keep_best"} <= set(check(target, launches.walk, torch.float32, count).launches)


@pytest.mark.parametrize("layout", ["ctc", "grid"])
def test_a_band_of_1024_states_is_swept_in_registers_with_two_barriers_a_step(layout):
    from lattice.kernels.triton.band_sweep import band_sweep

    with compiling_for("sm_90"):  # Unloading a kernel needs a driver.
        band_sweep.device_caches.clear()
        band_sweep.bound.clear()
    driver = check("sm_90", launches.sweep, layout, None, 0.0, torch.float32, 1024, "gradient")
    assert driver.launches[-3:] == ["band_sweep", "band_sweep", "scale_frames"]
    halves = [variant for variant in driver.variants if variant.name == "band_sweep"]
    assert [max(barriers for _, barriers in inner_loops(each)) for each in halves] == [2, 2]


@combinations(
    target=WITHOUT_SPILLS,
    classes=(3, 28, 100, 500, 1025, 5000) if FULL else (28, 1025, 5000),
    dtype=launches.SCORE_TYPES,
    fused=(True, False),
    dense=(True, False),
)
def test_every_pick(target, classes, dtype, fused, dense):
    check(target, launches.rnnt, 1, 2, 3, classes, dtype, dense, fused_log_softmax=fused)
    check(target, launches.ctc, 2, 1, classes, 1, dtype, fused_log_softmax=fused)


@pytest.mark.parametrize(
    ("target", "states", "dtype"),
    [("sm_90", states, dtype) for states in (9, 400) for dtype in launches.SCORE_TYPES[:2]]
    + [("gfx942", 400, torch.float32)],
    ids=str,
)
def test_the_dense_kernels_never_spill(target, states, dtype):
    driver = check(target, launches.chain, states, dtype)
    assert driver.launches[1:3] == ["dense_forward", "dense_backward"]
    for variant in driver.variants if target in WITHOUT_SPILLS else []:
        assert usage(variant)["spilled"] == 0, variant[:3]


@pytest.mark.parametrize("target", ["sm_80", "sm_100", "gfx942"])
def test_a_sample_for_other_targets(target):
    check(target, launches.sweep, "shared", False, 0.1, torch.float32, 1100, "gradient")
    check(target, launches.rnnt, 1, 2, 3, 512, torch.bfloat16)
    if FULL or target == "gfx942":
        check(target, launches.ctc, 2, 1, 5, 500, fused_log_softmax=True)
        check(target, launches.ask, "neighbours", True, torch.float32, 200, "best path")
    if FULL:
        sizes = {"neighbours": 1000, "sparse": 1100}
        for layout, by_state, leak, dtype, query in covering(
            tuple(sizes), (True, False), (0.0, 0.1), launches.SCORE_TYPES[:2], launches.QUERIES[::2]
        ):
            check(target, launches.sweep, layout, by_state, leak, dtype, sizes[layout], query)
        for classes, dtype in zip((500, 3, 28, 100), launches.SCORE_TYPES, strict=True):
            check(target, launches.rnnt, 1, 2, 3, classes, dtype)
        check(target, launches.ask, "neighbours", True, torch.float32, 200, "entropy")


def test_a_stream_of_batches_compiles_few_variants():
    from lattice.kernels.triton import band_sweep, convert, gradient, picks, tiled_sweep

    kernels = [band_sweep.band_sweep, tiled_sweep.tiled_sweep, convert.logs_to_words]
    kernels += [gradient.scale_frames, picks.pick_nodes, picks.unpick_nodes]
    for kernel in kernels:
        kernel.device_caches.clear()
        kernel.bound.clear()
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

    variants = check("sm_90", stream).variants
    assert {each.name for each in variants} >= {kernel.__name__ for kernel in kernels}
    # Each half of a sweep is a launch of its own.
    assert max(Counter((each.name, each.constants.get("PART")) for each in variants).values()) <= 12


def test_the_key_of_a_compiled_kernel_follows_its_formats_source(tmp_path):
    from lattice.kernels.triton import convert, formats

    def key(numbers):
        signature = {"logs": "*fp64", "words": "*i64", "count": "i64", "numbers": "constexpr"}
        return triton.compiler.ASTSource(
            convert.logs_to_words, signature, {"numbers": numbers}
        ).hash()

    def edited(old, new):
        source = Path(formats.FORMATS["split"].__file__).read_text()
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

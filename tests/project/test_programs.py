"""The wheel, the demo and the benchmarks."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from benchmarks import floors, gpu_check, measure, workloads
from tests.support.backends import HAS_TRITON

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd=ROOT, path=ROOT, fails=False, **environment):
    environment = {**os.environ, "PYTHONPATH": str(path), **environment}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )
    assert bool(result.returncode) == fails, result.stdout + result.stderr
    return result.stderr if fails else result.stdout


WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch, lattice
from lattice.losses import ctc_loss, lfmmi_loss, rnnt_loss
x = torch.zeros(1, 2, 2, 3, requires_grad=True)
graph = lattice.Graph.from_arcs([(0, 0, 1)], final=0)
loss = ctc_loss(x[0], [[1], [1]], [2, 2], [1, 1]) + rnnt_loss(x, [[1]], [2], [1])
loss = loss + lfmmi_loss(x[0], [2, 2], graph, graph)
loss.backward()
print(lattice.kernels.cpu.__file__, f"{loss.item():.3f}")
try:
    with lattice.use_backend("triton"):
        lattice.total_score(x[0], graph)
except RuntimeError as error:
    print(error)
"""


@pytest.mark.slow
def test_the_wheel_is_the_tree_as_one_package_and_runs_without_triton(tmp_path):
    pytest.importorskip("build")
    source, site = tmp_path / "source", tmp_path / "site"
    skipped = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, source, symlinks=True, ignore=skipped)
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, source, cwd=tmp_path, path="")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(site)
    files = (
        path.relative_to(source)
        for top in ("lattice", "graphs", "kernels")
        for path in (source / top).rglob("*.py")
    )
    expected = {"lattice/" + path.as_posix().removeprefix("lattice/") for path in files}
    assert packed == expected | {"lattice/py.typed"}
    printed = python("-c", WITHOUT_TRITON, cwd=tmp_path, path=site)
    assert printed.startswith(f"{site / 'lattice/kernels/cpu/__init__.py'} 1.504")
    assert "needs Triton" in printed


def fitted(printed):
    return {
        name: (float(a), float(b))
        for name, a, b in re.findall(r"(\S+) +loss +(\S+) -> +(\S+)", printed)
    }


@pytest.mark.slow
def test_the_demo_fits_each_loss():
    losses = fitted(python("examples/demo.py"))
    assert list(losses) == ["CTC", "RNN-T", "LF-MMI"]
    assert all(0 <= last < first / 4 for first, last in losses.values()), losses


@pytest.mark.slow
def test_the_demo_takes_fst_files(data, tmp_path):
    den, num = data / "wsj/den_fsm_wsj.fst", data / "wsj/num_fsm_wsj.txt"
    first, last = fitted(python("examples/demo.py", den, num))["LF-MMI"]
    assert last < first / 2
    assert "absent.fst" in python("examples/demo.py", den, tmp_path / "absent.fst", fails=True)


@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
@pytest.mark.parametrize(
    ("arguments", "program"),
    [
        ("", "lfmmi/run.py"),
        ("--data digits --loss ctc", "lfmmi/run.py"),
        ("den.fst num.fst", "demo.py"),
        ("--frames 9 den.fst num.fst", "demo.py"),
    ],
)
def test_make_demo_runs_the_recipe_unless_given_fst_files(arguments, program):
    command = ["make", "--dry-run", "--no-print-directory", "demo", f"ARGS={arguments}"]
    last = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-1]
    assert last.split()[1:] == [f"examples/{program}", *arguments.split()]


def test_the_workloads_run_and_a_wrong_result_fails_their_check():
    graph = workloads.left_to_right(4)
    works = (
        workloads.ctc(9, 2, 5, 3),
        workloads.ctc(9, 2, 5, 3, fused=True),
        workloads.rnnt(2, 3, 2, 5),
        workloads.on_graph("", graph, 2, 6, 0.1),
    )
    for work in works:
        work.check()
        assert all(time > 0 for time in measure.best_times([work.run, *work.peers.values()], 1, 0))
        wrong = work._replace(
            loss=lambda x, which, loss=work.loss: (
                loss(x, which) * (1 + torch.finfo(x.dtype).eps * 1e3)
            )
        )
        with pytest.raises(AssertionError):
            wrong.check()


def test_the_floor_is_found_and_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    work = workloads.ctc(9, 2, 5, 3)
    floor, kind = floors.floor_of(work._replace(arc_steps=10**12))
    assert kind == "arithmetic"
    floors.draw([floors.Bar(work.name, 2 * floor, "torch", 9 * floor, floor)], tmp_path / "a.svg")
    assert f"{work.name} (torch)" in (tmp_path / "a.svg").read_text()


needs_compiler = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")


@needs_compiler
@pytest.mark.slow
def test_the_gpu_check_rehearses_on_a_cpu(tmp_path):
    for parts in ["ctc", "transducers", "graphs"], ["check", "cuda", "tests-1"]:
        python("-m", "benchmarks.gpu_check", "--rehearse", "--out", tmp_path / "table.md", *parts)
    table = (tmp_path / "table.md").read_text()
    assert table.count("| lattice |") == 7
    assert table.rindex("| lattice |") < table.index("| right |") < table.index("1 passed")
    assert table.endswith("Everything passed.\n")


@pytest.mark.parametrize(
    ("ending", "seconds", "verdict"),
    [("time.sleep(99)", 2, "stopped after 2 s"), ("os._exit(3)", 99, "exit status 3")],
)
def test_the_gpu_check_keeps_what_a_part_printed_before_it_failed(ending, seconds, verdict):
    lines, program = [], f"import os, time; print('a row'); {ending}"
    assert not gpu_check.run_part("part", ["-S", "-c", program], seconds, lines.append)
    assert lines == ["a row", f"FAILED: part ({verdict})"]


@needs_compiler
@pytest.mark.slow
def test_the_hosts_time_is_measured_through_tritons_launcher():
    printed = python("-m", "benchmarks.host", "1", TRITON_INTERPRET="0")
    assert printed.count(" µs |") == 5


@needs_compiler
@pytest.mark.slow
def test_the_kernel_report_lists_every_sweep():
    printed = python("-m", "benchmarks.kernel_report", TRITON_INTERPRET="0")
    assert all(
        name in printed for name in ("`band_sweep`", "`tiled_sweep`, second half", "`unpick_nodes`")
    )

"""The rules that keep the project's shape."""

import ast
import importlib
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from lattice import _torch
from lattice.engine.backends import kernels
from lattice.kernels.interface.jobs import Jobs
from lattice.kernels.interface.sweeps import Backend
from tests.support.backends import HAS_TRITON

ROOT = Path(__file__).parents[2]
LAYERS = (
    "errors",
    "_torch",
    "_tensors",
    "_checks",
    "limits",
    "semirings",
    "graphs",
    "plotting",
    "kernels",
    "engine",
    "queries",
    "losses",
    "distributions",
    "align",
    "decode",
    "compat",
    "_moved",
    "commands",
    "__main__",
)
NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}


def sources():
    """Yield each file's layer, its path and all the nodes of its syntax tree."""
    for folder in "lattice", "graphs", "kernels":
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            if parts != ("lattice", "__init__"):
                yield parts[folder == "lattice"], path, list(ast.walk(ast.parse(path.read_text())))


def imports(nodes):
    """Yield the full path of everything that is imported."""
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((package + each.name).split(".") for each in node.names)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE


def members(nodes):
    """Return the members of the classes among `nodes`."""
    found = set()
    for owner in [node for node in nodes if isinstance(node, ast.ClassDef)]:
        for node in owner.body:
            declared = [*getattr(node, "targets", []), getattr(node, "target", node)]
            found |= {getattr(each, "id", getattr(each, "name", None)) for each in declared}
        for node in ast.walk(owner):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                found |= {node.attr} if ast.unparse(node.value) == "self" else set()
    return found


def trespasses(layer, nodes, own):
    """Return the private names that `nodes` use, but that belong to another layer or library."""
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)} - own
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            used |= {getattr(node.args[1], "value", "")} - own
    for path in imports(nodes):
        if path[:2] != ["lattice", layer]:
            used |= set(path[2 if path[0] == "lattice" else 0 :])
    return sorted(name for name in used if isinstance(name, str) and is_private(name))


def test_imports_go_down_the_layers():
    for layer, path, nodes in sources():
        for imported in imports(nodes):
            if imported[0] == "lattice":
                assert LAYERS.index(imported[1]) <= LAYERS.index(layer), (path, imported)


def test_no_layer_touches_the_private_members_of_another_or_of_torch():
    files, own = list(sources()), defaultdict(set)
    for layer, _, nodes in files:
        own[layer] |= members(nodes)
    found = {path: trespasses(layer, nodes, own[layer]) for layer, path, nodes in files}
    assert found.pop(ROOT / "lattice/_torch.py")  # The one place for torch's.
    assert found.pop(ROOT / "kernels/cpu/cache.py") == ["_cache"]  # Numba has no public way.
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "line",
    [
        "batch._compiled",
        "getattr(graph, '_memo')",
        "torch._C.anything",
        "from lattice.graphs.graph import _KEEP",
        "from torch._dynamo import config",
    ],
)
def test_a_trespass_is_seen(line):
    assert trespasses("engine", list(ast.walk(ast.parse(line))), set())


def test_every_private_name_of_torch_exists():
    assert _torch.MISSING == []
    assert hasattr(importlib.import_module("torch._dynamo"), "graph_break")


def test_a_missing_private_name_gives_its_fallback_or_a_clear_error(monkeypatch):
    monkeypatch.setattr(_torch, "MISSING", [])
    assert _torch._private("_C._gone", len) is len
    with pytest.raises(RuntimeError, match=r"needs torch\._C\._gone"):
        _torch._private("_C._gone")()
    assert _torch.MISSING == ["_C._gone"] * 2


def back_end_knowledge(nodes):
    """Return whatever lets `nodes` tell which back end runs, or reach one past the engine."""
    inner = {"backends", "prepared", "gradients", "cpu", "triton", "reference"}
    found = {".".join(each) for each in imports(nodes) if inner & set(each[2:3])}
    for node in nodes:
        words = {getattr(node, field, None) for field in ("id", "attr", "name", "value")}
        found |= {each for each in words if re.fullmatch(r"\w*backend\w*|triton", str(each))}
    return found - {"lattice.engine.backends.searcher", "backend_tokenizer"}


def test_nothing_above_the_engine_knows_its_back_end():
    above = LAYERS[LAYERS.index("queries") : LAYERS.index("_moved")]
    found = {path: back_end_knowledge(nodes) for layer, path, nodes in sources() if layer in above}
    assert len(found) > 40
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "line",
    [
        "if backend_for(scores) == name: pass",
        "if query.call.backend == name: pass",
        "from lattice.engine.call import backend_for as which",
        "from lattice.engine import backends",
        "from lattice.kernels.cpu.search import records",
        "import lattice.kernels.triton",
        "is_fused = name == 'triton'",
    ],
)
def test_knowing_the_back_end_is_seen(line):
    assert back_end_knowledge(list(ast.walk(ast.parse(line))))


def test_every_back_end_has_the_whole_interface():
    wanted = {name for each in (Backend, Jobs) for name in vars(each) if name[0] != "_"}
    for name in ["reference", "cpu"] + ["triton"] * HAS_TRITON:
        assert wanted - set(vars(kernels(name))) == set()


def test_kernels_ask_for_no_semiring_outside_their_formats_and_tables():
    for layer, path, nodes in sources():
        if layer == "kernels" and "formats" not in path.parts and path.name != "__init__.py":
            named = {each[2] for each in imports(nodes) if each[:2] == ["lattice", "semirings"]}
            assert named <= {"Semiring", "Selective"}, path


def test_no_kernel_names_a_loss():
    for path in (ROOT / "kernels").rglob("*.py"):
        names = re.findall(r"\b(?:id|name|arg|attr)='(\w+)'", ast.dump(ast.parse(path.read_text())))
        assert not [name for name in names if re.search(r"ctc|rnnt|(\b|_|lf)mmi", name.lower())], (
            path
        )


def test_importing_loads_no_compiler():
    heavy = "{'numba', 'triton', 'torch._dynamo'}"
    program = "import sys, torch; old = set(sys.modules); import lattice; "
    program += f"print({heavy} & set(sys.modules) - old)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT).strip() == b"set()"

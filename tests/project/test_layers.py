"""The rules that keep the project's shape."""

import ast
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAYERS = (
    "errors",
    "graphs",
    "plotting",
    "kernels",
    "engine",
    "semirings",
    "paths",
    "queries",
    "losses",
    "align",
    "compat",
)


def sources():
    for folder in "lattice", "graphs", "kernels":
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            if parts != ("lattice", "__init__"):
                yield parts[folder == "lattice"], path


def test_imports_go_down_the_layers():
    for layer, path in sources():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("lattice"):
                assert LAYERS.index(node.module.split(".")[1]) <= LAYERS.index(layer), path


def test_no_kernel_names_a_loss():
    for path in (ROOT / "kernels").rglob("*.py"):
        names = re.findall(r"\b(?:id|name|arg|attr)='(\w+)'", ast.dump(ast.parse(path.read_text())))
        assert not [name for name in names if re.search("ctc|rnnt|mmi", name.lower())], path


def test_importing_loads_no_compiler():
    heavy = "{'numba', 'triton', 'torch._dynamo'}"
    program = "import sys, torch; old = set(sys.modules); import lattice; "
    program += f"print({heavy} & set(sys.modules) - old)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT).strip() == b"set()"

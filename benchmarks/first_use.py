"""The first call of each loss in a new process, with and without cached kernels."""

import os
import subprocess
import sys
import tempfile

from benchmarks.measure import header, limit

FIRST_USE = """
import time, torch
begin = time.process_time()
import lattice
from lattice.losses import *
x = torch.zeros(4, 4, 2, 3, requires_grad=True)
star = lattice.Graph.from_arcs([(s, d, d % 3) for s in range(6) for d in range(6)], final=0)
line = lattice.Graph.from_arcs([(0, 0, 0)] * 9, final=0)
{}.backward()
print(time.process_time() - begin)
"""

FIRST_CALLS = {
    "CTC": "ctc_loss(x[:, :, 0], [[1]] * 4, [4] * 4, [1] * 4)",
    "Fused CTC": "ctc_loss(x[:, :, 0], [[1]] * 4, [4] * 4, [1] * 4, fused_log_softmax=True)",
    "RNN-T": "rnnt_loss(x, [[1]] * 4, [4] * 4, [1] * 4)",
    "LF-MMI": "lfmmi_loss(x[:, :, 0], [4] * 4, [line.replace() for _ in range(4)], star)",
}


def first_use(rounds: int) -> None:
    print(header("CPU seconds beyond importing torch", "Found", "At most"))
    for name, call in FIRST_CALLS.items():
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-c", FIRST_USE.format(call)]
            environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
            cold, *warm = (
                float(subprocess.check_output(command, env=environment)) for _ in range(3)
            )
        limit(f"{name}, the first time", cold, 12)
        limit(f"{name}, afterwards", min(warm), 2)

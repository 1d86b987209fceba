"""What each Triton kernel uses on sm_90, read from its compiled code. Needs no GPU."""

from functools import partial
from importlib import import_module

import torch
import triton

import lattice
from benchmarks.measure import header, row

# The tests' own driver and calls, so that the report is of what they check.
driver, launches = (import_module(f"tests.support.{name}") for name in ("driver", "launches"))

PARTS = {1: ", first half", 2: ", second half"}


def main() -> None:
    def gradient(layout: str, by_state: bool, leak: float, states: int) -> None:
        launches.sweep(layout, by_state, leak, torch.float32, states, "gradient")

    calls = {
        "CTC, 256 states": partial(launches.ctc, 2, 1, 32, 120),
        "RNN-T, bfloat16, V=1024": partial(launches.rnnt, 1, 2, 100, 1024, torch.bfloat16),
        "shared, by state, `Leaky`": partial(gradient, "shared", True, 0.1, 3000),
    }
    print(f"Triton {triton.__version__}, sm_90\n")
    names = "Warps", "Registers", "Spilled bytes", "Instructions in the main loop"
    print(header("Call", "Kernel", *names))
    for name, call in calls.items():
        with driver.compiling_for("sm_90") as compiler, lattice.use_backend("triton"):
            call()
        for variant in compiler.variants:
            if not variant.name.endswith(("_sweep", "_nodes")):
                continue
            numbers, loops = variant.constants.get("numbers"), driver.inner_loops(variant)
            kernel = f"`{variant.name}`{PARTS.get(variant.constants.get('PART'), '')}"
            kernel += f", `{numbers.name}`" if numbers else ""
            step = max(loops, key=lambda loop: loop[::-1])[0]  # A band's step has the barriers.
            shown = "" if variant.name == "tiled_sweep" else step
            print(row(name, kernel, variant.warps, *driver.usage(variant).values(), shown))


if __name__ == "__main__":
    main()

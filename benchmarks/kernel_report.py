"""What each Triton kernel uses on sm_90, read from its compiled code. Needs no GPU."""

from functools import partial
from importlib import import_module

import torch
import triton

import lattice
from benchmarks.measure import header, row

# The tests' own driver and calls, so that the report is of what they check.
driver, launches = (import_module(f"tests.support.{name}") for name in ("driver", "launches"))


def main() -> None:
    def gradient(layout: str, by_state: bool, leak: float, states: int) -> None:
        launches.sweep(layout, by_state, leak, torch.float32, states, "gradient")

    calls = {
        "CTC, 128 states": partial(launches.ctc, 2, 1, 32, 60),
        "CTC, 1,024 states": partial(launches.ctc, 2, 1, 32, 500),
        "CTC, more states": partial(launches.ctc, 2, 1, 32, 1000),
        "RNN-T, V=500": partial(launches.rnnt, 1, 2, 100, 500),
        "RNN-T, V=28": partial(launches.rnnt, 1, 2, 100, 28),
        "shared, by state, Leaky": partial(gradient, "shared", True, 0.1, 3000),
        "sparse, by arc, Log": partial(gradient, "sparse", False, 0.0, 500),
    }
    print(f"Triton {triton.__version__}, sm_90, float32\n")
    print(
        header(
            "Call",
            "Kernel",
            "Warps",
            "Registers",
            "Spills",
            "Shared bytes",
            "Inner loops: instructions / barriers",
        )
    )
    for name, call in calls.items():
        with driver.compiling_for("sm_90") as compiler, lattice.use_backend("triton"):
            call()
        for variant in compiler.variants:
            used = driver.resources(variant)
            direction = {True: ", forward", False: ", backward", None: ""}[
                variant.constants.get("FORWARD")
            ]
            loops = ", ".join(f"{size} / {barriers}" for size, barriers in used["loops"])
            print(
                row(
                    name,
                    f"`{variant.name}`{direction}",
                    variant.warps,
                    used["registers"],
                    used["spills"],
                    variant.shared,
                    loops,
                )
            )


if __name__ == "__main__":
    main()

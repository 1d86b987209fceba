"""A step of `CTCPrefixScorer`, beside ESPnet's for a few candidates if that can be imported.

Run it as `python -m benchmarks.prefix_scorer`. For ESPnet, `pip install --no-deps espnet` will do.
"""

import argparse
import contextlib
import importlib
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.measure import header, milliseconds, row, verdict
from lattice.decode import CTCPrefixScorer

CANDIDATES, STEPS = 15, 40


def ours(log_probs: Tensor, tokens: Tensor) -> Tensor:
    """Return the last step's scores of the candidates. Each prefix goes on with its first."""
    scorer = CTCPrefixScorer(log_probs, eos=0)
    for count in range(STEPS):
        scores = scorer(tokens[None, :, :count, 0])
    return scores[0].gather(1, tokens[:, -1])


def espnet(kind: Any, log_probs: Tensor, tokens: Tensor) -> Tensor:
    (_, frames, classes), beam = log_probs.shape, len(tokens)
    scorer, state = kind(log_probs.clone(), [frames], 0, classes - 1), None
    for count in range(STEPS):
        prefixes = [[classes - 1, *each] for each in tokens[:, :count, 0].tolist()]
        scores: Tensor
        scores, state = scorer(prefixes, state, tokens[:, count])
        chosen = torch.arange(beam) * classes + tokens[:, count, 0]
        state = scorer.index_select_state(state, chosen[None])
    return scores.gather(1, tokens[:, -1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=[375, 5000, 10], metavar=tuple("TVK"))
    frames, classes, beam = parser.parse_args().shape
    torch.set_num_threads(1)
    torch.manual_seed(0)
    ways: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"lattice": ours}
    for module in "espnet.nets.ctc_prefix_score", "espnet2.legacy.nets.ctc_prefix_score":
        with contextlib.suppress(ImportError):
            ways["ESPnet"] = partial(espnet, importlib.import_module(module).CTCPrefixScoreTH)
    tokens = torch.rand(beam, STEPS, classes - 2).topk(CANDIDATES).indices + 1
    print(header("Logits' deviation", *(f"{name}, ms" for name in ways), "Ratio", "Target"))
    for deviation in 3, 20:
        log_probs = (torch.randn(1, frames, classes) * deviation).log_softmax(2)
        best, found = dict.fromkeys(ways, math.inf), []
        for name, way in list(ways.items()) * 3:
            begin = time.process_time()
            found.append(way(log_probs, tokens))
            best[name] = min(best[name], (time.process_time() - begin) / STEPS)
        torch.testing.assert_close(found[0], found[-1], rtol=1e-3, atol=0.02)
        ratio = best["lattice"] / best.get("ESPnet", math.nan)
        cells = (f"{ratio:.2f}", f"0.4, {verdict(ratio <= 0.4)}") if "ESPnet" in ways else ("", "")
        print(row(deviation, *map(milliseconds, best.values()), *cells))


if __name__ == "__main__":
    main()

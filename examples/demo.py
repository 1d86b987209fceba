"""Fit a small model with CTC, RNN-T and LF-MMI on generated data.

Given a denominator and numerators as OpenFst files, fit LF-MMI on those instead.
For a whole speech recogniser, see lfmmi/run.py.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable, Iterable

import torch
from torch import nn

import lattice
from lattice import Graph
from lattice.losses import CTCLoss, LFMMILoss, RNNTLoss

BATCH, TOKENS, FRAMES_EACH, CLASSES, WIDTH = 16, 6, 4, 8, 32
FRAMES = TOKENS * FRAMES_EACH


def fit(
    name: str,
    parameters: Iterable[torch.Tensor],
    loss: Callable[[], torch.Tensor],
    steps: int = 150,
    rate: float = 0.02,
) -> None:
    """Minimise `loss`, and print how far it fell."""
    print(f"{name:7}", end="", flush=True)
    optimiser, values, begin = torch.optim.Adam(parameters, rate), [], time.perf_counter()
    for _ in range(steps):
        value = loss()
        optimiser.zero_grad()
        torch.autograd.backward(value)
        optimiser.step()
        values.append(value.item())
    print(f"loss {values[0]:7.3f} -> {values[-1]:7.3f}  in {time.perf_counter() - begin:4.1f} s")


def utterances() -> tuple[torch.Tensor, torch.Tensor]:
    """Return features [B, C, T], in which each token is a few noisy frames, and targets [B, U]."""
    targets = torch.randint(1, CLASSES - 1, (BATCH, TOKENS)).cumsum(1) % (CLASSES - 1) + 1
    clean = nn.functional.one_hot(targets.repeat_interleave(FRAMES_EACH, 1), CLASSES)
    return (clean + 0.2 * torch.randn(clean.shape)).transpose(1, 2), targets


def encoder(outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv1d(CLASSES, WIDTH, 5, padding=2), nn.ReLU(), nn.Conv1d(WIDTH, outputs, 1)
    )


def fit_ctc() -> None:
    model, criterion = encoder(CLASSES), CTCLoss()

    def loss() -> torch.Tensor:
        features, targets = utterances()
        log_probs = model(features).permute(2, 0, 1).log_softmax(2)
        return criterion.forward(log_probs, targets, [FRAMES] * BATCH, [TOKENS] * BATCH)

    fit("CTC", model.parameters(), loss)


def fit_rnnt() -> None:
    model, predictor = encoder(WIDTH), nn.Embedding(CLASSES, WIDTH)
    joiner, criterion = nn.Sequential(nn.Tanh(), nn.Linear(WIDTH, CLASSES)), RNNTLoss(blank=0)

    def loss() -> torch.Tensor:
        features, targets = utterances()
        encoded, predicted = (
            model(features).transpose(1, 2),
            predictor(nn.functional.pad(targets, (1, 0))),
        )
        logits = joiner(encoded[:, :, None] + predicted[:, None])
        return criterion.forward(logits, targets, [FRAMES] * BATCH, [TOKENS] * BATCH) / TOKENS

    fit("RNN-T", nn.ModuleList([model, predictor, joiner]).parameters(), loss)


def fit_lfmmi() -> None:
    # A token stays with probability 1/2, or gives way to any other. State 0 is the start.
    stay, move = math.log(0.5), math.log(0.5 / (CLASSES - 2))
    arcs = [(a, b, b, stay if a == b else move) for a in range(CLASSES) for b in range(1, CLASSES)]
    model, criterion = encoder(CLASSES), LFMMILoss(Graph.from_arcs(arcs, final=range(CLASSES)))

    def numerator(tokens: list[int]) -> Graph:
        moves = [(u, u + 1, token, move) for u, token in enumerate(tokens)]
        stays = [(u + 1, u + 1, token, stay) for u, token in enumerate(tokens)]
        return Graph.from_arcs(moves + stays, final=len(tokens))

    def loss() -> torch.Tensor:
        features, targets = utterances()
        graphs = [numerator(tokens) for tokens in targets.tolist()]
        return criterion.forward(model(features).transpose(1, 2), [FRAMES] * BATCH, graphs)

    fit("LF-MMI", model.parameters(), loss)


def fit_files(paths: list[str], frames: int | None, acceptor: bool | None) -> None:
    den, *nums = graphs = [lattice.graphs.read_fst(path, acceptor=acceptor) for path in paths]
    pdfs = 1 + max(max(graph.label.tolist(), default=0) for graph in graphs)
    lengths = [
        frames or enough_frames(num, pdfs, path) for num, path in zip(nums, paths[1:], strict=True)
    ]
    print(f"Denominator: {den}, with {pdfs} pdfs")
    for num, length in zip(nums, lengths, strict=True):
        print(f"Numerator:   {num}, over {length} frames")
    scores = torch.randn(len(nums), max(lengths), pdfs, requires_grad=True)
    criterion, batch = LFMMILoss(den), lattice.GraphBatch(nums)
    fit("LF-MMI", [scores], lambda: criterion(scores, lengths, batch), steps=30, rate=0.3)


def enough_frames(graph: Graph, pdfs: int, path: str) -> int:
    """Return a length that has paths: up to half as long again as the shortest."""
    steps = graph.num_states * 3 // 2
    alpha = lattice.forward_scores(torch.zeros(1, 1, pdfs).expand(1, steps, pdfs), graph)[0]
    # Alpha comes before any epsilons, which a query with no steps follows to a final state.
    for step in range(1, steps + 1):
        if lattice.total_score(
            torch.zeros(1, 0, pdfs), graph.replace(start=alpha[step])
        ).isfinite():
            longer = step * 3 // 2
            return (
                longer
                if lattice.total_score(torch.zeros(1, longer, pdfs), graph).isfinite()
                else step
            )
    raise lattice.InputError(f"{path}: no path leads from the start to a final state")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fsts", nargs="*", metavar="FST", help="a denominator, then numerators")
    parser.add_argument("--frames", type=int, help="for each numerator (default: enough for it)")
    parser.add_argument(
        "--acceptor",
        action=argparse.BooleanOptionalAction,
        help="for text files that could be either",
    )
    options = parser.parse_args()
    if len(options.fsts) == 1:
        parser.error("give a denominator and at least one numerator")
    if options.frames is not None and options.frames < 1:
        parser.error("--frames must be 1 or more")
    torch.manual_seed(0)
    print("The first run also compiles the kernels, which are then kept on disk.")
    if options.fsts:
        try:
            fit_files(options.fsts, options.frames, options.acceptor)
        except (lattice.InputError, OSError) as error:
            sys.exit(f"error: {error}")
    else:
        fit_ctc()
        fit_rnnt()
        fit_lfmmi()


if __name__ == "__main__":
    main()

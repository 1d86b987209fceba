"""The training loop, alone or as one of torchrun's processes."""

import contextlib
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import checkpoint
import numpy as np
import torch
from augment import augmented_features
from corpus import Corpus, Utterance
from model import Objective, Recogniser, Words
from torch import distributed
from tqdm import tqdm

from lattice import InputError

LEARNING_RATE, WARM_UP, WEIGHT_DECAY = 3e-3, 0.1, 0.05
RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


class Step(NamedTuple):
    """`loss`, `frames` and `unfit` are sums over all ranks. The others are this rank's."""

    loss: float
    frames: float
    unfit: float  # utterances that augmentation made too short
    lowest: float  # of the utterances' losses for each frame
    lattice_seconds: float


def backward(
    network: torch.nn.Module,
    objective: Objective,
    features: list[torch.Tensor],
    transcripts: list[Words],
) -> Step:
    """Give the network the gradient of all ranks' summed loss, divided by all ranks' frames."""
    scores, lengths = network(features)
    # The backward pass is in two parts only so that lattice's part can be timed.
    begin = _clock()
    losses = objective(scores, lengths, transcripts)
    is_fit = losses != torch.inf
    (gradient,) = torch.autograd.grad(losses[is_fit].sum(), scores)
    seconds = _clock() - begin

    sums = torch.stack([losses[is_fit].sum(), lengths[is_fit].sum(), (~is_fit).sum()]).detach()
    if RANKS > 1:
        distributed.all_reduce(sums)
    loss, frames, unfit = sums.tolist()
    # DistributedDataParallel divides by the number of ranks, which this undoes.
    scores.backward(gradient * (RANKS / max(frames, 1)))
    return Step(loss, frames, unfit, (losses / lengths).min().item(), seconds)


def train(
    recogniser: Recogniser,
    objective: Objective,
    corpus: Corpus,
    settings: dict[str, Any],
    out: Path,
) -> list[dict[str, float]]:
    """Train, or go on from the checkpoint in `out`. Return the figures of each epoch."""
    seed, epochs = settings["seed"], settings["epochs"]
    history: list[dict[str, float]] = []
    parameters = list(recogniser.network.parameters())
    optimiser = torch.optim.AdamW(
        parameters, betas=(0.9, 0.98), weight_decay=WEIGHT_DECAY, fused=True
    )

    def save() -> None:
        if RANK == 0:
            progress = {"optimiser": optimiser.state_dict(), "history": history}
            checkpoint.save(out, {"settings": settings, **recogniser.state_dict(), **progress})

    found = [checkpoint.resume(out, settings) if RANK == 0 else None]
    if RANKS > 1:
        distributed.broadcast_object_list(found)
    if state := found[0]:
        recogniser.network.load_state_dict(state["network"])
        optimiser.load_state_dict(state["optimiser"])
        history = state["history"]
        save()  # The grammar may be new.
        if RANK == 0:
            print(f"Resuming after epoch {len(history)} of {epochs}", flush=True)
    network = replicated(recogniser.network)

    layout = "{percentage:3.0f}%|{bar}| epoch {n:.1f}/{total}{postfix}, {remaining} left"
    is_quiet = RANK > 0 or len(history) == epochs
    with tqdm(
        total=epochs, initial=len(history), bar_format=layout, mininterval=1, disable=is_quiet
    ) as bar:
        for epoch in range(len(history), epochs):
            # Chance follows the seed, epoch and utterance, so neither resuming nor ranks change it.
            begin, random = _clock(), np.random.default_rng([seed, epoch])
            batches = _batches(corpus.train(random), settings["batch_size"], random)
            steps, shares = [], []
            for number, batch in enumerate(batches):
                own = list(zip(batch, random.spawn(len(batch)), strict=True))
                own = own[RANK::RANKS]
                features = [augmented_features(one.samples, chance) for one, chance in own]
                done = (epoch + (number + 0.5) / len(batches)) / epochs
                rate = LEARNING_RATE * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))
                optimiser.param_groups[0]["lr"] = rate

                step_begin = _clock()
                optimiser.zero_grad()
                step = backward(network, objective, features, [one.words for one, _ in own])
                torch.nn.utils.clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True)
                optimiser.step()
                shares.append(step.lattice_seconds / (_clock() - step_begin))
                steps.append(step)

                loss = sum(one.loss for one in steps) / max(sum(one.frames for one in steps), 1)
                bar.set_postfix_str(f"loss {loss:.4f} a frame", refresh=False)
                bar.update(epoch + (number + 1) / len(batches) - bar.n)
            history.append(
                {
                    "loss": loss,
                    "lowest_loss": min(step.lowest for step in steps),
                    "unfit": int(sum(step.unfit for step in steps)),
                    "lattice_share": statistics.median(shares),
                    "seconds": _clock() - begin,
                }
            )
            save()
    return history


def _batches(
    utterances: list[Utterance], size: int, random: np.random.Generator
) -> list[list[Utterance]]:
    """Return batches of about `size` utterances of similar length, in random order."""
    order = np.argsort([len(one.samples) * random.uniform(0.9, 1.1) for one in utterances])
    groups = np.array_split(order, max(len(order) // size, 1))
    if len(groups[-1]) < RANKS:
        raise InputError(f"{RANKS} processes cannot share a batch of {len(groups[-1])}")
    return [[utterances[at] for at in groups[group]] for group in random.permutation(len(groups))]


def _clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise InputError(f"each process needs a GPU of its own, but this machine has {count}")
    return torch.device("cuda", index)


@contextlib.contextmanager
def joined() -> Iterator[None]:
    if device().type == "cuda":
        torch.cuda.set_device(device())
    if RANKS > 1:
        distributed.init_process_group("nccl" if device().type == "cuda" else "gloo")
    yield
    if RANKS > 1:
        distributed.destroy_process_group()


def replicated(network: torch.nn.Module) -> torch.nn.Module:
    """Return the network, wrapped so that the ranks average its gradients."""
    return torch.nn.parallel.DistributedDataParallel(network) if RANKS > 1 else network

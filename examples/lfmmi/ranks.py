"""Running alone, or as one of torchrun's processes."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed

from lattice import InputError

RANK, COUNT = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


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
    if COUNT > 1:
        distributed.init_process_group("nccl" if device().type == "cuda" else "gloo")
    yield
    if COUNT > 1:
        distributed.destroy_process_group()


def replicated(network: torch.nn.Module) -> torch.nn.Module:
    """Return the network, wrapped so that the ranks average its gradients."""
    return torch.nn.parallel.DistributedDataParallel(network) if COUNT > 1 else network


def summed(values: torch.Tensor) -> torch.Tensor:
    if COUNT > 1:
        distributed.all_reduce(values)
    return values


def from_first(value: Any) -> Any:
    """Return rank 0's value on every rank."""
    box = [value]
    if COUNT > 1:
        distributed.broadcast_object_list(box)
    return box[0]

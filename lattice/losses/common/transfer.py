"""Bringing transcripts to the scores' device as padded int64 tensors, in few operations."""

import torch

from lattice._tensors import moved
from lattice.engine.launches import Transcripts, padded_transcripts, saves_launches


def beside(scores: torch.Tensor, given: Transcripts, width: int) -> Transcripts:
    """Return `given` on the device of `scores`. Concatenated targets become rows of `width`."""
    device, (lengths, targets, target_lengths) = scores.device, given
    if not saves_launches(scores):
        target_lengths = _as_int64(target_lengths, device)
        targets = _rows(_as_int64(targets, device), target_lengths, width)
        return Transcripts(_as_int64(lengths, device), targets, target_lengths)
    if targets.is_cpu and target_lengths.is_cpu:
        targets = _rows(targets, target_lengths, width)
    targets = targets.long() if targets.is_cpu else targets
    batch = _moved_together(Transcripts(lengths, targets, target_lengths), device)
    if targets.dim() == 2 and all(each.dtype == torch.int64 for each in batch):
        return batch
    return padded_transcripts(*batch, width)


def _as_int64(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    tensor = moved(tensor, device)
    return tensor if tensor.dtype == torch.int64 else tensor.long()


def _rows(targets: torch.Tensor, target_lengths: torch.Tensor, width: int) -> torch.Tensor:
    if targets.dim() == 2:
        return targets
    begin = target_lengths.cumsum(0) - target_lengths
    place = begin[:, None] + torch.arange(width, device=targets.device)
    return targets[place.clamp(0, targets.shape[0] - 1)]


def _moved_together(given: Transcripts, device: torch.device) -> Transcripts:
    """Return `given` on `device`. What is on the host, all int64, crosses in one copy."""
    on_host = {name: each for name, each in given._asdict().items() if each.is_cpu}
    if len(on_host) > 1 and device.type != "cpu":
        joined = moved(torch.cat([each.flatten() for each in on_host.values()]), device)
        parts = joined.split([each.numel() for each in on_host.values()])
        pairs = zip(on_host.items(), parts, strict=True)
        given = given._replace(**{name: part.view(each.shape) for (name, each), part in pairs})
    return Transcripts(*(moved(each, device) for each in given))

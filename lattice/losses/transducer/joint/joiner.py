"""Running a user's joiner on a tile, and again when the backward pass reaches it.

Each tile is an activation checkpoint, so the joiner stays in the caller's autograd graph. Whatever
it uses gets one summed gradient, as hooks and DistributedDataParallel expect.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from lattice._checks import scores_tensor
from lattice._torch import is_transformed
from lattice.engine.call import pinned_kernels, to_working_device
from lattice.engine.picks import pick_log_probs
from lattice.errors import InputError
from lattice.kernels.interface.sweeps import Pick
from lattice.losses.transducer.hat import pick_hat
from lattice.losses.transducer.joint.heap import Heap
from lattice.losses.transducer.joint.joiner_state import HeldFunction, HeldModule
from lattice.losses.transducer.skipping import normalised_durations, token_classes, with_durations

Joiner = Callable[[Tensor, Tensor], Tensor]

OUTPUT = "joiner(...)"


class TileJoiner:
    """A joiner, followed by the pick of the blank, the label and so many `durations`."""

    def __init__(
        self,
        joiner: Joiner,
        encoded: Tensor,
        predicted: Tensor,
        blank: int,
        hat: bool,
        durations: int,
        validate: bool,
        replays: bool,
    ) -> None:
        self.blank, self.hat, self.pinned = blank, hat, pinned_kernels(encoded)
        self.durations = durations
        self.types = encoded.dtype, predicted.dtype
        self.may_synchronise = validate and not encoded.is_cuda
        self.heap, self.replays = Heap(), replays
        self.output: Tensor | None = None  # [0, V], typed as the logits
        # This wrapper must run once a step, however many tiles a rank has, and never in a replay.
        self.wrapper = joiner if isinstance(joiner, DistributedDataParallel) else None
        joiner = joiner if self.wrapper is None else self.wrapper.module
        self.joiner = (
            HeldModule(joiner) if isinstance(joiner, torch.nn.Module) else HeldFunction(joiner)
        )

    def __call__(self, encoded: Tensor, predicted: Tensor, *tile: Tensor) -> Tensor:
        """Return [nodes, K] picks, given a tile's labels, lengths and last positions."""
        if self.wrapper is not None:
            wrapper, self.wrapper = self.wrapper, None
            return self._picks(wrapper, encoded, predicted, *tile)
        # torch.func has no checkpoints.
        if not (self.replays and torch.is_grad_enabled()) or is_transformed():
            return self._picks(self.joiner, encoded, predicted, *tile)
        first: list[Tensor] = []

        def run(*inputs: Tensor) -> Tensor:
            picks = self._picks(self.joiner, *inputs)
            if first:
                return self._if_same(picks, first[0])
            first.append(picks.detach())
            return picks if self.may_synchronise else picks * torch.ones((), device=picks.device)

        picks: Tensor = checkpoint(
            run, encoded, predicted, *tile, use_reentrant=False, early_stop=False
        )
        return picks

    def _picks(self, joiner: Joiner, *inputs: Tensor) -> Tensor:
        encoded, predicted, labels, lengths, last_positions = inputs
        # Autocast's cached weights would add up all the tiles' gradients in a half type.
        was_cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            logits = joiner(
                encoded[:, :, None].to(self.types[0], copy=True),
                predicted[:, None].to(self.types[1], copy=True),
            )
        finally:
            torch.set_autocast_cache_enabled(was_cached)
        logits = scores_tensor(logits, OUTPUT, "B, T, U + 1, V")
        if self.output is None:
            self.output = logits.new_empty(0, logits.shape[3])
        expected = [*encoded.shape[:2], predicted.shape[1], self.output.shape[1]]
        if list(logits.shape) != expected:
            raise InputError(
                f"{OUTPUT} must have shape {expected} for inputs of "
                f"{list(encoded[:, :, None].shape)} and {list(predicted[:, None].shape)}, "
                f"but has {list(logits.shape)}"
            )
        if logits.is_cpu:
            widest = max(encoded.shape[2:].numel(), predicted.shape[2:].numel(), logits.shape[3])
            self.heap.note(logits.nbytes // logits.shape[3] * widest)
        classes, blank, _ = token_classes(logits.shape[3], self.durations, self.blank, OUTPUT)
        with self.pinned():
            columns = torch.stack([torch.full_like(labels, blank), labels], 2)
            pick = Pick(columns, lengths, last_positions, skew=False, normalise=True)
            logits, pick = to_working_device(logits), with_durations(pick, classes, logits.shape[3])
            picks, _ = pick_hat(logits, pick, blank) if self.hat else pick_log_probs(logits, pick)
            if self.durations:
                tokens, skips = picks.tensor_split([2 * labels.shape[1]], 2)
                skips = normalised_durations(skips, self.durations, lengths, last_positions)
                picks = torch.cat([tokens, skips], 2)
        return torch.unflatten(picks, 2, (-1, labels.shape[1])).mT.flatten(0, 2)

    def _if_same(self, picks: Tensor, first: Tensor) -> Tensor:
        """Refuse a replay that differs. Where that would synchronise, make its gradient NaN."""
        assert self.output is not None
        tolerance = max(1e-3, 8 * torch.finfo(self.output.dtype).eps)
        is_same = torch.isclose(picks.detach(), first, tolerance, tolerance, equal_nan=True).all()
        if not self.may_synchronise:  # The backward pass multiplies by the replay's factor.
            return picks * torch.where(is_same, 1.0, math.nan)
        if not is_same:
            raise InputError(
                "joiner gave other logits in the backward pass than in the forward pass, but must "
                "keep its weights and mode until then, and use only torch's global random state"
            )
        return picks

"""Training with any topology."""

import torch

from lattice._checks import Integers, flag, number, scores_tensor
from lattice.engine.backends import result_for, result_type, to_working_device
from lattice.engine.launches import periodic_bands, saves_launches
from lattice.errors import InputError
from lattice.graphs.topology import Topology, expand_unchecked
from lattice.losses.common.module import LossModule
from lattice.losses.common.reduction import read_reduction, reduce
from lattice.losses.common.transcripts import Names, Transcripts, read_transcripts
from lattice.queries import total_score

_NAMES = Names("scores", "lengths")


def topology_loss(
    scores: torch.Tensor,
    targets: Integers,
    lengths: Integers,
    target_lengths: Integers,
    topology: Topology,
    reduction: str | int = "mean",
    zero_infinity: bool = False,
    *,
    fused_log_softmax: bool = False,
    delay_penalty: float = 0.0,
    validate: bool = True,
) -> torch.Tensor:
    """Return minus the total of `topology.expand(targets, target_lengths)`, reduced as in CTC.

    Args:
        scores: [B, T, C] log scores, batch first.
        targets: [B, U] units with any padding, or all targets concatenated.
        lengths: [B] frames of each sequence.
        target_lengths: [B] targets of each sequence.
        topology: how a unit spends its frames. Its weights get gradients if they require them.
        reduction: "none", "sum", or "mean": the mean of loss / max(target length, 1).
        zero_infinity: whether a sequence without a path counts 0 rather than `inf`.
        fused_log_softmax: whether `scores` holds logits, to be normalised here.
        delay_penalty: a unit that begins at frame t gains `delay_penalty * (length // 2 - t)`.
        validate: whether to check lengths and labels, which synchronises a GPU.

    >>> from lattice.graphs import topologies
    >>> topology_loss(torch.zeros(1, 2, 2), [[0]], [2], [1], topologies.chain()).exp()
    tensor(4.)
    """
    x, reduction = (
        to_working_device(scores_tensor(scores, "scores", "B, T, C")),
        read_reduction(reduction),
    )
    _require_topology(topology)
    if topology.num_columns(0) > x.shape[2]:
        raise InputError(
            f"the topology's blank is {topology.blank}, but scores has {x.shape[2]} classes"
        )
    batch = read_transcripts(
        x, lengths, targets, target_lengths, topology, _NAMES, flag(validate, "validate"),
        concatenated=True,
    )  # fmt: skip
    delay_penalty = number(delay_penalty, "delay_penalty")
    totals = topology_totals(x, batch, topology, delay_penalty, fused_log_softmax)
    loss = reduce(totals, reduction, zero_infinity, batch.target_lengths, result_type(scores))
    return result_for(scores, loss)


def topology_totals(
    scores: torch.Tensor, batch: Transcripts, topology: Topology, delay_penalty: float, fused: bool
) -> torch.Tensor:
    """Return [B] float64 totals, for arguments that are already checked."""
    lengths, targets, target_lengths = batch
    # A unit that begins at frame t was pending for t frames, so the penalty is an arc weight.
    graphs = expand_unchecked(
        topology,
        targets,
        target_lengths,
        pending_weight=-delay_penalty,
        kernel=periodic_bands if saves_launches(scores) else None,
    )
    totals = total_score(
        scores, graphs, lengths, validate=False, dtype=torch.float64, fused_log_softmax=fused
    )
    if delay_penalty != 0:
        totals = totals + delay_penalty * (target_lengths * (lengths // 2)).double()
    return totals


def _require_topology(topology: object) -> None:
    if not isinstance(topology, Topology):
        raise InputError(f"topology must be a Topology, but is {type(topology).__name__}")


class TopologyLoss(LossModule):
    """`topology_loss` as a module. Parameters among the topology's weights become the module's.

    >>> from lattice.graphs import topologies
    >>> TopologyLoss(topologies.chain())(torch.zeros(1, 2, 2), [[0]], [2], [1]).exp()
    tensor(4.)
    """

    fused_log_softmax = False  # Only a module that sets this option stores and prints it.

    def __init__(
        self,
        topology: Topology,
        reduction: str | int = "mean",
        zero_infinity: bool = False,
        *,
        fused_log_softmax: bool = False,
        delay_penalty: float = 0.0,
        validate: bool = True,
    ) -> None:
        _require_topology(topology)
        super().__init__(
            topology=topology,
            reduction=read_reduction(reduction),
            zero_infinity=zero_infinity,
            delay_penalty=delay_penalty,
            validate=validate,
            **({} if fused_log_softmax is False else {"fused_log_softmax": fused_log_softmax}),
        )

    def forward(
        self, scores: torch.Tensor, targets: Integers, lengths: Integers, target_lengths: Integers
    ) -> torch.Tensor:
        options = {"fused_log_softmax": self.fused_log_softmax, **self._options()}
        return topology_loss(scores, targets, lengths, target_lengths, **options)

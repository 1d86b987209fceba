"""Training with any topology."""

from functools import partial

import torch

from lattice._checks import Integers, instance, scores_tensor
from lattice.engine.call import result_for, to_working_device
from lattice.engine.transcripts import Names, Room, read_transcripts
from lattice.engine.validation import watched
from lattice.errors import InputError
from lattice.graphs.topology import Topology, parts_of, period_in
from lattice.losses.base import OwnsWeights
from lattice.losses.ctc import periodic_loss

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
    x = to_working_device(scores_tensor(scores, "scores", "B, T, C"))
    _, frames, classes = x.shape
    unit, table, watches = parts_of(instance(topology, Topology, "topology"), x.device)
    if topology.num_columns(0) > classes:
        raise InputError(
            f"the topology's blank is {topology.blank}, but scores has {classes} classes"
        )
    room = Room(frames, 0, classes, unit.most_units(classes), unit.reserved(), _NAMES)
    batch, _ = read_transcripts(x, lengths, targets, target_lengths, room, validate, True)
    options = reduction, zero_infinity, fused_log_softmax, delay_penalty
    table = None if table is None else watched(table, watches)
    return result_for(scores, periodic_loss(x, batch, period_in(topology), table, *options))


class TopologyLoss(
    OwnsWeights, function=topology_loss, topology=partial(instance, kind=Topology, name="topology")
):
    """`topology_loss` as a module. Parameters among the topology's weights become the module's.

    >>> from lattice.graphs import topologies
    >>> TopologyLoss(topologies.chain())(torch.zeros(1, 2, 2), [[0]], [2], [1]).exp()
    tensor(4.)
    """

    topology = property(OwnsWeights._rebuilt, OwnsWeights._own)

"""The exact transducer loss of a joiner, whose output never exists whole."""

import math

import torch
from torch import Tensor

from lattice._checks import Integers, flag, number, read_reduction, whole
from lattice._tensors import widened
from lattice._torch import break_trace, is_batched, is_eager
from lattice.engine.call import result_for, to_working_device
from lattice.engine.jobs import beside, node_columns
from lattice.engine.queries.totals import totals
from lattice.engine.transcripts import Names, Room, Transcripts, as_given, read_transcripts
from lattice.engine.validation import on_host
from lattice.errors import InputError
from lattice.losses.base import LossModule
from lattice.losses.transducer.checks import read_joiner_inputs, read_variant
from lattice.losses.transducer.grid import Grid, make_grid, reduction_for
from lattice.losses.transducer.joint.heap import Heap
from lattice.losses.transducer.joint.joiner import OUTPUT, Joiner, TileJoiner
from lattice.losses.transducer.joint.tiles import Tile, cut
from lattice.losses.transducer.skipping import (
    Durations,
    TDTGrid,
    make_tdt_grid,
    refuse_beside_durations,
    token_classes,
)

_NAMES = Names("encoded", "logit_lengths", positions="predicted")

_CPU_TILE, _GPU_TILE = 2**10, 2**15

_NEGLIGIBLE = {False: 1e-12, True: 1e-24}
"""A tile whose posteriors add up to less has no backward pass; by whether logits are float64."""


def joint_rnnt_loss(
    encoded: Tensor,
    predicted: Tensor,
    joiner: Joiner,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    blank: int = -1,
    reduction: str | int = "mean",
    *,
    variant: str = "regular",
    fastemit: float = 0.0,
    delay_penalty: float = 0.0,
    hat: bool = False,
    durations: Durations | None = None,
    sigma: float = 0.0,
    omega: float = 0.0,
    zero_infinity: bool = False,
    tile_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """Return `rnnt_loss` of `joiner(encoded[:, :, None], predicted[:, None])`, in little memory.

    The joiner runs on one tile of nodes at a time, never on padding, and again in the backward
    pass, with the same random numbers and autocast, unless all nodes would fit in one tile. The
    other arguments are those of `rnnt_loss`.

    Args:
        encoded: [B, T, E]. E and P may each be several axes.
        predicted: [B, U + 1, P].
        joiner: a module or function from [n, t, 1, E] and [n, 1, u, P] to [n, t, u, V] logits,
            which treats each node by itself. Gradients reach every tensor that it uses.
        durations: if given, the loss is `tdt_loss`, with its `sigma` and `omega`. The joiner's
            last `len(durations)` logits are then those of the durations.
        tile_size: the most nodes in a tile. By default 1,024 on a CPU, and 32,768 elsewhere.

    >>> encoded, predicted = torch.zeros(1, 2, 3), torch.zeros(1, 2, 3)
    >>> joint_rnnt_loss(encoded, predicted, torch.add, [[1]], [2], [1])  # -ln(2 / 27)
    tensor(2.6027)
    """
    size, frames, positions = read_joiner_inputs(encoded, predicted)
    if not callable(joiner):
        raise InputError(f"joiner must be a module or a function, but is {type(joiner).__name__}")
    plain = make_grid(frames, positions, variant, delay_penalty, fastemit)
    reduction, hat = read_reduction(reduction), flag(hat, "hat")
    if durations is not None:
        refuse_beside_durations(
            variant=variant != "regular",
            fastemit=plain.fastemit != 0,
            delay_penalty=plain.delay_penalty != 0,
            hat=hat,
        )
    elif number(sigma, "sigma") != 0 or number(omega, "omega") != 0:
        raise InputError("sigma and omega belong to TDT, but durations is not given")
    nodes = _CPU_TILE if encoded.is_cpu else _GPU_TILE
    nodes = nodes if tile_size is None else whole(tile_size, "tile_size", least=1)

    def compute() -> Tensor:
        like = to_working_device(encoded.new_empty(size, 0, 0))
        grid: Grid | TDTGrid = plain
        skips = 0  # How many of the logits are durations.
        if durations is not None:
            grid = make_tdt_grid(frames, positions, durations, sigma, omega, like.device)
            grid, skips = grid._replace(normalise=False), len(grid.durations)  # The tiles do it.
        given = known = as_given(size, logit_lengths, targets, target_lengths, _NAMES)
        batch = beside(like, given, given.targets.shape[1])
        if is_eager(*given):  # The tiles and the checks then share one synchronisation.
            known = Transcripts(*on_host(*given))
        lengths = known.lengths.clamp(0, frames)
        heights = known.target_lengths.clamp(0, positions - 1) + 1
        tiles = list(cut(encoded, predicted, lengths.tolist(), heights.tolist(), nodes))
        is_large = (
            sum(each.encoded.shape[:2].numel() * each.predicted.shape[1] for each in tiles) > nodes
        )
        join = TileJoiner(joiner, encoded, predicted, blank, hat, skips, validate, is_large)
        if tiles:
            picks, places = _join_tiles(join, tiles, batch, grid)
        else:
            picks, places = _join_nothing(join, encoded, predicted, batch.lengths)
        output = join.output
        assert output is not None

        classes, column, name = token_classes(output.shape[1], skips, blank, OUTPUT)
        if flag(validate, "validate"):
            room = Room(
                frames, positions, classes, classes, [column], _NAMES._replace(classes=name)
            )
            read_transcripts(like.new_empty(size, device="cpu"), *known, room, True)
        steps = batch.lengths + batch.target_lengths if grid.skew else batch.lengths
        is_cut = any(tile.first_frame or tile.first_position for tile in tiles)
        may_read = (validate or like.is_cpu) and not is_batched(picks[0])
        if is_cut and picks[0].requires_grad and may_read:
            picks = _detach_negligible(picks, places, batch, grid, steps, output.dtype)
        how = reduction_for(output, reduction, zero_infinity)
        return result_for(
            output, grid.loss(_assemble(picks, places, size, grid), batch, steps, how)
        )

    if not torch.compiler.is_compiling():
        return compute()
    break_trace("joint_rnnt_loss's tiles depend on the lengths' values")
    loss: Tensor = torch.compiler.disable(compute)()
    return loss


def _join_tiles(
    join: TileJoiner, tiles: list[Tile], batch: Transcripts, grid: Grid | TDTGrid
) -> tuple[list[Tensor], list[Tensor]]:
    """Return each tile's picks, and its nodes' places in the flattened [B, steps, states]."""
    device = batch.lengths.device
    labels = node_columns(batch, 0, grid.positions, False).columns[..., 1]
    count = torch.arange(max(grid.frames, grid.positions), device=device)
    picks, places = [], []
    for encoded, predicted, sequences, frame, position in tiles:
        members = sequences.to(device)
        t = slice(frame, frame + encoded.shape[1])
        u = slice(position, position + predicted.shape[1])
        ends = batch.lengths[members] - frame, batch.target_lengths[members] - position
        picks.append(join(encoded, predicted, labels[members, u], *ends))
        frames, positions = count[t, None], count[u]
        step = frames + positions if grid.skew else frames
        place = step * grid.states + (frames if grid.by_frame else positions)
        places.append((members[:, None, None] * (grid.steps * grid.states) + place).flatten())
    return picks, places


def _join_nothing(
    join: TileJoiner, encoded: Tensor, predicted: Tensor, lengths: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """Run a made-up node, so that everything has a gradient of 0 and no other process hangs."""
    left, right = (widened(each[:0]).sum((0, 1), keepdim=True) + 1 for each in (encoded, predicted))
    zero = lengths.new_zeros(1)
    return [join(left, right, zero[None], zero, zero)[:0]], [zero[:0]]


def _assemble(picks: list[Tensor], places: list[Tensor], size: int, grid: Grid | TDTGrid) -> Tensor:
    """Return the scores of the whole batch."""
    values, place = torch.cat(picks), torch.cat(places)[:, None]
    count, states = values.shape[1], grid.states
    kinds = torch.arange(count, device=place.device)
    # Where a state is a frame, the label stays in it, and so comes first.
    index = place // states, kinds.flip(0) if grid.by_frame else kinds, place % states
    scores = values.new_full((size * grid.steps, count, states), -math.inf)
    scores = scores.index_put_(index, values).view(size, grid.steps, count * states)
    del values
    if scores.is_cpu:  # The sweep comes next, and takes several times as much memory.
        Heap().note(4 * scores.numel() * scores.element_size())
    return scores


def _detach_negligible(
    picks: list[Tensor],
    places: list[Tensor],
    batch: Transcripts,
    grid: Grid | TDTGrid,
    steps: Tensor,
    dtype: torch.dtype,
) -> list[Tensor]:
    """Cut off the tiles that the likely paths avoid. The first stays, even without a path."""
    with torch.no_grad():
        query = grid.query(_assemble(picks, places, len(steps), grid), batch, steps, True)
        arcs = totals(query, with_posteriors=True)[1].unfold(2, grid.states, grid.states)
        shares = arcs.sum(2)  # of each node
        if isinstance(grid, Grid) and grid.variant == "constrained":
            shares[:, :, 1:] += arcs[:, :, 1, :-1]  # A label also reads the next position's blank.
        masses = torch.stack([shares.take(place).sum() for place in places])
    is_negligible = [False, *(masses < _NEGLIGIBLE[dtype == torch.float64]).tolist()[1:]]
    return [each.detach() if cut else each for each, cut in zip(picks, is_negligible, strict=True)]


class JointRNNTLoss(LossModule, function=joint_rnnt_loss, variant=read_variant):
    """`joint_rnnt_loss` as a module. The joiner stays a part of the model, and goes to `forward`.

    >>> JointRNNTLoss()(torch.zeros(1, 2, 3), torch.zeros(1, 2, 3), torch.add, [[1]], [2], [1])
    tensor(2.6027)
    """

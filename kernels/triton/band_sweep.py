"""The sweeps over a small band, with a program's row in registers.

A step is one gather. Its indices are flat, slot after slot, so that each thread ends up with all
the slots of its own state and adds them up alone. A *site* is what has a label and a posterior: a
state if labels go by state, and otherwise a slot. What a thread holds for each of its slots or
sites is a tuple of tiles.

Both directions run the same code. If labels go by state, a step applies the scores, keeps that row,
and follows the arcs; alpha therefore follows them once before its first step. If labels go by arc,
a step keeps the row that it starts from. Either way, a site's posterior is what the program has for
it, times what the opposite program kept for that state and step.

A sequence whose total is out of the format's range is left to alpha's program, which sweeps it
again alone. That takes no launch of its own, and nor does the reduction to a loss.
"""

from typing import Any, NamedTuple

import triton.language as tl
from lattice.kernels.triton.band_arcs import Frames, OwnBand, arc_ends, load_column, sweep_alone
from lattice.kernels.triton.fixed_point import Results, begin_sums, finish_columns, finish_sums
from lattice.kernels.triton.formats._shared import is_in_range
from lattice.kernels.triton.jit import INFINITY, Opaque, helper, kernel, uniform
from lattice.kernels.triton.reduction import reduce_all
from lattice.kernels.triton.spans import FIRST_HALF, SECOND_HALF, WHOLE, Span, own_span

_WARP = tl.constexpr(32)
_TERMS = tl.constexpr(128)


class _Arcs(NamedTuple):
    """The arcs that each state adds up in one direction."""

    other: tl.tensor  # [SLOTS * BLOCK]: the state at each slot's other end
    weights: tl.tuple  # for each slot
    sites: tl.tuple  # each site's place in the band's `label`
    columns: tl.tuple  # each site's column, or -1


@kernel
def band_sweep(
    scores: tl.tensor,  # [B, T, C]
    batch_stride: tl.int64,
    step_stride: tl.int64,
    class_stride: tl.int64,
    lengths: tl.tensor,  # [B]
    steps: tl.int64,  # T
    classes: tl.int64,  # C
    num_states: tl.tensor,  # [G]
    num_states_stride: tl.int64,
    states: tl.int64,  # S
    start: tl.tensor,  # [G, S] logs
    start_stride: tl.int64,
    final: tl.tensor,  # [G, S] logs
    final_stride: tl.int64,
    last_row: tl.tensor,  # [B, S] logs: alpha at the end of a `WHOLE` sweep, or else beta at step 0
    has_last_row: tl.int32,
    rows: tl.tensor,  # [B, T + 1, S] words, twice with `again`, if `KEEP` or in two halves
    sums: tl.tensor,  # [B, T, C] fixed point, unset
    posteriors: tl.tensor,  # [B, T, C]: the second half's result
    units: tl.tensor,  # [B] float64, if the format has any
    # A counter; [B, 4, S] words for alpha and beta between the halves; and if `CONVERTED`,
    # [B, T, width] for the scores.
    scratch: tl.tensor,
    width: tl.int64,  # C, or the number of sites if that is less
    label: tl.tensor,  # [G, S, K], or [G, S, 1] if `BY_STATE`
    label_stride: tl.int64,
    weight: tl.tensor,  # [G, S, K] logs
    weight_stride: tl.int64,
    offsets: tl.tensor,  # [K]
    shifts: tl.tensor,  # [B, T] float64: they are added to the totals
    has_shifts: tl.int64,
    totals: tl.tensor,  # [B] logs: a result. This and the next nine are those of `reduce_totals`.
    size: tl.int64,
    added: tl.tensor,
    has_added: tl.int64,
    per: tl.tensor,
    has_per: tl.int64,
    kind: tl.int64,  # unless it is 0, the second half's last program to finish reduces the totals
    zero_infinity: tl.int64,
    loss: tl.tensor,
    factors: tl.tensor,
    K: tl.constexpr,
    SLOTS: tl.constexpr,  # a power of two that holds the K slots
    BLOCK: tl.constexpr,  # a power of two that holds the S states
    BY_STATE: tl.constexpr,  # whether all arcs into a state have one label
    PART: tl.constexpr,  # see `spans`
    KEEP: tl.constexpr,  # whether to store every row
    CONVERTED: tl.constexpr,
    numbers: tl.constexpr,  # a format of one word, since a step gathers one word for each arc
    again: tl.constexpr,  # the format of the second try, or None
) -> None:
    span = own_span(lengths, steps, True, PART)
    sequence, is_forward = span.sequence, span.is_forward
    used = tl.minimum(tl.maximum(tl.load(num_states + sequence * num_states_stride), 0), states)
    state = tl.arange(0, BLOCK)
    is_state = state < used.to(tl.int32)
    band = OwnBand(
        label=label + sequence * label_stride,
        weight=weight + sequence * weight_stride,
        offsets=offsets,
        start=start + sequence * start_stride,
        final=final + sequence * final_stride,
        size=used.to(tl.int32),
        classes=classes,
    )
    rows += sequence * (steps + 1) * states * (1 if again is None else again.WORDS)
    middle = scratch + 1 + sequence * 4 * states
    own_middle = middle + tl.where(is_forward, 0, states)
    last_row += sequence * states
    to_reduce = totals, size, kind, added, has_added, per, has_per, zero_infinity, loss, factors
    results = Results(
        sums + sequence * steps * classes, posteriors + sequence * steps * classes, steps, classes
    )

    logs = Frames(scores + sequence * batch_stride, step_stride, class_stride)
    if CONVERTED:
        frames = Frames(scratch + 1 + size * 4 * states + sequence * steps * width, width, 1)
        if PART == FIRST_HALF:
            _convert(logs, frames, band, span, used if BY_STATE else used * K, BLOCK, numbers)
    else:
        frames = logs

    if PART == SECOND_HALF:
        alpha = numbers.load(middle, state, is_state)
        beta = numbers.load(middle + states, state, is_state)
        mass = numbers.plus_along(numbers.times(alpha, beta))
        total = numbers.to_log(mass)
        if not uniform(is_in_range(total)):
            if is_forward:
                whole, first = sweep_alone(
                    band, logs, span.length, rows, results, K, BLOCK, BY_STATE, again
                )
                again.store_log(last_row, state, first, state < states * has_last_row)
                _hand_in(whole, sequence, shifts, has_shifts, steps, scratch, to_reduce, PART)
            return
        count = begin_sums(results, span, total, BLOCK)
        divisor = numbers.as_divisor(mass, units, sequence)
        word = tl.load(own_middle + state, is_state, other=numbers.ZERO_WORD)
    else:
        ends = tl.where(is_forward, band.start, band.final)
        word = numbers.pack(numbers.load_log(ends, state, is_state))
        total, divisor, count = 0.0, None, span.end - span.begin

    arcs = _load_arcs(band, is_forward, K, SLOTS, BLOCK, BY_STATE, numbers)
    if PART == WHOLE and KEEP and BY_STATE:
        tl.store(rows + state, word, is_state)
    word = _take_steps(
        word, arcs, frames, span, count=count, is_state=is_state,
        rows=rows + BY_STATE * states, states=states, results=results, divisor=divisor,
        BY_STATE=BY_STATE, KEEP=KEEP, numbers=numbers,
    )  # fmt: skip
    if PART == WHOLE and KEEP and not BY_STATE:
        tl.store(rows + span.length * states + state, word, is_state)

    if PART == FIRST_HALF:
        tl.store(own_middle + state, word, is_state)
        tl.store(scratch, 0, tl.program_id(0) == 0)
    else:
        row = numbers.unpack(word)
        if (has_last_row != 0) & (is_forward == (PART == WHOLE)):
            numbers.store_log(last_row, state, row, state < states)
        if PART == SECOND_HALF:
            IN_PLACE: tl.constexpr = (
                sums.dtype.element_ty.primitive_bitwidth
                == posteriors.dtype.element_ty.primitive_bitwidth
            )
            if (classes > BLOCK) & (BY_STATE and IN_PLACE):
                label = band.label
                finish_columns(results, span.begin, count, divisor, label, used, BLOCK, numbers)
            else:
                finish_sums(results, span.begin, count, divisor, BLOCK, numbers)
        if is_forward:
            # Taken at the end, the total has the same bits with posteriors as without.
            ending = numbers.times(row, numbers.load_log(band.final, state, is_state))
            ending = numbers.to_log(numbers.plus_along(ending))
            whole = tl.where(count == span.end - span.begin, ending, -INFINITY)  # Or has no path.
            if PART == WHOLE and again is not None:  # noqa: SIM102, as that is a constant.
                if not uniform(is_in_range(whole)):
                    whole = sweep_alone(
                        band, logs, span.length, middle, None, K, BLOCK, BY_STATE, again
                    )[0]
            _hand_in(whole, sequence, shifts, has_shifts, steps, scratch, to_reduce, PART)


@helper
def _hand_in(
    total: tl.tensor,
    sequence: tl.tensor,
    shifts: tl.tensor,
    has_shifts: tl.tensor,
    steps: tl.tensor,
    finished: tl.tensor,  # counts the sequences that have done this
    to_reduce: tl.tuple,  # the arguments of `reduce_all`
    PART: tl.constexpr,
) -> None:
    """Store a sequence's total, with its shifts. The last sequence to do so reduces them all."""
    begin, count, sums = steps * 0, steps * has_shifts, tl.zeros((_TERMS,), tl.float64)
    while begin < count:
        at = begin + tl.arange(0, _TERMS)
        sums += tl.load(shifts + sequence * steps + at, at < count, other=0)
        begin += _TERMS
    totals, size, kind = to_reduce[0], to_reduce[1], to_reduce[2]
    tl.store(totals + sequence, total + tl.sum(sums, 0))
    if PART == SECOND_HALF and kind != 0:
        tl.debug_barrier()
        if tl.atomic_add(finished, 1, sem="acq_rel") == size - 1:
            reduce_all(to_reduce)


@helper
def _load_arcs(
    band: OwnBand,
    is_forward: tl.tensor,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_STATE: tl.constexpr,
    numbers: tl.constexpr,
) -> Any:
    state, flat = tl.arange(0, BLOCK), tl.arange(0, SLOTS * BLOCK)
    weights, sites, columns = (), (), ()  # type: Any, Any, Any
    if BY_STATE:
        sites, columns = (state,), (load_column(band, state, state < band.size),)
    for k in tl.static_range(K):
        _, slot, is_arc = arc_ends(band, state, k, is_forward, K)
        weights += (numbers.load_log(band.weight, slot, is_arc),)
        if not BY_STATE:
            sites += (slot,)
            columns += (load_column(band, slot, is_arc),)
    other, _unused, has_other = arc_ends(band, flat % BLOCK, flat // BLOCK, is_forward, K)
    return _Arcs(tl.where(has_other, other, 0), weights, sites, columns)


@helper
def _convert(
    logs: Frames,
    table: Frames,
    band: OwnBand,
    span: Span,
    sites: tl.tensor,
    BLOCK: tl.constexpr,
    numbers: tl.constexpr,
) -> None:
    """Turn the span's scores into words, many steps at once, so that no step has to wait for it."""
    at, is_by_site = tl.arange(0, 2 * BLOCK), table.step_stride < band.classes
    width = tl.where(is_by_site, sites, band.classes)
    begin = width * 0
    while begin < width:
        place = begin + at % _WARP
        column = tl.where(place < width, place, -1)
        if is_by_site:
            column = load_column(band, place, place < width).to(tl.int64)
        first = span.begin
        while first < span.end:
            step = first + at // _WARP
            is_score = (column >= 0) & (step < span.end)
            source = logs.scores + step * logs.step_stride + column * logs.column_stride
            score = numbers.from_log(tl.load(source, is_score, other=-INFINITY))
            numbers.store(table.scores, step * table.step_stride + place, score, is_score)
            first += 2 * BLOCK // _WARP
        begin += _WARP
    tl.debug_barrier()


@helper
def _load_scores(
    places: tl.tuple, offset: tl.tensor, arcs: _Arcs, is_step: tl.tensor, numbers: tl.constexpr
) -> Any:
    """Read each site's score, `offset` after its place. It is impossible without a column."""
    NONE: tl.constexpr = numbers.ZERO_WORD if places[0].dtype.element_ty.is_int() else -INFINITY
    found = ()  # type: Any
    for k in tl.static_range(len(places)):
        is_real = tl.where(is_step, arcs.columns[k] >= 0, False)
        found += (tl.load(places[k] + offset, is_real, other=NONE),)
    return found


@helper
def _as_values(scores: tl.tuple, numbers: tl.constexpr) -> Any:
    """Return what `_load_scores` read as values. A log is rounded just as the table's words are."""
    values = ()  # type: Any
    for k in tl.static_range(len(scores)):
        if scores[k].dtype.is_int():
            values += (numbers.unpack(scores[k]),)
        else:
            values += (numbers.unpack(numbers.pack(numbers.from_log(scores[k]))),)
    return values


@helper
def _gather(word: tl.tensor, arcs: _Arcs, numbers: tl.constexpr) -> Any:
    """Return, for each slot, the value at its other end."""
    SLOTS: tl.constexpr = arcs.other.shape[0] // word.shape[0]
    words = tl.reshape(tl.gather(word, arcs.other, 0), (SLOTS, word.shape[0]))
    values = ()  # type: Any
    for k in tl.static_range(len(arcs.weights)):
        # Triton cannot index a tile, but this sum compiles to no instruction at all.
        own = tl.sum(tl.where(tl.arange(0, SLOTS)[:, None] == k, words, 0), 0)
        values += (numbers.unpack(own),)
    return values


@helper
def _take_steps(
    word: tl.tensor,
    arcs: _Arcs,
    frames: Frames,
    span: Span,
    count: tl.tensor,
    is_state: tl.tensor,
    rows: tl.tensor,  # [T, S] words: what is kept for each step
    states: tl.tensor,
    results: Results,
    divisor: Opaque,  # None, unless posteriors are to be collected
    BY_STATE: tl.constexpr,
    KEEP: tl.constexpr,
    numbers: tl.constexpr,
) -> Any:
    """Take the row `word` over `count` steps of the span, and return it."""
    places = ()  # type: Any
    for k in tl.static_range(len(arcs.columns)):
        column = arcs.columns[k]
        if frames.scores.dtype.element_ty.is_int():
            column = tl.where(frames.step_stride < results.classes, arcs.sites[k], column)
        places += (frames.scores + column * frames.column_stride,)
    offset = span.first * frames.step_stride
    kept = rows + span.first * states + tl.arange(0, word.shape[0])
    sums = results.sums + span.first * results.classes
    # What a step reads from memory is read one step early, which hides the memory's latency.
    coming = _load_scores(places, offset, arcs, count > 0, numbers)
    if divisor is not None:
        opposite = tl.load(kept, tl.where(count > 0, is_state, False), other=numbers.ZERO_WORD)
    if BY_STATE:
        row = numbers.unpack(word)
        if span.is_forward:
            row = numbers.dot(_gather(word, arcs, numbers), arcs.weights)
    while count > 0:
        count -= 1
        offset += span.move * frames.step_stride
        score = _as_values(coming, numbers)
        coming = _load_scores(places, offset, arcs, count > 0, numbers)
        if BY_STATE:
            word = numbers.pack(numbers.times(row, score[0]))
        if KEEP:
            tl.store(kept, word, is_state)
        kept += span.move * states
        if divisor is not None:
            rest = numbers.unpack(opposite)
            opposite = tl.load(kept, tl.where(count > 0, is_state, False), other=numbers.ZERO_WORD)
        values = _gather(word, arcs, numbers)
        if BY_STATE:
            if divisor is not None:
                share = numbers.posterior(row, rest, divisor)
                numbers.collect(sums + arcs.columns[0], share, arcs.columns[0] >= 0)
            row = numbers.dot(values, arcs.weights)
        else:
            terms = ()  # type: Any
            for k in tl.static_range(len(values)):
                terms += (numbers.times(values[k], arcs.weights[k]),)
                if divisor is not None:
                    share = numbers.posterior(numbers.times(terms[k], score[k]), rest, divisor)
                    numbers.collect(sums + arcs.columns[k], share, arcs.columns[k] >= 0)
            word = numbers.pack(numbers.dot(terms, score))
        sums += span.move * results.classes
    if BY_STATE:
        word = tl.where(span.is_forward, word, numbers.pack(row))
    return word

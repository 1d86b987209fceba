"""The sweeps over a small band, with a program's row in registers.

A step is one gather. Its indices are flat, slot after slot, so that each thread ends up with all
the slots of its own state and adds them up alone. A *site* is what has a label and a posterior: a
state if labels go by state, and otherwise a slot. What a thread holds for each of its slots or
sites is a tuple of tiles.

Both directions run the same code. If labels go by state, a step applies the scores, keeps that row,
and follows the arcs; alpha therefore follows them once before its first step. If labels go by arc,
a step keeps the row that it starts from. Either way, a site's posterior is what the program has for
it, times what the opposite program kept for that state and step.
"""

from typing import Any, NamedTuple

import triton.language as tl
from lattice.kernels.triton.fixed_point import Results, begin_sums, finish_columns, finish_sums
from lattice.kernels.triton.jit import INFINITY, Opaque, helper, kernel
from lattice.kernels.triton.spans import FIRST_HALF, SECOND_HALF, WHOLE, Span, own_span

_WARP = tl.constexpr(32)


class _Frames(NamedTuple):
    """One sequence's scores, as logs or as words."""

    scores: tl.tensor  # [T, C], or [T, sites]
    step_stride: tl.tensor
    column_stride: tl.tensor


class _OwnBand(NamedTuple):
    """One sequence's part of a `Band`."""

    label: tl.tensor  # [S, K], or [S] by state
    weight: tl.tensor  # [S, K] logs
    offsets: tl.tensor  # [K]
    size: tl.tensor  # the states of this graph, at most S
    classes: tl.tensor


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
    totals: tl.tensor,  # [B] logs: a result
    last_row: tl.tensor,  # [B, S] logs: alpha at the end of a `WHOLE` sweep, or else beta at step 0
    has_last_row: tl.int32,
    rows: tl.tensor,  # [B, T + 1, S] words, if `KEEP` or in two halves
    sums: tl.tensor,  # [B, T, C] fixed point, unset
    posteriors: tl.tensor,  # [B, T, C]: the second half's result
    units: tl.tensor,  # [B] float64, if the format has any
    middle: tl.tensor,  # [B, 2, S] words: alpha and beta between the halves
    table: tl.tensor,  # [B, T, width] words, if `CONVERTED`: the scores, from the first half on
    width: tl.int64,  # C, or the number of sites if that is less
    label: tl.tensor,  # [G, S, K], or [G, S, 1] if `BY_STATE`
    label_stride: tl.int64,
    weight: tl.tensor,  # [G, S, K] logs
    weight_stride: tl.int64,
    offsets: tl.tensor,  # [K]
    K: tl.constexpr,
    SLOTS: tl.constexpr,  # a power of two that holds the K slots
    BLOCK: tl.constexpr,  # a power of two that holds the S states
    BY_STATE: tl.constexpr,  # whether all arcs into a state have one label
    PART: tl.constexpr,  # see `spans`
    KEEP: tl.constexpr,  # whether to store every row
    CONVERTED: tl.constexpr,
    numbers: tl.constexpr,  # a format of one word, since a step gathers one word for each arc
) -> None:
    span = own_span(lengths, steps, True, PART)
    sequence, is_forward = span.sequence, span.is_forward
    size = tl.minimum(tl.maximum(tl.load(num_states + sequence * num_states_stride), 0), states)
    state = tl.arange(0, BLOCK)
    is_state = state < size.to(tl.int32)
    band = _OwnBand(
        label=label + sequence * label_stride,
        weight=weight + sequence * weight_stride,
        offsets=offsets,
        size=size.to(tl.int32),
        classes=classes,
    )
    arcs = _load_arcs(band, is_forward, K, SLOTS, BLOCK, BY_STATE, numbers)
    rows += sequence * (steps + 1) * states
    middle += sequence * 2 * states
    own_middle = middle + tl.where(is_forward, 0, states)
    final += sequence * final_stride
    results = Results(
        sums + sequence * steps * classes, posteriors + sequence * steps * classes, steps, classes
    )

    logs = _Frames(scores + sequence * batch_stride, step_stride, class_stride)
    if CONVERTED:
        frames = _Frames(table + sequence * steps * width, width, 1)
        if PART == FIRST_HALF:
            sites = size if BY_STATE else size * K
            _convert(logs, frames, band, span, sites, BLOCK, numbers)
    else:
        frames = logs

    if PART == SECOND_HALF:
        alpha = numbers.load(middle, state, is_state)
        beta = numbers.load(middle + states, state, is_state)
        mass = numbers.plus_along(numbers.times(alpha, beta))
        total, divisor = numbers.to_log(mass), numbers.as_divisor(mass, units, sequence)
        count = begin_sums(results, span, total, BLOCK)
        word = tl.load(own_middle + state, is_state, other=numbers.ZERO_WORD)
    else:
        ends = tl.where(is_forward, start + sequence * start_stride, final)
        word = numbers.pack(numbers.load_log(ends, state, is_state))
        total, divisor, count = 0.0, None, span.end - span.begin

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
    else:
        row = numbers.unpack(word)
        if is_forward:
            # Taken at the end, the total has the same bits with posteriors as without.
            ending = numbers.plus_along(
                numbers.times(row, numbers.load_log(final, state, is_state))
            )
            tl.store(
                totals + sequence, tl.where(tl.abs(total) < INFINITY, numbers.to_log(ending), total)
            )
        if (has_last_row != 0) & (is_forward == (PART == WHOLE)):
            numbers.store_log(last_row + sequence * states, state, row, state < states)
    if PART == SECOND_HALF:
        IN_PLACE: tl.constexpr = (
            sums.dtype.element_ty.primitive_bitwidth
            == posteriors.dtype.element_ty.primitive_bitwidth
        )
        if (classes > BLOCK) & (BY_STATE and IN_PLACE):
            finish_columns(results, span.begin, count, divisor, band.label, size, BLOCK, numbers)
        else:
            finish_sums(results, span.begin, count, divisor, BLOCK, numbers)


@helper
def _arc_ends(
    band: _OwnBand, state: tl.tensor, k: tl.tensor, is_forward: tl.tensor, K: tl.constexpr
) -> Any:
    """Return the other end of each state's arc `k`, the arc's slot, and whether there is one."""
    offset = tl.load(band.offsets + tl.minimum(k, K - 1))
    other = state + tl.where(is_forward, -offset, offset)
    is_arc = (state < band.size) & (other >= 0) & (other < band.size)
    return other, tl.where(is_forward, state, other) * K + k, is_arc


@helper
def _load_column(band: _OwnBand, site: tl.tensor, is_site: tl.tensor) -> Any:
    column = tl.load(band.label + site, is_site, other=-1)
    return tl.where((column >= 0) & (column < band.classes), column, -1).to(tl.int32)


@helper
def _load_arcs(
    band: _OwnBand,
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
        sites, columns = (state,), (_load_column(band, state, state < band.size),)
    for k in tl.static_range(K):
        _, slot, is_arc = _arc_ends(band, state, k, is_forward, K)
        weights += (numbers.load_log(band.weight, slot, is_arc),)
        if not BY_STATE:
            sites += (slot,)
            columns += (_load_column(band, slot, is_arc),)
    other, _unused, has_other = _arc_ends(band, flat % BLOCK, flat // BLOCK, is_forward, K)
    return _Arcs(tl.where(has_other, other, 0), weights, sites, columns)


@helper
def _convert(
    logs: _Frames,
    table: _Frames,
    band: _OwnBand,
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
            column = _load_column(band, place, place < width).to(tl.int64)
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
    frames: _Frames,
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

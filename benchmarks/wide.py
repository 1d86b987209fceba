"""Every public function and option, small and large, beside its peer or its plain form.

Run it as `python -m benchmarks.wide [WORD ...]`, where words choose rows. It prints the worst
ratios first. A loss or a sum is timed with its gradient. `benchmarks.building` has the graph layer.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import lattice
from benchmarks import workloads
from benchmarks.measure import Work, best_times, header, milliseconds, row
from benchmarks.small import trained
from lattice import align, decode, losses
from lattice.compat import pychain, torchcrf, warp_rnnt
from lattice.graphs import markov_chain, topologies

Pair = tuple[str, Work, str, Work]
"""A name and its work, and then the same for what it is set beside."""

Pairs = Callable[[bool], Iterator[Pair]]
"""Takes whether the inputs are large."""


def summed(function: Callable[..., Any], x: Tensor, *given: Any, **options: Any) -> Work:
    """Return the work of `function(x, ...)`, and of its sum's gradient by `x`."""
    return trained(lambda x: function(x, *given, **options).sum(), x.detach())


def transcripts(size: int, steps: int, width: int, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return targets that are neither the first nor the last few classes, and falling lengths."""
    share = torch.linspace(1, 0.6, size)
    targets = torch.randint(1, classes - 4, (size, width))
    return targets, (share * steps).long(), (share * width).long()


def ctc(is_large: bool) -> Iterator[Pair]:
    size, steps, width, classes = (32, 400, 80, 300) if is_large else (4, 60, 12, 30)
    x, batch = (
        torch.randn(steps, size, classes).log_softmax(2),
        transcripts(size, steps, width, classes),
    )
    loss, by_sequence = partial(summed, losses.ctc_loss), x.transpose(0, 1).contiguous()
    plain, values = loss(x, *batch), (torch.randn(size, steps, 3), torch.randn(size, width, 3))
    yield "`ctc_loss`", plain, "torch", summed(functional.ctc_loss, x, *batch)
    joined = torch.cat([row[:count] for row, count in zip(batch[0], batch[2], strict=True)])
    works = {
        "`CTCLoss`": summed(losses.CTCLoss(), x, *batch),
        "`ctc_loss`, concatenated targets": loss(x, joined, *batch[1:]),
        "`ctc_loss`, lists": loss(x, *[each.tolist() for each in batch]),
        "`ctc_loss`, int32": loss(x, *[each.int() for each in batch]),
        "`ctc_loss`, one impossible sequence": loss(
            x, batch[0], batch[1].index_fill(0, torch.tensor(1), 2), batch[2], zero_infinity=True
        ),
        "`gaussian_ctc_loss`": summed(
            losses.gaussian_ctc_loss, by_sequence, batch[0], *values, *batch[1:]
        ),
    }
    for dtype in torch.float64, torch.bfloat16, torch.float16:
        works[f"`ctc_loss`, {dtype}"] = loss(x.to(dtype), *batch)
        works[f"`ctc_loss`, fused, {dtype}"] = loss(x.to(dtype), *batch, fused_log_softmax=True)
    for name, value in ("fused_log_softmax", True), ("delay_penalty", 0.01), ("validate", False):
        works[f"`ctc_loss`, `{name}`"] = loss(x, *batch, **{name: value})
    works["`ctc_loss`, classes far apart"] = loss(
        x.permute(1, 2, 0).contiguous().permute(2, 0, 1), *batch
    )
    for name, topology in ("CTC", topologies.ctc()), ("chain", topologies.chain()):
        units = batch[0] % (classes // 2 - 1) + 1
        works[f"`topology_loss`, {name}"] = summed(
            losses.topology_loss, by_sequence, units, *batch[1:], topology
        )
    yield from ((name, work, "`ctc_loss`", plain) for name, work in works.items())

    best = partial(align.forced_align, by_sequence, *batch)
    one, lines = by_sequence[0], [each.tolist() for each in batch[0][0].split(6)]
    single = partial(align.forced_align, one[None], batch[0][:1])
    path: Any = [each[0] for each in single()]
    yield "`forced_align`", best, "`ctc_loss`", plain
    yield (
        "`align_segments`",
        partial(align.align_segments, one, lines),
        "`forced_align` and `merge_tokens`",
        lambda: align.merge_tokens(single()[0][0], path[1]),
    )
    yield "`merge_tokens`", partial(align.merge_tokens, *path), "`forced_align`", single
    mask = (torch.arange(width)[:, None] < batch[2][:, None, None]) & (
        torch.arange(steps) < batch[1][:, None, None]
    )
    yield (
        "`maximum_path`",
        partial(align.maximum_path, torch.randn(mask.shape), mask),
        "`forced_align`",
        best,
    )

    decoder = decode.ctc_decoder(["-", "|", *map(chr, range(256, 254 + classes))])
    words = batch[0].index_fill(1, torch.arange(4, width, 5), 1)
    frames = align.forced_align(by_sequence, words, *batch[1:])[0]
    sure = (2 * by_sequence + 14 * functional.one_hot(frames, classes)).log_softmax(2)
    search = partial(decoder, sure, batch[1])
    yield "`Decoder`, `nbest=8`", partial(search, nbest=8), "`Decoder`", search
    yield "`Decoder`, hotwords", partial(search, hotwords=["ĀāĂ", "ăĄ"]), "`Decoder`", search
    yield "`Decoder.lattices`", partial(decoder.lattices, sure, batch[1]), "`Decoder`", search

    def streamed() -> None:
        stream = decoder.stream()
        for chunk in sure[0].split(20):
            stream.feed(chunk)
        stream.finish()

    yield "`Stream`, 20 frames at a time", streamed, "`Decoder`", partial(decoder, sure[:1])
    found = search(nbest=4)
    spoken, each = [row[-1].text for row in found], torch.tensor([len(row) for row in found])
    tokens = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(each.output_labels) for row in found for each in row], True
    )
    four = (
        sure.repeat_interleave(each, 0).transpose(0, 1),
        tokens,
        batch[1].repeat_interleave(each),
        (tokens > 0).sum(1),
    )
    yield (
        "`mwer_loss`, 4 best",
        summed(decode.mwer_loss, sure, found, spoken, batch[1]),
        "their `ctc_loss`",
        loss(*four),
    )


def transducers(is_large: bool) -> Iterator[Pair]:
    size, steps, width, classes = (4, 200, 50, 300) if is_large else (2, 30, 8, 30)
    x, batch = (
        torch.randn(size, steps, width + 1, classes),
        transcripts(size, steps, width, classes),
    )
    loss, log_probs = partial(summed, losses.rnnt_loss), x.log_softmax(3)
    plain, wider = loss(x, *batch), functional.pad(x, (0, 5))
    works: dict[str, Work] = {
        "`RNNTLoss`": summed(losses.RNNTLoss(), x, *batch),
        "`rnnt_loss`, log-probabilities": loss(log_probs, *batch, fused_log_softmax=False),
        "`rnnt_loss`, classes far apart": loss(x.mT.contiguous().mT, *batch),
        "`warp_rnnt.rnnt_loss`": summed(warp_rnnt.rnnt_loss, log_probs, *batch),
        "`tdt_loss`": summed(losses.tdt_loss, wider, *batch, range(5)),
        "`tdt_loss`, `sigma` and `omega`": summed(
            losses.tdt_loss, wider, *batch, range(5), sigma=0.05, omega=0.1
        ),
        "`multi_blank_rnnt_loss`": summed(losses.multi_blank_rnnt_loss, x, *batch, [2, 4, 8]),
        "`rnnt_align`": partial(align.rnnt_align, x, *batch),
    }
    options = [
        ("variant", "modified"),
        ("variant", "constrained"),
        ("fastemit", 0.01),
        ("delay_penalty", 0.01),
    ]
    for name, value in [*options, ("hat", True), ("clamp", 0.5)]:
        works[f"`rnnt_loss`, `{name}={value}`"] = loss(x, *batch, **{name: value})
    for dtype in torch.float64, torch.bfloat16, torch.float16:
        works[f"`rnnt_loss`, {dtype}"] = loss(x.to(dtype), *batch)
    yield from ((name, work, "`rnnt_loss`", plain) for name, work in works.items())

    am, lm = torch.randn(size, steps, classes), torch.randn(size, width + 1, classes)

    def simple(**options: Any) -> Work:
        def value(am: Tensor, lm: Tensor) -> Any:
            found = losses.simple_rnnt_loss(am, lm, *batch, **options)
            return found[0] if "window" in options else found

        return trained(value, am, lm)

    for name, value in ("window", 5), ("lm_only_scale", 0.25), ("am_only_scale", 0.1):
        yield f"`simple_rnnt_loss`, `{name}`", simple(**{name: value}), "without", simple()
    ranges = losses.simple_rnnt_loss(am, lm, *batch, window=5)[1]
    narrow = torch.randn(*ranges.shape, classes)
    as_many = loss(narrow, batch[0][:, :4], batch[1], batch[2].clamp(max=4))
    yield (
        "`pruned_rnnt_loss`",
        summed(losses.pruned_rnnt_loss, narrow, batch[0], ranges, *batch[1:]),
        "`rnnt_loss` of as many logits",
        as_many,
    )
    gathered = trained(
        lambda am, lm: torch.add(*losses.gather_ranges(am, lm, ranges)).sum(), am, lm
    )
    indexed = trained(
        lambda am, lm: (am[:, :, None] + lm[torch.arange(size)[:, None, None], ranges]).sum(),
        am,
        lm,
    )
    yield "`gather_ranges`", gathered, "indexing", indexed
    linear = torch.nn.Linear(classes, classes)

    def joiner(one: Tensor, other: Tensor) -> Any:
        return linear((one + other).tanh())

    whole = trained(
        lambda am, lm: losses.rnnt_loss(joiner(am[:, :, None], lm[:, None]), *batch), am, lm
    )
    yield (
        "`joint_rnnt_loss`",
        trained(lambda am, lm: losses.joint_rnnt_loss(am, lm, joiner, *batch), am, lm),
        "`rnnt_loss` and its joiner",
        whole,
    )


def queries(is_large: bool) -> Iterator[Pair]:
    size, steps, states = (16, 200, 100) if is_large else (2, 30, 12)
    x, lengths = torch.randn(size, steps, states), transcripts(size, steps, 1, 9)[1]
    kinds: dict[str, Any] = {
        "a band": topologies.ctc().expand(torch.randint(1, states, (size, steps // 4))),
        "a sparse graph": workloads.generated(20 * states, 200 * states, states, True),
        "a chain": markov_chain(torch.randn(states, states)),
    }
    for kind, graphs in kinds.items():
        given = x, graphs, lengths
        total, best = summed(lattice.total_score, *given), partial(lattice.best_path, *given)
        works: dict[str, Work] = {
            "`total_score`, `Leaky`": summed(
                lattice.total_score, *given, semiring=lattice.Leaky(1e-5)
            ),
            "`total_score`, `Tropical`": summed(
                lattice.total_score, *given, semiring=lattice.Tropical()
            ),
            "`total_score`, fused": summed(lattice.total_score, *given, fused_log_softmax=True),
            "`total_score`, float64": summed(lattice.total_score, x.double(), *given[1:]),
            "`total_score`, least memory": lattice.memory_budget(0)(total),
            "`entropy`": summed(lattice.entropy, *given),
            "`expected_cost`": summed(lattice.expected_cost, x, x.abs(), *given[1:]),
            "`posteriors`' gradient": summed(
                lambda *given: lattice.posteriors(*given).square(), *given
            ),
            "`best_path`": best,
        }
        plain: Any
        for plain in (
            lattice.posteriors,
            lattice.total_and_posteriors,
            lattice.arc_counts,
            lattice.forward_scores,
            lattice.backward_scores,
            lattice.sample_paths,
        ):
            works[f"`{plain.__name__}`"] = partial(plain, *given)
        yield from (
            (f"{name}, on {kind}", work, "`total_score`", total) for name, work in works.items()
        )
        yield (
            f"`top_paths`, `k=2`, on {kind}",
            partial(lattice.top_paths, *given, k=2),
            "`best_path`",
            best,
        )


def lfmmi(is_large: bool) -> Iterator[Pair]:
    size, steps, pdfs = (16, 150, 84) if is_large else (2, 30, 20)
    den = workloads.generated(30 * pdfs, 300 * pdfs, pdfs, True)
    x, (units, lengths, counts) = (
        torch.randn(size, steps, pdfs),
        transcripts(size, steps, steps // 4, pdfs // 2),
    )
    num = topologies.chain().expand(units, counts)
    loss = partial(summed, losses.lfmmi_loss, x, lengths, num, den)
    totals = summed(
        lambda x: (
            lattice.total_score(x, num, lengths)
            - lattice.total_score(x, den, lengths, semiring=lattice.Leaky(1e-5))
        ),
        x,
    )
    yield "`lfmmi_loss`", loss(), "its two totals", totals
    yield "`LFMMILoss`", summed(losses.LFMMILoss(den), x, lengths, num), "`lfmmi_loss`", loss()
    for name in "l2", "xent", "out_of_range":
        options = {name: 0.1, "xent_scores": x.clone().requires_grad_() if name == "xent" else None}
        yield f"`lfmmi_loss`, `{name}`", loss(**options), "`lfmmi_loss`", loss()
    theirs = pychain.ChainGraphBatch([pychain.ChainGraph(each, log_domain=True) for each in num])
    chain = summed(pychain.ChainLoss(pychain.ChainGraph(den)), x, lengths, theirs)
    yield "`pychain.ChainLoss`", chain, "`lfmmi_loss`", loss()

    crf, tags = torchcrf.CRF(pdfs, batch_first=True), torch.randint(pdfs, (size, steps))
    mask = torch.arange(steps) < lengths[:, None]
    learned = trained(
        lambda x, matrix: lattice.total_score(x, markov_chain(matrix), lengths).sum(),
        x.detach(),
        crf.transitions,
    )
    yield (
        "`CRF`",
        trained(lambda x, *_: crf(x, tags, mask), x.detach(), *crf.parameters()),
        "a learned chain's total",
        learned,
    )
    fixed = markov_chain(crf.transitions.detach())
    yield (
        "`CRF.decode`",
        partial(crf.decode, x, mask),
        "`best_path`",
        partial(lattice.best_path, x, fixed, lengths),
    )
    yield (
        "A learned chain's total",
        learned,
        "a fixed one's",
        summed(lattice.total_score, x, fixed, lengths),
    )
    learned = trained(
        lambda x, weight: lattice.total_score(x, den.replace(weight=weight), lengths).sum(),
        x.detach(),
        den.weight.clone(),
    )
    yield (
        "A learned sparse graph's total",
        learned,
        "a fixed one's",
        summed(lattice.total_score, x, den, lengths),
    )


def worst_first(families: list[Pairs], words: list[str]) -> None:
    """Time the pairs whose names have any of `words`, or all."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = []
    for family in families:
        for size in "small", "large":
            for name, work, other, yardstick in family(size == "large"):
                if not words or any(word in name for word in words):
                    work(), yardstick()
                    ours, theirs = best_times([work, yardstick], 2, 0.04)
                    cells = name, size, milliseconds(ours), other, milliseconds(theirs)
                    rows.append((ours / theirs, cells))
    print(header("Work", "Size", "ms", "Beside", "Its ms", "Ratio"))
    for ratio, cells in sorted(rows, reverse=True):
        print(row(*cells, f"{ratio:.3g}"))


if __name__ == "__main__":
    worst_first([ctc, transducers, queries, lfmmi], sys.argv[1:])

"""What a call asks of the device: its operations, synchronisations, atomic sums and streams."""

import contextlib
import gc
import re
import weakref
from pathlib import Path

import pytest
import torch

import lattice
from lattice import _tensors, losses
from lattice.align import rnnt_align
from lattice.compat.torchcrf import CRF
from lattice.engine.call import make_query
from lattice.engine.prepared import Prepared
from lattice.engine.validation import checked_graphs
from lattice.graphs import topologies
from tests.support.backends import emulator_only, running_on
from tests.support.emulator.device import recording
from tests.support.losses import LFMMI

pytestmark = emulator_only

B, T, U, V = 3, 12, 4, 6
BATCH = [[1, 2, 2, 3], [3, 1, 0, 0], [2, 0, 0, 0]], [12, 9, 5], [4, 2, 1]
RANGES = torch.arange(T)[:, None].clamp(max=2).expand(B, -1, -1) + torch.arange(3)
NUMERATORS = lattice.GraphBatch(LFMMI.numerator(each) for each in ([1, 2], [3], [2, 2]))


def pruned_step(am, lm, targets, *lengths, validate=True):
    ranges = _tensors.moved(RANGES, am.device)
    logits = sum(losses.gather_ranges(am, lm, ranges, validate=False)).tanh()
    return losses.pruned_rnnt_loss(logits, targets, ranges, *lengths, validate=validate)


def whole_pruned_step(am, lm, encoded, predicted, targets, *lengths, **options):
    """Its joiner is a sum, which is one operation."""
    simple, ranges = losses.simple_rnnt_loss(
        am, lm, targets, *lengths, lm_only_scale=0.25, window=3, widen=False, **options
    )
    logits = torch.add(*losses.gather_ranges(encoded, predicted, ranges, validate=False))
    return simple + losses.pruned_rnnt_loss(logits, targets, ranges, *lengths, validate=False)


def crf(emissions, transitions, start, end, tags, mask, **options):
    weights = {"transitions": transitions, "start_transitions": start, "end_transitions": end}
    return torch.func.functional_call(CRF(V, True), weights, (emissions, tags, mask), options)


def gaussian(scores, values, targets, *lengths, **options):
    return losses.gaussian_ctc_loss(scores, targets, scores, values, *lengths, **options)


def lfmmi(scores, _, lengths, __, **options):
    return losses.lfmmi_loss(scores, lengths, NUMERATORS, LFMMI.den, **options)


def with_options(loss, **fixed):
    return lambda *arguments, **options: loss(*arguments, **fixed | options)


GRID, PAIR = [(B, T, U + 1, V)], [(B, T, V), (B, U + 1, V)]
CALLS = {
    "ctc": (losses.ctc_loss, [(T, B, V)]),
    "ctc from logits": (with_options(losses.ctc_loss, fused_log_softmax=True), [(T, B, V)]),
    "topology": (with_options(losses.topology_loss, topology=topologies.ctc()), [(B, T, V)]),
    "gaussian": (gaussian, PAIR),
    "lfmmi": (lfmmi, [(B, T, V)]),
    "rnnt": (losses.rnnt_loss, GRID),
    "hat": (with_options(losses.rnnt_loss, hat=True), GRID),
    "tdt": (with_options(losses.tdt_loss, durations=[0, 1], omega=0.5, blank=0), GRID),
    "multi-blank": (with_options(losses.multi_blank_rnnt_loss, durations=[2]), GRID),
    "simple": (losses.simple_rnnt_loss, PAIR),
    "lm only": (with_options(losses.simple_rnnt_loss, lm_only_scale=0.25), PAIR),
    "am only": (with_options(losses.simple_rnnt_loss, am_only_scale=0.25), PAIR),
    "window": (with_options(losses.simple_rnnt_loss, lm_only_scale=0.25, window=3), PAIR),
    "pruned": (pruned_step, PAIR),
    "pruned step": (whole_pruned_step, PAIR * 2),
    "crf": (crf, [(B, T, V), (V, V), (V,), (V,)]),
    "joint": (lambda a, b, *x, **k: losses.joint_rnnt_loss(a, b, torch.add, *x, **k), PAIR),
}


def step_of(name, device, kind="int64", dtype=torch.float32, batch=BATCH, **options):
    """Return a function that gives a loss and its gradients, and the arguments that it reads."""
    loss, shapes = CALLS[name]
    inputs = [torch.randn(each).to(device, dtype).requires_grad_() for each in shapes]
    if name == "crf":
        batch = [torch.randint(V, (B, T)), torch.rand(B, T) < 0.7]
    elif kind != "host":
        batch = [torch.tensor(each, dtype=getattr(torch, kind)) for each in batch]
    batch = batch if kind == "host" else [each.to(device) for each in batch]

    def step():
        result = loss(*inputs, *batch, **options)
        result = result[0] if name == "window" else result
        return result.detach(), *torch.autograd.grad(result, inputs)

    return step, [*inputs, *batch]


def record(name, *arguments, **options):
    """Return what a second call and its backward pass do. The first makes the constants."""
    with running_on("triton") as device:
        step, _ = step_of(name, device, *arguments, **options)
        step()
        with recording() as done:
            step()
    return done


@pytest.mark.parametrize("kind", ["int64", "int32", "host"])
@pytest.mark.parametrize(
    ("name", "most"), [("ctc from logits", 6), ("rnnt", 8), ("pruned step", 40), ("crf", 25)]
)
def test_few_operations(name, most, kind):
    operations = record(name, kind, validate=False).operations
    assert len(operations) <= most + 2 * (kind != "int64"), operations


def test_the_manual_has_the_counts():
    page = (Path(__file__).parents[3] / "docs/gpu.md").read_text()
    page = page[page.index("## The host's side") :]
    stated = re.findall(r"^\| [^|]+ \| (\d+) \| [\d.]+ \|$", page, re.MULTILINE)
    names = "ctc from logits", "rnnt", "pruned step", "crf"
    assert stated[:4] == [str(len(record(name, validate=False).operations)) for name in names]


@pytest.mark.parametrize("kind", ["int64", "host"])
def test_concatenated_targets_take_no_more_operations(kind):
    batch = [1, 2, 2, 3, 3, 1, 2], *BATCH[1:]
    operations = record("ctc", kind, batch=batch, zero_infinity=True, validate=False).operations
    assert len(operations) <= 8, operations


@pytest.mark.parametrize("name", CALLS)
def test_only_the_checks_synchronise_and_no_float_is_added_atomically(name):
    """The lengths decide a shape in `window` and `joint`, so these must come from the host."""
    checked = record(name)
    assert len(checked.synchronisations) == 1, checked.synchronisations
    unchecked = record(name, "host" if name in ("window", "joint") else "int32", validate=False)
    assert unchecked.synchronisations == []
    assert checked.atomic_float_sums == unchecked.atomic_float_sums == []


@pytest.mark.parametrize(("widen", "width"), [(True, 4), (False, 3)])
def test_only_widen_decides_whether_a_window_is_widened(widen, width):
    with running_on("triton") as device:
        am, lm = (torch.zeros(1, each, 2).to(device) for each in (3, 8))
        batch = (torch.tensor(each).to(device) for each in ([[0] * 7], [3], [7]))
        _, ranges = losses.simple_rnnt_loss(am, lm, *batch, window=3, widen=widen, validate=False)
    assert ranges.shape == (1, 3, width)


def test_deterministic_mode_changes_no_bit():
    loss, shapes = CALLS["window"]
    with running_on("triton") as device:
        inputs, results = [torch.randn(each).to(device).requires_grad_() for each in shapes], []
        for is_on in True, False:
            torch.use_deterministic_algorithms(is_on)
            try:
                value, ranges = loss(*inputs, *BATCH)
                gradients = torch.autograd.grad(value, inputs)
            finally:
                torch.use_deterministic_algorithms(False)
            results.append([each.cpu() for each in (value, ranges, *gradients)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_first_call_does_not_synchronise_either():
    with running_on("triton") as device:
        scores, logits = (torch.zeros(each).to(device) for each in (PAIR[0], GRID[0]))
        with recording() as done:
            fresh = lattice.graphs.Topology(labels=[0], arcs=[(0, 0, -0.123)], blank=0)
            losses.topology_loss(scores, *BATCH, fresh, validate=False)
            rnnt_align(logits, *BATCH, validate=False)
    assert done.synchronisations == []


@pytest.mark.parametrize("is_traced", [False, True])
def test_concatenated_targets_make_graphs_no_wider_than_the_longest(monkeypatch, is_traced):
    from torch.utils.flop_counter import FlopCounterMode

    from lattice.losses import ctc

    widths, totals = [], ctc.totals

    def spy(query, *arguments):
        widths.append(query.call.graphs.structure.most_states)
        return totals(query, *arguments)

    monkeypatch.setattr(ctc, "totals", spy)
    with FlopCounterMode(display=False) if is_traced else contextlib.nullcontext():
        done = record("ctc", batch=([1, 2, 2, 3, 3, 1, 2], *BATCH[1:]))
    assert (set(widths), len(done.synchronisations)) == ({2 * U + 1}, 1)


@pytest.fixture
def stream(monkeypatch):
    """The emulator has no streams, so this is a list whose one element names the current one."""
    current = [1]
    monkeypatch.setattr(
        _tensors, "current_stream", lambda device: 0 if device.type == "cpu" else current[0]
    )
    return current


def test_a_cached_copy_serves_its_own_stream_and_any_capture(stream):
    batch = lattice.GraphBatch([LFMMI.numerator([1]), LFMMI.numerator([2, 3])])
    with running_on("triton") as device:
        scores, lengths = torch.zeros(2, T, V).to(device), torch.tensor([T, T]).to(device)
        query = make_query(
            scores, checked_graphs(batch, "graphs", scores), lengths, lattice.Leaky(1), False
        )

        def cached():
            prepared = Prepared(*query)
            constant = _tensors.constant((7, 8, 9), torch.int8, device)
            (_, start, _, arcs), leak = prepared.tensors, prepared.sweep.graphs.leak
            return [start, arcs.weight, leak, prepared.incoming().weight, constant]

        def same(found):
            return {a is b for a, b in zip(found, first, strict=True)}

        first = cached()
        assert same(cached()) == {True}
        stream[0] = 2
        assert same(cached()) == {False}
        stream[0] = None
        assert same(cached()) == {True}


def test_a_capture_refuses_a_copy_from_the_host(stream):
    with running_on("triton") as device:
        scores = torch.zeros(B, T, V).to(device)
        lengths = torch.tensor(BATCH[1]).to(device)
        lattice.total_score(scores, NUMERATORS, lengths, validate=False)
        stream[0] = None
        lattice.total_score(scores, NUMERATORS, lengths, validate=False)
        for arguments in (NUMERATORS, BATCH[1]), (list(NUMERATORS), lengths):
            with pytest.raises(lattice.InputError, match="a CUDA graph is being captured"):
                lattice.total_score(scores, *arguments, validate=False)


def test_only_a_capture_reads_the_callers_pinned_memory(stream, monkeypatch):
    with running_on("triton") as device:
        lengths = torch.tensor(BATCH[1])
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: tensor is lengths)
        monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: tensor)
        assert _tensors.moved(lengths, device).data_ptr() != lengths.data_ptr()
        stream[0] = None
        assert _tensors.moved(lengths, device) is lengths


@pytest.mark.parametrize("name", ["ctc from logits", "rnnt", "tdt", "lfmmi", "pruned step", "crf"])
def test_a_capture_replays_on_new_inputs(stream, name):
    with running_on("triton") as device:
        options = {"omega": 0.0} if name == "tdt" else {}
        step, arguments = step_of(name, device, validate=False, **options)
        step()
        stream[0] = None
        with recording() as captured:
            results = step()
        stream[0] = 1
        for each in arguments:
            new = torch.randn(each.shape) if each.is_floating_point() else each.cpu().flip(0)
            each.detach().copy_(new)
        captured.replay()
        found, expected = ([each.cpu() for each in parts] for parts in (results, step()))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_what_a_capture_reads_outlives_its_cache(stream):
    with running_on("triton") as device:
        cache, table = {}, lambda: torch.zeros(3).to(device)
        unread = weakref.ref(_tensors.kept_on(device, cache, "unread", table))
        _tensors.kept_on(device, cache, "read", table)
        stream[0] = None
        read = weakref.ref(_tensors.kept_on(device, cache, "read", table))
    cache.clear()
    gc.collect()
    assert unread() is None
    assert read() is not None


def test_no_operator_goes_into_the_cuda_graphs_of_torch_compile():
    names = [each for each in torch._C._dispatch_get_all_op_names() if each.startswith("lattice::")]
    assert "lattice::totals" in names
    for name in names:
        assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.lattice, name[9:]).default.tags

"""Ctrl-C stops the CPU's kernels. The tests look at what was left undone, and not at a clock."""

import _thread
import signal
import threading
import time

import pytest
import torch

from lattice import Graph, Leaky, best_path, forward_scores, posteriors, total_score
from lattice.kernels.cpu import threads
from lattice.kernels.cpu.picks import launch as picks
from lattice.kernels.cpu.sweep import driver
from lattice.losses import rnnt_loss
from tests.support.random_graphs import random_batch

pytestmark = pytest.mark.skipif(
    threading.current_thread() is not threading.main_thread(), reason="needs Python's signals"
)


@pytest.fixture(params=[1, 2])
def thread_count(request):
    before = torch.get_num_threads(), signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before[0])
    signal.signal(signal.SIGINT, before[1])


def ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def interrupted(monkeypatch, query, *, when, send=ctrl_c):
    """Run `query`, interrupt it once `when(request)` holds, and return the sweep's `Request`."""
    requests, busy, over = [], [], threading.Event()
    run, run_threads = driver.run, threads.run

    def watched(work, *sizes):
        def counted(counter):
            busy.append(None)
            try:
                work(counter)
            finally:
                busy.pop()

        run_threads(counted, *sizes)

    def watch():
        while not over.wait(0.001):
            if requests and busy and when(requests[-1]):
                send()
                return

    watcher = threading.Thread(target=watch)
    with monkeypatch.context() as patch:
        patch.setattr(threads, "run", watched)
        patch.setattr(
            driver, "run", lambda *a: a[3].total.fill(0) or requests.append(a[3]) or run(*a)
        )
        watcher.start()
        try:
            with pytest.raises(KeyboardInterrupt):
                query()
        finally:
            over.set()
            watcher.join()
    assert not busy
    return requests[-1]


def many_loops(count):
    """One state, with so many arcs that each step takes long and needs little memory."""
    return Graph.from_arcs([(0, 0, arc % 2) for arc in range(count)], final=0)


@pytest.mark.parametrize("send", [ctrl_c, _thread.interrupt_main])
@pytest.mark.parametrize(
    ("layout", "size", "options"),
    [("shared band", 2, {}), ("shared", 1, {}), ("shared", 20, {"semiring": Leaky(0.1)})],
)
def test_a_forward_sweep_stops_and_the_next_call_works(
    monkeypatch, thread_count, layout, size, options, send
):
    graph = random_batch(layout, 1, 5000, 3, by_state=True)[0]
    graph, short = graph.replace(final=torch.zeros(5000)), torch.randn(size, 50, 3)
    expected = total_score(short, graph, **options)
    scores = short[:, :1].expand(-1, 10**7, -1)  # Minutes of work.
    request = interrupted(
        monkeypatch,
        lambda: total_score(scores, graph, validate=False, **options),
        when=lambda _: time.sleep(0.02) or True,
        send=send,
    )
    assert not request.total.any()
    assert torch.equal(total_score(short, graph, **options), expected)


@pytest.mark.parametrize("size", [1, 9])
def test_a_backward_sweep_stops(monkeypatch, thread_count, size):
    graph, scores = many_loops(5000), torch.zeros(size, 10_000, 2)
    request = interrupted(
        monkeypatch,
        lambda: posteriors(scores, graph),
        when=lambda request: request.posteriors[0, -1].any(),
    )
    assert not request.posteriors[0, 0].any()


def test_a_trace_back_stops(monkeypatch, thread_count):
    graph, scores = many_loops(5000), torch.zeros(1, 20_000, 2)
    request = interrupted(
        monkeypatch,
        lambda: best_path(scores, graph),
        when=lambda request: request.trace.arcs[0, -1] >= 0,
    )
    assert request.trace.arcs[0, 0] == -1


def test_a_pick_stops_on_every_thread(monkeypatch, thread_count):
    begun, ended, pick_tile = [], [], picks.pick_tile[torch.float16, 2]
    logits = torch.zeros((), dtype=torch.float16).expand(1, 2000, 3, 2**16)

    def counted(tile, *rest):
        begun.append(tile.begin)
        try:
            if tile.begin == 5:
                ctrl_c()
            pick_tile(tile, *rest)
        finally:
            ended.append(tile.begin)

    monkeypatch.setattr(picks, "pick_tile", {(torch.float16, 2): counted})
    with pytest.raises(KeyboardInterrupt):
        rnnt_loss(logits, torch.tensor([[1, 2]]), [2000], [2], blank=0)
    seen = len(begun)
    time.sleep(0.05)
    assert len(begun) == seen < 1000
    assert len(ended) >= seen - 1  # The signal may come just before the main thread's `try`.


@pytest.mark.parametrize("query", [total_score, posteriors, forward_scores])
def test_a_call_that_is_handed_over_gives_the_same_bits(monkeypatch, thread_count, query):
    graphs, scores = random_batch("sparse", 4, 40, 5, by_state=True), torch.randn(4, 30, 5)
    expected = query(scores, graphs)
    monkeypatch.setattr(threads, "_LONG", 0)
    monkeypatch.setattr(threads, "_WORTH_A_THREAD", 1)
    assert torch.equal(query(scores, graphs), expected)


def test_an_error_on_the_thread_that_took_over_reaches_the_caller(thread_count):
    def work(counter):
        if counter[0] < threads.STOPPED:
            raise MemoryError

    with pytest.raises(MemoryError):
        threads.run(work, 2, 10**9)

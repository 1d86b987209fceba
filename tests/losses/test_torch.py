"""The losses as citizens of torch."""

import copy
import io
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lattice
from lattice import Graph, GraphBatch, InputError, Leaky
from lattice.compat.torchcrf import CRF
from lattice.losses import (
    CTCLoss,
    GaussianCTCLoss,
    LFMMILoss,
    RNNTLoss,
    ctc_loss,
    rnnt_loss,
    simple_rnnt_loss,
)
from tests.support.backends import running_on, value_and_gradient
from tests.support.losses import CLASSES, CTC, LFMMI, LOSSES, RNNT
from tests.support.random_graphs import random_batch
from tests.support.sampling import FULL

every_loss = pytest.mark.parametrize("loss", LOSSES, ids=repr)


def problem(loss, size=3, steps=6):
    scores = torch.randn(size, steps, *loss.node_shape)
    targets = torch.randint(1, CLASSES, (size, 2))
    return scores, targets, torch.randint(3, steps + 1, (size,)), torch.randint(0, 3, (size,))


def run(function, scores, *args, **options):
    scores = scores.detach().requires_grad_()
    value = function(scores, *args, **options)
    return value.detach(), torch.autograd.grad(value.sum(), scores)[0]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture
def compiled():
    torch.compiler.reset()
    return lambda function, **options: torch.compile(function, fullgraph=True, **options)


@pytest.mark.parametrize("loss", [each for each in LOSSES if not isinstance(each, LFMMI)], ids=repr)
@pytest.mark.slow
def test_compiles_whole_with_changing_lengths(compiled, loss):
    compiler = "inductor" if FULL or type(loss) in (CTC, RNNT) else "aot_eager"
    function = compiled(lambda *args: loss(*args, reduction="mean"), backend=compiler)
    for at, (size, steps) in enumerate([(3, 6), (4, 9), (5, 7), (7, 12)]):
        arguments = problem(loss, size, steps)
        with torch.compiler.set_stance("fail_on_recompile" if at > 1 else "default"):
            torch.testing.assert_close(
                run(function, *arguments), run(loss, *arguments, reduction="mean")
            )
    arguments[1][1, 0], arguments[3][1] = 9, 1
    with pytest.raises(InputError, match=r"\[1, 0\] is 9"):
        run(function, *arguments)


@pytest.mark.slow
def test_compiles_with_options_and_other_input_forms(compiled):
    ctc = CTCLoss(3, zero_infinity=True, delay_penalty=0.1)
    rnnt = RNNTLoss(0, 0.1, variant="constrained", fastemit=0.1, delay_penalty=0.1)
    compiled_ctc, compiled_rnnt = (compiled(each, backend="aot_eager") for each in (ctc, rnnt))
    for steps, counts, classes in (9, [3, 1], 4), (7, [4, 2], 4), (12, [0, 5], 50):
        arguments = (
            torch.randn(steps, 2, classes),
            torch.randint(3, (sum(counts),)),
            [steps, 5],
            counts,
        )
        torch.testing.assert_close(run(compiled_ctc, *arguments), run(ctc, *arguments))
        arguments = (
            torch.randn(2, steps, 6, classes),
            torch.randint(1, 4, (2, 5)),
            [steps, 5],
            counts,
        )
        torch.testing.assert_close(run(compiled_rnnt, *arguments), run(rnnt, *arguments))


@pytest.mark.parametrize("container", [list, GraphBatch])
@pytest.mark.slow
def test_lfmmi_compiles_whole_with_new_graphs(compiled, container):
    module = LFMMILoss(LFMMI.den.replace(), l2=0.1, out_of_range=0.1, xent=0.1)
    function = compiled(module)

    def arguments(steps, width):
        graphs = container([LFMMI.numerator([1, 2, 3, 1, 2, 3][: width - at]) for at in range(3)])
        lengths = torch.tensor([steps, steps - 1, 4])
        return torch.randn(3, steps, 4), lengths, graphs, torch.randn(3, steps, 4).log_softmax(2)

    for at, shape in enumerate([(6, 2), (9, 3), (7, 4), (8, 5)]):
        batch = arguments(*shape)
        with torch.compiler.set_stance("fail_on_recompile" if at > 1 else "default"):
            torch.testing.assert_close(run(function, *batch), run(module, *batch))
    with pytest.warns(RuntimeWarning, match="sequence 0"):
        run(function, *arguments(5, 6))


@pytest.mark.parametrize("query", [lattice.total_score, lattice.posteriors, lattice.forward_scores])
def test_queries_compile_and_follow_the_back_end(compiled, query):
    graphs, scores = random_batch("sparse", 2, 5, 3, by_state=False), torch.randn(2, 4, 3)
    seen = []

    def spy(module, _):
        seen.extend(arg for node in module.graph.nodes for arg in node.args if isinstance(arg, str))
        return module

    function = compiled(lambda x: query(x, graphs, [4, 2], semiring=Leaky(0.1)), backend=spy)
    expected = query(scores, graphs, [4, 2], semiring=Leaky(0.1))
    torch.testing.assert_close(function(scores), expected)
    assert "reference" not in seen
    with lattice.use_backend("reference"):
        torch.testing.assert_close(function(scores), expected)
    assert "reference" in seen


@pytest.mark.parametrize("container", [lambda graphs: graphs[0], list, GraphBatch])
@pytest.mark.slow
def test_every_question_compiles_with_learned_weights(compiled, container):
    graphs = random_batch("sparse", 2, 5, 3, by_state=False)
    weight = graphs[0].weight.requires_grad_()
    fixed, constant = container(graphs), graphs

    def answers(x, graphs):
        path = lattice.best_path(x, graphs)
        means = lattice.entropy(x, graphs) + lattice.expected_cost(x, x.sin(), graphs)
        shares = lattice.posteriors(x, graphs).square().sum((1, 2))
        others = lattice.arc_counts(x, graphs).square().sum(1) + lattice.top_paths(
            x, graphs, k=2
        ).score.sum(1)
        others = others + lattice.backward_scores(x.detach(), fixed)[:, 0, 0]
        others = others + lattice.sample_paths(x, graphs, samples=2).score.sum(1)
        return (
            lattice.total_score(x, graphs)
            + path.score * path.labels[:, 0]
            + means
            + shares
            + others
        )

    def results(function, x):
        torch.manual_seed(0)
        learned = container([constant[0].replace(weight=weight), constant[1]])
        value = function(x, learned)
        return value, torch.autograd.grad(value.sum(), (x, weight))

    function = compiled(answers, backend="aot_eager")
    for steps in 4, 6:
        with torch.no_grad():
            weight.normal_()
        scores = torch.randn(2, steps, 3, requires_grad=True)
        torch.testing.assert_close(results(function, scores), results(answers, scores))


def pruned_step(am, lm):
    simple_rnnt_loss(am, lm, [[1]], [2], [1], window=2)[0].backward()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "lattice":
            self.calls[op] = args
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_opcheck(backend):
    graphs = GraphBatch(random_batch("sparse", 2, 5, 3, by_state=False))
    module, numerators = LFMMILoss(LFMMI.den), GraphBatch([LFMMI.numerator([1])] * 2)
    with running_on(backend) as device:
        with Recorder() as recorder:
            run(module, torch.randn(2, 3, 4, device=device), [3, 2], numerators)
            run(ctc_loss, torch.randn(3, 2, 9, device=device), [[1], [2]], [3, 2], [1, 1])
            run(rnnt_loss, torch.randn(1, 2, 2, 3, device=device), [[1]], [2], [1])
            lattice.total_score(torch.randn(2, 3, 3, device=device), graphs)
            lattice.forward_scores(torch.randn(2, 3, 3, device=device), graphs)
            run(lattice.entropy, torch.randn(2, 3, 3, device=device), graphs)
            lattice.align.forced_align(torch.randn(1, 3, 3, device=device), [[1]])
            lattice.backward_scores(torch.randn(2, 3, 3, device=device), graphs)
            lattice.sample_paths(torch.randn(2, 3, 3, device=device), graphs, samples=2)
            run(lattice.arc_counts, torch.randn(2, 3, 3, device=device), graphs)
            lattice.arc_counts(
                torch.randn(2, 3, 3, device=device), graphs, semiring=lattice.Tropical()
            )
            pruned_step(*(torch.randn(1, 2, 3, device=device).requires_grad_() for _ in range(2)))
            CRF(3).to(device)(torch.randn(2, 1, 3, device=device), torch.ones(2, 1).long())
        assert len(recorder.calls) == 23
        for op, args in recorder.calls.items():
            plain = [arg.detach() if torch.is_tensor(arg) else arg for arg in args]
            torch.library.opcheck(op, tuple(plain))
            if op.name() in ("lattice::totals", "lattice::pick", "lattice::clamp_finite"):
                plain[0].requires_grad_()
                torch.library.opcheck(op, tuple(plain), test_utils="test_autograd_registration")


@every_loss
def test_modes_change_nothing(loss):
    arguments = problem(loss)
    expected = run(loss, *arguments)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(run(loss, *arguments), expected)
    with torch.inference_mode():
        assert_same(loss(*(each.clone() for each in arguments)), expected[0])
    torch.use_deterministic_algorithms(True)
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(run(loss, *arguments), expected)
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_default_dtype(torch.float32)


@every_loss
def test_activation_checkpointing(loss):
    from torch.utils.checkpoint import checkpoint

    arguments = problem(loss)
    found = run(lambda *args: checkpoint(loss, *args, use_reentrant=False), *arguments)
    assert_same(found, run(loss, *arguments))


def test_what_inference_mode_cached_serves_training():
    scores, module = torch.randn(1, 4, 9), LFMMILoss(LFMMI.den.replace())
    graphs = [LFMMI.numerator([1])]
    with torch.inference_mode():
        values = module(scores, [4], graphs), ctc_loss(scores[0], [1], 4, 1, blank=8)
    assert_same(run(module, scores, [4], graphs)[0], values[0])
    assert_same(run(ctc_loss, scores[0], [1], 4, 1, blank=8)[0], values[1])


@every_loss
def test_torch_func_grad(loss):
    scores, *batch = problem(loss)
    batch = [each.tolist() for each in batch]
    found = torch.func.grad(lambda x: loss(x, *batch, reduction="sum"))(scores)
    assert_same(found, run(loss, scores, *batch, reduction="sum")[1])


def test_fake_tensors_and_real_ones_share_no_constants():
    from torch._subclasses import FakeTensorMode

    def loss():
        return ctc_loss(torch.zeros(1, 1, 78), [[1]], [1], [1], blank=77)

    for _ in range(2):
        with FakeTensorMode():
            assert loss().shape == ()
        assert loss() == 0


def test_shapes_on_the_meta_device():
    scores = torch.zeros(5, 2, 4, device="meta")
    assert ctc_loss(scores, [[1], [2]], [5, 4], [1, 1], reduction="none").shape == (2,)


@pytest.mark.parametrize(
    "module",
    [CTCLoss(1, "sum"), RNNTLoss(clamp=0.1), GaussianCTCLoss(2.2), LFMMILoss(LFMMI.den, l2=0.1)],
    ids=lambda module: type(module).__name__,
)
def test_modules_copy_pickle_and_move(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    for twin in (
        copy.deepcopy(module),
        torch.load(file, weights_only=False),
        module.to("cpu").double(),
    ):
        assert repr(twin) == repr(module)
        assert not twin.state_dict()


def test_a_pickled_module_gives_the_same_loss():
    module, arguments = LFMMILoss(LFMMI.den), (torch.randn(1, 4, 4), [4], [LFMMI.numerator([1])])
    expected = run(module, *arguments)
    assert_same(run(pickle.loads(pickle.dumps(module)), *arguments), expected)


def test_options_are_attributes():
    module, arguments = CTCLoss(), (torch.randn(5, 2, 4), [[1], [2]], [5, 4], [1, 1])
    module.reduction, module.blank = "none", 3
    assert_same(module(*arguments), ctc_loss(*arguments, 3, "none"))


def large_problems():
    torch.manual_seed(1)
    ctc = (
        torch.randn(16, 300, 40),
        torch.randint(1, 40, (16, 90)),
        torch.randint(200, 300, (16,)),
        [90] * 16,
    )
    rnnt = (
        torch.randn(4, 60, 31, 300),
        torch.randint(1, 300, (4, 30)),
        [60, 40, 50, 60],
        [30, 9, 20, 1],
    )
    shared = torch.randn(37, 50, 20), random_batch("shared", 1, 300, 20, by_state=False)[0]

    def leaky(*args):
        return lattice.total_score(*args, semiring=Leaky(0.1))

    return [(CTC(), *ctc), (RNNT(), *rnnt), (RNNT(), rnnt[0].half(), *rnnt[1:]), (leaky, *shared)]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_same_bits_at_every_thread_count(set_threads, monkeypatch):
    from lattice.kernels.cpu import threads

    workers, run_threads = set(), threads.run

    def watched(work, *sizes):
        return run_threads(
            lambda counter: (workers.add(threading.get_ident()), work(counter)), *sizes
        )

    monkeypatch.setattr(threads, "run", watched)
    problems = large_problems()
    set_threads(1)
    expected = [run(*each) for each in problems]
    assert workers == {threading.get_ident()}
    for count in 2, 5:
        set_threads(count)
        assert_same([run(*each) for each in problems], expected)
        assert torch.get_num_threads() == count
    assert len(workers) > 1


def test_calls_from_several_threads(set_threads):
    set_threads(2)
    problems = large_problems()
    expected = [run(*each) for each in problems]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda each: run(*each), problems * 3)), expected * 3)


def test_a_back_end_is_chosen_for_one_thread_and_kept_for_the_backward_pass():
    from lattice.engine.call import backend_for

    arguments = problem(RNNT())
    scores = arguments[0].clone().requires_grad_()
    with lattice.use_backend("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(backend_for, scores).result() == "cpu"
        value = RNNT()(scores, *arguments[1:])
    with Recorder() as recorder:
        value.backward()
    assert [args[-1] for args in recorder.calls.values()] == ["reference", "reference"]
    assert_same(scores.grad, value_and_gradient("reference", RNNT(), *arguments)[1])
    with pytest.raises(InputError, match="name is 'cuda'"), lattice.use_backend("cuda"):
        pass


class Numerators(torch.utils.data.Dataset):
    """Each worker builds graphs, and computes with them too."""

    def __len__(self):
        return 4

    def __getitem__(self, at):
        graphs = GraphBatch([LFMMI.numerator([1] * at), Graph.from_arcs([(0, 0, 1, -at)], final=0)])
        return graphs, lattice.total_score(torch.ones(2, 5, 4), graphs)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_workers_after_threads_were_used(set_threads):
    set_threads(2)
    function, *arguments = large_problems()[0]
    expected = run(function, *arguments)[0]
    loader = torch.utils.data.DataLoader(
        Numerators(), None, num_workers=2, multiprocessing_context="fork", timeout=120
    )
    for graphs, totals in loader:
        assert_same(lattice.total_score(torch.ones(2, 5, 4), graphs), totals)

    def child():
        assert torch.equal(function(*arguments), expected)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_wav2vec2_trains_the_same_with_our_ctc(monkeypatch):
    transformers = pytest.importorskip("transformers")
    config = transformers.Wav2Vec2Config(
        vocab_size=12, hidden_size=16, num_hidden_layers=1, num_attention_heads=2,
        intermediate_size=16, conv_dim=(8, 8), conv_stride=(4, 4), conv_kernel=(8, 4),
        num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2, ctc_loss_reduction="mean",
    )  # fmt: skip
    model = transformers.Wav2Vec2ForCTC(config).eval()
    audio, labels = torch.randn(3, 800), torch.randint(1, 12, (3, 9))
    mask = (torch.arange(800) < torch.tensor([800, 500, 650])[:, None]).long()
    labels[1, 4:] = labels[2, :] = -100

    def step():
        loss = model(audio, attention_mask=mask, labels=labels).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    theirs = torch.nn.functional.ctc_loss
    monkeypatch.setattr(
        torch.nn.functional, "ctc_loss", lambda x, *a, **k: theirs(x.double(), *a, **k).float()
    )
    expected = step()
    calls = []
    monkeypatch.setattr(
        torch.nn.functional, "ctc_loss", lambda *a, **k: calls.append(1) or ctc_loss(*a, **k)
    )
    torch.testing.assert_close(step(), expected, rtol=1e-4, atol=1e-4)
    assert calls


def test_a_module_can_be_built_in_compiled_code(compiled):
    arguments = torch.randn(5, 1, 4), torch.tensor([[1]]), torch.tensor([5]), torch.tensor([1])

    def built(*given):
        loss = CTCLoss(3, reduction="sum")
        return loss(*given)

    built = compiled(built, backend="eager")
    assert_same(built(*arguments), ctc_loss(*arguments, 3, "sum"))


def test_a_module_cooperates_with_other_base_classes():
    class Base(torch.nn.Module):
        def __init_subclass__(cls, tag):
            cls.tag = tag

        def __init__(self):
            super().__init__()
            self.is_ready = True

    class Both(CTCLoss, Base, tag=3):
        pass

    assert (Both(blank=1).is_ready, Both.tag, Both(blank=1).blank) == (True, 3, 1)

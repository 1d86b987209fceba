"""Every public call, on devices whose tensors are computed on the CPU."""

import contextlib
import logging
import sys

import pytest
import torch

import lattice
from lattice import Graph, GraphBatch, align, decode, distributions, graphs, losses
from lattice.compat import k2, pychain, torchcrf, warp_rnnt
from lattice.engine import backends
from tests.support.backends import emulator_only, running_on
from tests.support.emulator import device as emulated
from tests.support.losses import LFMMI

pytestmark = emulator_only

B, T, U, V = 2, 7, 2, 6
TOKENS = ["<blank>", "|", "a", "b", "c", "d"]
ARCS = {"src": [0, 0, 1], "dst": [0, 1, 1], "label": [0, 1, 2]}


class Inputs:
    """Makes the same tensors on any device, and lists those that may get a gradient."""

    def __init__(self, device):
        self.device, self.leaves = device, []
        torch.manual_seed(0)
        self.targets, self.lengths, self.counts = map(self.put, ([[2, 3], [4, 0]], [7, 5], [2, 1]))
        self.batch = self.targets, self.lengths, self.counts

    def put(self, values):
        return torch.as_tensor(values).to(self.device)

    def __call__(self, *shape):
        self.leaves.append(self.put(torch.randn(shape).log_softmax(-1)).requires_grad_())
        return self.leaves[-1]

    def graph(self):
        return Graph(**ARCS, weight=self(3), start=self(2), final=self(2)).to(self.device)

    def topology(self):
        return graphs.Topology(labels=[0], arcs=[(0, 0, self(V))], enter={0: self(V)}, blank=0)


def on_graphs(build):
    return lambda x: lattice.total_score(x(B, T, V), build(x), x.lengths)


def query(function, **options):
    return lambda x: function(x(B, T, V), x.graph(), x.lengths, **options)


def transducer(function, *more, **options):
    return lambda x: function(x(B, T, U + 1, V + 2), *x.batch, *more, **options)


def pruned_step(x):
    am, lm = x(B, T, V), x(B, U + 1, V)
    options = {"window": 2, "lm_only_scale": 0.2, "am_only_scale": 0.1}
    simple, ranges = losses.simple_rnnt_loss(am, lm, *x.batch, **options)
    logits = torch.add(*losses.gather_ranges(am, lm, ranges))
    return simple, ranges, losses.pruned_rnnt_loss(logits, x.targets, ranges, *x.batch[1:])


def k2_step(x):
    am, lm, boundary = x(B, T, V), x(B, U + 1, V), x.put([[0, 0, 2, 7], [0, 0, 1, 5]])
    options = {"termination_symbol": 0, "boundary": boundary}
    simple, gradients = k2.rnnt_loss_smoothed(lm, am, x.targets, **options, return_grad=True)
    ranges = k2.get_rnnt_prune_ranges(*gradients, boundary, 2)
    logits = torch.add(*k2.do_rnnt_pruning(am, lm, ranges))
    return simple, ranges, k2.rnnt_loss_pruned(logits, x.targets, ranges, **options)


def crf(x):
    module, emissions = torchcrf.CRF(V, True).to(x.device), x(B, T, V)
    module.forbid(torch.eye(V).flip(0).bool())
    x.leaves += module.parameters()
    mask, tags = x.put(torch.rand(B, T) < 0.8), x.put(torch.ones(B, T).long())
    return (
        module(emissions, tags, mask, "token_mean"),
        module.marginals(emissions, mask),
        module.decode(emissions, mask),
        lattice.entropy(emissions, module.chain()),
    )


def learned_module(x):
    weight = torch.nn.Parameter(torch.randn(3))
    module = losses.LFMMILoss(Graph(**ARCS, weight=weight, start=[0.0, -9.0], final=[0.0, 0.0])).to(
        x.device
    )
    x.leaves += module.parameters()
    return module(
        x(B, T, V),
        x.lengths,
        [Graph(**ARCS, weight=[0.0] * 3, start=[0.0, -9.0], final=[0.0, 0.0])] * B,
    )


def pychain_loss(x):
    numerators = pychain.ChainGraphBatch(pychain.ChainGraph(LFMMI.numerator([1])), B)
    return pychain.ChainLoss(pychain.ChainGraph(LFMMI.den))(x(B, T, V), x.lengths, numerators)


def distribution(kind, scores, transitions):
    def call(x):
        chain = kind(x(*scores), x(*transitions), x(V), lengths=x.lengths)
        found = [
            chain.log_partition,
            chain.marginals,
            chain.mode,
            chain.entropy(),
            chain.sample((2,)),
        ]
        return [*found, chain.log_prob(chain.mode), getattr(chain, "filtered", None)]

    return call


def transducer_search(x):
    table, encoded = x(V, V), x(B, T, V)
    decoder = decode.TransducerDecoder(lambda y, _: (table[y], None), torch.add, TOKENS, blank=0)
    return [
        each[0].text for search in (decoder, decoder.greedy) for each in search(encoded, x.lengths)
    ]


def mwer(x):
    scores, decoder = x(B, T, V), decode.ctc_decoder(TOKENS)
    return decode.mwer_loss(scores, decoder(scores, x.lengths, nbest=3), ["ab", "c"], x.lengths)


CALLS = {
    "total_score": query(lattice.total_score),
    "Leaky": query(lattice.total_score, semiring=lattice.Leaky(0.1)),
    "Tropical": query(lattice.total_score, semiring=lattice.Tropical()),
    "posteriors": query(lattice.posteriors),
    "forward_scores": lambda x: query(lattice.forward_scores)(x).detach(),
    "backward_scores": lambda x: query(lattice.backward_scores)(x).detach(),
    "best_path": query(lattice.best_path),
    "top_paths": query(lattice.top_paths, k=2),
    "sample_paths": query(lattice.sample_paths, samples=2),
    "total_and_posteriors": query(lattice.total_and_posteriors),
    "leak_distribution": on_graphs(
        lambda x: x.graph().replace(leak=graphs.leak_distribution(x.graph()))
    ),
    "for_chunks": on_graphs(lambda x: graphs.for_chunks(graphs.connect(x.graph().detach()))),
    "closure": on_graphs(lambda x: graphs.closure(x.graph().replace(start=0, final=1))),
    "linear_ctc_loss": lambda x: losses.linear_ctc_loss(x(B, T, 3), x(V, 3), x(V), *x.batch),
    "CTCPrefixScorer": lambda x: decode.CTCPrefixScorer(x(B, T, V), x.lengths, eos=5)(
        x.targets[:, None, :1]
    ),
    "MarkovChain": distribution(distributions.MarkovChain, (B, T, V), (V, V)),
    "MarkovChain by step": distribution(distributions.MarkovChain, (B, T, V), (B, T - 1, V, V)),
    "SemiMarkovChain": distribution(distributions.SemiMarkovChain, (B, T, 2, V), (V, V)),
    "soft_dtw": lambda x: losses.soft_dtw(x(B, T, V), x.lengths, x.counts),
    "dtw": lambda x: align.dtw(x(B, T, V), x.lengths, band=3),
    "TransducerDecoder": transducer_search,
    "joint TDT": lambda x: losses.joint_rnnt_loss(
        x(B, T, V + 2), x(B, U + 1, V + 2), torch.add, *x.batch, durations=[0, 1]
    ),
    "k2": k2_step,
    "arc_counts": query(lattice.arc_counts),
    "entropy": query(lattice.entropy),
    "expected_cost": lambda x: lattice.expected_cost(x(B, T, V), x(B, T, V), x.graph(), x.lengths),
    "replace": on_graphs(lambda x: x.graph().replace(weight=x(3), leak=x.put([0.5, 0.5]))),
    "from_arcs": on_graphs(lambda x: Graph.from_arcs([(0, 0, 1, x(2)[0])], final={0: x(2)[1]})),
    "from_matrix": on_graphs(lambda x: graphs.from_matrix(x(V, V), start=0, final=x(V), log=True)),
    "GraphBatch": on_graphs(lambda x: GraphBatch([x.graph(), x.graph()]).to(x.device)),
    "GraphBatch.from_arcs": on_graphs(
        lambda x: GraphBatch.from_arcs(
            *map(x.put, ARCS.values()), x(B, 3), start=x(2), final=x.counts[:, None] - 1
        )
    ),
    "markov_chain": on_graphs(lambda x: graphs.markov_chain(x(V, V), x(B, V)).to(x.device)),
    "transducer_grid": on_graphs(lambda x: graphs.transducer_grid(x.counts, U)[:]),
    "Topology.expand": on_graphs(lambda x: x.topology().expand(x.targets, x.counts)),
    "Topology.expand of a graph": on_graphs(lambda x: graphs.topologies.chain().expand(x.graph())),
    "algebra": on_graphs(
        lambda x: graphs.remove_epsilon(
            graphs.concatenate(
                x.graph(), graphs.union(x.graph(), graphs.compose(x.graph(), x.graph()))
            )
        )
    ),
    "ctc_loss": lambda x: losses.ctc_loss(
        x(T, B, V), *x.batch, fused_log_softmax=True, delay_penalty=0.1
    ),
    "topology_loss": lambda x: losses.topology_loss(x(B, T, V), *x.batch, x.topology()),
    "gaussian_ctc_loss": lambda x: losses.gaussian_ctc_loss(
        x(B, T, V), x.targets, x(B, T, 2), x(B, U, 2), *x.batch[1:]
    ),
    "lfmmi_loss": lambda x: losses.lfmmi_loss(
        x(B, T, V),
        x.lengths,
        [x.graph()] * B,
        LFMMI.den,
        l2=0.1,
        xent=0.1,
        xent_scores=x(B, T, V),
    ),
    "LFMMILoss": learned_module,
    "rnnt_loss": transducer(losses.rnnt_loss, clamp=0.1, hat=True, fastemit=0.1, delay_penalty=0.1),
    "tdt_loss": transducer(losses.tdt_loss, [0, 1], omega=1.0),
    "multi_blank_rnnt_loss": transducer(losses.multi_blank_rnnt_loss, [2]),
    "simple_rnnt_loss, gather_ranges, pruned_rnnt_loss": pruned_step,
    "joint_rnnt_loss": lambda x: losses.joint_rnnt_loss(
        x(B, T, V), x(B, U + 1, V), torch.add, *x.batch
    ),
    "forced_align, merge_tokens": lambda x: align.merge_tokens(
        *(each[0] for each in align.forced_align(x(1, T, V), x.targets[:1]))
    ),
    "rnnt_align": transducer(align.rnnt_align),
    "align_segments": lambda x: align.align_segments(x(T, V), [[2], [3, 4]]),
    "maximum_path": lambda x: align.maximum_path(x(B, U, T), x.put(torch.ones(B, U, T))),
    "ctc_decoder": lambda x: [
        each[0].text for each in decode.ctc_decoder(TOKENS)(x(B, T, V), x.lengths)
    ],
    "mwer_loss": mwer,
    "CRF": crf,
    "ChainLoss": pychain_loss,
    "warp_rnnt": lambda x: warp_rnnt.rnnt_loss(x(B, T, U + 1, V), *x.batch, average_frames=True),
}


def outcome(call, device):
    """Return a call's results and gradients, on the CPU."""
    inputs = Inputs(device)
    results = torch.utils._pytree.tree_leaves(call(inputs), lambda each: hasattr(each, "labels"))
    results = [
        part
        for each in results
        for part in ([each.score, each.labels] if hasattr(each, "labels") else [each])
    ]
    tensors = [each for each in results if torch.is_tensor(each)]
    assert all(each.device.type == device.type for each in tensors)
    if terms := [
        (each * inputs.put(torch.rand(each.shape))).sum() for each in tensors if each.requires_grad
    ]:
        tensors += [
            each
            for each in torch.autograd.grad(sum(terms), inputs.leaves, allow_unused=True)
            if each is not None
        ]
    return [each.detach().cpu() for each in tensors], [
        each for each in results if not torch.is_tensor(each)
    ]


@pytest.fixture
def second_device():
    with running_on("triton") as device:
        pass
    return device


@contextlib.contextmanager
def triton_failing(error):
    def fail(name):
        if name == "triton":
            raise error
        return real(name)

    real = backends.kernels
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "kernels", fail)
        backends._gpu_backend.cache_clear()
        try:
            yield
        finally:
            backends._gpu_backend.cache_clear()


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("form", ["without float64", "without Triton"])
def test_a_call_gives_what_it_does_on_the_cpu(second_device, form, name):
    expected = outcome(CALLS[name], torch.device("cpu"))
    is_mps = form == "without float64"
    lacking = emulated.without_float64() if is_mps else triton_failing(ImportError())
    with lacking, emulated.recording() as done:
        found = outcome(CALLS[name], second_device)
    assert not done.launches
    torch.testing.assert_close(found[0], expected[0])
    assert found[1] == expected[1]


def test_torch_compile_takes_the_choice_as_a_constant():
    def named(x):
        return x + len(backends.gpu_backend())

    with triton_failing(ImportError()):
        assert torch.compile(named, backend="eager", fullgraph=True)(torch.zeros(())) == len("cpu")


def test_the_device_without_float64_refuses_it(second_device):
    with emulated.without_float64():
        tensor = torch.zeros(2).to(second_device)
        for widen in tensor.double, lambda: tensor.to("cpu", torch.float64):
            with pytest.raises(TypeError, match="float64"):
                widen()


@pytest.mark.parametrize("cause", ["No module named 'triton'", "Failed to find C compiler"])
def test_one_line_says_why_the_cpu_computes(second_device, monkeypatch, caplog, cause):
    from triton.runtime import driver

    if "module" in cause:
        for name in [each for each in sys.modules if each.startswith("lattice.kernels.triton")]:
            monkeypatch.delitem(sys.modules, name)
        monkeypatch.setattr(backends, "kernels", backends.kernels.__wrapped__)
        monkeypatch.setitem(sys.modules, "triton", None)
    else:

        def build(_):
            raise RuntimeError(cause)

        monkeypatch.setattr(type(driver), "active", property(build))
    backends._gpu_backend.cache_clear()
    try:
        with caplog.at_level(logging.WARNING, "lattice"):
            outcome(CALLS["ctc_loss"], second_device)
            outcome(CALLS["rnnt_loss"], second_device)
    finally:
        backends._gpu_backend.cache_clear()
    (line,) = [each for each in caplog.messages if "on the CPU" in each]
    assert "C compiler, and Python's headers" in line
    assert ("of triton" if "module" in cause else cause) in line

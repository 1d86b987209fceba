"""One sample of everything that users can store, and what is recorded about a release.

At each release, `python -m tests.releases.samples NAME` writes the folder `NAME`, which is never
written again. `test_releases.py` holds every later version to it.
"""

import functools
import inspect
import json
import pickle
import re
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import torch

import lattice
from lattice import Graph, GraphBatch, decode, distributions, graphs, losses
from lattice.compat import pychain, torchcrf
from tests.releases.predictor import predictor

ROOT = Path(__file__).parents[2]
TRANSCRIPTS = [[1, 2], [2, 0]], [5, 4], [2, 1]  # targets, lengths, target lengths
ARPA = "\\data\\\nngram 1=4\nngram 2=1\n\\1-grams:\n-99 <s> -0.2\n-1 </s>\n-0.4 yes -0.1\n-0.5 no\n"
ARPA += "\\2-grams:\n-0.3 yes no\n\\end\\\n"
WEIGHTS_ONLY = (Graph, GraphBatch, graphs.SymbolTable, graphs.Topology, graphs.Lexicon)
WEIGHTS_ONLY += (graphs.LFMMIGraphs, decode.LanguageModel, decode.Decoder, decode.Hypothesis)


def numbers(*shape):
    """Return irregular values that depend on no random generator."""
    count = torch.Size(shape).numel()
    return (torch.arange(count, dtype=torch.float64) ** 2).sin().view(shape)


def public(module=lattice):
    """Yield the full name and the value of everything in an `__all__`."""
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, types.ModuleType):
            yield from public(value)
        else:
            yield f"{module.__name__}.{name}", value


def make_samples():
    """Return an object of every class that pickles, by name."""
    arcs = [(0, 0, 0, -0.5), (0, 1, 1, -1.0), (1, 0, 2, -0.7), (1, 1, 3, -0.9)]
    plain = Graph.from_arcs(arcs, final=[0, 1])
    named = Graph.from_arcs(
        [*arcs, (1, 2, -1, -0.2)],
        start={0: -0.1},
        final={2: -0.3},
        output_labels=[-1, 0, 1, -1, 1],
        symbols=["a", "b", "é", "<eps>"],
        output_symbols={"yes": 0, "no": 1},
    ).replace(leak=[0.5, 0.25, 0.25])
    table = torch.nn.Parameter(numbers(2, 4))
    learned = plain.replace(weight=table[1], final={0: table[0, 2], 1: -0.4})
    stay = torch.nn.Parameter(numbers(2, 3))
    topology = graphs.Topology(
        labels=[0], arcs=[(0, 0, stay[0])], leave={0: stay[1, 1]}, enter={0: -0.1}, blank=0
    )
    lexicon = graphs.Lexicon(
        {"no": "N O", "on": {"O N": 0.75, "O": 0.25}}, silence="S", silence_probability=0.25
    )
    chain = pychain.ChainGraph(plain, "leaky", "ones")
    crf = torchcrf.CRF(6, batch_first=True).double()
    crf.load_state_dict({name: numbers(*each.shape) for name, each in crf.state_dict().items()})
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "lm.arpa").write_text(ARPA)
        lm = decode.LanguageModel(Path(folder, "lm.arpa"))
    letters = decode.ctc_decoder("|-nosy", lm, blank=1, lm_weight=0.25, unknown_score=-0.5)
    transducer = functools.partial(decode.TransducerDecoder, predictor, torch.add)
    units = decode.LanguageModel.estimate(["n o | s o", "y o"], order=2)
    late = losses.LFMMILoss(plain)
    late.den_graph = plain.replace(start=torch.nn.Parameter(numbers(2)))
    frozen = plain.replace(weight=torch.nn.Parameter(numbers(4), requires_grad=False))
    moves = torch.nn.Parameter(numbers(6, 6))
    listed = [0, 0, 1], [0, 1, 1], [[0, 1, 2], [3, 3, 1]], table[:, :3]
    return {
        "graph": plain,
        "graph with symbols, outputs, a leak and an epsilon": named,
        "graph with learned weights": learned,
        "batch": GraphBatch([named, learned]),
        "batch from a topology": graphs.topologies.ctc().expand([[1, 2], [2, 0]], [2, 1]),
        "Markov chain": graphs.markov_chain(numbers(3, 3), numbers(3)),
        "learned Markov chain": graphs.markov_chain(moves, final=-moves[0]),
        "Markov chain for each": graphs.markov_chain(numbers(2, 6, 6), numbers(6)),
        "batch from arcs": GraphBatch.from_arcs(*listed, start=0, final=[[1], [0]]),
        "batch from a learned topology": topology.expand([[1, 2], [2, 0]], [2, 1]),
        "graph with computed weights": plain.replace(weight=table[0].tanh()),
        "symbols": graphs.SymbolTable({"x": 3, "y": 0}, epsilon="-"),
        "topology": graphs.topologies.hmm(2, skips=True),
        "topology with learned weights": topology,
        "lexicon": lexicon,
        "LFMMIGraphs": graphs.LFMMIGraphs(lexicon, ["no on", "on"], order=2),
        "Log": lattice.Log(),
        "Leaky": lattice.Leaky(0.1),
        "Tropical": lattice.Tropical(),
        "error": lattice.InputError("a message"),
        "span": lattice.align.TokenSpan(3, 1, 4, 0.5),
        "best path": lattice.best_path(numbers(2, 5, 6), named, [5, 3]),
        "LanguageModel": lm,
        "Decoder": decode.Decoder(named, lm, word_score=2.0, beam=9.0, silence=[0]),
        "CTC decoder": letters,
        "TransducerDecoder": transducer(list("|nosyeab"), lm, variant="modified", max_active=6),
        "TDT decoder": transducer(list("-|nosy"), blank=0, durations=[0, 2], lodr=units),
        "Hypothesis": letters(numbers(1, 9, 6), hotwords=["no"])[0][0],
        "paths": lattice.top_paths(numbers(2, 5, 6), named, [5, 3], k=2),
        "ChainGraph": chain,
        "ChainGraphBatch": pychain.ChainGraphBatch(chain, 2),
        "ChainLoss": pychain.ChainLoss(chain, 0.01, avg=False),
        "CRF": crf,
        "MarkovChain": distributions.MarkovChain(numbers(2, 3, 2), numbers(2, 2), lengths=[3, 1]),
        "SemiMarkovChain": distributions.SemiMarkovChain(numbers(1, 3, 2, 2), numbers(2, 2)),
        "warping": lattice.align.dtw(numbers(1, 2, 3)),
        "SoftDTWLoss": losses.SoftDTWLoss(gamma=0.5, band=2),
        "CTCLoss": losses.CTCLoss(0, "sum", True, fused_log_softmax=True, delay_penalty=0.1),
        "LinearCTCLoss": losses.LinearCTCLoss(3, "sum", delay_penalty=0.1),
        "GaussianCTCLoss": losses.GaussianCTCLoss(2.0, valueless_label=2),
        "TopologyLoss": losses.TopologyLoss(topology, "none"),
        "LFMMILoss": losses.LFMMILoss(learned, 0.01, l2=0.1),
        "LFMMILoss with a later graph": late,
        "LFMMILoss with a frozen graph": losses.LFMMILoss(frozen),
        "fused TopologyLoss": losses.TopologyLoss(topology, fused_log_softmax=True),
        "HAT": losses.RNNTLoss(0, hat=True),
        "smoothed SimpleRNNTLoss": losses.SimpleRNNTLoss(0, am_only_scale=0.25),
        "TDTLoss with omega": losses.TDTLoss([0, 1, 2], 0, omega=1.0),
        "RNNTLoss": losses.RNNTLoss(0, 0.5, variant="modified", fastemit=0.1),
        "JointRNNTLoss": losses.JointRNNTLoss(0, tile_size=4),
        "SimpleRNNTLoss": losses.SimpleRNNTLoss(0, lm_only_scale=0.25),
        "PrunedRNNTLoss": losses.PrunedRNNTLoss(0, delay_penalty=0.1),
        "TDTLoss": losses.TDTLoss([0, 1, 2], 0, sigma=0.05),
        "MultiBlankRNNTLoss": losses.MultiBlankRNNTLoss([2], sigma=0.05),
    }


def _answer(sample):
    """Return a tensor that depends on all of `sample`'s weights and options, or None."""
    scores, grid, (targets, *lengths) = numbers(2, 5, 6), numbers(2, 5, 3, 6), TRANSCRIPTS
    line = Graph.from_arcs([(0, 0, 0), (0, 1, 1), (1, 1, 3)], final=1)
    total = functools.partial(lattice.total_score, scores, semiring=lattice.Leaky(0.1))
    lines = pychain.ChainGraphBatch(pychain.ChainGraph(line, log_domain=True), 2)

    def decoded(frames=scores):
        return scores.new_tensor([each.score for each in sample(frames, nbest=3)[0]])

    answers = {
        "Graph": lambda: total(sample),
        "GraphBatch": lambda: total(sample),
        "Topology": lambda: total(sample.expand(targets, lengths[1])),
        "Lexicon": lambda: total(sample.graph()),
        "LFMMIGraphs": lambda: total([sample.denominator, sample.numerator("on")]),
        "Log": lambda: total(line, semiring=sample),
        "Leaky": lambda: total(line, semiring=sample),
        "Tropical": lambda: total(line, semiring=sample),
        "BestPath": lambda: torch.tensor([each for row in sample.output_labels for each in row]),
        "LanguageModel": lambda: torch.tensor(sample.score("yes no no so"), dtype=torch.float64),
        "Decoder": decoded,
        "TransducerDecoder": lambda: decoded(numbers(1, 5, 8)),
        "Hypothesis": lambda: scores.new_tensor([*sample.confidences, *sum(sample.spans, ())]),
        "ChainGraph": lambda: pychain.ChainLoss(sample)(scores, lengths[0], lines),
        "ChainGraphBatch": lambda: pychain.ChainFunction.apply(scores, lengths[0], sample),
        "ChainLoss": lambda: sample(scores, lengths[0], lines),
        "CRF": lambda: sample(scores, scores.argmin(2)),
        "MarkovChain": lambda: sample.log_partition,
        "SemiMarkovChain": lambda: sample.log_partition,
        "SoftDTWLoss": lambda: sample(scores),
        "CTCLoss": lambda: sample(scores.transpose(0, 1), *TRANSCRIPTS),
        "LinearCTCLoss": lambda: sample(scores, numbers(4, 6), None, *TRANSCRIPTS),
        "GaussianCTCLoss": lambda: sample(scores, targets, scores, scores, *lengths),
        "TopologyLoss": lambda: sample(scores, *TRANSCRIPTS),
        "LFMMILoss": lambda: sample(scores, lengths[0], line),
        "RNNTLoss": lambda: sample(grid, *TRANSCRIPTS),
        "JointRNNTLoss": lambda: sample(scores, scores[:, :3], torch.mul, *TRANSCRIPTS),
        "SimpleRNNTLoss": lambda: sample(scores, scores[:, :3], *TRANSCRIPTS),
        "PrunedRNNTLoss": lambda: sample(grid, targets, [[[0, 1, 2]] * 5] * 2, *lengths),
        "TDTLoss": lambda: sample(grid, *TRANSCRIPTS),
        "MultiBlankRNNTLoss": lambda: sample(grid, *TRANSCRIPTS),
    }
    with lattice.use_backend("reference"):
        return answers.get(type(sample).__name__, lambda: None)()


def describe(sample):
    """Return what can be seen of `sample`: some text, and some numbers."""
    text, answer = re.sub(r"<.* at 0x\w+>", "", repr(sample)), _answer(sample)
    if isinstance(sample, Graph):
        text += f" {sample.symbols} {sample.output_symbols} {sample.output_labels}"
    values = [] if answer is None else [answer]
    if isinstance(sample, torch.nn.Module) and (parameters := list(sample.parameters())):
        values += torch.autograd.grad(answer.sum(), parameters)
    return {"text": text, "numbers": [x for each in values for x in each.flatten().tolist()]}


def signature(function):
    """Return each parameter's name, kind and default."""
    return [
        [each.name, each.kind.name, re.sub(r" at 0x\w+", "", repr(each.default))]
        for each in inspect.signature(function).parameters.values()
    ]


def signatures():
    """Return those of every public function and method, and None for each public property."""
    found = {}
    for name, value in public():
        if not isinstance(value, type):
            found[name] = signature(value)
            continue
        found[name] = None
        for owner in [each for each in value.__mro__ if each.__module__.startswith("lattice")]:
            for member in vars(owner):
                if member in ("__init__", "__getitem__", "__len__") or member[0] != "_":
                    method = getattr(value, member)
                    found[f"{name}.{member}"] = signature(method) if callable(method) else None
    return found


def write_release(folder):
    folder.mkdir(exist_ok=True)
    samples = make_samples()
    functions = {name: value for name, value in public() if not isinstance(value, type)}
    (folder / "samples.pickle").write_bytes(pickle.dumps(samples))
    (folder / "functions.pickle").write_bytes(pickle.dumps(functions))
    torch.save(samples, folder / "samples.pt")
    safe = {name: each for name, each in samples.items() if isinstance(each, WEIGHTS_ONLY)}
    torch.save(safe, folder / "weights_only.pt")
    torch.save(samples["RNNTLoss"], folder / "module.pt")
    modules = {name: each for name, each in samples.items() if isinstance(each, torch.nn.Module)}
    torch.save({name: each.state_dict() for name, each in modules.items()}, folder / "states.pt")
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    code = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in pages}
    records = {
        "samples": {name: describe(each) for name, each in samples.items()},
        "signatures": signatures(),
        "docs": {name: blocks for name, blocks in code.items() if blocks},
    }
    for name, record in records.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    with tempfile.TemporaryDirectory() as out:
        recipe = [sys.executable, ROOT / "examples/lfmmi/run.py", "--width=2", "--epochs=1"]
        subprocess.run([*recipe, "--out", out], check=True)
        (folder / "checkpoint.pt").write_bytes(Path(out, "checkpoint.pt").read_bytes())


if __name__ == "__main__":
    write_release(Path(__file__).parent / sys.argv[1])

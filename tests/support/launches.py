"""Calls of the public API that reach every Triton kernel, for a driver that only compiles."""

import torch

import lattice
from lattice.graphs import markov_chain, topologies, transducer_grid
from lattice.losses import ctc_loss, rnnt_loss
from tests.support.random_graphs import random_batch

SCORE_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
QUERIES = ("gradient", "total_score", "forward_scores")
QUESTIONS = ("best path", "entropy", "counts", "second derivative")


def sweep(layout, by_state, leak, dtype, states, query):
    """`layout` is one of the random ones, or "ctc" or "grid" for bands built on the device."""
    if layout == "ctc":
        graphs = topologies.ctc().expand(
            torch.ones(2, (states - 1) // 2).long(), [min(1, (states - 1) // 2)] * 2
        )
    elif layout == "grid":
        graphs = transducer_grid(torch.ones(2).long(), states - 1)
    else:
        graphs = random_batch(
            layout, 2, states, 5, by_state=by_state, degree=9 if states > 999 else 2
        )
    scores = torch.zeros(2, 3, 5, dtype=dtype, requires_grad=query == "gradient")
    function = lattice.forward_scores if query == "forward_scores" else lattice.total_score
    result = function(scores, graphs, semiring=lattice.Leaky(leak), validate=False)
    if query == "gradient":
        result.sum().backward()


def ask(layout, by_state, dtype, states, question):
    graphs = random_batch(layout, 2, states, 5, by_state=by_state, degree=9 if states > 999 else 2)
    scores = torch.zeros(2, 3, 5, dtype=dtype, requires_grad=True)
    if question == "best path":
        lattice.best_path(scores, graphs, validate=False)
        return
    if question == "entropy":
        lattice.entropy(scores, graphs, validate=False).sum().backward()
        return
    learned = {id(g): g.replace(weight=g.weight.requires_grad_()) for g in graphs}
    ring = lattice.Leaky(0.0 if question == "counts" else 0.1)
    total = lattice.total_score(scores, [learned[id(g)] for g in graphs], semiring=ring)
    (gradient,) = torch.autograd.grad(total.sum(), scores, create_graph=True)
    if question == "second derivative":
        gradient.sum().backward()


def walk(dtype, count):
    graphs, scores = (
        random_batch("neighbours", 2, 9, 5, by_state=True),
        torch.zeros(2, 3, 5, dtype=dtype),
    )
    lattice.top_paths(scores, graphs, k=count, validate=False)
    lattice.sample_paths(scores, graphs, samples=count, validate=False)


def chain(states, dtype):
    graphs = markov_chain(torch.zeros(states, states, requires_grad=True))
    lattice.total_score(torch.zeros(2, 3, states, dtype=dtype), graphs).sum().backward()


def ctc(steps, size, classes, width, dtype=torch.float32, **options):
    log_probs = torch.zeros(steps, size, classes, dtype=dtype, requires_grad=True)
    batch = torch.ones(size, width).long(), [steps] * size, [width] * size
    ctc_loss(log_probs, *batch, **options).backward()


def rnnt(size, steps, width, classes, dtype=torch.float32, dense=True, **options):
    logits = torch.zeros(size, steps, width + 1, classes, 1 if dense else 2, dtype=dtype)[..., 0]
    batch = torch.zeros(size, width).long(), [steps] * size, [width] * size
    rnnt_loss(logits.requires_grad_(), *batch, **options).backward()

"""A query's checked arguments, in the form that the sweep operators take."""

from typing import NamedTuple

import torch

from lattice._tensors import moved, widened
from lattice._torch import has_saved_tensor_hooks, requires_grad
from lattice.engine.backends import backend_for
from lattice.engine.packing import Graphs, OperatorGraphs, for_operator
from lattice.engine.validation import checked_lengths
from lattice.graphs.core.building import require_values
from lattice.graphs.graph import Graph
from lattice.graphs.layouts.compiled import CompiledBatch
from lattice.graphs.layouts.weight_table import learned_band_values, learned_values
from lattice.semirings import Semiring

Tensor = torch.Tensor


class Call(NamedTuple):
    """A sweep operator's arguments that have no gradient."""

    lengths: Tensor  # [B] int64
    graphs: OperatorGraphs
    semiring: Semiring
    precise: bool  # whether results need float64's precision
    backend: str
    normalise: bool  # whether the scores are logits, whose log-softmax is meant


class Query(NamedTuple):
    """A `Call`, the two tensors that have gradients, and the sizes that results depend on."""

    scores: Tensor  # [B, T, C] on the back end's device; of a half type only if they are logits
    learned: Tensor | None  # [G, L] float64: see `WeightTable`
    call: Call
    most_states: int
    most_arcs: int
    most_labels: int | None  # a bound on any one graph's distinct labels, if one is known

    def narrow_width(self) -> int | None:
        """Return how many columns of posteriors are enough, if that is fewer than all.

        An activation checkpoint runs the call again, perhaps outside its `use_backend`, and needs
        the same shapes. So there all columns are kept, as on the other back ends.
        """
        if self.most_labels is None or self.call.backend != "cpu" or has_saved_tensor_hooks():
            return None
        return self.most_labels if self.most_labels < self.scores.shape[2] else None


def make_query(
    scores: Tensor,
    graphs: Graphs,
    lengths: Tensor,
    semiring: Semiring,
    precise: bool,
    validate: bool,
    normalise: bool = False,
) -> Query:
    """`scores` are on the back end's device, and `graphs` come from `read_graphs`."""
    batch, learned, most_labels = for_operator(graphs, semiring), None, None
    if not isinstance(batch, CompiledBatch):
        listed = [graphs] if isinstance(graphs, Graph) else list(graphs)
        learned = learned_values(listed)
        most_states = max([0] + [graph.num_states for graph in listed])
        most_arcs = max([0] + [graph.num_arcs for graph in listed])
    elif batch.graphs is None:
        learned = learned_band_values(batch.tensors)
        most_states, most_arcs = batch.most_states, batch.most_arcs
        most_labels = batch.most_labels()
        if learned is not None:  # The gradient flows through `learned` alone.
            batch = CompiledBatch(batch.size, batch.tensors.map(lambda part: part.detach()))
    else:
        learned = None if batch.structure is None else learned_values(batch.distinct_graphs())
        most_states, most_arcs = batch.most_states, batch.most_arcs
        most_labels = None if torch.compiler.is_compiling() else batch.most_labels()
    if isinstance(batch, CompiledBatch) and not scores.is_meta:
        require_values(batch.tensors.final, "structure")
    if validate:
        lengths = checked_lengths(scores, batch, lengths, semiring)
    lengths = moved(lengths, scores.device)
    call = Call(lengths, batch, semiring, precise, backend_for(scores), normalise)
    if learned is not None and not scores.is_meta:
        require_values(learned, "learned weight")
    learned = None if learned is None else moved(learned, scores.device)
    scores = scores if normalise else widened(scores)
    return Query(scores, learned, call, most_states, most_arcs, most_labels)


def needs_gradient(tensor: Tensor | None) -> bool:
    """Return whether autograd records what is now done with `tensor`."""
    return requires_grad(tensor) and torch.is_grad_enabled()

"""Minimum word error rate training of a CTC model."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from lattice._checks import (
    Integers,
    instance,
    length_vector,
    read_reduction,
    refuse_probabilities,
    scores_tensor,
)
from lattice._tensors import columns_at, near_float64, rows_at, tensor_on, widened
from lattice.decode.hypothesis import Hypothesis
from lattice.decode.keys import has_unspaced
from lattice.decode.wer import read_words, word_errors
from lattice.engine.validation import require_lengths
from lattice.errors import InputError
from lattice.graphs import topologies
from lattice.graphs.language.text import in_another_case
from lattice.kernels.interface.jobs import Reduction
from lattice.queries import total_score


def mwer_loss(
    log_probs: torch.Tensor,
    hypotheses: Sequence[Sequence[Hypothesis]],
    references: Sequence[str | Iterable[str]],
    lengths: Integers | None = None,
    *,
    reduction: str = "mean",
) -> torch.Tensor:
    """Return the expected number of word errors among each sequence's hypotheses.

    Each hypothesis is scored by the sum over all CTC alignments of its tokens, and has the softmax
    of those scores as its probability. The gradient moves probability to those with fewer errors.
    A sequence none of whose hypotheses has a path counts its reference's words, with gradient 0.

    Args:
        log_probs: [B, T, C].
        hypotheses: B lists, as a `ctc_decoder` returns them with `nbest`.
        references: B transcripts, each a list of words or a string with spaces between them.
        lengths: [B] frames of each sequence; T by default.
        reduction: "none", "sum", or "mean" over the batch.

    >>> from lattice.decode import ctc_decoder
    >>> log_probs = torch.tensor([[[0.0, 0.0, 0.75, 0.25]]]).log()
    >>> mwer_loss(log_probs, ctc_decoder("-|ab")(log_probs, nbest=2), ["b"])
    tensor(0.7500)
    """
    scores, reduction = scores_tensor(log_probs, "log_probs", "B, T, C"), read_reduction(reduction)
    size, steps, classes = scores.shape
    lengths = length_vector([steps] * size if lengths is None else lengths, "lengths", size).cpu()
    require_lengths(lengths.numpy(), "lengths", steps, f"log_probs has {steps} steps")
    refuse_probabilities(
        scores[0, : int(lengths[0])] if size else scores.flatten(0, 1), "log_probs"
    )
    _require_batch(hypotheses, "hypotheses", size)
    _require_batch(references, "references", size)
    truths = [read_words(each, f"references[{at}]") for at, each in enumerate(references)]
    columns = [_columns(own, f"hypotheses[{at}]", classes) for at, own in enumerate(hypotheses)]
    _refuse_unlike([own[0].words if own else [] for own in hypotheses], truths)

    # Each hypothesis gets a copy of its sequence's scores, but only of the columns that it uses.
    owners = [at for at, own in enumerate(hypotheses) for _ in own]
    ranks = [rank for own in hypotheses for rank in range(len(own))]
    listed = [each for own in hypotheses for each in own]
    width, most = max(map(len, columns), default=1), max(ranks, default=0) + 1
    index = [[*own, *[0] * (width - len(own))] for own in columns]
    picks = tensor_on(index, torch.int64, scores.device).view(size, width)
    used = rows_at(widened(columns_at(scores, picks)), tensor_on(owners, torch.int64, picks.device))
    used = near_float64(used)
    targets = [
        [columns[at][token] for token in each.output_labels]
        for at, each in zip(owners, listed, strict=True)
    ]
    counts = [len(each) for each in targets]
    longest = max(counts, default=0)
    padded = np.array([each + [0] * (longest - len(each)) for each in targets], np.int64)
    units = torch.from_numpy(padded.reshape(len(targets), longest))
    graphs = topologies.ctc().expand(units, counts, validate=False)
    totals = used.new_full((size, most), -math.inf, dtype=torch.float64)
    totals[owners, ranks] = total_score(
        used, graphs, lengths[owners], validate=False, dtype=torch.float64
    )

    errors = torch.tensor([[len(truth)] * most for truth in truths], dtype=torch.float64)
    errors = errors.view(size, most)
    counted = [word_errors(each.words, truths[at]) for at, each in zip(owners, listed, strict=True)]
    errors[owners, ranks] = errors.new_tensor(counted)
    is_lost = (totals == -math.inf).all(1, keepdim=True)
    expected = (totals.masked_fill(is_lost, 0.0).softmax(1) * errors.to(totals.device)).sum(1)
    missed = expected.new_tensor([len(truth) for truth in truths])
    gains = -torch.where(is_lost[:, 0], missed, expected)
    return Reduction(reduction, False, None, used.dtype).loss(gains).to(scores.device)


def _refuse_unlike(best: list[list[str]], truths: list[list[str]]) -> None:
    """Refuse references that are written so that no hypothesis could match them."""
    found, wanted = ({word for words in each for word in words} for each in (best, truths))
    recased = in_another_case(wanted - found, found - wanted)
    is_one_in_capitals = " ".join(found).isupper() != " ".join(wanted).isupper()
    if len(recased) > 1 and (is_one_in_capitals or not found & wanted):
        raise InputError(f"references and hypotheses differ in letter case, as in {min(recased)!r}")
    # One word of three or more characters, in a script that has no spaces, is a whole sentence.
    is_uncut = all(len(each) == 1 and has_unspaced(each[0][2:3]) for each in truths)
    if is_uncut and all(len(words) > 2 for words in best) and truths:
        raise InputError(
            f"the reference {truths[0][0]!r} is one word: cut it into words as the decoder does"
        )


def _require_batch(value: object, name: str, size: int) -> None:
    if not isinstance(value, (list, tuple)) or len(value) != size:
        found = f"has {len(value)}" if isinstance(value, (list, tuple)) else f"is {value!r:.40}"
        raise InputError(f"{name} must be a list of {size}, one for each sequence, but {found}")


def _columns(hypotheses: object, name: str, classes: int) -> dict[int, int]:
    """Number the columns that one sequence's hypotheses use, with the blank as 0."""
    used = []
    for each in instance(hypotheses, (list, tuple), name, "list"):
        if not isinstance(each, Hypothesis) or each._blank is None:
            raise InputError(f"{name} holds {each!r:.40}, but needs what a ctc_decoder returned")
        used += [each._blank, *each.output_labels]
    if max(used, default=0) >= classes:
        raise InputError(f"{name} has token {max(used)}, but log_probs has {classes} classes")
    return {column: at for at, column in enumerate(dict.fromkeys(used or [0]))}

"""Every loss behind one batch-first signature, each with an oracle that enumerates its paths."""

import itertools
import math

import torch

from lattice import Graph
from lattice.compat import warp_rnnt
from lattice.graphs import Topology
from lattice.losses import ctc_loss, gaussian_ctc_loss, lfmmi_loss, rnnt_loss, topology_loss
from tests.support.paths import enumerated_total, enumerated_transducer, sum_paths

CLASSES = 4
WIDTH = 2
"""The most targets of a sequence. The blank is 0."""


def ctc_alignments(steps, targets, classes=CLASSES):
    """Yield every frame labelling that collapses to `targets`."""
    for labels in itertools.product(range(classes), repeat=steps):
        if [label for label, _ in itertools.groupby(labels) if label] == list(targets):
            yield labels


def token_places(labels):
    """Return each frame's index among the targets, for frames that are not blank."""
    begins = [label != 0 and (t == 0 or label != labels[t - 1]) for t, label in enumerate(labels)]
    return [count - 1 for count in itertools.accumulate(map(int, begins))]


class Loss:
    node_shape = (CLASSES,)
    takes_zero_infinity = True

    def __repr__(self):
        return type(self).__name__

    def real(self, scores, length, targets):
        """The part of one sequence's scores that is not padding."""
        return scores[:length]


class CTC(Loss):
    def __call__(self, scores, targets, lengths, target_lengths, **options):
        return ctc_loss(scores.transpose(0, 1), targets, lengths, target_lengths, **options)

    def oracle(self, scores, targets):
        return -sum_paths(scores, [(path, 0.0) for path in ctc_alignments(len(scores), targets)])


class FusedCTC(CTC):
    def __call__(self, *args, **options):
        return super().__call__(*args, fused_log_softmax=True, **options)

    def oracle(self, scores, targets):
        return super().oracle(scores.log_softmax(1), targets)


class TopologyCTC(CTC):
    """CTC from scratch."""

    topology = Topology(labels=[0], arcs=[(0, 0)], blank=0, blank_between_repeats=True)

    def __call__(self, *args, blank=None, **options):
        topology = self.topology if blank is None else Topology(labels=[0], blank=blank)
        return topology_loss(*args, topology, **options)


class GaussianCTC(Loss):
    """The values are constants: frame t predicts t / 4, and target u is u."""

    def __call__(self, scores, targets, lengths, target_lengths, **options):
        size, steps, _ = scores.shape
        values = (torch.arange(steps, device=scores.device) / 4).expand(size, -1)[..., None]
        wanted = torch.arange(WIDTH + 1.0, device=scores.device).expand(size, -1)[..., None]
        return gaussian_ctc_loss(
            scores, targets, values, wanted, lengths, target_lengths, 2.0, **options
        )

    def oracle(self, scores, targets):
        def density(labels):
            errors = [t / 4 - u for t, u in enumerate(token_places(labels)) if labels[t]]
            return sum(-(error**2) / 8 - math.log(2 * math.sqrt(2 * math.pi)) for error in errors)

        paths = ctc_alignments(len(scores), targets)
        return -sum_paths(scores, [(path, density(path)) for path in paths])


class RNNT(Loss):
    node_shape = (WIDTH + 1, CLASSES)

    def __call__(self, scores, targets, lengths, target_lengths, **options):
        return rnnt_loss(scores, targets, lengths, target_lengths, **{"blank": 0, **options})

    def real(self, scores, length, targets):
        return scores[:length, : len(targets) + 1]

    def oracle(self, scores, targets):
        return -enumerated_transducer(scores.log_softmax(2), targets, 0)


class WarpRNNT(RNNT):
    takes_zero_infinity = False

    def __call__(self, *args, **options):
        return warp_rnnt.rnnt_loss(*args, **options)

    def oracle(self, scores, targets):
        return -enumerated_transducer(scores, targets, 0)


class LFMMI(Loss):
    """A numerator loops on column 0 in every state, and advances on the targets."""

    takes_zero_infinity = False
    den = Graph.from_arcs(
        [(0, 0, 0, -0.5), (0, 1, 1, -1.0), (1, 0, 2, -0.7), (1, 1, 3, -0.9)], final=[0, 1]
    )

    @staticmethod
    def numerator(targets):
        loops = [(u, u, 0, -0.25) for u in range(len(targets) + 1)]
        steps = [(u, u + 1, label, -1.0) for u, label in enumerate(targets)]
        return Graph.from_arcs(loops + steps, final=len(targets))

    def __call__(self, scores, targets, lengths, target_lengths, **options):
        rows = zip(
            torch.as_tensor(targets).tolist(), torch.as_tensor(target_lengths).tolist(), strict=True
        )
        graphs = [self.numerator(row[:count]) for row, count in rows]
        return lfmmi_loss(scores, lengths, graphs, self.den, 0.01, failure_loss=None, **options)

    def oracle(self, scores, targets):
        num = enumerated_total(scores, self.numerator(targets))
        return -num if num == -math.inf else enumerated_total(scores, self.den, 0.01) - num


LOSSES = (CTC(), FusedCTC(), TopologyCTC(), GaussianCTC(), RNNT(), WarpRNNT(), LFMMI())

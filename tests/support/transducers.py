"""The other transducers behind the signature of `losses.py`, and oracles that walk their paths."""

import math
from types import MappingProxyType

import torch

from lattice.losses import (
    joint_rnnt_loss,
    multi_blank_rnnt_loss,
    pruned_rnnt_loss,
    simple_rnnt_loss,
    tdt_loss,
)
from tests.support.losses import CLASSES, RNNT, WIDTH, Loss
from tests.support.paths import enumerated_transducer


def enumerated_arcs(log_probs, targets, arcs):
    """Return the total of [T, ...] scores, where `arcs(t, u)` yields (next t, next u, score)."""
    totals, nothing = [], log_probs.nan_to_num(0, 0, 0).sum() * 0

    def walk(t, u, score):
        if (t, u) == (len(log_probs), len(targets)) and score > -math.inf:
            totals.append(score)
        if t < len(log_probs):
            for next_t, next_u, step in arcs(t, u):
                walk(next_t, next_u, score + step)

    walk(0, 0, nothing)
    return torch.stack(totals).logsumexp(0) if totals else nothing - math.inf


def enumerated_tdt(logits, targets, durations, blank, sigma=0.0):
    tokens = logits[..., : -len(durations)].log_softmax(2) - sigma
    skips = logits[..., -len(durations) :].log_softmax(2)

    def arcs(t, u):
        for duration, skip in zip(durations, skips[t, u], strict=True):
            if duration > 0:
                yield t + duration, u, tokens[t, u, blank] + skip
            if u < len(targets) and t + duration < len(logits):
                yield t + duration, u + 1, tokens[t, u, targets[u]] + skip

    return enumerated_arcs(logits, targets, arcs)


def enumerated_multi_blank(logits, targets, durations, blank, sigma=0.0):
    log_probs = logits.log_softmax(2) - sigma

    def arcs(t, u):
        for below, duration in enumerate([1, *durations]):
            yield t + duration, u, log_probs[t, u, blank - below]
        if u < len(targets):
            yield t, u + 1, log_probs[t, u, targets[u]]

    return enumerated_arcs(logits, targets, arcs)


def ramp(scores, count):
    """Return [..., count] constants for each row of `scores`."""
    values = torch.arange(count, device=scores.device).to(scores.dtype) / 2
    return values.expand(*scores.shape[:-1], count)


class Joint(RNNT):
    """A frame is encoded as all its logits, and a row as its number. Tiles are small."""

    def __call__(self, scores, *batch, **options):
        def joiner(frames, rows):
            return frames[:, :, 0].unflatten(2, scores.shape[2:]).take_along_dim(rows.long(), 2)

        size, _, rows, _ = scores.shape
        numbers = torch.arange(rows, device=scores.device).float().expand(size, -1)[..., None]
        options = {"blank": 0, "tile_size": 8, **options}
        return joint_rnnt_loss(scores.flatten(2), numbers, joiner, *batch, **options)


class Simple(Loss):
    """The language model is a constant."""

    @staticmethod
    def lm(scores):
        values = torch.arange((WIDTH + 1) * scores.shape[-1], device=scores.device) % 5 / 4
        return values.float().view(WIDTH + 1, scores.shape[-1])

    def __call__(self, scores, *batch, **options):
        lm = self.lm(scores).expand(scores.shape[0], -1, -1)
        return simple_rnnt_loss(scores, lm, *batch, **{"blank": 0, **options})

    def oracle(self, scores, targets):
        logits = scores[:, None] + self.lm(scores)
        return -enumerated_transducer(logits.log_softmax(2), targets, 0)


class Pruned(Loss):
    """Frames 0 and 1 keep the rows 0 to 2, and all later ones the rows 1 to 3."""

    node_shape = (WIDTH + 1, CLASSES)

    def __call__(self, scores, targets, *lengths, **options):
        size, steps, rows, _ = scores.shape
        ranges = (torch.arange(steps) >= 2)[:, None] + torch.arange(rows)
        ranges = ranges.expand(size, -1, -1)
        return pruned_rnnt_loss(scores, targets, ranges, *lengths, **{"blank": 0, **options})

    def real(self, scores, length, targets):
        return scores[:length, : len(targets) + 1]

    def oracle(self, scores, targets):
        log_probs = scores.log_softmax(2)
        later = torch.nn.functional.pad(log_probs[2:], (0, 0, 1, -1), value=-math.inf)
        return -enumerated_transducer(torch.cat([log_probs[:2], later]), targets, 0)


class TDT(RNNT):
    """The durations' logits are constants."""

    durations = 0, 1, 3

    def __call__(self, scores, *batch, **options):
        logits = torch.cat([scores, ramp(scores, 3)], dim=3)
        return tdt_loss(logits, *batch, self.durations, **{"blank": 0, **options})

    def oracle(self, scores, targets):
        return -enumerated_tdt(torch.cat([scores, ramp(scores, 3)], 2), targets, self.durations, 0)


class JointTDT(Joint):
    oracle, durations = TDT.oracle, TDT.durations

    def __repr__(self):
        return "Joint"

    def __call__(self, scores, *batch, **options):
        logits = torch.cat([scores, ramp(scores, 3)], dim=3)
        return super().__call__(logits, *batch, durations=self.durations, **options)


class MultiBlank(RNNT):
    """Two more classes follow: the big blank, whose logit is a constant, and the blank."""

    @staticmethod
    def logits(scores):
        never = torch.full_like(scores[..., :1], -math.inf)
        return torch.cat([never, scores[..., 1:], ramp(scores, 1), scores[..., :1]], dim=-1)

    def __call__(self, scores, *batch, **options):
        return multi_blank_rnnt_loss(self.logits(scores), *batch, [3], **options)

    def oracle(self, scores, targets):
        return -enumerated_multi_blank(self.logits(scores), targets, [3], -1)


TRANSDUCERS = (Joint(), Simple(), Pruned(), TDT(), MultiBlank())


def hat_log_probs(logits, blank):
    """Return HAT's log-probabilities. Labels that are all `-inf` stay so."""
    is_blank = torch.arange(logits.shape[-1]) == blank % logits.shape[-1]
    z, labels = logits[..., is_blank], logits.masked_fill(is_blank, -math.inf)
    is_void = (labels == -math.inf).all(-1, keepdim=True)
    labels = labels.masked_fill(is_void, 0).log_softmax(-1).masked_fill(is_void, -math.inf)
    logsigmoid = torch.nn.functional.logsigmoid
    return torch.where(is_blank, logsigmoid(z), logsigmoid(-z) + labels)


class WithOptions:
    """A loss with `options` set. It goes by the plain loss's name, for the tests that ask."""

    def __repr__(self):
        return type(self).__mro__[2].__name__

    def __call__(self, *arguments, **options):
        return super().__call__(*arguments, **self.options, **options)


class HAT(WithOptions, RNNT):
    options = MappingProxyType({"hat": True})

    def oracle(self, scores, targets):
        return super().oracle(hat_log_probs(scores, 0), targets)


class JointHAT(WithOptions, Joint):
    options, oracle = HAT.options, HAT().oracle


class PrunedHAT(WithOptions, Pruned):
    options = HAT.options

    def oracle(self, scores, targets):
        return super().oracle(hat_log_probs(scores, 0), targets)


class AmOnly(WithOptions, Simple):
    """The language model's rows are all the same, so q is that row whatever the batch."""

    options = MappingProxyType({"am_only_scale": 0.25})

    @staticmethod
    def lm(scores):
        return Simple.lm(scores)[:1].expand(WIDTH + 1, -1)


class PlainTDT(WithOptions, TDT):
    """Neither of RNN-T's arcs is among the durations."""

    durations, options = (2, 3, 4), MappingProxyType({"omega": 1.0, "sigma": 0.5})
    oracle = RNNT.oracle


WITH_OPTIONS = (HAT(), JointHAT(), PrunedHAT(), AmOnly(), PlainTDT(), JointTDT())

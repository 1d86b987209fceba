"""`MarkovChain` and `SemiMarkovChain`, beside a list of all their values."""

import copy
import itertools
import math
import pickle

import pytest
import torch
from scipy.stats import chisquare

import lattice
from lattice import InputError
from lattice.distributions import MarkovChain, SemiMarkovChain
from tests.support.backends import running_on

STEPS, STATES, LENGTHS = 4, 3, [4, 2, 0, 1, 3]
SHAPES = {  # Those of a step's scores, the transitions and the ends, where "B" is the batch's size.
    "shared": ((3,), (3, 3), (3,)),
    "own ends": ((3,), (3, 3), ("B", 3)),
    "own matrix": ((3,), ("B", 3, 3), (3,)),
    "by step": ((3,), ("B", "T", 3, 3), ("B", 3)),
    "segments": ((3, 3), (3, 3), (3,)),
    "own segments": ((2, 3), ("B", 3, 3), ("B", 3)),
    "single steps": ((1, 3), (3, 3), ("B", 3)),
}
MAIN_KINDS = "shared", "by step", "segments"
every_kind = pytest.mark.parametrize("kind", SHAPES)
main_kinds = pytest.mark.parametrize("kind", MAIN_KINDS)
markov_kinds = pytest.mark.parametrize("kind", [*SHAPES][:4])


def weights(kind, lengths=LENGTHS, steps=STEPS, dtype=torch.float64):
    """Return scores, transitions, start and final, with some `-inf`, and NaN as padding."""
    sizes = {"B": len(lengths), "T": max(steps - 1, 0)}
    step, moves, ends = ([sizes.get(x, x) for x in each] for each in SHAPES[kind])
    shapes = (len(lengths), steps, *step), moves, ends, ends
    scores, transitions, *ends = (torch.randn(each).to(dtype) for each in shapes)
    transitions[..., 0, 1] = ends[0][..., 2] = -math.inf
    for at, length in enumerate(lengths):
        for more in range(step[0] if len(step) == 2 else 1):
            scores[at, max(length - more, 0) :, more if len(step) == 2 else slice(None)] = math.nan
        if kind == "by step":
            transitions[at, max(length - 1, 0) :] = math.nan
    return [each.requires_grad_() for each in (scores, transitions, *ends)]


def chain(given, lengths=LENGTHS, device="cpu", **options):
    kind = MarkovChain if given[0].dim() == 3 else SemiMarkovChain
    return kind(*(each.to(device) for each in given), lengths, **options)


def segmentations(length, longest):
    """Yield lists of (t, k, s)."""
    if length == 0:
        yield []
    for more, state in itertools.product(range(min(longest, length)), range(STATES)):
        for before in segmentations(length - more - 1, longest):
            yield [*before, (length - more - 1, more, state)]


def listed(given, at, length, with_final=True):
    """Return one sequence's possible values as masks, and their scores."""
    scores, transitions, start, final = (each.double() for each in given)
    own = scores[at] if scores.dim() == 4 else scores[at, :, None]
    start, final = (each[at] if each.dim() == 2 else each for each in (start, final))
    moves = (transitions[at] if transitions.dim() > 2 else transitions).expand(STEPS - 1, -1, -1)
    masks, totals = [], []
    for path in segmentations(length, own.shape[1]):
        terms = [own[each] for each in path]
        terms += [moves[a[0], a[2], b[2]] for a, b in itertools.pairwise(path)]
        terms += [start[path[0][2]], final[path[-1][2]]][: 1 + with_final] if path else []
        if (total := sum(terms, own.new_zeros(()))) > -math.inf:
            totals.append(total)
            masks.append(torch.zeros_like(own))
            for each in path:
                masks[-1][each] = 1
    return torch.stack(masks).view(-1, *scores.shape[1:]), torch.stack(totals)


def as_values(masks):
    return masks if masks.dim() == 4 else masks.argmax(2).masked_fill(masks.sum(2) == 0, -1)


def enumerated(given):
    """Return what `answers` should."""
    rows = []
    for at, length in enumerate(LENGTHS):
        masks, totals = listed(given, at, length)
        logs = totals.log_softmax(0)
        found = [totals.logsumexp(0), torch.tensordot(logs.exp(), masks, 1)]
        found += [-(logs.exp() * logs).sum(), logs.max(), as_values(masks)[logs.argmax()]]
        if masks.dim() == 3:
            prefixes = [listed(given, at, step + 1, with_final=False) for step in range(length)]
            filtered = [own.softmax(0) @ each[:, t] for t, (each, own) in enumerate(prefixes)]
            found.append(torch.stack(filtered + [masks[0, 0] * 0] * (STEPS - length)))
        rows.append(found)
    return [torch.stack(each) for each in zip(*rows, strict=True)]


def answers(found):
    filtered = [found.filtered] if isinstance(found, MarkovChain) else []
    mode = found.mode
    return [
        found.log_partition,
        found.marginals,
        found.entropy(),
        found.log_prob(mode),
        mode,
        *filtered,
    ]


def with_gradients(results, given):
    """Return the results, and the gradients of an irregular sum of each."""
    found = [each.detach().cpu() for each in results]
    for each in filter(lambda each: each.requires_grad, results):
        upstream = torch.arange(each.numel()).sin().view(each.shape).to(each)
        found += torch.autograd.grad(
            each, given, upstream, retain_graph=len(results) > 1, materialize_grads=True
        )
    return found


@pytest.mark.parametrize(
    ("backend", "kind"),
    [*itertools.product(["reference", "cpu"], SHAPES), *itertools.product(["triton"], MAIN_KINDS)],
)
def test_every_answer_and_gradient_matches_enumeration(backend, kind):
    given = weights(kind)
    with running_on(backend) as device:
        found = with_gradients(answers(chain(given, device=device)), given)
    torch.testing.assert_close(found, with_gradients(enumerated(given), given), atol=1e-11, rtol=0)


@main_kinds
@pytest.mark.core
def test_float32_totals_and_marginals_on_every_back_end(backend, kind):
    given = weights(kind, dtype=torch.float32)
    with running_on(backend) as device:
        found = chain(given, device=device)
        found = [*with_gradients([found.log_partition], given), found.marginals.cpu()]
    total, marginals = (each.float() for each in enumerated(given)[:2])
    torch.testing.assert_close(found, [*with_gradients([total], given), marginals])


@main_kinds
def test_samples_follow_the_distribution_and_have_their_probability(backend, kind):
    given, count = weights(kind), 300 if backend == "triton" else 10_000
    with running_on(backend) as device:
        found = chain(given, device=device)
        samples = found.sample((count,))
        assert found.support.check(samples).all()
        samples, logs = samples.cpu(), found.log_prob(samples[:50]).cpu()
    for at, length in enumerate(LENGTHS):
        masks, totals = listed(given, at, length)
        places = {each.numpy().tobytes(): place for place, each in enumerate(as_values(masks))}
        drawn = torch.tensor([places[each.tobytes()] for each in samples[:, at].numpy()])
        torch.testing.assert_close(logs[:, at], totals.log_softmax(0)[drawn[:50]])
        expected, seen = totals.detach().softmax(0) * count, drawn.bincount(minlength=len(totals))
        is_rare = expected < 5
        bins = [[*each[~is_rare], each[is_rare].sum() + 1] for each in (seen.double(), expected)]
        assert chisquare(*bins).pvalue > 1e-3


@markov_kinds
def test_the_filter_goes_on_from_its_last_row(kind):
    scores, moves, start, final = given = weights(kind, [9] * 3, 9)
    early, late = (moves[:, :3], moves[:, 3:]) if kind == "by step" else (moves, moves)
    with torch.no_grad():
        scores[0, 3, 0] = -math.inf  # A state that the first call rules out.
    first = MarkovChain(scores[:, :4], early, start)
    second = MarkovChain(scores[:, 4:], late, None, final, previous=first.filtered[:, -1])
    found = (
        torch.cat([first.filtered, second.filtered], 1),
        first.log_partition + second.log_partition,
    )
    whole = MarkovChain(*given)
    expected = whole.filtered, whole.log_partition
    torch.testing.assert_close(with_gradients(found, given), with_gradients(expected, given))


@pytest.mark.parametrize("kind", ["shared", "by step"])
def test_long_chains_of_large_float32_scores_are_accurate(kind):
    scores, *others = weights(kind, [3000], 3000, torch.float32)
    given = [(scores.detach() - 300).requires_grad_(), *others]
    wide = [each.detach().double().requires_grad_() for each in given]
    alpha, rows = wide[2].view(-1), []
    for frame, matrix in zip(wide[0][0], [*wide[1].expand(1, 2999, 3, 3)[0], 0], strict=True):
        rows.append((alpha + frame).softmax(0))
        alpha = ((alpha + frame)[:, None] + matrix).logsumexp(0)
    found = chain(given, None)
    expected = with_gradients([torch.stack(rows)[None], chain(wide, None).log_partition], wide)
    found = with_gradients([found.filtered, found.log_partition], given)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-6, check_dtype=False)


@pytest.mark.parametrize(("states", "steps"), [(5, 7), (8, 1), (19, 40), (70, 60)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_larger_matrices_by_step_match_a_loop(states, steps, dtype):
    lengths = [steps, steps, steps, steps, steps // 2 + 1, steps, steps, 0]
    scores, moves = torch.randn(8, steps, states), torch.randn(8, steps - 1, states, states)
    scores[0], moves[0] = scores[0] * 3, moves[0] + torch.ones(states, states).triu().log()
    # States that stay where they are: the one that wins in the end falls far behind first.
    moves[1], scores[1, 0, 0], scores[1, -1, 0] = torch.eye(states).log(), -1024, 2048
    scores[2, -1], scores[3, -1, 1] = -math.inf, math.nan
    given = [each.to(dtype).requires_grad_() for each in (scores, moves)]
    totals = []
    for at in 0, 1, 4, 5:
        alpha, *frames = given[0][at, : lengths[at]].double()
        for frame, matrix in zip(frames, given[1][at], strict=False):
            alpha = (alpha[:, None] + matrix).logsumexp(0) + frame
        totals.append(alpha.logsumexp(0))
    found = MarkovChain(*given, lengths=lengths).log_partition
    assert found[2] == -math.inf and found[3].isnan() and found[7] == 0
    with torch.no_grad():
        same = MarkovChain(*given, lengths=lengths).log_partition
    torch.testing.assert_close(found, same, atol=0, rtol=0, equal_nan=True)
    found, expected = (
        with_gradients([x], given) for x in (found[[0, 1, 4, 5]], torch.stack(totals))
    )
    close = 1e-6 if dtype == torch.float32 else 1e-11
    torch.testing.assert_close(found, expected, atol=close, rtol=close, check_dtype=False)


@pytest.mark.parametrize("fault", ["large", "mask", "repeated"])
def test_float32_transitions_by_step_are_not_rounded(backend, fault):
    steps = 1000 if fault == "repeated" and backend == "cpu" else 5
    scores, moves = torch.randn(2, steps, 3), torch.randn(2, steps - 1, 3, 3)
    if fault == "large":
        moves += 1e5
    elif fault == "mask":  # The step's best score is that of a state that no path enters.
        scores[:, 2, 1:], moves[:, 1, :, 0] = -1e5, -math.inf
    else:
        scores[:], moves[:] = torch.tensor([0.1, -0.3, 0.2]), -1.1234
    given = scores.requires_grad_(), moves.requires_grad_()

    def asked(*given):
        own = MarkovChain(*given)
        return [own.log_partition, own.marginals, own.filtered, own.log_prob(own.mode)]

    with running_on(backend) as device:
        found = with_gradients(asked(*(each.to(device) for each in given)), given)
    with lattice.use_backend("reference"):
        expected = with_gradients(asked(*(each.double() for each in given)), given)
    torch.testing.assert_close(found, expected, atol=5e-6, rtol=1e-6, check_dtype=False)


@pytest.mark.parametrize("member", ["log_partition", "marginals", "filtered"])
@pytest.mark.parametrize("states", [1, 9])
def test_other_derivatives_by_step_where_one_tensor_gives_both_weights(member, states):
    def derivatives(backend):
        x = torch.arange(3 * 4 * states**2).double().sin().view(3, 4, states, -1).requires_grad_()
        with lattice.use_backend(backend):
            own = MarkovChain(x[:, :, 0].log_softmax(1), x[:1, 1:], lengths=[4, 2, 0])
            found = getattr(own, member)
        many = torch.arange(2 * found.numel()).double().cos().view(2, *found.shape)
        results = torch.autograd.grad(found, x, many, retain_graph=True, is_grads_batched=True)
        results += torch.autograd.grad(found, x, many[0], retain_graph=True)
        if member == "log_partition":
            (first,) = torch.autograd.grad(found, x, many[0], create_graph=True)
            results += torch.autograd.grad(first.square().sum(), x, retain_graph=True)
        return found, *results, *torch.autograd.grad(found, x, many[1])

    torch.testing.assert_close(derivatives("cpu"), derivatives("reference"))


def test_previous_counts_however_far_below_another_states_its_transitions_are():
    scores, moves = torch.randn(2, 5, 3).double(), torch.randn(3, 3).double()
    moves[0] -= 2000
    found = MarkovChain(scores, moves, previous=torch.eye(3)[0])
    torch.testing.assert_close(answers(found), answers(MarkovChain(scores, moves, moves[0])))


def test_nan_in_padding_or_in_another_sequences_previous_reaches_no_gradient():
    scores, previous = torch.randn(3, 2, 3), torch.rand(3, 3)
    by_step, shared = torch.randn(3, 2, 3, 3), torch.randn(3, 3)
    by_step[1] = previous[2] = math.nan
    for moves in by_step, shared:
        given = moves.requires_grad_(), previous.requires_grad_()
        found = MarkovChain(scores, moves, lengths=[2, 0, 2], previous=previous).log_partition
        assert found[1] == 0 and found[2].isnan()
        assert all(each.isfinite().all() for each in torch.autograd.grad(found[:2].sum(), given))


@every_kind
def test_very_unequal_lengths_give_what_each_sequence_gives_alone(kind):
    lengths = [*torch.randint(0, 12, (99,)).tolist(), 1000]
    lengths[5], lengths[50] = 40, 300
    given, picked = weights(kind, lengths, 1000), [5, 50, 99, *range(6, 10)]
    whole = chain(given, lengths)
    few = [each[picked] if len(each) == 100 else each for each in given]
    with torch.no_grad():
        samples = whole.sample((2,))
        assert whole.log_prob(samples).isfinite().all()
    # With so little padding, those are swept together.
    found = [each[picked] for each in (*answers(whole), whole.log_prob(samples).T)]
    alone = chain([torch.cat([each, *[each[2:3]] * 3]) if len(each) == 7 else each for each in few],
                  [lengths[at] for at in [*picked, 99, 99, 99]])  # fmt: skip
    expected = *answers(alone), alone.log_prob(samples[:, [*picked, 99, 99, 99]]).T
    expected = [each[:7] for each in expected]
    torch.testing.assert_close(with_gradients(found, given), with_gradients(expected, given))


@main_kinds
def test_no_path_and_nan_stay_in_their_sequence(kind):
    lengths = [4, 4, 3]
    given = weights(kind, lengths)
    good = answers(chain(given, lengths))
    with torch.no_grad():
        given[0][0, 2 if kind != "segments" else 0], given[0][1, 2, ..., 0] = -math.inf, math.nan
    spoiled = chain(given, lengths)
    total, marginals, entropy, log_prob, mode, *filtered = found = answers(spoiled)
    assert total[0] == log_prob[0] == -math.inf and entropy[0] == 0 and not marginals[0].any()
    assert total[1].isnan() and log_prob[1].isnan() and entropy[1].isnan()
    assert (torch.cat([mode[:2], spoiled.sample()[:2]]) == (-1 if filtered else 0)).all()
    torch.testing.assert_close([each[2] for each in found], [each[2] for each in good])
    for rows in filtered:
        torch.testing.assert_close(rows[:2, :2], good[-1][:2, :2])
        assert not rows[0, 2:].any() and rows[1, 2:].isnan().all()
    for each in filter(lambda each: each.requires_grad, found):
        gradients = torch.autograd.grad(each[[0, 2]].sum(), given, materialize_grads=True)
        assert all(gradient.isfinite().all() for gradient in gradients)
        assert not gradients[0][1].any() and (each is found[-1] or not gradients[0][0].any())


def test_a_forbidden_value_has_no_probability_and_no_gradient():
    given = weights("shared", [2], 2)
    log_prob = chain(given, None).log_prob(torch.tensor([[0, 1]]))
    assert log_prob.item() == -math.inf
    assert not any(each.any() for each in torch.autograd.grad(log_prob, given))


@main_kinds
@pytest.mark.parametrize(("lengths", "steps"), [([], 3), ([0, 0], 0), ([1, 0], 1)])
def test_empty_shapes(kind, lengths, steps):
    given = weights(kind, lengths, steps)
    found = chain(given, lengths)
    total, marginals, *_ = with_gradients(answers(found), given)
    assert marginals.shape == given[0].shape and (total == 0).tolist() == [not n for n in lengths]
    assert found.log_prob(found.sample((2, 0))).shape == (2, 0, len(lengths))


@main_kinds
def test_shapes_broadcast_as_in_torch(kind):
    given = weights(kind)
    found, one = chain(given), chain([each[:1] if len(each) == 5 else each for each in given], None)
    assert isinstance(found, torch.distributions.Distribution)
    assert found.sample((7, 2)).shape == (7, 2, *found.batch_shape, *found.event_shape)
    wider = found.expand((2, 5))
    samples = wider.sample((30,))
    assert samples.shape[:3] == (30, 2, 5) and not torch.equal(*samples.unbind(1))
    torch.testing.assert_close(wider.log_prob(samples), found.log_prob(samples))
    torch.testing.assert_close(answers(wider), [torch.stack([x, x]) for x in answers(found)])
    samples = one.expand((6,))()
    expected = torch.cat([one.log_prob(each) for each in samples])
    torch.testing.assert_close(one.log_prob(samples), expected)
    joint = torch.distributions.Independent(found, 1)
    torch.testing.assert_close(joint.log_prob(found.mode), found.log_prob(found.mode).sum())
    with pytest.raises(RuntimeError, match="expanded size"):
        found.expand((4,))


@main_kinds
def test_types_strides_modes_and_copies(kind):
    half = weights(kind, dtype=torch.bfloat16)
    wide = [each.detach().float().requires_grad_() for each in half]
    expected = answers(chain(wide))
    torch.testing.assert_close(answers(chain(half)), expected)
    assert with_gradients([chain(half).log_partition], half)[1].dtype == torch.bfloat16
    found = chain([each.transpose(0, -1).contiguous().transpose(0, -1).detach() for each in wide])
    for context in torch.inference_mode(), torch.autocast("cpu"), lattice.memory_budget(100):
        with context:
            torch.testing.assert_close(answers(found), expected)
    for twin in copy.deepcopy(found), pickle.loads(pickle.dumps(found)):
        torch.testing.assert_close(answers(twin), expected)


@main_kinds
def test_a_chain_that_is_kept_follows_its_parameters(kind):
    given = weights(kind)
    kept = chain(given)
    for _ in range(2):
        kept.log_partition.sum().backward()
        with torch.no_grad():
            given[1].mul_(2)
        torch.testing.assert_close(answers(kept), answers(chain(given)))


def summary(scores, transitions, lengths):
    results = answers(chain([scores, transitions, *scores.new_ones(2, 3)], lengths))
    return sum(each.double().sin().view(len(each), -1).sum(1) for each in results)


@main_kinds
def test_torch_func(kind):
    batches = [[*weights(kind, [4] * 5)[:2], torch.randint(5, (5,))] for _ in range(2)]
    for axes in (0, 0, 0), (0, None, None), (None, 0, None), (None, None, 0):
        mixed = [[x if axis == 0 else y for x, y, axis in zip(each, batches[0], axes, strict=True)]
                 for each in batches]  # fmt: skip
        given = [
            torch.stack(x) if axis == 0 else x[0] for *x, axis in zip(*mixed, axes, strict=True)
        ]
        gradient = torch.func.grad(lambda *x: summary(*x).sum(), (0, 1))
        expected = [torch.autograd.grad(summary(*each).sum(), each[:2]) for each in mixed]
        expected = tuple(map(torch.stack, zip(*expected, strict=True)))
        torch.testing.assert_close(torch.vmap(gradient, axes)(*given), expected)


@main_kinds
@pytest.mark.slow
def test_compiles_whole_with_changing_shapes(kind):
    torch.compiler.reset()
    compiled = torch.compile(summary, fullgraph=True, backend="aot_eager")
    for at, (size, steps) in enumerate([(5, 7), (6, 9), (8, 11)]):
        lengths = torch.randint(steps + 1, (size,))
        given = weights(kind, lengths.tolist(), steps)[:2]
        with torch.compiler.set_stance("fail_on_recompile" if at > 1 else "default"):
            found = with_gradients([compiled(*given, lengths)], given)
        torch.testing.assert_close(found, with_gradients([summary(*given, lengths)], given))


def test_bad_input_is_named():
    scores, moves = torch.zeros(2, 4, 3), torch.zeros(3, 3)
    faults = [
        ((scores[0], moves), {}, r"scores must have shape \[B, T, S\]"),
        ((scores, moves[:2]), {}, r"transitions has shape \[2, 3\].* need \[3, 3\] or \[2, 3, 3\]"),
        ((scores, moves.expand(3, 3, 3)), {}, r"transitions has shape \[3, 3, 3\]"),
        ((scores, moves.expand(2, 4, 3, 3)), {}, r"or \[2, 3, 3, 3\]"),
        ((scores, moves.expand(3, 3, 3, 3)), {}, r"transitions has shape \[3, 3, 3, 3\]"),
        ((scores, moves.long()), {}, "transitions must be a dense float32"),
        ((scores, moves, moves), {}, r"start has shape \[3, 3\]"),
        ((scores, moves, None, moves[0, :2]), {}, r"final has shape \[2\]"),
        ((scores, moves), {"lengths": [4, 5]}, r"lengths\[1\] is 5, but scores has 4 steps"),
        ((scores, moves, moves[0]), {"previous": moves[0]}, "give one"),
    ]
    for arguments, options, message in faults:
        with pytest.raises(InputError, match=message):
            MarkovChain(*arguments, **options)
    with pytest.raises(InputError, match="needs a duration"):
        SemiMarkovChain(torch.zeros(2, 4, 0, 3), moves)
    found = MarkovChain(scores, moves)
    for value, message in [
        ([[0] * 4, [0, 1, -1, -1]], "sequence 1 must have one of the states"),
        ([[0, 3, 0, 0], [0] * 4], "sequence 0 must have one of the states"),
        ([[0] * 3] * 2, r"value must have shape \[..., 2, 4\]"),
        ([[0] * 4] * 3, r"value must have shape \[..., 2, 4\]"),
        (scores[:, :, 0], "value must hold integers"),
    ]:
        with pytest.raises(InputError, match=message):
            found.log_prob(torch.as_tensor(value))
    wild = MarkovChain(scores, moves, lengths=[4, 2**62], validate=False)
    assert wild.log_prob(torch.tensor([[0] * 4, [2**62] * 4])).tolist() == [
        pytest.approx(-math.log(81)),
        -math.inf,
    ]


def test_only_masks_of_segmentations_are_values():
    scores = torch.zeros(1, 3, 2, 1)
    masks = torch.tensor([*itertools.product([0, 1], repeat=6)]).view(-1, 1, 3, 2, 1)
    logs = SemiMarkovChain(scores, torch.zeros(1, 1), validate=False).log_prob(masks.bool())
    assert logs.isfinite().sum() == 3 and logs.exp().sum() == pytest.approx(1)
    found = SemiMarkovChain(scores, torch.zeros(1, 1))
    for wrong in masks[0], found.marginals, found.mode * 2, -found.mode:
        with pytest.raises(InputError, match=r"sequence 0 must have .* one segment"):
            found.log_prob(wrong)


@main_kinds
def test_as_a_site_in_pyro(kind):
    """The guide is the exact posterior, so each draw gives the exact evidence."""
    pyro = pytest.importorskip("pyro")
    prior = [each.detach() for each in weights(kind)]
    evidence = torch.randn_like(prior[0])
    posterior = [prior[0] + evidence, *prior[1:]]
    exact = (chain(posterior).log_partition - chain(prior).log_partition).sum().item()
    own = type(chain(prior))
    mixed = type("Mixed", (own, pyro.distributions.torch_distribution.TorchDistributionMixin), {})

    def model(site):
        with pyro.plate("sequences", 5):
            value = pyro.sample("value", site(*prior, LENGTHS))
            mask = value if own is SemiMarkovChain else value[..., None] == torch.arange(STATES)
            pyro.factor("seen", (mask * evidence).flatten(1 - evidence.dim()).sum(-1))

    def guide(site):
        with pyro.plate("sequences", 5):
            pyro.sample("value", site(*posterior, LENGTHS))

    for site in own, mixed:
        elbo = pyro.infer.Trace_ELBO(3, max_plate_nesting=1, vectorize_particles=site is mixed)
        assert -elbo.loss(model, guide, site) == pytest.approx(exact)

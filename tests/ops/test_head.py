"""The head against plain logits in fp64, on every route."""

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from packtrain import linear_cross_entropy, token_logprobs
from packtrain.ops import logsumexp
from packtrain.ops.accumulate import Accumulator
from packtrain.ops.head import Head
from packtrain.ops.head_plan import Plan, Sizes, cheapest_plan
from packtrain.ops.tiles import Logits, ReferenceTiles
from tests.support import ranks, workers
from tests.support.oracle import error
from tests.support.peak import PeakBytes
from tests.support.routes import Route

WIDTH = 72  # no multiple of a matmul's depth
BY_SPANS = Plan(rows=1000, columns=256)

on_both_plans = pytest.mark.parametrize("plan", [None, BY_SPANS], ids=["stored", "by_spans"])
quick_only_on_the_reference = pytest.mark.parametrize(
    "head_route",
    ["reference", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ampere", "hopper"))],
    indirect=True,
)


@pytest.fixture(autouse=True)
def narrow_reference_tiles(monkeypatch):
    monkeypatch.setattr(logsumexp, "ReferenceTiles", lambda: ReferenceTiles(columns=200))


def problem(route, rows=70, vocabulary=601, width=WIDTH):
    targets = torch.randint(vocabulary, (rows,), generator=torch.Generator().manual_seed(2)).to(route.device)
    targets[0], targets[-1] = 0, vocabulary - 1
    return route.normal(rows, width, seed=0), route.normal(vocabulary, width, seed=1, scale=3 / width**0.5), targets


def eager(hidden, weight, targets, bias=None, softcap=None, temperature=1.0):
    logits = torch.nn.functional.linear(hidden, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    logprobs = (logits / temperature).log_softmax(-1)
    return logprobs.gather(-1, targets[..., None])[..., 0], -(logprobs.exp() * logprobs).sum(-1)


def check_every_route(
    route, hidden, weight, targets, bias=None, plan=None, scratch_bytes=None, tolerance=1e-5, **options
):
    row_weights = torch.linspace(-1, 2, len(hidden), device=route.device)

    def head(weight, bias):
        return Head(Logits(weight, bias, **options), scratch_bytes=scratch_bytes, plan=plan)

    def plain(hidden, weight, bias):
        return eager(hidden, weight, targets, bias, **options)

    def fused(hidden, weight, bias):
        return head(weight, bias).token_loss(hidden, targets, lambda part, span: (part * row_weights[span]).sum())[0]

    def like(hidden):
        return weight.to(hidden), None if bias is None else bias.to(hidden)

    for ours, reference in [
        (lambda h, w, b: head(w, b).logprobs(h, targets)[0], lambda *inputs: plain(*inputs)[0]),
        (lambda h, w, b: head(w, b).logprobs(h, targets, entropy=True), plain),
        (fused, lambda *inputs: (plain(*inputs)[0] * row_weights).sum()),
    ]:
        route.check(ours, reference, hidden, weight, bias, tolerance=tolerance)
        frozen = [lambda hidden, each=each: each(hidden, *like(hidden)) for each in (ours, reference)]
        route.check(*frozen, hidden, tolerance=tolerance)


def test_each_token_gets_its_own_upstream_weight(head_route):
    check_every_route(head_route, *problem(head_route))


@on_both_plans
@pytest.mark.parametrize("rows", [19, pytest.param(70, marks=pytest.mark.full)])  # the interpreter is slow on each row
def test_bias_softcap_and_temperature_give_the_models_own_logits(head_route, plan, rows):
    bias = head_route.normal(601, seed=5)
    check_every_route(head_route, *problem(head_route, rows), bias, plan, softcap=6.0, temperature=0.6)


@quick_only_on_the_reference
@pytest.mark.parametrize("plan", [Plan(5, 513), Plan(5, 256)])  # the last span is one column
def test_blocks_change_nothing(head_route, plan):
    check_every_route(head_route, *problem(head_route, rows=11, vocabulary=513), plan=plan)


@quick_only_on_the_reference
def test_a_budget_too_small_for_anything_takes_a_row_at_a_time(head_route):
    check_every_route(head_route, *problem(head_route, rows=7, vocabulary=300), scratch_bytes=1, softcap=6.0)


@pytest.mark.parametrize("plan", [None, Plan(5, 601), pytest.param(Plan(5, 64), marks=pytest.mark.slow)])
@pytest.mark.parametrize("some_rows", [False, True])
def test_the_weights_gradient_is_added_to_its_accumulator(head_route, plan, some_rows):
    hidden, weight, targets = problem(head_route, rows=9)
    bias, row_weights = head_route.normal(601, seed=5), torch.linspace(-1, 2, 9, device=head_route.device)
    numbers = torch.arange(0, 600, 7 if some_rows else 1, device=head_route.device)
    targets[1:4] = torch.tensor([7, 595, 596])
    exact = weight.double().requires_grad_()
    logprobs, entropy = eager(hidden.double(), exact, targets, bias.double())
    ((2 * logprobs + entropy) * row_weights).sum().backward()

    expected = exact.grad[numbers] if some_rows else exact.grad
    accumulator = Accumulator(torch.ones_like(expected, dtype=torch.float32), numbers if some_rows else None)
    head = Head(Logits(weight.requires_grad_(), bias), plan=plan, accumulator=accumulator)
    head.token_loss(hidden, targets, lambda part, span: part @ row_weights[span])[0].backward()
    head.logprobs(hidden, targets)[0].backward(row_weights)
    head.logprobs(hidden, targets, entropy=True)[1].backward(row_weights)
    assert weight.grad is None
    assert error(accumulator.grad_sum - 1, expected) < (6e-3 if head_route.dtype == torch.bfloat16 else 1e-5)


@pytest.mark.parametrize("trained", [False, True])
def test_a_second_backward_pass_does_without_what_the_first_used_up(trained):
    hidden, weight, targets = problem(Route("reference"))
    logprobs, _ = Head(Logits(weight.requires_grad_(trained))).logprobs(hidden.requires_grad_(), targets)
    first, second = (torch.autograd.grad(logprobs.sum(), hidden, retain_graph=True)[0] for _ in range(2))
    assert error(second, first) < 1e-6


@pytest.mark.parametrize("vocabulary", [96, 512])
def test_vocabularies_with_no_whole_tile_or_no_ragged_one(head_route, vocabulary):
    hidden, weight, targets = problem(head_route, rows=9, vocabulary=vocabulary)
    head_route.check(lambda h, w: token_logprobs(h, w, targets), lambda h, w: eager(h, w, targets), hidden, weight)


def test_more_rows_than_one_band(head_route, monkeypatch):
    monkeypatch.setattr("packtrain.ops.triton.tiles._BAND", 2)
    hidden, weight, targets = problem(head_route, rows=300, vocabulary=272)
    head_route.check(lambda h, w: token_logprobs(h, w, targets), lambda h, w: eager(h, w, targets), hidden, weight)


def test_a_width_that_descriptors_cannot_take(head_route):
    check_every_route(head_route, *problem(head_route, rows=9, width=19))


@pytest.mark.parametrize("vocabulary", [50_257, 184_448])
def test_columns_past_the_end_count_for_nothing_when_all_logits_are_negative(head_route, vocabulary):
    if head_route.device == "cpu" and head_route.name != "reference":
        vocabulary = 1024 + vocabulary % 256  # the same ragged tile; the interpreter is slow
    hidden, weight, targets = problem(head_route, rows=5, vocabulary=vocabulary)
    hidden[:, 0], weight[:, 0] = 8, -8
    assert (hidden @ weight.T).max() < -30
    head_route.check(
        lambda h, w: token_logprobs(h, w, targets), lambda h, w: eager(h, w, targets), hidden, weight, tolerance=1e-4
    )


def test_the_merge_takes_more_tiles_than_it_holds_at_once(head_route):
    partials = head_route.normal(3, 300, 19, seed=0).float()
    partials[0], partials[1] = partials[0] * 5 - 500, partials[1].abs()
    shift, total, moment = logsumexp.tiles_for(partials.to(head_route.dtype)).merge(partials).double()
    shifts, sums, moments = partials.double()
    weights = (shifts - shift).exp()
    assert error(shift + total.log(), (shifts + sums.log()).logsumexp(0)) < 1e-6
    assert error(moment, (weights * (moments + (shifts - shift) * sums)).sum(0)) < 1e-5


@pytest.mark.parametrize(
    ("gap", "plan"), [(40, None), (200, None), pytest.param(200, BY_SPANS, marks=pytest.mark.slow)]
)
def test_a_target_far_below_the_top_logit(head_route, gap, plan):
    hidden, weight, targets = problem(head_route, rows=12)
    hidden[:, 0], weight[:, 0] = 0, 0
    hidden[::2, 0], weight[[7, 300, 301, 599], 0] = gap / 8, 8  # in several tiles, and for only some of the rows
    assert eager(hidden.double(), weight.double(), targets)[0].min() < -gap
    check_every_route(head_route, hidden, weight, targets, plan=plan, tolerance=1e-4)


@on_both_plans
def test_a_target_with_probability_near_one(head_route, plan):
    hidden, weight, targets = problem(head_route, rows=12)
    hidden = (weight[targets] * 5).requires_grad_()
    logprobs, entropy = Head(Logits(weight), plan=plan).logprobs(hidden, targets, entropy=True)
    logprobs.sum().backward()

    logits = hidden.detach().double() @ weight.double().T
    odds = (logits - logits.gather(1, targets[:, None])).exp().scatter(1, targets[:, None], 0)
    assert odds.sum(1).min() < 1e-12  # 1 - p is lost in fp32
    gradient = (odds.sum(1, keepdim=True) * weight[targets] - odds @ weight.double()) / (1 + odds.sum(1, keepdim=True))
    assert (logprobs < 0).all()
    assert (entropy >= 0).all()
    assert (logprobs / -odds.sum(1).log1p() - 1).abs().max() < 1e-4
    tolerance = 1e-2 if head_route.dtype == torch.bfloat16 else 1e-4
    assert max(map(error, hidden.grad, gradient)) < tolerance


def test_tokens_banned_by_the_bias_count_for_nothing(head_route):
    hidden, weight, targets = problem(head_route, rows=6)
    targets, bias = targets % 100, torch.zeros(601).to(weight)
    bias[100:] = -torch.inf
    head_route.check(
        lambda h: token_logprobs(h, weight, targets, bias, softcap=None),
        lambda h: eager(h, weight[:100].to(h), targets),
        hidden,
    )


def test_nothing_to_score_gives_zero_loss_and_gradient(head_route):
    hidden, weight, targets = problem(head_route, rows=4)
    for reduction in ("mean", "sum", "none"):
        inputs = hidden.requires_grad_(), weight.requires_grad_()
        loss = linear_cross_entropy(*inputs, torch.full_like(targets, -100), reduction=reduction).sum()
        assert loss == 0
        assert all((gradient == 0).all() for gradient in torch.autograd.grad(loss, inputs))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_weight_shows_in_the_loss(head_route, value):
    hidden, weight, targets = problem(head_route, rows=4)
    hidden[:, 3], weight[333, 3] = 1, value
    assert not token_logprobs(hidden, weight, targets).logprobs.isfinite().any()


def test_the_error_in_bf16_stays_flat_over_many_chunks():
    hidden, weight, targets = (each.cpu() for each in problem(Route("reference"), rows=400, vocabulary=50))
    hidden, weight = hidden.abs().bfloat16(), weight.bfloat16().requires_grad_()
    exact = weight.detach().double().requires_grad_()
    eager(hidden.double(), exact, targets)[0].sum().backward()
    errors = []
    for rows in (400, 1, 200):
        loss, _ = Head(Logits(weight), plan=Plan(rows, 50)).token_loss(hidden, targets, lambda p, _: p.sum())
        errors.append(error(torch.autograd.grad(loss, weight)[0], exact.grad))
    assert errors[1] < 1.1 * errors[0] < 4e-3
    assert errors[0] < errors[2] < 1.5 * errors[0]  # two chunks are summed in bf16, which is one more rounding


@pytest.mark.parametrize(
    ("trains_hidden", "trains_weight", "fused", "plan", "matmuls"),
    [
        (False, False, False, None, 1),
        (True, False, False, Plan(30, 601), 2),
        (True, False, True, Plan(30, 601), 2),
        (True, False, False, BY_SPANS, 3),
        (True, True, True, Plan(30, 601), 3),
        (True, True, False, None, 3),
        (True, True, False, Plan(30, 601), 4),
        (True, True, True, BY_SPANS, 4),
    ],
)
def test_the_number_of_vocabulary_sized_matmuls(trains_hidden, trains_weight, fused, plan, matmuls):
    hidden, weight, targets = problem(Route("reference"))
    head, hidden = Head(Logits(weight.requires_grad_(trains_weight)), plan=plan), hidden.requires_grad_(trains_hidden)
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        loss = head.token_loss(hidden, targets, lambda p, _: p.sum())[0] if fused else head.logprobs(hidden, targets)[0]
        if trains_hidden:
            loss.sum().backward()
    assert counter.get_total_flops() == matmuls * 2 * len(hidden) * weight.numel()


@pytest.mark.parametrize(
    ("mebibytes", "plan"), [(1536, Plan(4096, 184_448)), (400, Plan(1024, 184_448)), (128, Plan(8192, 4096))]
)
def test_a_small_budget_cuts_the_vocabulary_and_a_large_one_the_rows(mebibytes, plan):
    from packtrain.ops.triton.tiles import TritonTiles

    hopper = TritonTiles(rows=128, columns=256, depth=64, stages=3, warps=8, programs_per_multiprocessor=1)
    sizes = Sizes(rows=8192, width=1024, vocabulary=184_448, trained=184_448, itemsize=2, tiles=hopper)
    assert cheapest_plan(sizes, mebibytes << 20, have_statistics=False)[:2] == plan[:2]


def test_large_batches_allocate_scratch_of_one_size():
    sizes = [Sizes(rows, 1024, 50_000, 50_000, 2, ReferenceTiles()) for rows in range(100, 9000, 100)]
    most = sizes[0].most_rows(1024 << 20, 50_000)
    scratches = [each.plan(1024 << 20, 50_000).scratch(torch.empty(each.rows, 1, device="meta")) for each in sizes]
    large = [each for each, size in zip(scratches, sizes, strict=True) if size.rows > 0.8 * most]
    large = [each for each in large if len(each) <= most - most % 128]  # a single block may take the last few rows too
    assert len({len(each) for each in large}) > 5
    assert len({each.untyped_storage().nbytes() for each in large}) == 1
    assert scratches[0].untyped_storage().nbytes() < 1.01 * scratches[0].nbytes


@quick_only_on_the_reference
@pytest.mark.parametrize("budget", [170_000, 500_000])
@pytest.mark.parametrize("use", ["token_loss", "logprobs", "entropy", "some_rows", "frozen"])
def test_the_peak_stays_within_the_budget(head_route, use, budget):
    hidden, weight, targets = problem(head_route, rows=60, vocabulary=1500, width=16)
    numbers = torch.arange(900, 1500, device=head_route.device) if use == "some_rows" else None
    accumulator = Accumulator(torch.zeros_like(weight if numbers is None else weight[numbers]).float(), numbers)
    head = Head(
        Logits(weight.requires_grad_(use != "frozen"), softcap=6.0), scratch_bytes=budget, accumulator=accumulator
    )
    hidden.requires_grad_()
    with PeakBytes(interpreted=head_route.device == "cpu" and head_route.name != "reference") as memory:
        if use in ("token_loss", "some_rows"):
            head.token_loss(hidden, targets, lambda part, _: part.sum())[0].backward()
        else:
            head.logprobs(hidden, targets, entropy=True)[use == "entropy"].sum().backward()
    assert budget / 4 < memory.peak - hidden.nbytes <= budget


@pytest.mark.parametrize("function", [linear_cross_entropy, token_logprobs])
def test_the_public_functions_keep_to_their_budget(function):
    hidden, weight, targets = problem(Route("reference"), rows=300, vocabulary=3000, width=8)
    peaks = []
    for budget in (1 << 20, None):
        with PeakBytes() as memory:
            result = function(hidden.requires_grad_(), weight.requires_grad_(), targets, scratch_bytes=budget)
            torch.autograd.grad(tree_leaves(result)[0].sum(), (hidden, weight))
        peaks.append(memory.peak - hidden.nbytes - weight.nbytes)
    assert peaks[0] <= 1 << 20 < peaks[1]


def test_a_vocabulary_split_over_two_ranks_equals_a_whole_one(tmp_path):
    hidden, weight, targets = (each.cpu() for each in problem(Route("reference")))
    hidden[:4] *= 20  # overflows on one rank or both
    first, second = ranks.spawn(workers.split_vocabulary, 2, tmp_path, hidden, weight, targets)
    hidden, weight = hidden.double().requires_grad_(), weight.double().requires_grad_()
    logprobs, entropy = eager(hidden, weight, targets)
    (logprobs + 0.3 * entropy).sum().backward()
    for results in (first, second):
        assert max(map(error, results[:3], (logprobs, entropy, hidden.grad))) < 1e-5
    assert error(torch.cat([first[3], second[3]]), weight.grad) < 1e-5

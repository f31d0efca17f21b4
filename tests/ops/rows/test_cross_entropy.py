"""Cross-entropy against float64 and stock."""

import functools

import jobs
import pytest
import torch
import torch.nn.functional as F
from row_cases import DTYPES, LONG_SHAPES, SHAPES, VIEWS, check, randn, served, with_special_rows

import dsl_kernels
from dsl_kernels import cutedsl

pytestmark = pytest.mark.gpu
BOTH = ["cross_entropy", "cross_entropy_backward"]
each_reduction = pytest.mark.parametrize("reduction", ["none", "mean", "sum"])


def targets_for(logits, ignored=-100):
    """Every third is ignored."""
    shape = (logits.shape[0], *logits.shape[2:]) if logits.ndim > 1 else ()
    number = torch.arange(1, torch.Size(shape).numel() + 1, device="cuda").view(shape)
    return (number * 7919 % logits.shape[min(1, logits.ndim - 1)]).where(number % 3 != 0, ignored)


def check_loss(logits, target=None, weight=None, **options):
    def loss(x, t):
        return F.cross_entropy(x, t, None if weight is None else weight.to(x.dtype), **options)

    return check(BOTH, loss, logits, targets_for(logits) if target is None else target)


@each_reduction
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_vocabulary(dtype, reduction, each_card):
    for shape in SHAPES + LONG_SHAPES:
        check_loss(randn(*shape, dtype=dtype, scale=3), reduction=reduction)


@each_reduction
@pytest.mark.parametrize("smoothing", [0.0, 0.1, 1.0])
@pytest.mark.parametrize("weighted", [False, True])
def test_class_weights_and_label_smoothing(weighted, smoothing, reduction):
    for (rows, n), dtype in (
        ((1031, 5), DTYPES[0]),
        ((33, 197), DTYPES[1]),
        ((5, 70_001), DTYPES[0]),
    ):
        weight = randn(n, dtype=dtype).abs() if weighted else None
        logits = randn(rows, n, dtype=dtype, mean=100)
        options = {"ignore_index": 2, "label_smoothing": smoothing, "reduction": reduction}
        check_loss(logits, targets_for(logits, ignored=2), weight, **options)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_infinities_and_nans(smoothing):
    for n in 3, 197, 70_001:
        logits = with_special_rows(randn(9, n))
        logits[5] = 0  # With smoothing, only the order of additions would decide if it overflows.
        for target in torch.full((9,), n - 1), torch.full((9,), -100):
            check_loss(logits, target.cuda(), reduction="none", label_smoothing=smoothing)


@each_reduction
def test_a_batch_that_is_all_ignored(reduction):
    target = torch.full((8,), -100, device="cuda")
    loss, gradient = check_loss(randn(8, 100), target, reduction=reduction)
    assert loss.isnan().all() == (reduction == "mean") and not gradient.any()


@pytest.mark.parametrize("view", list(VIEWS)[:3])
def test_views_are_read_in_place(view):
    for n in 40, 30_001:
        check_loss(VIEWS[view](randn(60, n, dtype=torch.bfloat16)))


@each_reduction
def test_other_ranks_and_strided_targets(reduction):
    logits = randn(4, 9, 301)[:, :-1].transpose(1, 2)
    check_loss(logits, targets_for(logits).t().contiguous().t(), reduction=reduction)
    if reduction != "mean":
        check_loss(randn(301), reduction=reduction)


@each_reduction
def test_one_unbatched_row_whose_target_is_ignored(reduction):
    def run():
        logits = randn(301).requires_grad_()
        loss = F.cross_entropy(logits, torch.tensor(-100, device="cuda"), reduction=reduction)
        return loss, *torch.autograd.grad(loss, logits)

    stock = run()
    with cutedsl.enabled(ops="cross_entropy"):
        torch.testing.assert_close(run(), stock, equal_nan=True)


@each_reduction
def test_the_gradient_of_transposed_logits_has_stocks_strides(reduction):
    logits = randn(4, 9, 301).transpose(1, 2).requires_grad_()

    def gradient():
        return torch.autograd.grad(
            F.cross_entropy(logits, target, reduction=reduction).sum(), logits
        )

    target = targets_for(logits)
    stock = gradient()
    with served("cross_entropy"):
        torch.testing.assert_close(gradient(), stock, check_stride=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("n", [40, 50_257])
def test_a_scaled_loss_with_its_graph_retained_and_then_freed(n, reduction, dtype):
    logits = randn(37, n, dtype=dtype).requires_grad_()
    target = targets_for(logits)
    wide = logits.detach().double().requires_grad_()
    (exact,) = torch.autograd.grad(F.cross_entropy(wide, target, reduction=reduction), wide)
    with served("cross_entropy_backward"):
        for last in 1.0, 1000.0, 1.0, 1000.0, 1.0, 1000.0:
            loss = F.cross_entropy(logits, target, reduction=reduction)
            for scale, retains in (300.0, True), (1.0, True), (last, False):
                given = torch.full_like(loss, scale)
                (found,) = torch.autograd.grad(loss, logits, given, retain_graph=retains)
                bound = max(2 * torch.finfo(dtype).eps, 1e-5)
                torch.testing.assert_close(
                    found.double(), exact * scale, rtol=bound, atol=1e-7 * scale
                )


def test_a_float32_loss_of_narrow_logits():
    def of_a_copy(x, t):
        return F.cross_entropy(x.to(torch.promote_types(x.dtype, torch.float32)), t)

    logits = randn(33, 50257, dtype=torch.bfloat16)
    direct = functools.partial(dsl_kernels.cross_entropy, dtype=torch.float32)
    check(BOTH, direct, logits, targets_for(logits), stock_function=of_a_copy)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_autocast_gives_a_float32_loss(smoothing):
    logits, weight = randn(33, 1000, dtype=torch.bfloat16), randn(1000).abs()

    def loss(x, t):
        with torch.autocast("cuda", torch.bfloat16):
            w = weight.double() if x.dtype == torch.float64 else weight
            return F.cross_entropy(x, t, w, label_smoothing=smoothing)

    assert check(BOTH, loss, logits, targets_for(logits))[0].dtype == torch.float32


def test_nothing_of_the_size_of_the_logits_is_kept_but_the_gradient():
    logits = randn(512, 50257).requires_grad_()
    target = targets_for(logits)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with served(*BOTH):
        F.cross_entropy(logits, target).backward()
    assert torch.cuda.max_memory_allocated() - before < 1.05 * logits.nbytes


def test_a_target_out_of_range_is_a_device_side_assertion():
    code = """
import os, torch, dsl_kernels
loss = dsl_kernels.cross_entropy(torch.randn(2, 9).cuda(), torch.tensor([1, 1 << 40]).cuda())
try:
    loss.item()
except RuntimeError as error:
    print(error, flush=True)
os._exit(0)
"""
    output = "".join(jobs.start("-c", code).communicate())
    assert "device-side assert" in output and "cross_entropy" in output

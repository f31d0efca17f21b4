"""The output projection with its loss, against the two apart."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from witness import served

from dsl_kernels import linear_cross_entropy
from dsl_kernels.ops.linear_cross_entropy import chunks

ROWS, WIDTH, CLASSES = 150, 32, 200
each_reduction = pytest.mark.parametrize("reduction", ["none", "mean", "sum"])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(chunks, "LEAST_ROWS", 16)
    monkeypatch.setattr(chunks, "LEAST_LOGITS", 0)
    torch.manual_seed(0)
    return request.param


def apart(x, w, target, linear_bias=None, scale=None, softcap=None, weight=None, **options):
    logits = F.linear(x, w, linear_bias) * (scale or 1)
    logits = (logits / softcap).tanh() * softcap if softcap else logits
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(end_dim=-2)
    weight = None if weight is None else weight.to(logits.dtype)
    out = F.cross_entropy(logits, target.flatten(), weight, **options)
    return out.view(target.shape) if out.ndim else out


def inputs(device, dtype=torch.float64):
    """x, the weight, the bias, and targets of which a third are ignored."""
    shapes = (3, ROWS // 3, WIDTH), (CLASSES, WIDTH), (CLASSES,)
    floats = [torch.randn(each, device=device).to(dtype) / 2 for each in shapes]
    target = torch.randint(CLASSES, shapes[0][:2], device=device)
    return *floats, target.where(torch.rand(target.shape, device=device) > 1 / 3, -100)


def passes(function, x, w, bias, target, factor=0.3, **options):
    """Each row's loss has a factor of its own."""
    leaves = [each.detach().requires_grad_() for each in (x, w, bias)]
    out = function(*leaves[:2], target, linear_bias=leaves[2], **options)
    factors = factor * torch.linspace(1, 2, out.numel(), device=out.device).view(out.shape)
    return [out.detach(), *torch.autograd.grad(out, leaves, factors.to(out.dtype))]


@each_reduction
@pytest.mark.parametrize(
    "options", [{}, {"scale": 0.25, "softcap": 1.5}, {"label_smoothing": 0.1, "weight": None}]
)
def test_it_is_the_loss_of_the_projection(options, reduction, device):
    given, options = inputs(device), options | {"reduction": reduction}
    if "weight" in options:
        options["weight"] = torch.rand(CLASSES, dtype=torch.float64, device=device)
    found, expected = (passes(f, *given, **options) for f in (linear_cross_entropy, apart))
    torch.testing.assert_close(found, expected)


@each_reduction
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bits_are_as_accurate_as_stocks(dtype, reduction, device):
    """float16 has a loss scale, without which most of a mean's slopes would be lost."""
    *floats, target = inputs(device, dtype)
    options = {"reduction": reduction, "factor": 1000 if reduction == "mean" else 0.3}
    exact = passes(apart, *(each.double() for each in floats), target, **options)
    ours, stock = (passes(f, *floats, target, **options) for f in (linear_cross_entropy, apart))
    for x, y, wanted in zip(ours, stock, exact, strict=True):
        assert x.dtype == y.dtype
        assert (x - wanted).norm() <= 1.1 * (y - wanted).norm() + 1e-6 * wanted.norm()


@each_reduction
def test_autocast_narrows_the_products_and_not_the_gradients(reduction, device):
    given = inputs(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        found, expected = (
            passes(f, *given, reduction=reduction) for f in (linear_cross_entropy, apart)
        )
    torch.testing.assert_close(found[0], expected[0], rtol=1e-3, atol=0.02)
    for x, y in zip(found, expected, strict=True):
        assert x.dtype == torch.float32 and (x - y).norm() < 0.01 * y.norm()


@each_reduction
def test_the_bits_are_the_same_without_gradients(reduction, device):
    x, w, bias, target = given = inputs(device, torch.bfloat16)
    found = linear_cross_entropy(x, w, target, linear_bias=bias, reduction=reduction)
    assert torch.equal(found, passes(linear_cross_entropy, *given, reduction=reduction)[0])


@each_reduction
@pytest.mark.parametrize("rows", [0, 5])
def test_with_no_row_to_count_it_is_as_in_stock(rows, reduction, device):
    x, w, bias, target = inputs(device)
    given = x[0, :rows], w, bias, torch.full_like(target[0, :rows], -100)
    found, expected = (
        passes(f, *given, reduction=reduction) for f in (linear_cross_entropy, apart)
    )
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize(("reduction", "products"), [("mean", 3), ("none", 4)])
def test_only_the_rows_that_count_are_multiplied(reduction, products, monkeypatch):
    monkeypatch.setattr("dsl_kernels.runtime.dispatch.tensors.are_plain", lambda given: True)
    given = inputs("cpu")
    with FlopCounterMode(display=False) as counter:
        passes(linear_cross_entropy, *given, reduction=reduction)
    rows = (given[3] != -100).sum()
    assert counter.get_total_flops() == products * 2 * rows * WIDTH * CLASSES


@each_reduction
def test_what_stock_does_not_keep_may_change_before_the_backward(reduction, device):
    x, w, bias, target = inputs(device)
    grads = []
    for function in linear_cross_entropy, apart:
        hidden, own = x.requires_grad_() * 1, bias.clone()
        out = function(hidden, w, target, linear_bias=own, reduction=reduction)
        hidden.zero_(), own.zero_()
        grads += torch.autograd.grad(out.sum(), x)
    torch.testing.assert_close(*grads)


@each_reduction
def test_a_checkpoint_runs_it_twice(reduction, device):
    calls, given = [], inputs(device)

    def counted(*args, **kwargs):
        calls.append(None)
        return linear_cross_entropy(*args, **kwargs)

    call = functools.partial(checkpoint, counted, use_reentrant=False)
    found, expected = (passes(f, *given, reduction=reduction) for f in (call, apart))
    torch.testing.assert_close(found, expected)
    assert len(calls) == 2


def test_a_second_backward_gives_the_same_and_a_second_derivative_raises(device):
    x, w, _, target = inputs(device)
    out = linear_cross_entropy(x, w.requires_grad_(), target)
    first, second = (torch.autograd.grad(out * 3, w, retain_graph=True) for _ in range(2))
    assert torch.equal(*first, *second)
    for reduction in "mean", "none":
        out = linear_cross_entropy(x, w, target, reduction=reduction)
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(out.sum(), w, create_graph=True)


@each_reduction
@pytest.mark.parametrize("how", ["is_grads_batched", "vmap"])
def test_a_batch_of_gradients_is_as_in_stock(how, reduction, device):
    x, w, bias, target = inputs(device)
    leaves, found = (x.requires_grad_(), bias.requires_grad_()), []
    for function in linear_cross_entropy, apart:
        out = function(x, w, target, linear_bias=bias, reduction=reduction)
        pulls = torch.arange(3 * out.numel(), device=device).view(3, *out.shape).to(out).sin()
        grad = functools.partial(torch.autograd.grad, out, leaves)
        found.append(torch.vmap(grad)(pulls) if how == "vmap" else grad(pulls, **{how: True}))
    torch.testing.assert_close(*found)


def test_few_rows_keep_no_gradient_of_the_weight():
    x, w, _, target = inputs("cpu")
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        linear_cross_entropy(x[0, :9], w.requires_grad_(), target[0, :9])
    assert {each.data_ptr() for each in kept if each.shape == w.shape} == {w.data_ptr()}


def test_a_transform_or_the_compiler_gets_the_same_gradients(device, fresh_compiler):
    x, w, _, target = given = inputs(device)
    found, expected = (torch.func.grad(f)(x, w, target) for f in (linear_cross_entropy, apart))
    torch.testing.assert_close(found, expected)
    compiled = torch.compile(linear_cross_entropy, backend="aot_eager")
    torch.testing.assert_close(passes(compiled, *given), passes(apart, *given))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale": torch.ones((), requires_grad=True)}, "must be numbers"),
        ({"reduction": "MEAN"}, "reduction must be"),
        ({"linear_weight": torch.ones(WIDTH, CLASSES)}, "input must be"),
        ({"target": torch.ones(3, ROWS // 3)}, "an int64 class for each row"),
        ({"linear_bias": torch.ones(WIDTH)}, "a number for each class"),
        ({"weight": torch.ones(CLASSES, requires_grad=True)}, "cannot be given a gradient"),
    ],
)
def test_a_call_that_means_nothing_is_refused(change, message):
    x, w, _, target = inputs("cpu")
    with pytest.raises(ValueError, match=message):
        linear_cross_entropy(**{"input": x, "linear_weight": w, "target": target} | change)


@pytest.mark.gpu
@each_reduction
def test_our_kernels_serve_it_in_a_fraction_of_the_logits_memory(reduction):
    x, w = (torch.randn(n, 64, dtype=torch.bfloat16, device="cuda") for n in (32768, 65536))
    target, all_logits = torch.randint(len(w), x.shape[:1], device="cuda"), 2 * len(x) * len(w)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with served("cross_entropy_backward"):
        passes(linear_cross_entropy, x, w, w[:, 0].clone(), target, reduction=reduction)
    assert torch.cuda.max_memory_allocated() - before < all_logits / 4

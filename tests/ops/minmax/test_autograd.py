"""Our node in autograd's graph. The hook adds it on a GPU; on the CPU the tests add it."""

import functools
from contextlib import nullcontext

import pytest
import torch
from layouts import assert_same_bits
from minmax_cases import operands, stock_gradients, through_autograd
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch_launches import launch
from witness import served

from dsl_kernels import cutedsl, direct, minimum_backward
from dsl_kernels.ops.minmax import binding

BACKWARD = direct(binding.MINIMUM)

gpu = pytest.mark.gpu
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])


def minimum(a, b):
    """Our node, wherever the tensors are."""
    if a.is_cpu:
        return launch("minimum_forward", binding.MINIMUM_FORWARD.launch_record, BACKWARD, a, b)
    with cutedsl.enabled(strict=True):
        result = torch.minimum(a, b)
    assert result.grad_fn is None or result.grad_fn.name() == "MinimumForwardBackward"
    return result


def leaves(shape, device, dtype=torch.float32):
    grad, a, b = operands(shape, device, dtype)
    return grad, a.nan_to_num(2, 3, -3).requires_grad_(), b.nan_to_num(2, 3, -3).requires_grad_()


@gpu
@pytest.mark.parametrize(
    ("function", "extremum"),
    [
        (torch.minimum, "minimum"),
        (torch.maximum, "maximum"),
        (torch.min, "minimum"),
        (torch.max, "maximum"),
        (torch.Tensor.min, "minimum"),
        (torch.Tensor.maximum, "maximum"),
    ],
)
def test_each_spelling_is_served(function, extremum):
    grad, a, b = leaves((33, 65), "cuda")
    with served(f"{extremum}_backward"):
        result = function(a, b)
        result.backward(grad)
        assert cutedsl.explain(getattr(torch, extremum), a, b).route == "jit"
    assert cutedsl.stats()["calls"][f"{extremum}_backward"]["jit"] == 2
    assert_same_bits(result.detach(), function(a, b).detach())
    for ours, stock in zip((a.grad, b.grad), stock_gradients(extremum, grad, a, b), strict=True):
        assert_same_bits(ours, stock)


@gpu
@pytest.mark.parametrize("needs", [1, 2])
def test_the_hook_takes_over_at_the_size_edge(needs, profile):
    profile(minimum_backward=["gradient_bytes <= 4,095"])
    grad, a, b = operands(4096 // 4 // needs, "cuda")
    expected = stock_gradients("minimum", grad, a, b)
    inputs = [x.requires_grad_() for x in (a, b)[:needs]]
    with cutedsl.enabled():
        assert torch.minimum(a[1:], b[1:]).grad_fn.name() == "MinimumBackward0"
    with served("minimum_backward"):
        results = torch.autograd.grad(minimum(a, b), inputs, grad)
    for ours, stock in zip(results, expected[:needs], strict=True):
        assert_same_bits(ours, stock)


@gpu
def test_backward_is_one_launch_unless_disabled(kernel_names):
    grad, a, b = leaves(4096, "cuda")
    result = minimum(a, b)
    backward = functools.partial(torch.autograd.grad, result, (a, b), grad, retain_graph=True)
    (name,) = kernel_names(backward)
    assert name.startswith("dsl_kernels_MinimumBackward_float32")
    with cutedsl.disabled():
        assert not any("dsl_kernels" in name for name in kernel_names(backward))


@on_each_device
@pytest.mark.parametrize("needs", [(True, False), (False, True), (True, True)])
def test_the_gradient_of_a_sum_for_either_input(needs, device):
    _, a, b = operands(1003, device, torch.bfloat16)
    expected = stock_gradients("minimum", torch.ones_like(a), a, b)
    with served("minimum_backward") if device == "cuda" else nullcontext():
        minimum(a.requires_grad_(needs[0]), b.requires_grad_(needs[1])).sum().backward()
    for x, stock in zip((a, b), expected, strict=True):
        if x.requires_grad:
            assert_same_bits(x.grad, stock)
        else:
            assert x.grad is None


@on_each_device
def test_a_broadcast_input_sums_in_stocks_order(device):
    grad, a, b = leaves((64, 48, 130), device)
    a, b = a.permute(2, 0, 1).contiguous().permute(1, 2, 0), b[0, :, :1]
    ours = through_autograd(minimum, grad, a, b)
    for mine, stock in zip(ours, stock_gradients("minimum", grad, a, b), strict=True):
        assert_same_bits(mine, stock)


@on_each_device
def test_one_tensor_as_both_inputs_gets_all(device):
    grad, a, _ = leaves(50, device)
    assert torch.equal(torch.autograd.grad(minimum(a, a), a, grad)[0], grad)


@on_each_device
def test_double_backward_and_batched_and_undefined_gradients(device):
    a, b = (torch.randn(n, 3, dtype=torch.float64, device=device).requires_grad_() for n in (2, 1))
    assert torch.autograd.gradcheck(minimum, (a, b), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda a, b: minimum(a, b) ** 2, (a, b))


@on_each_device
@pytest.mark.parametrize("changed", [0, 1])
def test_changing_a_saved_input_raises(changed, device):
    grad, *inputs = (x.clone() for x in leaves(50, device))
    result = minimum(*inputs)
    inputs[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward(grad)


@on_each_device
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "passes", [(minimum, minimum), (minimum, torch.minimum), (torch.minimum, minimum)]
)
def test_a_checkpoint_may_recompute_by_the_other_route(passes, reentrant, device):
    grad, a, b = leaves(500, device)
    remaining = list(passes)
    checkpoint(lambda a, b: remaining.pop(0)(a * 2, b * 2), a, b, use_reentrant=reentrant).backward(
        grad
    )
    assert not remaining
    for ours, stock in zip((a.grad, b.grad), stock_gradients("minimum", grad, a, b), strict=True):
        assert_same_bits(ours, stock * 2)


@on_each_device
@pytest.mark.parametrize("unpacked", [torch.bfloat16, torch.float64])
def test_a_hook_that_unpacks_to_another_dtype_does_not_round_the_gradient(unpacked, device):
    _, a, b = leaves(500, device)
    grad, results = torch.randn_like(a), []
    for function in minimum, torch.minimum:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.to(unpacked), lambda x: x):
            results.append(torch.autograd.grad(function(a, b), (a, b), grad))
    for ours, stock in zip(*results, strict=True):
        assert_same_bits(ours, stock)


def test_compiled_autograd_traces_the_node():
    grad, a, b = leaves(50, "cpu")
    result = minimum(a, b)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        result.backward(grad)
    for ours, stock in zip((a.grad, b.grad), stock_gradients("minimum", grad, a, b), strict=True):
        assert_same_bits(ours, stock)


@gpu
def test_a_hooks_error_reaches_the_caller_once():
    _, a, b = leaves(50, "cuda")
    packed = []

    def pack(tensor):
        packed.append(tensor)
        raise KeyError("no room")

    with torch.autograd.graph.saved_tensors_hooks(pack, id), pytest.raises(KeyError):
        minimum(a, b)
    assert len(packed) == 1 and cutedsl.stats()["failures"] == 0


def _forward_mode(grad, a, b):
    with forward_ad.dual_level():
        return [forward_ad.unpack_dual(torch.minimum(forward_ad.make_dual(a, grad), b)).tangent]


def _without_gradients(mode, grad, a, b):
    with mode():
        return [torch.minimum(a, b)]


def _compiled(grad, a, b):
    compiled = torch.compile(lambda a, b: torch.minimum(a, b), fullgraph=True, backend="aot_eager")
    return through_autograd(compiled, grad, a, b)


LEFT_TO_STOCK = {
    "mixed dtypes": lambda grad, a, b: through_autograd(torch.minimum, grad, a.half(), b),
    "cpu scalar": lambda grad, a, b: through_autograd(torch.minimum, grad, a, b[0, 0].cpu()),
    "integers": lambda grad, a, b: [torch.minimum(a.int(), b.int())],
    "empty": lambda grad, a, b: through_autograd(torch.minimum, grad[:0], a[:0], b[:0]),
    "forward mode": _forward_mode,
    "jvp": lambda grad, a, b: torch.func.jvp(torch.minimum, (a, b), (grad, grad * 2)),
    "vjp": lambda grad, a, b: torch.func.vjp(torch.minimum, a, b)[1](grad),
    "vmap": lambda grad, a, b: through_autograd(torch.vmap(torch.minimum), grad, a, b),
    "no_grad": functools.partial(_without_gradients, torch.no_grad),
    "inference": functools.partial(_without_gradients, torch.inference_mode),
    "compiled": _compiled,
}


@gpu
@pytest.mark.parametrize("case", LEFT_TO_STOCK)
def test_what_the_kernel_cannot_serve_stays_right(case):
    tensors = leaves((6, 8), "cuda")
    with cutedsl.enabled(strict=True):
        results = LEFT_TO_STOCK[case](*tensors)
    for ours, stock in zip(results, LEFT_TO_STOCK[case](*tensors), strict=True):
        assert_same_bits(ours.detach(), stock.detach())


@gpu
def test_shapes_that_do_not_broadcast_raise_stocks_error():
    _, a, b = leaves(6, "cuda")
    with cutedsl.enabled(), pytest.raises(RuntimeError, match="must match the size"):
        torch.minimum(a, b[:4])


@pytest.mark.parametrize("function", [torch.min, torch.Tensor.max, torch.maximum])
def test_explain_knows_each_spelling(function):
    _, a, b = leaves(6, "cpu")
    assert cutedsl.explain(function, a, b).reason == "the tensors are not on a cuda device"


@pytest.mark.parametrize(
    ("args", "kwargs"), [((), {}), ((0,), {}), ((0, True), {}), ((), {"dim": 0})]
)
def test_explain_tells_a_reduction_from_a_binary_min(args, kwargs):
    explanation = cutedsl.explain(torch.min, torch.ones(3), *args, **kwargs)
    assert explanation.reason == "no registered op serves min"


def test_a_call_is_described_alike_with_out_by_position():
    grad, a, b = operands((4, 6), "cpu")
    out = torch.empty(6, 4).t(), None
    call = binding.MINIMUM.describe(grad, a, b, out)
    assert call == binding.MINIMUM.describe(grad, a, b, out=out) and call.grad_a_strides == (1, 4)


@gpu
def test_explain_reads_both_kinds_of_call():
    grad, a, b = leaves(6, "cuda")
    forward, direct = (
        cutedsl.explain(torch.minimum, a, b),
        cutedsl.explain(minimum_backward, grad, a, b),
    )
    assert forward.kernel == direct.kernel and forward.kernel.startswith("minimum_backward[float32")
    assert cutedsl.explain(torch.min, a, b).kernel == forward.kernel
    assert cutedsl.explain(torch.min, a, 0).route == "stock"
    assert "needs a gradient" in cutedsl.explain(torch.minimum, grad, grad).reason


@gpu
def test_a_training_step_replays_in_a_cuda_graph():
    grad, a, b = leaves(5000, "cuda")
    graph = torch.cuda.CUDAGraph()
    through_autograd(minimum, grad, a, b)
    with served("minimum_backward"), torch.cuda.graph(graph):
        results = through_autograd(torch.minimum, grad, a, b)
    a.detach().neg_()
    graph.replay()
    for ours, stock in zip(results, stock_gradients("minimum", grad, a, b), strict=True):
        assert_same_bits(ours, stock)

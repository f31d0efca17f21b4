"""Matrix products whose sizes are not multiples of 8."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from witness import served

from dsl_kernels import Decline, cutedsl
from dsl_kernels.ops.mm import binding
from dsl_kernels.ops.mm.product import PaddedProduct, multiply
from dsl_kernels.policy import mm as policy
from dsl_kernels.policy.mm import ProductCall

SIZES = [(40, 24, 13), (40, 21, 16), (523, 37, 9), (1027, 64, 510), (770, 15, 8)]
LAYOUTS = list(itertools.product([False, True], repeat=3))


def operands(sizes, layout, device="cpu", dtype=torch.bfloat16):
    """Their elements are so small that every sum is exact in either dtype."""
    (m, k, n), (a_transposed, b_transposed, has_bias) = sizes, layout

    def matrix(rows, columns, is_transposed):
        values = torch.randint(-1, 2, (rows, columns), device=device).to(dtype)
        return values.t().contiguous().t() if is_transposed else values

    a, b = matrix(m, k, a_transposed), matrix(k, n, b_transposed)
    return (matrix(1, n, False)[0], a, b) if has_bias else (a, b)


def exact(tensors):
    return binding.stock(*(each.detach().double() for each in tensors)).to(tensors[0].dtype)


@pytest.fixture(params=["one band", "bands of 256 rows"])
def bands(request, monkeypatch):
    torch.manual_seed(0)
    if request.param != "one band":
        monkeypatch.setattr(policy, "band_rows", lambda call: 256)


def padded_cases():
    for sizes, layout in itertools.product(SIZES, LAYOUTS):
        if isinstance(binding.describe(*operands(sizes, layout)), ProductCall):
            yield sizes, layout


def test_cublas_gets_only_aligned_matrices(bands, monkeypatch):
    def resize(source, target):
        assert source.stride(1) == 1 and target.is_contiguous() and target.data_ptr() % 16 == 0
        rows, columns = (new - old for new, old in zip(target.shape, source.shape, strict=True))
        target.copy_(F.pad(source, (0, columns, 0, rows)))

    def watched(*tensors, out):
        assert all(max(each.stride()) % 8 == 0 for each in (*tensors[-2:], out))
        multiply(*tensors, out=out)

    monkeypatch.setattr("dsl_kernels.ops.mm.product.multiply", watched)
    for sizes, layout in padded_cases():
        tensors = operands(sizes, layout)
        product = PaddedProduct(binding.describe(*tensors), resize)
        result = product(*tensors[-2:], tensors[0] if layout[2] else None)
        assert torch.equal(result, exact(tensors)) and result.is_contiguous()


def profiled_flops(function, *tensors):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, with_flops=True) as profile:
        function(*tensors)
    return sum(event.flops for event in profile.events())


@pytest.mark.parametrize("has_bias", [False, True])
def test_the_inner_product_adds_no_flops_to_a_profile(has_bias):
    tensors, out = operands((8, 16, 24), (False, False, has_bias)), torch.empty(8, 24).bfloat16()
    assert profiled_flops(binding.stock, *tensors) == 2 * 8 * 16 * 24
    assert profiled_flops(lambda: multiply(*tensors, out=out)) == 0
    assert torch.equal(out, exact(tensors))


@pytest.mark.gpu
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_profiler_counts_stocks_flops(bands, has_bias):
    tensors = operands((523, 37, 510), (False, True, has_bias), "cuda")
    with served("mm", ops=["mm"]):
        ours = profiled_flops(binding.stock, *tensors)
    assert ours == profiled_flops(binding.stock, *tensors) == 2 * 523 * 37 * 510


@pytest.mark.gpu
def test_tunable_op_gets_the_product_as_it_is(each_hook):
    a, b = operands((523, 37, 510), (False, True, False), "cuda")
    with cutedsl.enabled(ops=["mm"]):
        a @ b, a @ b
        torch.cuda.tunable.tuning_enable(False)
        torch.cuda.tunable.enable()
        try:
            a @ b
        finally:
            torch.cuda.tunable.enable(False)
            torch.cuda.tunable.tuning_enable()
    assert cutedsl.stats()["calls"]["mm"]["jit"] == 2
    assert "TunableOp" in str(cutedsl.stats()["reasons"]["mm"])


any_size = st.integers(3, 24).flatmap(lambda bits: st.integers(1 << bits, 2 << bits))
flags = dict.fromkeys(["a_transposed", "b_transposed"], st.booleans())


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.builds(ProductCall, m=any_size, k=any_size, n=any_size, **flags))
def test_the_copies_are_bounded(call):
    if isinstance(policy.decide(call, "sm_90a"), Decline):
        return
    padded, rows = policy.padding(call), policy.band_rows(call)
    assert rows > 0 and rows % 8 == 0
    assert rows * (padded.k * padded.copies_a + padded.n) <= policy.BAND_ELEMENTS
    assert padded.k * padded.n * padded.copies_b <= policy.MOST_PADDED_B


def declined_calls(device):
    bias, a, b = operands((40, 24, 13), (False, True, True), device)
    yield "aligned", (a, a.t()), {}
    yield "aligned", (a[:21].t(), a[:21]), {}
    yield "bfloat16 and float16", (a.float(), b.float()), {}
    yield "neither contiguous", (a[::2], b), {}
    yield "neither contiguous", (a[:1].expand(40, 24), b), {}
    yield "no scaling", (bias, a, b), {"alpha": 2}
    yield "no scaling", (bias, a, b), {"beta": 0}
    yield "contiguous row", (bias.expand(40, 13), a, b), {}
    yield "contiguous row", (bias[:1].expand(13), a, b), {}
    yield "under 8", (a, b[:, :3]), {}
    yield "under 8", (a[:0], b), {}


def test_each_limit_has_its_reason():
    for reason, tensors, scales in declined_calls("cpu"):
        call = binding.describe(*tensors, **scales)
        answer = call if isinstance(call, Decline) else policy.decide(call, "sm_90a")
        assert reason in answer.reason


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_layout_is_exact(bands, dtype):
    for sizes, layout in padded_cases():
        tensors = operands(sizes, layout, "cuda", dtype)
        with served("mm", ops=["mm"]):
            result = binding.stock(*tensors)
        assert torch.equal(result, exact(tensors)) and result.stride() == (sizes[2], 1)


@pytest.mark.gpu
def test_a_declined_call_has_stocks_result():
    for _, tensors, scales in declined_calls("cuda"):
        with cutedsl.enabled(ops=["mm"], strict=True):
            result = binding.stock(*tensors, **scales)
        assert torch.equal(result, binding.stock(*tensors, **scales))
    assert cutedsl.stats()["calls"]["mm"].get("jit", 0) == 0


@pytest.mark.gpu
def test_padding_spreads_no_infinity_and_reads_an_operand_at_any_address():
    a, b = operands((41, 21, 13), (False, True, False), "cuda")
    a[3, 5], b[20, 12], b[0, 0] = torch.inf, -torch.inf, torch.nan
    with served("mm", ops=["mm"]):
        result = a[1:] @ b
    torch.testing.assert_close(result, exact((a[1:], b)), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
def test_a_linear_layer_is_served_in_both_passes(autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    tensors = operands((96, 64, 101), (False, True, True), "cuda", dtype)
    bias, x, b = leaves = [each.requires_grad_() for each in tensors]

    def step():
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            result = F.linear(x.view(4, 24, 64), b.t(), bias)
        return result, *torch.autograd.grad(result, leaves, result.detach().sign())

    with served("mm", ops=["mm"]):
        ours = step()
    assert cutedsl.stats()["calls"]["mm"]["jit"] == 3
    assert all(map(torch.equal, ours, step()))


@pytest.mark.gpu
def test_a_cuda_graph_replays_it():
    a, b = operands((523, 37, 510), (False, True, False), "cuda")
    graph = torch.cuda.CUDAGraph()
    with served("mm", ops=["mm"]):
        a @ b
        with torch.cuda.graph(graph):
            result = a @ b
    a.neg_()
    graph.replay()
    assert torch.equal(result, exact((a, b)))


@pytest.mark.gpu
def test_a_matrix_of_over_2_to_the_31_elements():
    m, k, n = (1 << 15) + 3, (1 << 16) + 8, 16
    a = torch.zeros(k, m, dtype=torch.bfloat16, device="cuda").t()
    a[:, -1] = torch.arange(m, device="cuda") % 5
    b = torch.ones(k, n, dtype=torch.bfloat16, device="cuda")
    with served("mm", ops=["mm"]):
        result = a @ b
    assert torch.equal(result, a[:, -1:].expand(m, n))

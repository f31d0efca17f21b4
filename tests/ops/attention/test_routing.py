"""Every way that PyTorch reaches attention, and the calls that must stay with stock."""

import contextlib
import itertools
import re

import pytest
import torch
from attention_cases import LONG, SHORT, additive, assert_accurate, operands, patchy
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from witness import served

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.ops.attention.accuracy import masking

gpu = pytest.mark.gpu


@pytest.fixture(params=[SHORT, LONG], ids=["short", "long"])
def call(request):
    torch.manual_seed(0)
    return *operands(request.param, 2100), patchy(request.param, 2100)


def assert_right(result, q, k, v, mask):
    assert_accurate(result, q, k, v, masking(mask))


def stock_reason():
    (reason,) = cutedsl.stats()["reasons"]["attention"]
    assert cutedsl.stats()["calls"]["attention"]["jit"] == 0
    return reason


@gpu
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_the_profile_shows_only_our_kernels(call, mode, kernel_names):
    with served("attention"), mode():
        names = kernel_names(lambda: (sdpa(*call), dsl_kernels.attention(*call)))
        assert cutedsl.explain(sdpa, *call).route == "jit"
    assert len(names) == 4 and all("dsl_kernels_Attention" in name for name in names)
    assert any(("long" if call[0].shape[2] == LONG else "short") in name for name in names)
    assert cutedsl.stats()["calls"]["attention"]["jit"] == 2


@gpu
def test_a_mask_changed_between_graph_replays_is_obeyed(call):
    graph, mask = torch.cuda.CUDAGraph(), call[3]
    with served("attention"), torch.cuda.graph(graph):
        result = sdpa(*call)
    for _ in range(3):
        mask.copy_(mask.roll(128, -1))
        graph.replay()
        assert_right(result, *call)


@gpu
def test_no_synchronisation_and_no_score_matrix(call):
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with served("attention"):
            result = sdpa(*call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 300_000
    assert_right(result, *call)


@gpu
def test_copy_on_write_inputs_stay_so(call):
    lazy = [each._lazy_clone() for each in call]
    with served("attention"):
        result = sdpa(*lazy)
    assert all(map(torch._C._is_cow_tensor, lazy))
    assert_right(result, *call)


@gpu
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)])
@pytest.mark.parametrize("deterministic", [False, True])
def test_strides_are_stocks(order, deterministic):
    def laid_out(x):
        return x.permute(order).contiguous().permute(torch.tensor(order).argsort().tolist())

    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    try:
        for q_len, kv_heads, masked in itertools.product([1, 130], [4, 2], [True, False]):
            q, k, v = map(laid_out, operands(q_len, 256, kv_heads=kv_heads))
            arguments = q, k, v, patchy(q_len, 256) if masked else None
            with cutedsl.disabled():
                stock = sdpa(*arguments, enable_gqa=True)
            with cutedsl.enabled(strict=True):
                ours = sdpa(*arguments, enable_gqa=True)
            assert ours.stride() == stock.stride(), (q_len, kv_heads, masked)
    finally:
        torch.use_deterministic_algorithms(False)
    assert cutedsl.stats()["calls"]["attention"]["jit"] >= 4


@gpu
def test_out_takes_any_strides(call):
    q = call[0]
    wide = q.new_zeros(2, 4, q.shape[2], 192)
    for out in (
        torch.empty_like(q),
        torch.empty_like(q.transpose(1, 2).contiguous()).transpose(1, 2),
        torch.empty_like(q.mT.contiguous()).mT,
        wide[..., 64:128],
        wide[..., 65:129],
    ):
        with served("attention"):
            assert dsl_kernels.attention(*call, out=out) is out
        assert_right(out, *call)
    assert not wide[..., :64].any() and not wide[..., 129:].any()
    same = q.clone()
    with served("attention"):
        dsl_kernels.attention(same, *call[1:], out=same)
    assert_right(same, *call)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_a_wrong_out_is_refused_and_left_alone(device):
    q = torch.randn(1, 2, 4, 8, device=device).bfloat16()
    for out in (q.new_ones(3, 2, 4, 8), torch.ones_like(q, dtype=torch.float32)):
        with pytest.raises(ValueError, match="out must be"):
            dsl_kernels.attention(q, q, q, out=out)
        assert out.eq(1).all()


@gpu
def test_a_forced_backend_and_float32_go_to_stock(call):
    q, k, v, mask = call
    with cutedsl.enabled():
        sdpa(*call)
        for words, run in {
            "sdpa_kernel": sdpa_kernel(SDPBackend.MATH)(lambda: sdpa(*call)),
            "not float32": lambda: sdpa(q.float(), k.float(), v.float(), mask),
        }.items():
            cutedsl.stats(reset=True)
            assert run().isfinite().all()
            assert words in stock_reason()


@gpu
def test_mistakes_get_stocks_error(call):
    q, k, v, mask = call
    for arguments in [(q, k[:, :2], v[:, :2], mask), (q, k.half(), v), (q, k, v, mask.int())]:
        with cutedsl.disabled(), pytest.raises(RuntimeError) as stock:
            sdpa(*arguments)
        with cutedsl.enabled(), pytest.raises(RuntimeError, match=re.escape(str(stock.value))):
            sdpa(*arguments)


@gpu
def test_autocast(call):
    q, k, v, mask = call
    arguments = q.float(), k.float(), v.float(), additive(mask, torch.float32)
    with served("attention"), torch.autocast("cuda", torch.bfloat16):
        assert_right(sdpa(*arguments), *call)
    with torch.autocast("cuda", torch.bfloat16):
        assert dsl_kernels.attention(q.half(), k.half(), v.half(), mask).dtype == torch.bfloat16


@gpu
def test_vmap_and_compile_give_right_results(call):
    q, k, v, mask = call
    with cutedsl.enabled():
        mapped = torch.vmap(lambda q: sdpa(q, k, v, mask))(torch.stack([q, q]))
        compiled = torch.compile(lambda *a: sdpa(*a), fullgraph=True, backend="aot_eager")(*call)
    for result in (mapped[1], compiled):
        assert_right(result, *call)


@gpu
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_the_direct_function_runs_our_kernel_under_compile(call, backend):
    compiled = torch.compile(dsl_kernels.attention, fullgraph=True, backend=backend, dynamic=False)
    with served("attention"):
        assert_right(compiled(*call), *call)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_the_custom_op_passes_opcheck(device):
    dsl_kernels.attention  # noqa: B018 - importing it defines the op
    q, k, v = torch.randn(3, 2, 70, 4, 64, device=device).bfloat16().transpose(2, 3)
    mask = torch.rand(70, 70, device=device) < 0.5
    report = torch.library.opcheck(
        torch.ops.dsl_kernels.attention, (q, k, v, mask, False, None, False)
    )
    assert set(report.values()) == {"SUCCESS"}


def test_the_direct_function_is_stock_on_the_cpu():
    q, k, v = torch.randn(3, 2, 4, 9, 16, requires_grad=True)
    result = dsl_kernels.attention(q, k, v, is_causal=True, scale=0.5)
    assert torch.equal(result, sdpa(q, k, v, is_causal=True, scale=0.5)) and result.requires_grad

"""`dsl_kernels.attention` with sinks, and the soft cap that fused layers get."""

import math

import pytest
import simulated_attention
import torch
from attention_cases import H100

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.ops.attention import general
from dsl_kernels.ops.attention.formula import Formula
from dsl_kernels.ops.flex_attention import capped
from dsl_kernels.runtime.resolving.prewarm import prewarm

HEADS = 4


@pytest.fixture(params=["formula", "simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    torch.manual_seed(0)
    simulated_attention.launches.clear()
    if request.param == "simulated":
        simulated_attention.install(monkeypatch.setattr)
    yield "cuda" if request.param == "cuda" else "cpu"
    calls = cutedsl.stats()["calls"].values()
    launched = simulated_attention.launches or any(each["jit"] for each in calls)
    assert bool(launched) == (request.param != "formula")


def operands(device, q_len, kv_len, kv_heads=2, dtype=torch.bfloat16, size=64):
    shapes = (2, HEADS, q_len, size), *[(2, kv_heads, kv_len, size)] * 2, (HEADS,)
    return [torch.randn(each, device=device).to(dtype).requires_grad_() for each in shapes]


def by_hand(q, k, v, sinks, mask=None, cap=None):
    k, v = (each.repeat_interleave(HEADS // each.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    scores = scores if cap is None else (scores / cap).tanh() * cap
    if mask is not None:
        is_boolean = mask.dtype == torch.bool
        scores = scores.masked_fill(~mask, -math.inf) if is_boolean else scores + mask.to(q.dtype)
    column = sinks[:, None, None].expand(*q.shape[:3], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1] @ v


def both_passes(function, *inputs):
    out = function(*inputs)
    pull = torch.arange(out.numel(), device=out.device).view(out.shape).sin().bfloat16()
    return out, *torch.autograd.grad(out, inputs, pull.to(out.dtype))


def assert_accurate(function, reference, inputs):
    """The error against float64 is at most twice that of the plain formula."""
    exact = both_passes(reference, *(each.double() for each in inputs))
    found = both_passes(function, *inputs), both_passes(reference, *inputs)
    for ours, plain, right in zip(*found, exact, strict=True):
        assert ours.dtype == plain.dtype
        assert (ours - right).norm() <= 2 * (plain - right).norm() + 0.004 * right.norm()


def window(device, q_len, kv_len, width=100):
    """The first three rows see no key."""
    shown = torch.ones(q_len, kv_len, dtype=torch.bool, device=device)
    shown = shown.tril(kv_len - q_len).triu(kv_len - q_len - width)
    shown[: 3 * (q_len > 3)] = False
    return shown


@pytest.mark.parametrize("masking", ["none", "causal", "boolean", "least", "float32"])
@pytest.mark.parametrize("sizes", [(1, 300, 2), (40, 40, HEADS), (260, 300, 2)])
def test_both_passes_are_accurate(sizes, masking, device):
    shown = window(device, *sizes[:2])
    mask = {
        "causal": torch.ones_like(shown).tril(),
        "boolean": shown,
        "least": torch.where(shown, 0, torch.finfo(torch.bfloat16).min).bfloat16(),
        "float32": torch.where(
            shown, torch.randn_like(shown.float()).bfloat16().float(), -math.inf
        ),
    }.get(masking)
    options = {"is_causal": True} if masking == "causal" else {"attn_mask": mask}

    def ours(q, k, v, sinks):
        return dsl_kernels.attention(q, k, v, **options, enable_gqa=True, sinks=sinks)

    assert_accurate(ours, lambda *inputs: by_hand(*inputs, mask), operands(device, *sizes))


def test_only_the_sinks_may_need_a_gradient(device):
    *frozen, sinks = operands(device, 70, 70, HEADS)
    q, k, v = (each.detach() for each in frozen)
    assert_accurate(
        lambda sinks: dsl_kernels.attention(q, k, v, sinks=sinks),
        lambda sinks: by_hand(*(x.to(sinks.dtype) for x in (q, k, v)), sinks),
        [sinks],
    )


def test_a_sink_of_minus_infinity_is_none(device):
    q, k, v, _ = operands(device, 70, 70, HEADS)
    mask, sinks = window(device, 70, 70), torch.full((HEADS,), -math.inf, device=device)
    found = both_passes(lambda *x: dsl_kernels.attention(*x, mask, sinks=sinks), q, k, v)
    expected = both_passes(lambda *x: by_hand(*x, sinks.clamp_min(-1e4).to(q.dtype), mask), q, k, v)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= 0.03 * theirs.norm()


def test_dropout_repeats_in_the_backward(device):
    q, k, _, sinks = operands(device, 70, 64, HEADS)
    v = torch.eye(64, device=device).expand_as(k).bfloat16().requires_grad_()

    def ours(q, k, v, sinks):
        torch.manual_seed(1)
        return dsl_kernels.attention(q, k, v, dropout_p=0.5, sinks=sinks)

    def plain(q, k, values, sinks):
        return by_hand(q, k, v.detach().to(q.dtype), sinks) * is_kept * 2 @ values

    is_kept = ours(q, k, v, sinks) != 0
    assert abs(is_kept.float().mean() - 0.5) < 0.02
    assert_accurate(ours, plain, [q, k, v, sinks])


@pytest.mark.parametrize("kind", [torch.bool, torch.bfloat16])
def test_a_soft_cap_skips_only_blocks_with_no_weight(kind, device, monkeypatch):
    monkeypatch.setattr(capped, "_LEAST_LENGTH", 128)
    mask = window(device, 300, 530)[None, None]
    if kind != torch.bool:
        mask = torch.where(mask, 0, torch.finfo(kind).min).to(kind)
    # Rows with the least number at every key attend to them all.
    assert capped.blocks_of(mask, 2.0).full_kv_num_blocks.tolist() == [
        [[2 + 3 * (kind != torch.bool), 2, 2]]
    ]

    def ours(q, k, v, sinks):
        by_row = sinks[:, None, None].expand(*q.shape[:3], 1)
        call = Formula(q, k, v, mask, None, 0.0, False, None, by_row, 2.0)
        return general.tracked(capped.KERNELS, call, general.results_of(capped.KERNELS, call))

    assert_accurate(ours, lambda *x: by_hand(*x, mask, 2.0), operands(device, 300, 530))


def test_derivatives_of_the_first_two_orders_are_right():
    q, k, v, sinks = operands("cpu", 3, 4, dtype=torch.float64, size=2)
    mask = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)

    def function(q, k, v, mask, sinks):
        return dsl_kernels.attention(q, k, v, mask, enable_gqa=True, sinks=sinks)

    inputs = q, k, v, mask, sinks
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_it_compiles_and_fills_out(fresh_compiler):
    inputs = operands("cpu", 5, 7, HEADS, torch.float32)

    def function(q, k, v, sinks):
        return dsl_kernels.attention(q, k, v, sinks=sinks, out=torch.empty_like(q))

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for each in function, compiled:
        torch.testing.assert_close(both_passes(each, *inputs), both_passes(by_hand, *inputs))


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("one for each query head", {"sinks": torch.zeros(2)}),
        ("one for each query head", {"sinks": 1.0}),
        ("divide them with enable_gqa", {"enable_gqa": False}),
        ("four dimensions", {"query": torch.zeros(HEADS, 5, 64)}),
        ("one floating-point dtype", {"query": torch.zeros(2, HEADS, 5, 64)}),
        ("does not broadcast", {"attn_mask": torch.zeros(5, 6)}),
        ("dropout_p", {"dropout_p": 1.0}),
    ],
)
def test_a_bad_call_says_what_is_wrong(message, change):
    given = dict(zip(("query", "key", "value", "sinks"), operands("cpu", 5, 7), strict=True))
    with pytest.raises(ValueError, match=message):
        dsl_kernels.attention(**given | {"enable_gqa": True} | change)


def test_a_soft_cap_with_a_mask_compiles(monkeypatch):
    simulated_attention.install(monkeypatch.setattr)
    monkeypatch.setattr(capped, "_LEAST_LENGTH", 128)
    q, k, v, _ = operands("cpu", 130, 130)
    call = Formula(q, k, v, q.new_zeros(1, 1, 130, 130), None, 0.0, False, None, cap=50.0)
    general.tracked(capped.KERNELS, call, general.results_of(capped.KERNELS, call)).sum().backward()
    specs = [op.decide(call, H100) for op, call in simulated_attention.calls]
    assert [outcome.error for outcome in prewarm(specs)] == [None] * 2

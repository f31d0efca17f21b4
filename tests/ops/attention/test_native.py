"""Attention that the native hook launches from its record."""

import pytest
import torch
from native_hook import python_calls
from torch.nn.functional import scaled_dot_product_attention as sdpa

import dsl_kernels
from dsl_kernels import cutedsl

HALF = {"device": "cuda", "dtype": torch.bfloat16}


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["masked", "unmasked", "causal"])
def test_each_new_length_gives_what_the_python_launch_gives(native, kind, mode):
    query = torch.randn(2, 1, 8, 128, **HALF).transpose(1, 2)
    keys, values = torch.randn(2, 2, 2, 1024, 128, **HALF)
    mask = torch.rand(2, 1, 1, 1024, device="cuda") < 0.8
    calls = [
        (query, keys[:, :, :n], values[:, :, :n], mask[..., :n] if kind == "masked" else None)
        for n in range(2, 1024, 3)
    ]
    options = {"enable_gqa": True, "is_causal": kind == "causal"}
    with mode(), cutedsl.enabled(strict=True), python_calls() as entered:
        results = [sdpa(*call, **options) for call in calls]
    assert cutedsl.stats()["calls"]["attention"] == {"aot": 0, "jit": len(calls), "stock": 0}
    assert len(entered) < len(calls) / 10
    for call, result in zip(calls, results, strict=True):
        assert result.is_contiguous()
        assert result.equal(dsl_kernels.attention(*call, **options))


def projected(batch, heads, length, size):
    return torch.randn(batch, length, heads, size, **HALF).transpose(1, 2)


def contiguous(batch, heads, length, size):
    return torch.randn(batch, heads, length, size, **HALF)


@pytest.mark.gpu
@pytest.mark.parametrize("operand", [projected, contiguous])
@pytest.mark.parametrize("mask_kind", ["none", "causal", "bool", "additive", "strided"])
@pytest.mark.parametrize(
    ("kv_heads", "q_len", "kv_len", "size"),
    [(8, 49, 49, 32), (2, 4, 3000, 128), (8, 1100, 1100, 64), (4, 700, 901, 256)],
    ids=["window", "short", "long", "wide"],
)
def test_a_repeated_call_gives_what_the_python_launch_gives(
    native, kv_heads, q_len, kv_len, size, mask_kind, operand
):
    def new_call():
        bias = torch.randn(3, q_len, kv_len, 8, **HALF).permute(0, 3, 1, 2)
        masks = {"bool": bias[:, :1] > -1, "additive": bias.contiguous(), "strided": bias}
        key, value = (operand(3, kv_heads, kv_len, size) for _ in "kv")
        return operand(3, 8, q_len, size), key, value, masks.get(mask_kind)

    options = {"enable_gqa": True, "is_causal": mask_kind == "causal", "scale": 0.1}
    call = new_call()
    with cutedsl.enabled(strict=True):
        for _ in range(4):
            sdpa(*new_call(), **options)
        with python_calls() as entered:
            result = sdpa(*call, **options)
    assert entered == []
    assert cutedsl.stats()["calls"]["attention"] == {"aot": 0, "jit": 5, "stock": 0}
    assert result.equal(dsl_kernels.attention(*call, **options))
    assert result.stride() == sdpa(*call, **options).stride()

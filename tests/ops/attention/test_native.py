"""Decoding steps launched by the native hook, from their record."""

import pytest
import torch
from native_hook import python_calls
from torch.nn.functional import scaled_dot_product_attention as sdpa

import dsl_kernels
from dsl_kernels import cutedsl


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["masked", "unmasked", "causal"])
def test_each_new_length_gives_what_the_python_launch_gives(native, kind, mode):
    half = {"device": "cuda", "dtype": torch.bfloat16}
    query = torch.randn(2, 1, 8, 128, **half).transpose(1, 2)
    keys, values = torch.randn(2, 2, 2, 1024, 128, **half)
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

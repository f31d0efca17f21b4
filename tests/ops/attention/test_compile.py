"""Attention's kernels compile with every kind of mask, which needs no GPU."""

import dataclasses

import pytest
from attention_cases import H100

import dsl_kernels
from dsl_kernels.policy import attention, flex_attention
from dsl_kernels.runtime.resolving.prewarm import prewarm


@pytest.mark.parametrize(("family", "q_len"), [("short", 1), ("long", 4096)])
def test_each_family_compiles(family, q_len):
    dsl_kernels.registered_ops()
    sizes = {"heads": 8, "q_len": q_len, "kv_len": 4096}
    boolean = attention.AttentionCall(**sizes, head_dim=80, mask_dtype="bool")
    additive = attention.AttentionCall(**sizes, head_dim=256, dtype="float16", mask_dtype="float32")
    flex = flex_attention.FlexCall(
        **sizes, head_dim=64, score_mod="t0:f32[_]; add(score,t0[h])", mask_mod="le(kv,q)"
    )
    specs = [attention.decide(call, H100) for call in (boolean, additive)]
    outcomes = list(prewarm([*specs, flex_attention.decide(flex, H100)]))
    assert [outcome.error for outcome in outcomes] == [None] * 3
    name = f"dsl_kernels_Attention_{family}".encode()
    assert all(name in outcome.entry.payload for outcome in outcomes)


@pytest.mark.parametrize(
    "fields",
    [
        {"head_dim": 64, "mask_dtype": "bool", "dropout": True, "gradients": "qkv"},
        {"head_dim": 128, "mask_dtype": "bfloat16", "gradients": "qk", "mask_gradient": "full"},
        {"head_dim": 256, "mask_dtype": "float32", "gradients": "v", "mask_gradient": "summed"},
    ],
    ids=lambda fields: str(fields["head_dim"]),
)
def test_each_tiling_of_the_backward_compiles(fields):
    dsl_kernels.registered_ops()
    call = attention.AttentionCall(heads=8, q_len=4096, kv_len=4096, **fields)
    (outcome,) = prewarm([attention.decide_backward(call, H100)])
    assert outcome.error is None and b"dsl_kernels_Attention_backward" in outcome.entry.payload


@pytest.mark.parametrize(("family", "length"), [("window", 49), ("long", 4096)])
def test_a_learned_bias_compiles(family, length):
    sizes = {"heads": 8, "q_len": length, "kv_len": length, "head_dim": 32}
    call = attention.AttentionCall(**sizes, mask_dtype="bfloat16")
    if family == "window":
        call = dataclasses.replace(call, gradients="qkv", mask_gradient="summed")
    kernels = dsl_kernels.registered_ops()["attention"].kernels(call, H100)
    for outcome in prewarm([spec for _, spec in kernels]):
        name = f"dsl_kernels_{outcome.spec.op.capitalize()}_{family}"
        assert outcome.error is None and name.encode() in outcome.entry.payload

"""The kernels for many small windows, and inputs that do not have four dimensions."""

import functools

import pytest
import torch
from attention_cases import (
    additive,
    check,
    check_gradients,
    deterministic,
    operands,
    patchy,
    trained,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from profiling import kernel_names
from torch.nn.functional import scaled_dot_product_attention as sdpa

from dsl_kernels.ops.attention.accuracy import gradient_errors, gradients

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("repeatable")]


def windows(count=700, length=49, size=32, dtype=torch.bfloat16):
    """As Swin lays them out."""
    packed = torch.randn(count, length, 3, 3, size, dtype=dtype, device="cuda")
    return packed.permute(2, 0, 3, 1, 4).unbind()


def test_both_passes_take_one_window_kernel():
    tensors = windows()
    with trained():
        names = kernel_names(lambda: gradients(sdpa, tensors, torch.ones_like(tensors[0])))
    ours = [name for name in names if "dsl_kernels" in name]
    assert len(ours) == 2 and all("window" in name for name in ours)


@pytest.mark.parametrize("ordered", [False, True], ids=["usual", "deterministic"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_learned_bias_however_it_is_broadcast(dtype, ordered):
    tensors = windows()
    for shape in (1, 3, 49, 49), (700, 3, 49, 49), (700, 1, 49, 49), (49, 49), (700, 1, 1, 49):
        bias = torch.randn(shape, device="cuda").to(dtype) - 100 * ~patchy(*shape)
        check(*tensors, bias)
        with deterministic(ordered):
            check_gradients(*tensors, bias, wanted="qkvm")


@pytest.mark.parametrize("wanted", ["q", "kv"])
def test_only_the_gradients_that_are_needed(wanted):
    check_gradients(*windows(), wanted=wanted)


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.bfloat16).min])
def test_rows_with_every_key_hidden(hidden):
    visible = torch.rand(700, 1, 49, 49, device="cuda") < 0.5
    visible[:, :, 7] = False
    mask, tensors = additive(visible, torch.bfloat16, hidden), windows()
    assert bool(check(*tensors, mask)[:, :, 7].any()) == (hidden != -torch.inf)
    check_gradients(*tensors, mask)


def test_what_lies_past_the_ends_is_never_used():
    def framed(x):
        return torch.nn.functional.pad(x, (0, 24, 0, 30), value=torch.nan)[..., :49, : x.shape[-1]]

    tensors = [framed(x) for x in (*windows(size=24), torch.randn(49, 49, device="cuda"))]
    check(*tensors)
    check_gradients(*tensors, grad_out=framed(torch.randn_like(tensors[0])))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.integers(4, 64),
    st.integers(4, 64),
    st.sampled_from([(8, 8), (32, 32), (24, 64), (64, 16)]),
    st.sampled_from([1, 400]),
    st.booleans(),
)
def test_any_lengths(dtype, q_len, kv_len, sizes, batch, causal):
    torch.manual_seed(q_len)
    q, k, _ = operands(q_len, kv_len, sizes[0], dtype, batch)
    v = operands(q_len, kv_len, sizes[1], dtype, batch)[2]
    mask = None if causal else torch.rand(batch, 1, q_len, kv_len, device="cuda") < 0.7
    check(q, k, v, mask, causal=causal)
    check_gradients(q, k, v, mask, causal=causal, slack=1e-4)


@pytest.mark.parametrize("length", [49, 300])
@pytest.mark.parametrize(
    ("leading", "key_leading", "mask_leading"),
    [
        ((6,), (6,), ()),
        ((6,), (6,), (6,)),
        ((6,), (1,), (6,)),
        ((2, 3, 4), (2, 3, 4), (2, 3, 1)),
        ((2, 3, 4), (2, 3, 4), (3, 4)),
        ((2, 3, 4), (2, 3, 4), (3, 1)),
        ((2, 3, 4), (2, 3, 1), (2, 1, 1)),
        ((2, 1, 3, 2), (2, 1, 3, 2), (2,)),
    ],
    ids=str,
)
def test_inputs_of_other_dimensions(leading, key_leading, mask_leading, length):
    check_folded(lambda function: function, leading, key_leading, mask_leading, length)


@pytest.mark.parametrize("leading", [(6,), (2, 3, 4)], ids=str)
def test_inputs_of_other_dimensions_in_compiled_code(leading):
    check_folded(
        functools.partial(torch.compile, dynamic=False), leading, leading, leading[-2:], 49
    )


def check_folded(prepare, leading, key_leading, mask_leading, length):
    shapes = [
        (*leading, length, 32),
        *[(*key_leading, length, 32)] * 2,
        (*mask_leading, length, length),
    ]
    tensors = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
    grad_out = torch.randn_like(tensors[0])

    def formula(q, k, v, bias):
        return ((q @ k.mT * 32**-0.5).float() + bias).softmax(-1).to(v.dtype) @ v

    def ours(*tensors):
        return sdpa(*tensors).add_(1)

    with trained():
        run = prepare(ours)
        result, found = run(*tensors), gradients(run, tensors, grad_out)
    stock = ours(*tensors)
    assert result.stride() == stock.stride()
    torch.testing.assert_close(result, stock, atol=0.03, rtol=0.01)
    assert all(a <= 2 * b + 1e-5 for a, b in gradient_errors(found, formula, tensors, grad_out))

"""Short queries of many grouped heads, which the long-query kernel takes as one long head."""

import pytest
import torch
from attention_cases import check, check_gradients, operands, trained
from profiling import kernel_names
from torch.nn.functional import scaled_dot_product_attention as sdpa

import dsl_kernels
from dsl_kernels.ops.attention.accuracy import gradients

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["contiguous", "projected"])
def inputs(request):
    torch.manual_seed(0)
    tensors = operands(13, 700, batch=8, heads=64, kv_heads=2)
    if request.param == "projected":
        tensors = [each.transpose(1, 2).contiguous().transpose(1, 2) for each in tensors]
    return tensors


def test_the_result_is_right_and_has_stocks_strides(inputs):
    assert check(*inputs).stride() == sdpa(*inputs, enable_gqa=True).stride()
    names = kernel_names(lambda: dsl_kernels.attention(*inputs, enable_gqa=True))
    assert any("Attention_long" in name for name in names), names


def test_out_may_have_any_strides(inputs):
    out = inputs[0].new_empty(64, 13, 8, 128).permute(2, 0, 1, 3)[..., ::2]
    assert dsl_kernels.attention(*inputs, enable_gqa=True, out=out) is out
    assert torch.equal(out, check(*inputs))


def test_gradients_are_right_in_eager_and_compiled_code(inputs, fresh_compiler):
    grad_out = torch.randn_like(inputs[0])
    eager = check_gradients(*inputs, grad_out=grad_out)
    function = torch.compile(
        lambda *each: dsl_kernels.attention(*each, enable_gqa=True), backend="aot_eager"
    )
    with trained():
        compiled = gradients(function, inputs, grad_out)
    torch.testing.assert_close(list(compiled), list(eager), atol=2e-2, rtol=2e-2)

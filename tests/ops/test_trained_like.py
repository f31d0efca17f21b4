"""The kernels of a decoder, on inputs like a trained model's."""

import attention_cases
import pytest
import row_cases
import torch
import torch.nn.functional as F
import trained_like
from witness import served

import dsl_kernels

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_the_first_key_draws_much_of_each_query():
    q, k, _ = trained_like.queries_keys_values(4, 900, 64)
    scores = q @ k.mT / 8
    assert 0.3 < scores.softmax(-1)[..., 0].mean() < 0.7 and scores.min() < -20


@pytest.mark.gpu
@each_dtype
def test_norms(dtype):
    x, weight = trained_like.hidden_states(300, 576), trained_like.norm_weight(576)
    inputs = x.to("cuda", dtype), weight.to("cuda", dtype)
    row_cases.check(["rms_norm"], lambda x, w: F.rms_norm(x, [576], w, 1e-5), *inputs)
    row_cases.check(["layer_norm"], lambda x, w: F.layer_norm(x, [576], w), *inputs)


@pytest.mark.gpu
@each_dtype
def test_cross_entropy(dtype):
    logits, target = trained_like.logits(64, 49_152), torch.randint(5, (64,), device="cuda")
    row_cases.check(["cross_entropy"], F.cross_entropy, logits.to("cuda", dtype), target)


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize("size", [64, 128])
def test_attention(size, dtype):
    q, k, v = (x.to("cuda", dtype) for x in trained_like.queries_keys_values(4, 900, size))
    mask = torch.ones(900, 900, dtype=torch.bool, device="cuda").tril()
    attention_cases.check(q, k, v, mask)
    attention_cases.check(q[:, :, -1:], k, v, mask[-1:])
    attention_cases.check_gradients(q, k, v, mask)


def assert_as_accurate(op, ours, stock, inputs):
    with served(op):
        found = ours(*inputs)
    row_cases.assert_as_accurate(found, stock(*inputs), stock(*(x.double() for x in inputs)))


@pytest.mark.gpu
@each_dtype
def test_the_gate(dtype):
    inputs = [each.to("cuda", dtype) for each in trained_like.gate_and_up(300, 1536)]
    ours = dsl_kernels.gated_activation
    assert_as_accurate(
        "gated_activation", lambda g, u: ours(g, u, "silu"), lambda g, u: F.silu(g) * u, inputs
    )


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize("rows", [1, 40])
def test_a_thin_product_with_its_norm(rows, dtype):
    x, scale = trained_like.hidden_states(rows, 576), 8 * trained_like.norm_weight(576)
    assert_as_accurate(
        "thin_linear",
        lambda x, w, s: dsl_kernels.thin_linear(x, w, norm_weight=s, eps=1e-5)[0],
        lambda x, w, s: F.linear(F.rms_norm(x, [576], s, 1e-5), w),
        [each.to("cuda", dtype) for each in (x, torch.randn(1536, 576) / 24, scale)],
    )

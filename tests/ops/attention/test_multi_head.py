"""PyTorch's own attention modules in eval mode, where they call one fused layer."""

import copy

import pytest
import torch
from torch import nn
from witness import served

from dsl_kernels import cutedsl

pytestmark = pytest.mark.gpu

BATCH, WIDTH, HEADS = 5, 256, 4


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def tokens_and_masks(length):
    position = torch.arange(length, device="cuda")
    padding = position >= torch.linspace(length, 3, BATCH, device="cuda")[:, None]
    tokens = torch.randn(BATCH, length, WIDTH, dtype=torch.bfloat16, device="cuda")
    return tokens, padding, position > position[:, None]


def attention_layer():
    layer = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True, device="cuda").bfloat16().eval()
    nn.init.normal_(layer.in_proj_bias), nn.init.normal_(layer.out_proj.bias)
    return layer


def assert_as_good_as_stock(module, run, tokens):
    """At padded positions too."""
    exact, stock = run(copy.deepcopy(module).float(), tokens.float()), run(module, tokens)
    with served("multi_head_attention"):
        ours = run(module, tokens)
    assert (ours.dtype, ours.stride()) == (stock.dtype, stock.stride())
    assert (ours - exact).abs().max() <= 2 * (stock - exact).abs().max()


@pytest.mark.parametrize("length", [50, 100, 700])
@pytest.mark.parametrize("kind", ["padding", "causal", "both", "for-each-head"])
def test_multihead_attention(kind, length):
    tokens, padding, future = tokens_and_masks(length)
    masks = {
        "padding": {"key_padding_mask": padding},
        "causal": {"attn_mask": future},
        "both": {"key_padding_mask": padding, "attn_mask": future},
        "for-each-head": {"attn_mask": torch.rand(BATCH * HEADS, length, length).cuda() < 0.5},
    }[kind]

    def run(module, x):
        result, weights = module(x, x, x, need_weights=False, **masks)
        assert weights is None
        return result

    assert_as_good_as_stock(attention_layer(), run, tokens)


@pytest.mark.parametrize("norm_first", [False, True])
def test_transformer_encoder(norm_first):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, batch_first=True, norm_first=norm_first)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).cuda().bfloat16().eval()
    tokens, padding, _ = tokens_and_masks(700)
    assert_as_good_as_stock(encoder, lambda m, x: m(x, src_key_padding_mask=padding), tokens)


def test_the_fused_layer_with_other_keys_and_a_mask_by_position():
    tokens, _, future = tokens_and_masks(700)

    def run(m, x):
        parameters = m.in_proj_weight, m.in_proj_bias, m.out_proj.weight, m.out_proj.bias
        inputs = x, x.flip(1), x.flip(0), WIDTH, HEADS
        return torch._native_multi_head_attention(*inputs, *parameters, future, False, True, 0)[0]

    assert_as_good_as_stock(attention_layer(), run, tokens)


def test_a_call_that_wants_the_weights_goes_to_stock():
    (x, padding, _), layer = tokens_and_masks(100), attention_layer()
    expected = layer(x, x, x, key_padding_mask=padding)
    with cutedsl.enabled():
        found = layer(x, x, x, key_padding_mask=padding)
    assert all(map(torch.equal, found, expected))
    assert cutedsl.stats()["calls"]["multi_head_attention"]["stock"] == 1


def test_an_encoder_that_packs_its_tokens_keeps_its_zeros_at_padded_positions():
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).cuda().bfloat16().eval()
    tokens, padding, _ = tokens_and_masks(100)
    expected = encoder(tokens, src_key_padding_mask=padding)
    with cutedsl.enabled():
        assert torch.equal(encoder(tokens, src_key_padding_mask=padding), expected)
    assert not expected[padding].any()

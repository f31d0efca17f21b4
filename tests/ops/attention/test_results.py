"""Attention's results on the GPU, against float64."""

import pytest
import torch
from attention_cases import (
    LONG,
    additive,
    assert_accurate,
    assert_close_to_exact,
    both_families,
    check,
    operands,
    patchy,
    positions,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention
from witness import served

from dsl_kernels import cutedsl
from dsl_kernels.ops.attention.accuracy import masking
from dsl_kernels.ops.attention.benchmarks import mask_of, ring

pytestmark = pytest.mark.gpu


both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@both_dtypes
@pytest.mark.parametrize("start", [0, 100, 374, 750, 812, 1000, 1496])
def test_ring_buffer(start, dtype):
    class Ring(torch.nn.Module):
        def forward(self, q, k, v):
            return scaled_dot_product_attention(q, k, v, mask_of(ring(start), 1, 4, 1500))

    q, k, v = operands(4, 1500, dtype=dtype, batch=1)
    with served("attention"):
        result = Ring()(q, k, v)
    assert_accurate(result, q, k, v, masking(mask_of(ring(start), 1, 4, 1500)))


@both_dtypes
def test_head_size_80_with_half_the_keys(dtype):
    mask = (torch.arange(200, device="cuda") < 100).expand(1, 1, 4, 200)
    check(*operands(4, 200, 80, dtype, batch=1), mask)


@both_families
@pytest.mark.parametrize("size", range(8, 257, 8))
def test_every_head_size(size, q_len):
    check(*operands(q_len, 700, size), patchy(2, 1, q_len, 700))


@both_families
@pytest.mark.parametrize(("size", "value_size"), [(192, 128), (64, 128), (128, 8)])
def test_values_of_another_size(size, value_size, q_len):
    q, k, _ = operands(q_len, 700, size)
    check(q, k, operands(q_len, 700, value_size)[2], patchy(q_len, 700))


@both_dtypes
@pytest.mark.parametrize(
    ("q_len", "kv_len"), [(64, 64), (64, 10), (1, 500), (500, 130), (130, 500), (1024, 1024)]
)
@pytest.mark.parametrize("batch", [1, 12])
def test_causal(batch, q_len, kv_len, dtype):
    check(*operands(q_len, kv_len, 128, dtype, batch), causal=True)


@both_dtypes
@pytest.mark.parametrize("size", [40, 64, 96, 192, 256])
def test_causal_at_every_width(size, dtype):
    check(*operands(1100, 1100, size, dtype, heads=16, kv_heads=4), causal=True)


@both_families
def test_no_mask_and_a_scale(q_len):
    check(*operands(q_len, 777, 128), scale=0.3)


@both_families
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_grouped_queries_with_a_mask_for_each_head(kv_heads, q_len):
    check(*operands(q_len, 900, heads=14, kv_heads=kv_heads), patchy(2, 14, q_len, 900))


def test_more_query_tiles_than_multiprocessors():
    check(*operands(700, 640, batch=5, heads=12), patchy(5, 1, 700, 640))


def test_keys_in_many_splits_and_many_passes_over_the_states():
    check(*operands(2, 70_001, 128, batch=1, heads=8, kv_heads=2), patchy(2, 70_001))
    check(*operands(130, 9000, heads=8), positions(130, 9000)[1][None] > 8500)


@both_families
@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_fully_masked_rows_give_zeros(kind, q_len):
    mask = patchy(2, 1, q_len, 3000)
    mask[0], mask[1, :, 1] = False, False
    given = mask if kind == "bool" else additive(mask, torch.bfloat16)
    result = check(*operands(q_len, 3000), given)
    assert not result[0].any() and not result[1, :, 1].any() and result[1, :, 0].any()


@both_families
@pytest.mark.parametrize("score", [100, -100, 2000])
def test_large_scores_survive_the_merge(score, q_len):
    q, k, v = operands(q_len, 5000, dtype=torch.float16, batch=1)
    q[..., 0], k[..., 0] = 16, score / 2
    mask = patchy(q_len, 5000)
    with served("attention"):
        result = scaled_dot_product_attention(q, k, v, mask)
    q[..., 0] = 0  # Softmax ignores what is added to a whole row, and the reference is sharper.
    assert_accurate(result, q, k, v, masking(mask))


@both_dtypes
@pytest.mark.parametrize("rise", [-40, -12, -6, -1, 1, 6, 12, 40, 200])
def test_scores_that_rise_or_fall_from_tile_to_tile(rise, dtype):
    q, k, v = operands(LONG, 1500, dtype=dtype)
    q[..., 0], k[..., 0] = 8, rise * (torch.arange(1500, device="cuda") // 128)
    with served("attention"):
        result = scaled_dot_product_attention(q, k, v, (mask := patchy(LONG, 1500)))
    assert_close_to_exact(result, q, k, v, masking(mask))


@both_dtypes
@pytest.mark.parametrize("last", [0, 20], ids=["alone", "beside-another"])
@pytest.mark.parametrize("height", [2, 4, 5, 5.5, 6, 8, 10.5, 12, 16, 17.5, 60, 100])
def test_one_high_score_a_row_in_any_tile(height, last, dtype):
    """Where it takes all the weight, PyTorch's own arithmetic copies its value exactly."""
    mask = torch.zeros(LONG, 1500, dtype=dtype, device="cuda")
    keys = torch.randint(1499, (len(mask[::37]), 1), device="cuda")
    mask[::37].scatter_(1, keys, last + height)
    mask[::37, -1] = last
    check(*operands(LONG, 1500, dtype=dtype), mask)


@both_families
@pytest.mark.parametrize("key", [0, 700, 1499])
def test_a_nan_score_spoils_its_own_row_alone(key, q_len):
    mask = torch.zeros(q_len, 1500, dtype=torch.bfloat16, device="cuda")
    mask[1, key] = torch.nan
    with served("attention"):
        result = scaled_dot_product_attention(*operands(q_len, 1500), mask)
    assert result[:, :, 1].isnan().all() and result.isnan().sum() == result[:, :, 1].numel()


@both_families
@both_dtypes
@pytest.mark.parametrize("in_float32", [False, True])
@pytest.mark.parametrize("kv_len", [512, 515, 520, 2500])
def test_additive_masks(kv_len, in_float32, dtype, q_len):
    mask = additive(patchy(2, 1, q_len, kv_len), torch.float32 if in_float32 else dtype)
    tensors = operands(q_len, kv_len, dtype=dtype)
    check(*tensors, mask)
    check(*tensors, mask + torch.randn(4, q_len, kv_len, device="cuda").to(mask.dtype))


@both_families
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_least_finite_value_hides_keys_unless_it_is_all_that_a_row_has(dtype, q_len):
    mask = patchy(q_len, 2500)
    mask[1] = False
    q, k, v = operands(q_len, 2500)
    result = check(q, k, v, additive(mask, dtype, torch.finfo(dtype).min))
    torch.testing.assert_close(result[:, :, 1], v.mean(2), atol=2e-3, rtol=0)


@both_families
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kv_len", [400, 2304])
def test_masks_of_every_shape_and_stride(kv_len, dtype, q_len):
    def made(*shape):
        return patchy(*shape) if dtype == torch.bool else additive(patchy(*shape), dtype)

    tensors = operands(q_len, kv_len)
    for mask in (
        made(2, 4, q_len, kv_len),
        made(2, 1, 1, kv_len),
        made(1, 4, 1, kv_len),
        made(4, q_len, kv_len),
        made(1, kv_len),
        made(2, 1, 1, kv_len).expand(2, 4, q_len, kv_len),
        made(2, 4, q_len, 1),
        made(kv_len, q_len).mT,
        made(q_len + 1, kv_len + 3)[1:, 3:],
        made(2 * q_len, 2 * kv_len)[::2, ::2],
    ):
        check(*tensors, mask)


@both_families
def test_transposed_sliced_and_expanded_operands(q_len):
    mask = patchy(q_len, 400)
    q, k, v = operands(q_len, 400, 80)
    for rearranged in (
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
        lambda x: torch.cat([x, x, x], dim=3)[..., 80:160],
        lambda x: torch.cat([x, x], dim=2)[:, :, ::2],
        lambda x: x[:1, :1].expand_as(x),
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x, x], dim=3)[..., 1:81],
    ):
        check(*map(rearranged, (q, k, v)), mask)


@both_families
def test_three_dimensions_give_stocks_strides(q_len):
    mask = patchy(q_len, 400)
    tensors = [x[0].transpose(0, 1).contiguous().transpose(0, 1) for x in operands(q_len, 400)]
    with served("attention"):
        ours = scaled_dot_product_attention(*tensors, mask)
    assert ours.stride() == scaled_dot_product_attention(*tensors, mask).stride()


@both_families
def test_what_lies_past_the_ends_is_never_used(q_len):
    def framed(x, filler):
        padded = torch.nn.functional.pad(x, (0, 24, 0, 200), value=filler)
        return padded[..., : x.shape[-2], : x.shape[-1]]

    tensors, mask = operands(q_len, 203, 72), additive(patchy(q_len, 203), torch.bfloat16)
    check(*(framed(x, torch.nan) for x in tensors), framed(mask, torch.nan))


@both_families
@pytest.mark.parametrize("kv_len", [300, 304, 385])
def test_an_infinite_value_in_the_last_row_stays_infinite(kv_len, q_len):
    q, k, v = operands(q_len, kv_len)
    v[:, :, -1, 0] = torch.inf
    with served("attention"):
        result = scaled_dot_product_attention(q, k, v, q.new_ones(q_len, kv_len, dtype=torch.bool))
    assert result[..., 0].isposinf().all() and result[..., 1:].isfinite().all()


@both_families
@pytest.mark.parametrize(("scale", "route"), [(1e-46, "stock"), (1e-39, "stock"), (2e-38, "jit")])
def test_a_vanishing_scale_gives_the_mean_of_the_visible_values(scale, route, q_len):
    q, k, v = operands(q_len, 300)
    with cutedsl.enabled():
        result = scaled_dot_product_attention(q, k, v, positions(1, 300)[1][None] < 99, scale=scale)
    assert cutedsl.stats()["calls"]["attention"][route] == 1
    mean = v[:, :, :99].mean(2, keepdim=True).expand_as(result)
    torch.testing.assert_close(result, mean, atol=4e-3, rtol=0)


@both_families
def test_hidden_tiles_are_not_even_loaded(q_len):
    q, k, v = operands(q_len, 1024)
    mask = (positions(q_len, 1024)[1] // 256 == 2)[None]
    expected = check(q, k, v, mask)
    k, v = (x.masked_fill(~mask.mT, torch.nan) for x in (k, v))
    with served("attention"):
        assert torch.equal(scaled_dot_product_attention(q, k, v, mask), expected)


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    st.one_of(st.integers(1, 70), st.integers(1, 600)),
    st.one_of(st.integers(1, 300), st.integers(1, 3000)),
    st.sampled_from([40, 64, 96, 128, 256]),
    st.sampled_from([(1, 1), (3, 3), (6, 2), (20, 1)]),
    st.sampled_from([torch.bfloat16, torch.float16]),
    st.sampled_from([1, 9]),
)
def test_any_lengths(q_len, kv_len, size, heads, dtype, batch):
    torch.manual_seed(q_len)
    tensors = operands(q_len, kv_len, size, dtype, batch, *heads)
    check(*tensors, patchy(batch, 1, q_len, kv_len))


@pytest.mark.parametrize("kv_len", [2, 16, 17, 300, 512])
def test_thousands_of_sequences_with_few_keys(kv_len):
    tensors = operands(1, kv_len, 160, batch=200, heads=24, kv_heads=12)
    check(*tensors, torch.rand(200, 1, 1, kv_len, device="cuda") < 0.7)


@both_families
def test_one_key_head_expanded_over_several(q_len):
    q, k, v = operands(q_len, 900, heads=8, kv_heads=1)
    check(q, k.expand(-1, 4, -1, -1), v.expand(-1, 4, -1, -1), patchy(2, 8, q_len, 900))

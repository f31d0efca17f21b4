"""The plans that size a mask's scratch and its copy."""

import itertools

import pytest

from dsl_kernels.policy.attention import dense_masks
from dsl_kernels.policy.attention.arguments import NO_GATHER, Rung
from dsl_kernels.policy.attention.plans import NO_SUMMARY
from dsl_kernels.policy.strided import dense_strides

SCORES = 3, 16, 200, 500
ADDITIVE = Rung("long", 64, "bfloat16")


def test_only_a_mask_that_heads_share_is_searched_for_tiles_to_skip():
    assert dense_masks.plan(SCORES, dense_strides(SCORES), ADDITIVE).summary == NO_SUMMARY
    padding = dense_masks.plan(SCORES, (500, 0, 0, 1), ADDITIVE)
    assert padding.layout.grid == (3, 1, 1, 4) and padding.summary.state_bytes == 12
    assert padding.gather == NO_GATHER and padding.copy_elements == 0


def test_a_large_calls_shared_bias_is_copied_if_its_rows_are_not_aligned():
    def row_stride(batch, keys):
        plan = dense_masks.plan((batch, 12, 577, keys), (0, 577 * keys, keys, 1), ADDITIVE)
        return plan.layout.strides.row, plan.copy_elements

    assert row_stride(64, 577) == (592, 12 * 577 * 592)
    assert row_stride(64, 584) == (584, 0) and row_stride(2, 577) == (577, 0)


def test_a_boolean_mask_keeps_a_bit_for_each_key_of_whole_tiles():
    plan = dense_masks.plan(SCORES, (0, 0, 500, 1), ADDITIVE._replace(mask="bool"))
    assert plan.summary == (2 * 4, 200 * 512 // 8)


@pytest.mark.parametrize(
    "order", [order for order in itertools.permutations(range(4)) if order[0] != 3]
)
@pytest.mark.parametrize("batch_step", [0, 1])
def test_a_gathered_copy_has_every_row_where_the_kernel_looks_for_it(order, batch_step):
    batch, *rest = dense_strides(SCORES, order)
    strides = batch * batch_step, *rest
    plan = dense_masks.plan(SCORES, strides, ADDITIVE)
    axes = plan.gather.inner, plan.gather.middle, plan.gather.outer
    sizes = (3 if batch_step else 1), 16, 200
    assert sorted(axes) == sorted(zip(sizes, strides, plan.layout.strides, strict=False))
    assert (plan.gather.key_stride, plan.layout.key_stride) == (strides[3], 1)
    assert sum((axis.size - 1) * axis.copy_stride for axis in axes) + 512 == plan.copy_elements

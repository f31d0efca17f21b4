"""Group norm against float64 and stock."""

import pytest
import torch.nn.functional as F
from row_cases import DTYPES, check, randn

from dsl_kernels.ops.group_norm.channels_last import LAST_RELEASE
from dsl_kernels.runtime import compat

pytestmark = pytest.mark.gpu
needs_channels_last = pytest.mark.skipif(compat.RELEASE > LAST_RELEASE, reason="stock serves it")


def check_op(op, x, groups, affine=True):
    parameters = list(randn(2, x.shape[1], dtype=x.dtype, mean=1)) if affine else []
    check([op, f"{op}_backward"], lambda x, *p: F.group_norm(x, groups, *p), x, *parameters)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_contiguous_images(dtype):
    for shape, groups in (
        ((70, 12), 2),
        ((5, 6, 3), 3),
        ((3, 64, 7, 7), 32),
        ((2, 320, 16, 16), 32),
        ((2, 600, 4, 4), 1),
        ((1, 8, 500, 500), 2),
        ((2, 4, 9, 10, 11), 4),
    ):
        check_op("group_norm", randn(*shape, dtype=dtype), groups)


@needs_channels_last
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_channels_last_images(dtype):
    for shape, groups in (
        ((5, 8, 3), 2),
        ((3, 64, 7, 7), 32),
        ((2, 320, 16, 16), 32),
        ((300, 2048, 2, 4), 1),
        ((1, 8, 500, 500), 2),
        ((2, 24, 9, 10, 11), 24),
    ):
        check_op("group_norm_channels_last", channels_last(randn(*shape, dtype=dtype)), groups)


@pytest.mark.parametrize(
    "op", ["group_norm", pytest.param("group_norm_channels_last", marks=needs_channels_last)]
)
def test_values_far_from_zero_and_no_parameters(op):
    x = randn(8, 64, 40, 40, mean=1000)
    check_op(op, x if op == "group_norm" else channels_last(x), 8, affine=False)

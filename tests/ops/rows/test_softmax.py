"""The softmaxes against float64 and stock."""

import functools

import pytest
import torch
from row_cases import DTYPES, LONG_SHAPES, SHAPES, VIEWS, check, randn, with_special_rows

pytestmark = pytest.mark.gpu
each_op = pytest.mark.parametrize("op", ["softmax", "log_softmax", "logsumexp"])


def check_op(op, x, dim=-1, **options):
    function = functools.partial(getattr(torch, op), dim=dim, **options)
    return check([op, f"{op}_backward"], function, x)


@each_op
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rows_of_every_length(op, dtype):
    for shape in SHAPES + LONG_SHAPES:
        check_op(op, randn(*shape, dtype=dtype, scale=3))


@each_op
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_infinities_nans_and_values_far_from_zero(op, dtype):
    for n in 3, 197, 4096, 70_001:
        check_op(op, with_special_rows(randn(9, n, dtype=dtype)))


@each_op
@pytest.mark.parametrize("view", VIEWS)
def test_views_are_read_in_place(op, view):
    for n, dtype in (40, torch.bfloat16), (1001, torch.float32), (30_000, torch.bfloat16):
        check_op(op, VIEWS[view](randn(60, n, dtype=dtype)))


@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_a_float32_result_of_a_narrow_input(op, dtype):
    def function(x):
        return getattr(torch, op)(x, -1, dtype=torch.promote_types(x.dtype, torch.float32))

    name = f"{op}_to_float32" if dtype == torch.bfloat16 else op
    for shape in (33, 197), (5, 4096), (3, 50257):
        check([name, f"{name}_backward"], function, randn(*shape, dtype=dtype))


def test_logsumexp_along_any_dimension_of_stride_one():
    x = randn(7, 9, 300).permute(0, 2, 1)
    check_op("logsumexp", x, dim=1)
    check_op("logsumexp", x, dim=1, keepdim=True)
    check_op("logsumexp", randn(300), dim=0)

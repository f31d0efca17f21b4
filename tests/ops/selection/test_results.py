"""The order statistics on the GPU, against stock on the CPU."""

import pytest
import torch
from ordering_cases import KINDS, VIEWS, declined, deterministic, make, served

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("repeatable")]

SHORT, SPLIT = 777, 140_001
each_median = pytest.mark.parametrize("op", ["median", "nanmedian"])


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def check(op, x, *k, dim=-1, keepdim=False):
    with served(op):
        values, indices = getattr(x, op)(*k, dim, keepdim)
    assert_equal(values, getattr(x.cpu(), op)(*k, dim, keepdim).values)
    held = x.gather(dim, indices if keepdim else indices.unsqueeze(dim))
    assert_equal(held.view_as(values), values)
    return indices


@pytest.mark.parametrize(("kind", "dtype"), KINDS, ids=str)
def test_every_kind_of_data(kind, dtype):
    for shape in (5, SHORT), (1, SPLIT):
        x = make(shape, dtype, kind)
        check("median", x)
        check("nanmedian", x)
        for k in 1, shape[1] // 10, shape[1]:
            check("kthvalue", x, k)


@pytest.mark.parametrize("n", [1, 2, 3, 9, 32, 513, 4099, 20_000, 65_536, 300_000])
def test_rows_of_any_length(n, each_card):
    x = make((9 if n < 100_000 else 2, n))
    check("median", x, keepdim=True)
    check("kthvalue", x, n // 3 + 1)


@each_median
@pytest.mark.parametrize("n", [4, SHORT, SPLIT])
def test_rows_with_no_nan_one_nan_and_only_nans(op, n):
    x = make((4, n))
    x[1, n // 2], x[2], x[3, 1:] = torch.nan, torch.nan, -torch.nan
    check(op, x)


@pytest.mark.parametrize("n", [SHORT, SPLIT])
def test_the_index_is_the_first_that_holds_the_value(n):
    x = make((3, n), torch.int32, "expert-ids")
    first = (x == x.median(-1, keepdim=True).values).int().argmax(-1)
    assert_equal(check("median", x), first)


@pytest.mark.parametrize("view", VIEWS)
def test_any_layout(view):
    x = VIEWS[view](make((3, 2, 3, 301, 4), torch.float16))
    for dim in range(5):
        check("kthvalue", x, 2, dim=dim)
    check("median", make((SPLIT, 3)), dim=0)


@each_median
def test_the_median_of_a_whole_tensor(op, each_hook):
    for shape in (30, 7), (31, 7), (32, 7), (33, 7), (400, 500):
        for x in make(shape), make(shape, kind="negative-nans").T, make(shape)[:, 2]:
            with served(op):
                ours = getattr(x, op)()
            assert_equal(ours, getattr(x.cpu(), op)())
    with declined(op):
        ours = getattr(x[:300].view(3, 100)[:, :7], op)()
    assert_equal(ours, getattr(x[:300].view(3, 100)[:, :7], op)())


def test_the_rank_of_a_large_tensors_nanmedian_is_exact():
    x = torch.randperm(2**25 + 3, device="cuda", dtype=torch.int32)
    with served("nanmedian"):
        assert x.nanmedian() == 2**24 + 1


def test_out_takes_any_strides():
    x = make((6, SHORT))
    values, indices = x.new_empty(12)[::2], x.new_empty(6, 3, dtype=torch.int64)[:, 1]
    with served("kthvalue"):
        torch.kthvalue(x, 5, out=(values, indices))
    assert_equal(values, x.kthvalue(5).values)
    assert_equal(indices, x.kthvalue(5).indices)


def test_the_gradient_is_stocks():
    x = torch.randperm(4 * SHORT, device="cuda").view(4, SHORT).float().requires_grad_()
    with served("median", calls=2):
        (ours,) = torch.autograd.grad(x.median(1).values.sum() + x.median(), x)
    assert_equal(ours, torch.autograd.grad(x.median(1).values.sum() + x.median(), x)[0])


def test_mistakes_raise_as_in_stock():
    x = make((3, 5))
    with declined("kthvalue"), pytest.raises(RuntimeError, match="out of range"):
        x.kthvalue(6)
    with deterministic(), declined("median"), pytest.raises(RuntimeError, match="deterministic"):
        x.median(0)

"""Cumulative sums on the GPU, against sums in float64 or int64 on the CPU."""

import pytest
import torch
from ordering_cases import VIEWS, assert_same_bits, declined, make, served

from dsl_kernels.policy.cumsum import DTYPE_PAIRS

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("repeatable")]


def check(x, dim=-1, dtype=None):
    with served("cumsum"):
        result = x.cumsum(dim, dtype=dtype)
    assert result.is_contiguous() and result.dtype == x[..., :1].cumsum(dim, dtype=dtype).dtype
    assert_sums(result, x, dim)
    return result


def assert_sums(result, x, dim=-1):
    if not result.is_floating_point():
        assert_same_bits(result, x.cpu().cumsum(dim, dtype=result.dtype))
        return
    exact, magnitude = (each.cpu().double().cumsum(dim) for each in (x, x.abs()))
    allowed = torch.finfo(result.dtype).eps * exact.abs() + 1e-6 * magnitude + 1e-7
    assert ((result.cpu() - exact).abs() <= allowed).all()


def counts(shape):
    """Their sums are exact in float32, so that one term too many or too few shows."""
    return torch.randint(1, 10, shape, device="cuda").float()


@pytest.mark.parametrize(("dtype", "out"), DTYPE_PAIRS)
def test_every_pair_of_dtypes(dtype, out):
    for shape, dim in ((7, 1000), 1), ((2, 40_003), 1), ((9000, 3), 0):
        x = make(shape) > 0 if dtype == "bool" else make(shape, getattr(torch, dtype))
        check(x, dim, getattr(torch, out))


def test_integers_are_summed_in_int64_by_default():
    assert check(make((3, 100), torch.int32)).dtype == torch.int64


def test_lengths_around_every_edge(each_card):
    edges = 1, 4, 16, 32, 64, 512, 1024, 2048, 4096, 8192, 12288, 151_936
    for n in (n for edge in edges for n in (edge - 1, edge, edge + 1) if n):
        x = counts((3 if n > 600 else 300, n))
        assert_same_bits(check(x), x.cpu().cumsum(-1))


@pytest.mark.parametrize("columns", [2, 3, 8, 31, 32, 33, 100])
def test_sums_along_an_outer_dimension(columns, each_card):
    for shape in (1, 1, columns), (5, 17, columns), (2, 300, columns), (1, 6000, columns):
        x = counts(shape)
        assert_same_bits(check(x, 1), x.cpu().cumsum(1))


def test_a_million_rows_of_two():
    x = counts((1_000_000, 2))
    assert_same_bits(check(x, 0), x.cpu().cumsum(0))


@pytest.mark.parametrize("view", VIEWS)
def test_any_layout(view):
    x = VIEWS[view](make((3, 2, 3, 301, 5)))
    for dim in range(5):
        check(x, dim)
    check(make((5000, 20)).T)
    check(make(50_001)[1:])


@pytest.mark.parametrize("n", [100, 50_000])
def test_an_infinity_or_a_nan_reaches_only_later_sums(n):
    x = counts((3, n))
    x[0, n // 2], x[1, n - 1], x[2, 7], x[2, n - 9] = torch.inf, torch.nan, torch.inf, -torch.inf
    with served("cumsum"):
        result = x.cumsum(1)
    torch.testing.assert_close(result.cpu(), x.cpu().cumsum(1), rtol=0, atol=0, equal_nan=True)


def test_every_run_gives_the_same_bits_at_any_address(each_hook):
    x = make((1, 300_000))
    first, shifted = check(x), torch.cat([x[:, :1], x], dim=1)[:, 1:]
    for again in x, x, x, x, shifted:
        assert_same_bits(check(again), first)


def test_out_takes_any_strides_and_the_input_itself():
    x = make((4, 9000))
    for out in x.new_empty(0), x.new_empty(9000, 4).T, x.new_empty(4, 9001)[:, 1:]:
        with served("cumsum"):
            assert torch.cumsum(x, 1, out=out) is out
        assert_sums(out, x)
    copy = x.clone()
    with served("cumsum"):
        torch.cumsum(copy, 1, out=copy)
    assert_sums(copy, x)


def test_the_gradient_is_stocks():
    x, upstream = counts((5, 999)).requires_grad_(), counts((5, 999))
    with served("cumsum", calls=2):
        (ours,) = torch.autograd.grad(x.cumsum(1), x, upstream)
    assert_same_bits(ours, torch.autograd.grad(x.cumsum(1), x, upstream)[0])


def test_other_dtypes_get_stocks_answer():
    x = counts((3, 50)).double()
    with declined("cumsum"):
        result = x.cumsum(1)
    assert torch.equal(result, x.cumsum(1))

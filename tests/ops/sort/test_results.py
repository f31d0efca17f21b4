"""Sort on the GPU, against the CPU's stable sort, which puts every NaN last."""

import pytest
import torch
from ordering_cases import FLOATS, INTEGERS, KINDS, VIEWS, assert_same_bits, declined, make, served
from topk_cases import bits

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("repeatable")]

ONE_OF_EACH_FAMILY = 100, 1500, 9000


def check(x, dim=-1, descending=False):
    with served("sort"):
        result = x.sort(dim, descending)
    assert_sorted(result, x, dim, descending)
    return result


def assert_sorted(result, x, dim=-1, descending=False):
    order = x.cpu().sort(dim=dim, descending=descending, stable=True).indices
    assert_same_bits(result[1], order)
    # The CPU's gather would change the payloads of 16-bit NaNs.
    raw = bits if x.is_floating_point() else torch.clone
    assert_same_bits(raw(result[0]), raw(x).cpu().gather(dim, order))


@pytest.mark.parametrize(("kind", "dtype"), KINDS, ids=str)
def test_every_kind_of_data(kind, dtype):
    for n in ONE_OF_EACH_FAMILY:
        for descending in False, True:
            check(make((3, n), dtype, kind), descending=descending)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_lengths_around_every_edge(dtype, each_card):
    edges = 1, 8, 16, 32, 64, 128, 256, 512, 1024, 1536, 2560, 4096, 8192, 10240, 12288
    for n in (n for edge in edges for n in (edge - 1, edge, edge + 1) if n):
        check(make((2 if n > 300 else 133, n), dtype))


@pytest.mark.parametrize("shape", [(1, 700_001), (5, 151_936), (70, 20_000)], ids=str)
def test_long_rows(shape, each_card):
    check(make(shape), descending=True)


@pytest.mark.parametrize("dim", [0, 1])
def test_rows_that_need_different_numbers_of_passes(dim):
    x = torch.stack([make(9000, torch.int64) >> shift for shift in range(0, 64, 4)], dim=1 - dim)
    check(x.abs(), dim)


def test_floats_that_were_converted_from_bfloat16():
    x = make((8, 140_000), torch.bfloat16, "infinities").float()
    x[1, 5], x[2, 7] = torch.nan, 1.2345678
    check(x)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("n", ONE_OF_EACH_FAMILY)
def test_any_layout_gives_results_that_are_laid_out_as_stocks(view, n):
    x = VIEWS[view](make((3, 2, 3, n, 2), torch.bfloat16))
    dim = x.shape.index(n)
    for ours, stock in zip(check(x, dim), x.sort(dim), strict=True):
        assert ours.stride() == stock.stride()


@pytest.mark.parametrize("dtype", [FLOATS[2], INTEGERS[0]], ids=str)
def test_argsort_and_msort(dtype):
    x = make((300, 7), dtype)
    with served("sort", calls=3):
        ours = x.argsort(0, descending=True), torch.argsort(x, stable=True), x.msort()
    assert_same_bits(ours[0], x.argsort(dim=0, descending=True, stable=True))
    assert_same_bits(ours[1], x.argsort(stable=True))
    assert_same_bits(ours[2], x.sort(dim=0, stable=True).values)


@pytest.mark.parametrize("n", ONE_OF_EACH_FAMILY)
def test_out_takes_any_strides_and_the_input_itself(n):
    x = make((4, n))
    for values, indices in (
        (x.new_empty(0), x.new_empty(0, dtype=torch.int64)),
        (x.new_empty(n, 4).T, x.new_empty(4, 2 * n, dtype=torch.int64)[:, ::2]),
        (x.new_empty(4 * n + 1)[1:].view(4, n), x.new_empty(4, n, dtype=torch.int64)),
    ):
        with served("sort"):
            result = torch.sort(x, out=(values, indices))
        assert result[0] is values and result[1] is indices
        assert_sorted(result, x)
    copy = x.clone()
    with served("sort"):
        result = torch.sort(copy, out=(copy, indices))
    assert_sorted(result, x)


def test_an_empty_out_gets_stocks_strides():
    def run():
        return torch.sort(x, out=(x.new_empty(0), x.new_empty(0, dtype=torch.int64)), stable=True)

    x = make((300, 4)).T
    with served("sort"):
        ours = run()
    torch.testing.assert_close(ours, run(), check_stride=True)


def test_the_gradient_is_stocks():
    x, upstream = make((5, 999)).requires_grad_(), make((5, 999))
    with served("sort"):
        (ours,) = torch.autograd.grad(x.sort().values, x, upstream)
    assert_same_bits(ours, torch.autograd.grad(x.sort(stable=True).values, x, upstream)[0])


def test_new_lengths_on_either_hook(each_hook):
    for n in 40, 41, 42, 63, 700, 701, 702, 990, 9000, 9001, 9002, 30_000:
        check(make((3, n)))


def test_other_dtypes_get_stocks_answer():
    x = make((3, 50)).double()
    with declined("sort"):
        result = x.sort()
    assert torch.equal(result.indices, x.sort().indices)

"""Top-k with a k that is selected and then sorted."""

import pytest
import torch
from ordering_cases import FLOATS, served
from topk_cases import KINDS, assert_exact, make

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("repeatable")]


def check(x, k, dim=-1, largest=True):
    with served("topk"):
        result = x.topk(k, dim, largest)
    assert_exact(result, x, k, dim, largest)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_kind_of_data(kind, dtype):
    for largest in True, False:
        check(make(kind, (2, 20_001), dtype, "cuda"), 5000, largest=largest)


@pytest.mark.parametrize(("n", "k"), [(4097, 4097), (30_000, 29_999), (400_000, 9000)])
def test_any_share_of_a_row(n, k, each_card):
    check(make("normal", (3, n), torch.float32, "cuda"), k)


def test_rows_along_an_outer_dimension(each_hook):
    for n in 6000, 6001, 6002, 6003:
        check(make("small-integers", (2, n, 3), torch.bfloat16, "cuda"), 4500, dim=1)

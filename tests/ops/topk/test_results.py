"""Top-k's results on the GPU, bit for bit against a stable sort."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from topk_cases import KINDS, assert_exact, make
from witness import served

from dsl_kernels import cutedsl

pytestmark = pytest.mark.gpu


DTYPES = [torch.float32, torch.bfloat16, torch.float16]

# Rows, N and k that take each path through the kernels.
PATHS = {
    "team-direct": (50, 7, 3),
    "team-narrow": (50, 128, 8),
    "team-unaligned": (50, 255, 32),
    "team-wide": (50, 2048, 16),
    "block-whole-row": (5, 129, 129),
    "block-no-groups": (5, 6140, 2048),
    "block-groups": (150, 8191, 129),
    "block-long": (150, 262144, 3),
    "split": (2, 262144, 129),
    "split-large-k": (2, 262147, 4096),
    "split-large-groups": (1, 3_000_001, 3),
}


def check(x, k, dim=-1, largest=True, sorted=True):
    with served("topk"):
        result = torch.topk(x, k, dim, largest, sorted)
    assert result.values.is_contiguous() and result.indices.is_contiguous()
    assert_exact(result, x, k, dim, largest)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("path", PATHS)
def test_hard_data(path, dtype, largest):
    rows, n, k = PATHS[path]
    torch.manual_seed(0)
    for kind in KINDS:
        check(make(kind, (rows, n), dtype), k, largest=largest)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("n", "k"), [(12, 4), (40, 8), (299, 20), (512, 32), (2048, 24), (3000, 40)]
)
def test_the_smallest_of_rows_with_about_k_numbers_among_nans(n, k, dtype):
    torch.manual_seed(0)
    share = torch.linspace(0, 3 * k / n, 500, device="cuda")[:, None]
    x = make("infinities", (500, n), dtype)
    check(x.masked_fill(torch.rand(500, n, device="cuda") >= share, torch.nan), k, largest=False)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("path", PATHS)
def test_every_storage_offset_and_columns(path, dtype):
    rows, n, k = PATHS[path]
    rows = min(rows, 40)
    storage = make("small-integers", (rows * n + 8,), dtype)
    for offset in range(8):
        check(storage[offset : offset + rows * n].view(rows, n), k)
    check(storage[: rows * n].view(n, rows), k, dim=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_elements_outside_the_aligned_part_can_win(dtype):
    x = torch.zeros(9, 5001, dtype=dtype, device="cuda")
    x[:, :7], x[:, -7:] = 2, 1
    check(x, 64)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sizes_around_every_rung(dtype):
    torch.manual_seed(0)
    sizes = [(1 << bits) + step for bits in range(1, 13) for step in (-1, 0, 1)]
    for n in (*sizes, 3072, 4100, 4356, 6140, 32772, 36860, 50257):
        x = make("normal", (19, n), dtype)
        for k in (1, 4, 5, 8, 9, 16, 32, 33, 64, 128, 256, 512, 1024, min(n, 4096)):
            if k <= n:
                check(x, k)


@st.composite
def strided_calls(draw):
    n = draw(st.one_of(st.integers(1, 300), st.integers(1, 5000), st.integers(1, 100_000)))
    shape = draw(st.lists(st.integers(1, 4), max_size=3))
    dim = draw(st.integers(0, len(shape)))
    kind, dtype = draw(st.sampled_from(list(KINDS))), draw(st.sampled_from(DTYPES))
    torch.manual_seed(draw(st.integers(0, 1000)))
    x = make(kind, (*shape, n), dtype).movedim(-1, dim)

    order = draw(st.permutations(range(x.dim())))
    strides, size = [0] * x.dim(), 1
    for axis in order:
        strides[axis] = size * draw(st.sampled_from([1, 1, 1, 2]))
        size = strides[axis] * x.shape[axis] + draw(st.sampled_from([0, 0, 3]))
    offset = draw(st.integers(0, 9))
    view = x.new_empty(size + offset).as_strided(x.shape, strides, offset).copy_(x)
    k = draw(st.one_of(st.integers(1, min(n, 40)), st.integers(1, min(n, 4096))))
    return view, k, dim - draw(st.sampled_from([0, x.dim()])), draw(st.booleans())


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(strided_calls(), st.booleans())
def test_any_call_selects_what_stock_selects(call, sorted):
    x, k, dim, largest = call
    check(x, k, dim, largest, sorted)
    with served("topk"):
        ours = torch.topk(x, k, dim, largest, sorted).indices
    with cutedsl.disabled():
        stock = torch.topk(x, k, dim, largest, sorted).indices
    assert torch.equal(ours.sort(dim).values, stock.sort(dim).values)


def test_broadcast_and_sliced_rows():
    check(torch.randn(1, 3000, device="cuda").expand(7, -1), 40)
    check(torch.randn(7, 1, device="cuda").expand(-1, 3000), 40)
    check(torch.randn(4, 5, 50257, device="cuda")[:, -1, :], 50)
    check(torch.randn(3, 4, 5, 6, 70, device="cuda")[::2, ::2, ::2, ::2], 5)


@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    [
        ((2120, 500_000), 20, torch.float32),
        ((4300, 500_000), 20, torch.bfloat16),
        ((70_000, 32768), 64, torch.bfloat16),
        ((8_500_000, 256), 8, torch.bfloat16),
        ((1, 50_000_000), 4096, torch.float32),
    ],
)
def test_huge_inputs(shape, k, dtype):
    if torch.cuda.mem_get_info()[0] < 3 * math.prod(shape) * dtype.itemsize:
        pytest.skip("needs more free GPU memory")
    x = torch.randn(shape, dtype=dtype, device="cuda")
    with served("topk"):
        values, indices = torch.topk(x, k)
    for rows in (slice(0, 3), slice(len(x) // 2, len(x) // 2 + 3), slice(-3, None)):
        assert_exact((values[rows], indices[rows]), x[rows], k)
    del x, values, indices
    torch.cuda.empty_cache()


@pytest.mark.parametrize("k", [1, 8, 33, 64, 1000, 4096])
@pytest.mark.parametrize("sorted", [True, False])
@pytest.mark.parametrize("largest", [True, False])
def test_deterministic_mode_gives_stocks_indices(k, sorted, largest):
    x = make("small-integers", (2048, 4096), torch.float32)
    torch.use_deterministic_algorithms(True)
    try:
        with cutedsl.enabled(strict=True):
            ours = torch.topk(x, k, largest=largest, sorted=sorted)
        with cutedsl.disabled():
            stock = torch.topk(x, k, largest=largest, sorted=sorted)
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(ours.indices, stock.indices) and torch.equal(ours.values, stock.values)
    assert cutedsl.stats()["calls"]["topk"]["jit"] == (k == 1 or (sorted and k > 32))

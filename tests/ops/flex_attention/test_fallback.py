"""Where PyTorch serves a call, the answer is the one that our kernels give."""

import pytest
import torch
from torch.nn.attention import flex_attention as pytorch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask

import dsl_kernels
from dsl_kernels.ops.attention.accuracy import attend, masking
from dsl_kernels.ops.flex_attention import stock

pytestmark = pytest.mark.filterwarnings(
    "ignore:flex_attention called without", "ignore:return_lse is deprecated"
)

BLOCK = 16, 8
Q_LEN, KV_LEN = 40, 30
# For each of two heads, a letter for each block: full, partial, both, or neither.
PICTURE = [["fp..", ".b.p", "...."], ["..pf", "p...", "f.f."]]


@pytest.fixture(autouse=True)
def gradients_on_the_cpu(monkeypatch):
    """PyTorch's unfused code computes them, though its function refuses to."""
    monkeypatch.setattr(pytorch, "_validate_device", lambda *tensors: None)
    torch.manual_seed(0)


def listed(letters):
    """Counts and indices. Past its count, each row names a block that must not be shown."""
    rows = [[[i for i, x in enumerate(row) if x in letters] for row in head] for head in PICTURE]
    counts = [[len(row) for row in head] for head in rows]
    indices = [[row[::-1] + [1] * (4 - len(row)) for row in head] for head in rows]
    return torch.tensor([counts], dtype=torch.int32), torch.tensor([indices], dtype=torch.int32)


def checkered(b, h, q, kv):
    return (q + kv + b) % 2 == 0


def block_mask(**options):
    lists = *listed("pb"), *listed("fb")
    return BlockMask.from_kv_blocks(*lists, BLOCK, checkered, (Q_LEN, KV_LEN), **options)


def visible(q_len=Q_LEN, kv_len=KV_LEN):
    def shown(b, h, q, kv):
        letter = PICTURE[h][q // BLOCK[0]][kv // BLOCK[1]]
        return letter in "fb" or (letter == "p" and checkered(b, h, q, kv))

    shape = 2, 2, q_len, kv_len
    points = torch.cartesian_prod(*map(torch.arange, shape)).tolist()
    return torch.tensor([shown(*point) for point in points]).view(shape)


def operands(q_len=Q_LEN, kv_len=KV_LEN, kv_batch=2):
    shapes = (2, 2, q_len, 16), *[(kv_batch, 2, kv_len, 16)] * 2
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_matches_the_formula(results, tensors, shown):
    """The result, the LSE, and the gradients that flow through both."""
    q, k, v = tensors
    lse = (q @ k.mT / 4).masked_fill(~shown, -torch.inf).logsumexp(-1)
    expected = attend(q, k, v, masking(shown), None), lse
    torch.testing.assert_close(results, expected)
    upstream = torch.randn_like(expected[0]), torch.randn_like(lse)
    torch.testing.assert_close(
        torch.autograd.grad(results, tensors, upstream),
        torch.autograd.grad(expected, tensors, upstream),
    )


def test_the_lists_decide_which_blocks_show_and_where_the_mask_mod_applies():
    tensors = operands()
    results = dsl_kernels.flex_attention(*tensors, block_mask=block_mask(), return_lse=True)
    assert_matches_the_formula(results, tensors, visible())


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "traced"])
def test_diagonal_blocks_with_no_mask_mod(compiled):
    q, k, v = torch.randn(3, 2, 2, 48, 16)
    indices = torch.eye(3).argsort(descending=True).int()[None, None]
    mask = BlockMask.from_kv_blocks(torch.ones(1, 1, 3).int(), indices, BLOCK_SIZE=16)
    function = dsl_kernels.flex_attention
    if compiled:
        function = torch.compile(function, backend="eager", fullgraph=True)
    shown = torch.block_diag(*torch.ones(3, 16, 16)).bool()
    expected = attend(q, k, v, masking(shown), None)
    torch.testing.assert_close(function(q, k, v, block_mask=mask), expected)


def test_a_longer_mask_without_lists_by_key_and_keys_shared_by_the_batch():
    tensors, mask = operands(20, 19, kv_batch=1), block_mask(compute_q_blocks=False)
    result, aux = dsl_kernels.flex_attention(
        *tensors, block_mask=mask, kernel_options={"BLOCK_M": 16}, return_aux=AuxRequest(lse=True)
    )
    assert aux.max_scores is None
    assert_matches_the_formula((result, aux.lse), tensors, visible(20, 19))


def test_a_shorter_mask_is_refused():
    with pytest.raises((ValueError, RuntimeError), match="smaller length"):
        dsl_kernels.flex_attention(*operands(41), block_mask=block_mask())


@pytest.fixture
def every_call_is_large(monkeypatch):
    monkeypatch.setitem(stock.MOST_SCORES, "cpu", 0)
    monkeypatch.setattr(stock, "_compiled", {})
    monkeypatch.setattr(stock, "_refused", set())


@torch.no_grad()
def test_a_large_call_runs_pytorchs_compiled_kernel(every_call_is_large):
    q, k, v = (each.detach() for each in operands())
    lists = *listed("p"), *listed("fb")
    mask = BlockMask.from_kv_blocks(*lists, BLOCK, checkered, (Q_LEN, KV_LEN))
    dsl_kernels.flex_attention(q, k, v, block_mask=mask)
    with torch.profiler.profile() as profile:
        result = dsl_kernels.flex_attention(q, k, v, block_mask=mask)
    assert not any("softmax" in event.name for event in profile.events())
    torch.testing.assert_close(result, attend(q, k, v, masking(visible()), None))


@torch.no_grad()
@pytest.mark.parametrize(("size", "scale"), [(8, 0.7), (24, None)])
def test_narrow_heads_in_blocks_of_eight_keys_compile_and_are_right(
    every_call_is_large, size, scale
):
    """Inductor's own answer for heads of 8 or 16 is wrong on a CPU without AVX-512."""
    q, k, v = (torch.randn(2, 2, length, size) for length in (Q_LEN, KV_LEN, KV_LEN))
    lists = *listed("p"), *listed("fb")
    mask = BlockMask.from_kv_blocks(*lists, BLOCK, checkered, (Q_LEN, KV_LEN))
    result = dsl_kernels.flex_attention(q, k, v, block_mask=mask, scale=scale)
    assert stock._compiled and not stock._refused
    torch.testing.assert_close(result, attend(q, k, v, masking(visible()), scale))


def test_a_large_call_that_pytorch_cannot_compile_is_tried_once(every_call_is_large, caplog):
    tensors = operands()  # Inductor has no backward for the CPU.
    with pytest.raises(ValueError, match="same embedding dimension"):
        dsl_kernels.flex_attention(tensors[0], tensors[1][..., :8], tensors[2])
    assert not stock._refused
    results = dsl_kernels.flex_attention(*tensors, block_mask=block_mask(), return_lse=True)
    assert_matches_the_formula(results, tensors, visible())
    assert "cannot compile a large flex_attention call" in caplog.text and len(stock._refused) == 1

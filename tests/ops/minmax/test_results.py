"""The direct functions. On the CPU they run stock's formula, and on a GPU they must not."""

import itertools
import random
from contextlib import nullcontext

import pytest
import torch
from layouts import assert_same_bits, random_bits, random_shape, random_view, whole
from minmax_cases import DTYPES, EXTREMA, edgy, operands, stock_gradients, through_autograd
from witness import served

import dsl_kernels
from dsl_kernels import cutedsl, minimum_backward

NAN, INF = torch.nan, torch.inf
gpu = pytest.mark.gpu
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])

# a, b, grad, and then minimum's gradients of a and b. Maximum's are the same, swapped.
BY_HAND = [
    (2.0, 1.0, 3.0, 0.0, 3.0),
    (1.0, 2.0, 3.0, 3.0, 0.0),
    (1.0, 1.0, 3.0, 1.5, 1.5),
    (NAN, 1.0, 3.0, 3.0, 3.0),
    (1.0, NAN, -5.0, -5.0, -5.0),
    (NAN, NAN, 7.0, 7.0, 7.0),
    (0.0, -0.0, -1.0, -0.5, -0.5),
    (INF, INF, 1.0, 0.5, 0.5),
    (-INF, INF, INF, INF, 0.0),
    (3.0, -3.0, NAN, 0.0, NAN),
    (4.0, 5.0, -0.0, -0.0, 0.0),
]


def kernel_must_run(extremum, device):
    return served(f"{extremum}_backward") if device == "cuda" else nullcontext()


def backward(extremum, grad, a, b, out=None):
    with kernel_must_run(extremum, grad.device.type):
        return getattr(dsl_kernels, f"{extremum}_backward")(grad, a, b, out)


def assert_both(actual, expected):
    for ours, stock in zip(actual, expected, strict=True):
        assert_same_bits(ours, stock)


@on_each_device
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("extremum", EXTREMA)
def test_a_repeating_mix_against_a_table(extremum, dtype, device):
    rows = torch.arange(8 * 128 * 128).view(8, 128, 128) % len(BY_HAND)
    columns = torch.tensor(BY_HAND, dtype=dtype)[rows].unbind(-1)
    a, b, grad, *expected = (column.contiguous().to(device) for column in columns)
    expected = expected if extremum == "minimum" else expected[::-1]
    assert_both(backward(extremum, grad, a, b), expected)
    with kernel_must_run(extremum, device):
        assert_both(through_autograd(getattr(torch, extremum), grad, a, b), expected)


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("extremum", EXTREMA)
def test_any_bit_pattern_gives_stocks_bits(extremum, dtype):
    """Subnormal gradients must round as stock's do when halved, and NaNs keep their payloads."""
    grad, a, b = (random_bits((1 << 20,), dtype, "cuda") for _ in range(3))
    grad[::4] = torch.finfo(dtype).tiny * torch.randn_like(grad[::4])
    b[::3] = a[::3]
    for start in (0, 1):
        tensors = grad[start:], a[start:], b[start:]
        assert_both(backward(extremum, *tensors), stock_gradients(extremum, *tensors))


@on_each_device
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_rank_strides_alignment_and_broadcast(dtype, device):
    rng = random.Random(str(dtype))
    for extremum in EXTREMA * 40:
        shape = random_shape(rng, 30_000 if device == "cuda" else 1000, rng.choice((2, 8)))
        smaller = tuple(rng.choice((n, n, 1)) for n in shape)[rng.randint(0, len(shape)) :]
        shapes = rng.choice([(shape, shape), (shape, smaller), (smaller, shape)])
        grad, a, b = (
            random_view(rng, each, dtype, device, broadcast=True) for each in (shape, *shapes)
        )
        whole(grad).normal_()
        ours = backward(extremum, grad, edgy(a), edgy(b))
        stock = stock_gradients(extremum, grad, a, b)
        assert_both(ours, stock)
        for mine, theirs in zip(ours, stock, strict=True):
            assert mine.squeeze().stride() == theirs.squeeze().stride()


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_lengths_around_a_vector_and_a_block_stay_in_bounds(dtype):
    for n, summed in itertools.product([*range(1, 19), 511, 1025, 2048, 2055], (False, True)):
        grad, a, b = operands(n, "cuda", dtype)
        grad = grad[:1].expand(n) if summed else grad
        guarded = torch.full((2, 4096), 9.0, dtype=dtype, device="cuda")
        backward("minimum", grad, a, b, out=(guarded[0, :n], guarded[1, :n]))
        assert_both(guarded[:, :n], stock_gradients("minimum", grad, a, b))
        assert (guarded[:, n:] == 9).all()


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("b_shape", [(), (64,), (33, 1), (5, 1, 64)])
def test_an_input_broadcast_along_or_across_vectors(b_shape, dtype):
    grad, a, _ = operands((5, 33, 64), "cuda", dtype)
    b = operands(b_shape, "cuda", dtype)[2]
    assert_both(backward("maximum", grad, a, b), stock_gradients("maximum", grad, a, b))


@gpu
def test_a_rank_too_high_for_the_kernel_goes_to_stock():
    grad, a, b = operands((2,) * 10, "cuda")
    a = a.permute(*reversed(range(10)))
    assert_both(minimum_backward(grad, a, b), stock_gradients("minimum", grad, a, b))
    assert cutedsl.stats()["calls"]["minimum_backward"]["stock"] == 1


@on_each_device
@pytest.mark.parametrize("b_shape", [(24, 40), (40,)])
def test_buffers_of_any_layout_are_filled_and_returned(b_shape, device):
    rng = random.Random(0)
    grad, a, _ = operands((24, 40), device)
    b = operands(b_shape, device)[2]
    for _ in range(20):
        out = [random_view(rng, x.shape, x.dtype, device) for x in (a, b)]
        out = tuple(buffer if rng.random() < 0.8 else None for buffer in out)
        results = backward("minimum", grad, a, b, out)
        assert_both(results, stock_gradients("minimum", grad, a, b))
        for result, buffer in zip(results, out, strict=True):
            assert buffer is None or (result is buffer and buffer._version > 0)


@on_each_device
@pytest.mark.parametrize("alias", ["grad and a", "transposed", "shifted"])
def test_a_buffer_may_share_memory_with_an_input(alias, device):
    grad, a, b = (x[1:] for x in operands((513, 512), device))
    expected = stock_gradients("minimum", grad, a, b)
    out = {
        "grad and a": (grad, a),
        "transposed": (b.t(), grad.t()),
        "shifted": (whole(a)[: a.numel()].view_as(a), None),
    }[alias]
    assert_both(backward("minimum", grad, a, b, out), expected)


@on_each_device
def test_bad_arguments_raise_and_leave_the_buffers_alone(device):
    grad, a, b = operands((4, 6), device)
    room = torch.zeros(2, 4, 6, device=device)
    first, second = room
    minimum_backward(grad, a, b, (torch.empty_like(a), torch.empty_like(b)))  # a route to reuse
    for arguments, error, words in [
        ((grad, a, 1.0, (first, second)), TypeError, "b must be a tensor"),
        ((grad, a.long(), b, (first, second)), ValueError, "a must be floating point"),
        ((grad[:2], a, b, (first, second)), ValueError, "broadcast to the shape of grad"),
        ((grad, a, b[:, :5], (first, second)), ValueError, "broadcast to the shape of grad"),
        ((grad, a, b, room), TypeError, "must be a pair"),
        ((grad, a, b, (first,)), TypeError, "must be a pair"),
        ((grad, a, b, (first, 0)), TypeError, "a tensor or None"),
        ((grad, a, b, (first, second[:2])), ValueError, "must have shape"),
        ((grad, a, b, (first, second.double())), ValueError, "must have dtype"),
        ((grad, a, b, (first, second.to("meta"))), ValueError, "must have device"),
        ((grad, a, b, (first, second[0].expand(4, 6))), ValueError, "elements that overlap"),
        ((grad, a, b, (first, first)), ValueError, "buffers in out overlap"),
    ]:
        with pytest.raises(error, match=words):
            minimum_backward(*arguments)
    assert not room.any()
    assert cutedsl.stats()["failures"] == 0


@on_each_device
def test_mixed_dtypes_and_empty_tensors_equal_stock(device):
    ones = torch.ones(4, dtype=torch.bfloat16, device=device)
    nearly_one = torch.tensor(1.001, device=device)
    assert minimum_backward(ones, ones, nearly_one)[0].tolist() == [0.5] * 4
    grad, a, b = operands((3, 5), device)
    for tensors in [
        (ones, ones, nearly_one),
        (ones, ones, nearly_one.cpu()),
        (grad, a.half(), b.bfloat16()[0]),
        (grad[:0], a[:0], b[0]),
    ]:
        assert_both(minimum_backward(*tensors), stock_gradients("minimum", *tensors))


@on_each_device
@pytest.mark.parametrize("extremum", EXTREMA)
def test_the_custom_op_passes_opcheck(extremum, device):
    op = getattr(torch.ops.dsl_kernels, f"{extremum}_backward").default
    grad, a, b = operands((6, 8), device)
    a, b = a.nan_to_num(), b.nan_to_num()
    for arguments in [(grad, a.t().contiguous().t(), b[0]), (grad.clone().requires_grad_(), a, b)]:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@on_each_device
def test_a_direct_call_is_differentiable(device):
    grad, a, b = operands((3, 4), device, torch.float64)
    assert torch.autograd.gradcheck(
        lambda grad: minimum_backward(grad, a, b[0]), grad.requires_grad_(), check_forward_ad=True
    )


@on_each_device
def test_a_direct_call_compiles_into_one_graph(device):
    grad, a, b = operands((6, 8), device)
    buffer = torch.empty_like(a)
    compiled = torch.compile(minimum_backward, fullgraph=True, backend="aot_eager")
    with kernel_must_run("minimum", device):
        _, grad_b = compiled(grad, a, b, (buffer, None))
    assert_both((buffer, grad_b), stock_gradients("minimum", grad, a, b))


@on_each_device
def test_vmap_of_a_direct_call(device):
    tensors = operands((6, 8), device)
    assert_both(torch.vmap(minimum_backward)(*tensors), stock_gradients("minimum", *tensors))


@gpu
def test_copy_on_write_inputs_stay_so():
    tensors = operands(1000, "cuda")
    lazy = [torch._lazy_clone(each) for each in tensors]
    expected = stock_gradients("minimum", *(each.clone() for each in tensors))
    assert_both(backward("minimum", *lazy), expected)
    assert all(map(torch._C._is_cow_tensor, lazy))

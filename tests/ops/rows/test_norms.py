"""Layer norm and RMS norm against float64 and stock."""

import functools

import pytest
import torch
import torch.nn.functional as F
from row_cases import DTYPES, SHAPES, VIEWS, check, randn, served, with_gradients, with_special_rows

import dsl_kernels
from dsl_kernels.ops import host

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Mismatch dtype")]
each_op = pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
GENERAL = ["general_rms_norm", "general_rms_norm_backward"]


def norm(op, x, *parameters, dims=1):
    return getattr(F, op)(x, x.shape[-dims:], *parameters, eps=1e-5)


def parameters_for(op, x, dims=1):
    both = randn(2, *x.shape[-dims:], dtype=x.dtype, mean=1)
    return list(both if op == "layer_norm" else both[:1])


def check_op(op, x, parameters=None, dims=1):
    parameters = parameters_for(op, x, dims) if parameters is None else parameters
    is_plain = x.is_contiguous() and all(each.dtype == x.dtype for each in parameters)
    ops = [op, f"{op}_backward"] if is_plain or op == "layer_norm" else GENERAL
    return check(ops, functools.partial(norm, op, dims=dims), x, *parameters)


@each_op
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rows_of_every_length(op, dtype, each_card):
    """Each team gets several rows, on either card."""
    count = host.gpu(torch.device("cuda", 0)).multiprocessors
    many = [(share * count + 1, n) for share, n in ((300, 96), (24, 768), (8, 5120), (2, 20_000))]
    for shape in *SHAPES[1:], *many:
        check_op(op, randn(*shape, dtype=dtype))


@each_op
def test_a_weights_gradient_is_accurate_where_a_team_sums_hundreds_of_rows(op):
    check_op(op, randn(33_001, 4096))


@each_op
def test_without_parameters_and_over_several_dimensions(op):
    check_op(op, randn(1025, 40), [])
    check_op(op, randn(7, 3, 5, 16), dims=2)
    check_op(op, randn(300))


def test_layer_norm_with_one_parameter():
    x, parameter, ops = randn(1025, 40), randn(40), ["layer_norm", "layer_norm_backward"]
    check(ops, lambda x, w: F.layer_norm(x, [40], w), x, parameter)
    check(ops, lambda x, b: F.layer_norm(x, [40], None, b), x, parameter)


@each_op
@pytest.mark.parametrize("frozen", [0, 1])
def test_only_the_gradients_that_are_needed(op, frozen):
    x = randn(1025, 200)
    inputs = [x, *parameters_for(op, x)]
    fixed = inputs.pop(frozen)

    def function(*rest):
        return norm(op, *rest[:frozen], fixed.to(rest[0].dtype), *rest[frozen:])

    check([op, f"{op}_backward"], function, *inputs)


@each_op
def test_values_far_from_zero(op):
    for n in 40, 4096, 20_000:
        check_op(op, randn(300, n, mean=1000))


@each_op
def test_infinities_and_nans_stay_in_their_rows(op):
    x = with_special_rows(randn(9, 200))
    x[5] = 3  # Its squares would overflow.
    check_op(op, x, [])


@each_op
@pytest.mark.parametrize("view", VIEWS)
def test_views_are_read_in_place(op, view):
    for n, dtype in (40, torch.bfloat16), (1001, torch.float32):
        check_op(op, VIEWS[view](randn(60, n, dtype=dtype)))


@each_op
def test_weight_gradients_are_the_same_bits_on_every_run(op):
    x = randn(50_001, 48)
    inputs = x, *parameters_for(op, x)
    with served(f"{op}_backward"):
        first, *others = (with_gradients(functools.partial(norm, op), inputs) for _ in range(4))
    assert all(all(map(torch.equal, first, other)) for other in others)


@each_op
def test_a_gradient_that_is_broadcast(op):
    x = randn(65, 200)
    check(
        [op, f"{op}_backward"], lambda *inputs: norm(op, *inputs).sum(1), x, *parameters_for(op, x)
    )


@each_op
def test_autocast_with_float32_parameters(op):
    def function(*inputs):
        with torch.autocast("cuda", torch.bfloat16):
            return norm(op, *inputs)

    x = randn(65, 200)
    is_cast = function(x.bfloat16()).dtype == torch.float32  # For RMS norm, by the release.
    ops = [op, f"{op}_backward"] if is_cast else GENERAL
    check(ops, function, x.bfloat16(), *parameters_for(op, x))


@pytest.mark.parametrize("dtypes", [DTYPES[:2], DTYPES[1::-1]], ids=str)
def test_rms_norm_with_a_weight_of_another_dtype(dtypes):
    for n in 77, 4096, 16384:
        check_op("rms_norm", randn(301, n, dtype=dtypes[0]), [randn(n, dtype=dtypes[1])])


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def normalised(x):
    return widened(x) * torch.rsqrt(widened(x).pow(2).mean(-1, keepdim=True) + 1e-6)


@pytest.mark.parametrize("weight_dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("form", ["rounded first", "offset"])
def test_forms_that_are_written_out(form, weight_dtype):
    def written_out(x, w):
        if form == "offset":
            return (normalised(x) * (1 + widened(w))).type_as(x)
        return w * normalised(x).to(x.dtype)

    def direct(x, w):
        rounded = {"round_before_weight": True, "out_dtype": weight_dtype}
        options = {"weight_offset": 1.0} if form == "offset" else rounded
        return dsl_kernels.rms_norm(x, w.shape, w, 1e-6, **options)

    queries = randn(3, 50, 12, 128, dtype=torch.bfloat16)[:, :, :8]
    for x in queries, queries.transpose(1, 2), randn(301, 2048, dtype=torch.bfloat16):
        weight = randn(x.shape[-1], dtype=weight_dtype)
        ours = check(GENERAL, direct, x, weight, stock_function=written_out)[0]
        if ours.dtype == torch.bfloat16:
            assert (ours != written_out(x, weight)).float().mean() < 1e-3

"""The thin product's results, against float64 and against stock's chain of ops."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from witness import served

from dsl_kernels.ops.thin_linear import formula
from dsl_kernels.ops.thin_linear.benchmarks import on_tensors, random_inputs
from dsl_kernels.ops.thin_linear.binding import thin_linear
from dsl_kernels.policy.thin_linear import DTYPES, NAME, ThinCall

CALLS = [
    ThinCall(1, 2600, (1700, 3, 16), norm=True, bias=True),
    ThinCall(1, 2056, (2003, 2003), activation="silu", norm=True, bias=True, residual=True),
    ThinCall(1, 2048, (6144, 6144), activation="gelu_tanh"),
    ThinCall(1, 768, (50257,), activation="gelu", norm=True),
    ThinCall(1, 6144, (2048,), residual=True),
    ThinCall(1, 8, (1024, 1024), bias=True),
]


def assert_as_accurate(ours, stock, inputs):
    """Both round at least once, so chance may give either the smaller error."""
    with served(NAME):
        results, again = ours(*inputs), ours(*inputs)
    assert all(map(torch.equal, results, again))
    exact, theirs = stock(*(each.double() for each in inputs)), stock(*inputs)
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in theirs]
    results, theirs, exact = (torch.cat(each, -1) for each in (results, theirs, exact))
    assert (results - exact).norm() <= 1.15 * (theirs - exact).norm()


def test_the_fallback_is_the_chain_of_stock_ops():
    x, residual, scale = torch.randn(3, 2, 16), torch.randn(3, 2, 5), torch.randn(16)
    (gate, up), bias = torch.randn(2, 5, 16), torch.randn(5)
    normal = F.rms_norm(x, [16], 1 + scale, 1e-3)
    norm = {"norm_weight": scale, "eps": 1e-3, "weight_offset": 1}
    torch.testing.assert_close(
        thin_linear(x, gate, up, b1=bias, **norm, activation="silu", residual=residual),
        (F.silu(normal @ gate.T) * (normal @ up.T + bias) + residual, None, None),
    )
    torch.testing.assert_close(
        thin_linear(x, gate, up, up[:2], b0=bias), (x @ gate.T + bias, x @ up.T, x @ up[:2].T)
    )
    torch.testing.assert_close(thin_linear(x, up, activation="gelu")[0], F.gelu(x @ up.T))


def test_a_call_that_has_no_meaning_is_refused():
    x, weight = torch.ones(2, 8), torch.ones(4, 8)
    with pytest.raises(ValueError, match="not 'relu'"):
        thin_linear(x, weight, activation="relu")
    with pytest.raises(ValueError, match="single result"):
        thin_linear(x, weight, weight, residual=torch.ones(2, 4))
    with pytest.raises(ValueError, match="needs eps"):
        thin_linear(x, weight, norm_weight=torch.ones(8))
    with pytest.raises(TypeError, match="must be tensors"):
        thin_linear(x, None)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 7, 13, 29, 32, 61, 64])
def test_the_error_is_no_greater_than_stocks(rows, dtype):
    torch.manual_seed(0)
    for call in (replace(each, rows=rows, dtype=dtype) for each in CALLS):
        ours, stock = (on_tensors(each, call) for each in (thin_linear, formula.thin_linear))
        assert_as_accurate(ours, stock, random_inputs(call))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1e-6, 1e4])
@pytest.mark.parametrize("has_weight", [False, True])
def test_the_norm_has_stocks_range(has_weight, size, dtype):
    torch.manual_seed(0)
    x, weight, scale = random_inputs(ThinCall(4, 2048, (2048,), dtype, norm=True))

    def with_offset(function):
        def run(x, weight, scale):
            norm = scale if has_weight else None, 1e-20, 1.0
            return function(x, weight, *[None] * 5, *norm, "none", None, False)[:1]

        return run

    ours, stock = map(with_offset, (thin_linear, formula.thin_linear))
    assert_as_accurate(ours, stock, (size * x, weight, 30 * scale))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 40])
def test_a_nan_stays_in_its_row_and_column(rows):
    x, weight, scale = random_inputs(ThinCall(rows, 1032, (77,), norm=True))
    x[-1, 0] = weight[-1, 0] = torch.nan
    with served(NAME):
        out = thin_linear(x, weight, norm_weight=scale, eps=1e-6)[0]
    assert out[-1].isnan().all() and out[:, -1].isnan().all() and out[:-1, :-1].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 32])
def test_a_captured_chain_gives_what_separate_launches_give(rows, dtype):
    start, gate, up, scale = random_inputs(ThinCall(rows, 1024, (4096, 4096), dtype, norm=True))
    _, down = random_inputs(ThinCall(rows, 4096, (1024,), dtype))
    first = {"norm_weight": scale, "eps": 1e-6, "activation": "silu"}

    def chain(pause):
        x = start
        for _ in range(20):
            inner = thin_linear(x, gate, up, **first, are_weights_constant=True)[0]
            pause()
            x = thin_linear(inner, down, residual=x, are_weights_constant=True)[0]
            pause()
        return x

    with served(NAME):
        chain(torch.cuda.synchronize)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = chain(lambda: None)
        for _ in range(5):
            start.normal_()
            graph.replay()
            assert torch.equal(out, chain(torch.cuda.synchronize))


@pytest.mark.gpu
def test_the_previous_kernel_may_write_weights_that_are_not_constant():
    seed, maker = random_inputs(ThinCall(32, 8192, (4096,)))
    x, _ = random_inputs(ThinCall(1, 4096, (1,)))
    with served(NAME):
        thin_linear(x, thin_linear(seed, maker)[0])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            weight = thin_linear(seed, maker)[0]
            out = thin_linear(x, weight)[0]
        for _ in range(5):
            seed.normal_()
            graph.replay()
            assert torch.equal(out, thin_linear(x, weight)[0])

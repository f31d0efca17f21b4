"""Every way that PyTorch reaches top-k."""

import re

import pytest
import torch
from topk_cases import assert_exact
from witness import served

import dsl_kernels
from dsl_kernels import cutedsl

gpu = pytest.mark.gpu
SHAPES = [(64, 256, 8), (256, 4096, 64), (2, 200_000, 50)]


@pytest.fixture(params=SHAPES, ids=["team", "block", "split"])
def call(request):
    rows, n, k = request.param
    return torch.randn(rows, n, device="cuda"), k


@gpu
def test_the_profile_shows_only_our_kernels(call, kernel_names):
    x, k = call
    with served("topk"):
        names = kernel_names(lambda: (torch.topk(x, k), x.topk(k), dsl_kernels.topk(x, k)))
    assert len(names) >= 3
    assert all("dsl_kernels" in name and "TopK" in name for name in names)
    with cutedsl.disabled():
        names = kernel_names(lambda: (torch.topk(x, k), dsl_kernels.topk(x, k)))
    assert names and not any("dsl_kernels" in name for name in names)


@gpu
@pytest.mark.parametrize("form", ["sized", "empty", "transposed"])
def test_out(call, form):
    x, k = call
    shape = {"sized": (len(x), k), "empty": (0,), "transposed": (k, len(x))}[form]
    out = [x.new_empty(shape, dtype=dtype).t() for dtype in (x.dtype, torch.int64)]
    out = out if form == "transposed" else [each.t() for each in out]
    with served("topk"):
        result = torch.topk(x, k, out=tuple(out))
    assert result.values is out[0] and result.indices is out[1]
    assert_exact(out, x, k)


@gpu
def test_expanded_outputs_go_to_stock_and_retire_no_kernel():
    x = torch.randn(1, 4096, device="cuda").expand(64, 4096).contiguous()
    out = [x.new_empty(1, 8, dtype=dtype).expand(64, 8) for dtype in (x.dtype, torch.int64)]
    with cutedsl.enabled(strict=True):
        torch.topk(x, 8, out=tuple(out))
    assert cutedsl.stats()["reasons"] == {"topk": {"out= has elements that share memory": 1}}
    with served("topk"):
        assert_exact(torch.topk(x, 8, out=tuple(each.contiguous() for each in out)), x, 8)


@gpu
def test_out_may_be_the_input():
    x = torch.randn(300, 2000, device="cuda")
    out = x.clone(), torch.empty_like(x, dtype=torch.int64)
    with served("topk"):
        torch.topk(out[0], 2000, out=out)
    assert_exact(out, x, 2000)


@gpu
def test_indices_may_share_the_inputs_memory():
    x = torch.randn(3000, 2000, device="cuda")
    given = x.clone()
    out = x.new_empty(3000, 500), given.view(torch.int64).view(6000, 500)[3000:]
    with served("topk"):
        torch.topk(given, 500, out=out)
    assert_exact(out, x, 500)


@gpu
@pytest.mark.parametrize("function", [torch.topk, dsl_kernels.topk], ids=["torch", "direct"])
def test_autograd_and_inference_mode(call, function):
    x, k = call
    leaf = x.clone().requires_grad_()
    with served("topk"):
        values, indices = function(leaf, k)
        with torch.inference_mode():
            inferred = function(x, k)
    weights = torch.randn_like(values)
    values.backward(weights)
    assert torch.equal(leaf.grad, torch.zeros_like(x).scatter(1, indices, weights))
    assert inferred.values.is_inference()
    assert_exact(inferred, x, k)


@gpu
def test_a_graph_replays_on_new_data(call):
    x, k = call
    graph = torch.cuda.CUDAGraph()
    with served("topk"), torch.cuda.graph(graph):
        result = torch.topk(x * 2, k)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_exact(result, x * 2, k)


@gpu
def test_two_streams_run_long_rows_at_once():
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    runs = []
    with served("topk"):
        for stream in streams * 10:
            with torch.cuda.stream(stream):
                x = torch.randn(3, 2_000_000, device="cuda")
                runs.append((torch.topk(x, 100), x))
    torch.cuda.synchronize()
    for result, x in runs:
        assert_exact(result, x, 100)


@gpu
def test_a_device_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    x = torch.randn(8, 100_000, device="cuda:1")
    with served("topk"):
        result = torch.topk(x, 50)
    assert torch.cuda.current_device() == 0 and result.values.device == x.device
    assert_exact(result, x, 50)


@gpu
def test_a_copy_on_write_input_stays_so(call):
    x, k = call
    lazy = x._lazy_clone()[1:]
    with served("topk"):
        result = torch.topk(lazy, k)
    assert torch._C._is_cow_tensor(lazy) and torch._C._is_cow_tensor(x)
    assert_exact(result, x[1:], k)


@gpu
@pytest.mark.parametrize(("rows", "n", "k"), [*SHAPES, (30, 1_000_000, 4096), (300, 600_000, 4096)])
def test_no_synchronisation_and_little_scratch(rows, n, k):
    x = torch.randn(rows, n, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with served("topk"):
            result = torch.topk(x, k)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert scratch <= max(x.nbytes // 10, 4 << 20)
    assert_exact((result.values[:2], result.indices[:2]), x[:2], k)


@gpu
@pytest.mark.parametrize(
    ("shape", "k", "dim"),
    [((0, 8), 2, 1), ((4, 0), 0, 1), ((4, 8), 0, 1), ((), 1, 0)],
)
def test_declined_calls_get_stocks_result(shape, k, dim):
    x = torch.randn(shape, device="cuda")
    with cutedsl.disabled():
        stock = torch.topk(x, k, dim)
    with cutedsl.enabled(strict=True):
        torch.testing.assert_close(torch.topk(x, k, dim), stock, rtol=0, atol=0)
    assert cutedsl.stats()["calls"]["topk"]["stock"] == 1


@gpu
@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: torch.topk(x, 9),
        lambda x: torch.topk(x, -1),
        lambda x: torch.topk(x, 2, dim=2),
        lambda x: torch.topk(x, 2, out=(x.new_empty(4, 2), x.new_empty(4, 2))),
        lambda x: torch.topk(x, 2, out=(torch.empty(4, 2), torch.empty(4, 2, dtype=torch.int64))),
    ],
)
def test_mistakes_get_stocks_error(mistake):
    x = torch.randn(4, 8, device="cuda")
    with cutedsl.disabled(), pytest.raises((RuntimeError, IndexError)) as stock:
        mistake(x)
    with cutedsl.enabled(), pytest.raises(stock.type, match=re.escape(str(stock.value))):
        mistake(x)


@gpu
@pytest.mark.parametrize("function", [torch.topk, dsl_kernels.topk], ids=["torch", "direct"])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_under_torch_compile(function, backend, fresh_compiler):
    x = torch.randn(32, 4096, device="cuda")
    compiled = torch.compile(lambda x: function(x + 1, 64), fullgraph=True, backend=backend)
    with served("topk"):
        assert_exact(compiled(x), x + 1, 64)


@gpu
def test_a_compiled_cuda_graph_replays_our_kernel_unless_disabled(fresh_compiler, kernel_names):
    x = torch.randn(32, 4096, device="cuda")
    compiled = torch.compile(lambda x: torch.topk(x, 64), fullgraph=True, mode="reduce-overhead")
    for switch in cutedsl.enabled, cutedsl.disabled:
        with switch():
            for _ in range(3):  # to warm up, to capture and to replay
                assert_exact([each.clone() for each in compiled(x)], x, 64)
            names = kernel_names(lambda: compiled(x))
        assert any("dsl_kernels" in name for name in names) == (switch is cutedsl.enabled)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_the_custom_op_passes_opcheck(device):
    dsl_kernels.topk  # noqa: B018 - importing it defines the op
    x = torch.randn(6, 300, device=device, requires_grad=True)
    report = torch.library.opcheck(torch.ops.dsl_kernels.topk, (x, 5, -1, True, True))
    assert set(report.values()) == {"SUCCESS"}


def test_the_direct_function_is_stock_on_the_cpu():
    x = torch.randn(6, 300)
    result = dsl_kernels.topk(x, 5, dim=0, largest=False)
    assert_exact((result.values, result.indices), x, 5, 0, largest=False)
    with pytest.raises(TypeError):
        dsl_kernels.topk(x, 2.0)

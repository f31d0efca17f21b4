"""Top-k launched by the native hook, from its record."""

import pytest
import torch
from native_hook import python_calls, traced

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.ops import host
from dsl_kernels.ops.topk import binding
from dsl_kernels.policy.gpu import Gpu


@pytest.mark.parametrize(
    ("shape", "k"),
    [(lambda n: (n, 256), 8), (lambda n: (n, 4096), 64), (lambda n: (1, 100_000 + n), 50)],
)
def test_one_record_serves_many_sizes(shape, k, monkeypatch):
    monkeypatch.setattr(host, "gpu", lambda device: Gpu(132, 227 << 10))

    def steps(n):
        x = torch.empty(shape(n), device="meta")
        trace, (stand_in,) = traced([x])
        spec = binding.OP.decide(binding.describe(x, k), "sm_90a")
        binding.launch_record(spec, binding.describe(stand_in, k), x.device, stand_in, k)
        return list(trace.steps)

    assert steps(900) == steps(999)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("view", "k", "dim"),
    [
        (lambda x, n: x.view(-1, 256)[:n], 8, -1),
        (lambda x, n: x.view(-1, 4096)[:n], 64, -1),
        (lambda x, n: x[: 9973 * n], 50, 0),
        (lambda x, n: x.view(-1, 512)[: 600 + n, :n], 4, 0),
    ],
    ids=["team", "block", "split", "strided"],
)
def test_new_sizes_give_what_the_python_launch_gives(native, view, k, dim):
    x = torch.randn(1 << 21, device="cuda")
    inputs = [view(x, n) for n in range(2, 200)]
    with cutedsl.enabled(strict=True):
        with python_calls() as entered:
            results = [each.topk(k, dim) for each in inputs]
        assert cutedsl.stats()["calls"] == {"topk": {"aot": 0, "jit": len(inputs), "stock": 0}}
    assert len(entered) < len(inputs) / 4
    for each, (values, indices) in zip(inputs, results, strict=True):
        expected = dsl_kernels.topk(each, k, dim)
        assert values.equal(expected.values) and indices.equal(expected.indices)
        assert values.stride() == indices.stride() == expected.values.stride()
        assert values.equal(each.topk(k, dim).values)


@pytest.mark.gpu
def test_a_native_launch_is_on_the_current_stream_and_can_be_captured(native, kernel_names):
    x, graph = torch.randn(1, 128256, device="cuda"), torch.cuda.CUDAGraph()
    with cutedsl.enabled(strict=True):
        x.topk(50), x.topk(50)
        with torch.cuda.graph(graph), python_calls() as entered:
            values, indices = x.topk(50)
    x.normal_()
    assert any("dsl_kernels" in name for name in kernel_names(graph.replay))
    assert entered == [] and values.equal(x.topk(50).values) and values.equal(x.gather(1, indices))

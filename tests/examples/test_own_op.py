"""The op that docs/writing-an-op.md builds."""

import json
from pathlib import Path

import jobs
import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "own_op"


@pytest.fixture(autouse=True)
def in_the_example(monkeypatch):
    monkeypatch.chdir(EXAMPLE)


def command(line, *more):
    return jobs.finish(jobs.start("-m", "dsl_kernels", *line.split(), *more))


@pytest.mark.parametrize("name", ["fast_erf.py", "fast_erf_kernel.py"])
def test_the_manual_shows_the_whole_file(name):
    manual = (ROOT / "docs" / "writing-an-op.md").read_text()
    assert f"```python\n{(EXAMPLE / name).read_text()}```" in manual


def test_both_passes_build_into_a_bundle_with_no_gpu(tmp_path):
    command("aot build --import fast_erf --op erf --arch sm_90 --out", tmp_path / "bundle")
    kernels = json.loads((tmp_path / "bundle" / "manifest.json").read_text())["kernels"]
    assert {kernel["name"] for kernel in kernels} == {
        f"{op}[{rung},sm_90a]"
        for op in ("erf", "erf_backward")
        for rung in ("float32,width=4", "bfloat16,width=8")
    }


def test_the_fallback_of_the_backward_is_the_gradient():
    code = """
        import fast_erf

        x = torch.randn(50, dtype=torch.float64, requires_grad=True)
        grad = torch.randn_like(x)
        (expected,) = torch.autograd.grad(torch.erf(x), x, grad)
        torch.testing.assert_close(dsl_kernels.direct(fast_erf.BACKWARD)(x, grad), expected)
        report()
    """
    assert jobs.run(code).report["calls"]["erf_backward"]["stock"]


@pytest.mark.gpu
def test_our_kernels_serve_both_passes():
    code = """
        import fast_erf
        import fast_erf_benchmarks

        for case in fast_erf_benchmarks.cases(2**22 + 8):
            inputs = case.inputs()
            with cutedsl.enabled(strict=True):
                results = case.run(*inputs)
            assert case.check(results, *inputs)

        # Only a launch on the current stream is captured.
        x, graph = torch.randn(2**22, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = fast_erf.erf(x)
        x.neg_()
        graph.replay()
        torch.testing.assert_close(y, torch.erf(x))
        report()
    """
    assert jobs.run(code).report["calls"] == {
        "erf": {"aot": 0, "jit": 3, "stock": 0},
        "erf_backward": {"aot": 0, "jit": 2, "stock": 0},
    }


@pytest.mark.gpu
def test_compiled_code_keeps_both_kernels():
    code = """
        import fast_erf

        x = torch.randn(2**22, device="cuda", requires_grad=True)
        y = torch.compile(lambda x: fast_erf.erf(x) * 2, backend="aot_eager", fullgraph=True)(x)
        found, expected = (torch.autograd.grad(out, x, x) for out in (y, torch.erf(x) * 2))
        torch.testing.assert_close(found, expected)
        report()
    """
    served = {"aot": 0, "jit": 1, "stock": 0}
    assert jobs.run(code).report["calls"] == {"erf": served, "erf_backward": served}


@pytest.mark.gpu
def test_bench_can_time_it():
    code = """
        import fast_erf
        import fast_erf_benchmarks
        from dsl_kernels.bench.measure import measure

        result = measure(fast_erf.OP, next(fast_erf_benchmarks.cases(2**22)))
        assert result.correct and result.route == "jit"
    """
    jobs.run(code)

"""What PyTorch times in order to choose is stock."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import jobs
import pytest
import torch
from torch._inductor import utils
from torch._inductor.runtime import benchmarking

from dsl_kernels import cutedsl
from dsl_kernels.runtime.dispatch import bypass


def timed(function):
    benchmarking.benchmarker.benchmark(function, device="cpu", warmup=1, rep=1)


def test_timed_calls_pass_the_hooks_while_other_threads_are_routed(shrink, each_hook):
    with cutedsl.enabled(), ThreadPoolExecutor(1) as other:
        assert [shrink() for _ in range(3)] == ["jit"] * 3
        routes = set()

        def both():
            timed(lambda: None)  # Timers nest.
            routes.add((shrink(), shrink(9), other.submit(shrink).result()))

        timed(both)
        assert routes == {(None, None, "jit")}
        with pytest.raises(ZeroDivisionError):
            timed(lambda: 1 / 0)
        assert (shrink(), shrink(9)) == ("jit", "jit")


def test_timed_calls_are_not_recorded(shrink, tmp_path):
    with cutedsl.record(tmp_path / "job.json"):
        timed(shrink)
    assert "shrink" not in (tmp_path / "job.json").read_text()


def test_every_timer_of_this_release_is_wrapped():
    kinds = [
        benchmarking.Benchmarker,
        benchmarking.TritonBenchmarker,
        type(benchmarking.benchmarker),
    ]
    timers = [getattr(kind, x) for kind in kinds for x in dir(kind) if x.startswith("benchmark")]
    wrapper = bypass.hooks_bypassed()(print).__code__
    assert "_do_bench_using_profiling" in inspect.getsource(utils.do_bench_using_profiling)
    assert {each.__code__ for each in [*timers, utils._do_bench_using_profiling]} == {wrapper}


def test_inductor_is_not_imported_but_is_wrapped_once_it_is():
    code = """
        assert not any(name.startswith("torch._inductor") for name in sys.modules)
        cutedsl.enable()
        assert not any(name.startswith("torch._inductor") for name in sys.modules)
        from torch._inductor.runtime.benchmarking import benchmarker
        benchmarker.benchmark_cpu(lambda: torch.hardshrink(torch.ones(8)), warmup=1, rep=1)
        assert not cutedsl.stats()["calls"]
    """
    jobs.finish(jobs.start("-c", jobs.script(code)))


@pytest.mark.gpu
@pytest.mark.parametrize("autotunes", [False, True])
def test_inductor_pads_both_passes_as_it_would_without_us(autotunes):
    from torch._dynamo.utils import counters

    a, b = (torch.randn(n, 768, device="cuda").bfloat16().requires_grad_() for n in (4096, 50257))
    torch.compiler.reset()
    counters.clear()
    options = {"max_autotune_gemm_backends": "ATEN", "max_autotune": autotunes}
    with utils.fresh_cache(), cutedsl.enabled(ops=["mm"]):
        compiled = torch.compile(lambda a, b: a @ b.T, options=options)
        _, codes = utils.run_and_get_code(lambda: compiled(a, b).sum().backward())
    assert counters["inductor"]["pad_mm_bench"] and "50264" in codes[0]
    assert not cutedsl.stats()["calls"].get("mm", {}).get("jit")

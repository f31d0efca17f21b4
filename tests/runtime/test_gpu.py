"""What the host op cannot show, with top-k."""

import jobs
import pytest
import torch

from dsl_kernels import cutedsl
from dsl_kernels.runtime.dispatch import devices

pytestmark = pytest.mark.gpu

FIRST_CALL_IN_A_CAPTURE = """
    from profiling import kernel_names

    x, graph = torch.randn(64, 256, device="cuda"), torch.cuda.CUDAGraph()
    with cutedsl.enabled(strict=True), torch.cuda.graph(graph):
        values, indices = torch.topk(x, 16)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(values, torch.topk(x, 16).values)
        assert torch.equal(values, x.gather(1, indices))
    report(names=kernel_names(graph.replay))
"""


def test_a_first_call_inside_a_capture_replays_whether_cold_or_on_disk(cold):
    for compiles in (1, 0):
        report = jobs.run(FIRST_CALL_IN_A_CAPTURE).report
        assert report["calls"] == {"topk": {"aot": 0, "jit": 1, "stock": 0}}
        assert (report["compiles"], report["imported_compiler"]) == (compiles, False)
        assert any("dsl_kernels" in name for name in report["names"]), report["names"]


def test_a_host_with_no_linker_runs_the_kernel(cold, tmp_path):
    report = jobs.run(FIRST_CALL_IN_A_CAPTURE, PATH=tmp_path).report
    assert report["imported_compiler"]
    assert any("dsl_kernels" in name for name in report["names"]), report["names"]


@pytest.mark.usefixtures("each_hook")
def test_a_background_compile_then_a_new_thread_then_forked_data_loaders(cold):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        from profiling import kernel_names

        x = torch.randn(64, 256, device="cuda")
        expected = torch.topk(x, 16).values
        routes = lambda: cutedsl.stats()["calls"]["topk"]
        cutedsl.enable(compile="background")
        assert torch.equal(torch.topk(x, 16).values, expected)
        assert routes()["stock"] == 1
        while "cached" not in cutedsl.explain(torch.topk, x, 16).reason:
            assert not cutedsl.stats()["failures"]
            time.sleep(0.05)

        # The kernel's first launch is then on a thread that has no CUDA context yet.
        with cutedsl.enabled(strict=True), ThreadPoolExecutor(1) as pool:
            assert torch.equal(pool.submit(torch.topk, x, 16).result().values, expected)

        loader = torch.utils.data.DataLoader(
            range(4), num_workers=2, multiprocessing_context="fork"
        )
        assert [int(batch) for batch in loader] == [0, 1, 2, 3]
        names = kernel_names(lambda: torch.topk(x, 16))
        report(names=names)
    """
    report = jobs.run(code).report
    assert report["calls"] == {"topk": {"aot": 0, "jit": 2, "stock": 1}}
    assert any("dsl_kernels" in name for name in report["names"]), report["names"]


def test_the_device_guard_launches_on_the_tensors_device(monkeypatch):
    torch.cuda.init()  # It would otherwise query the second device, which may not exist.
    count = torch.cuda.device_count()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: max(count, 2))
    for index in range(count):
        launch = devices.guarded(torch.cuda.current_device, torch.device("cuda", index))
        assert launch is not torch.cuda.current_device
        assert (launch(), torch.cuda.current_device()) == (index, 0)


def test_explain_names_the_kernel_of_this_device():
    x = torch.empty(8, 4096, device="cuda")
    explanation = cutedsl.explain(torch.topk, x, k=64, out=(x.new_empty(0), x.new_empty(0).long()))
    assert explanation.route == "jit"
    assert devices.local_targets()[0] in explanation.kernel

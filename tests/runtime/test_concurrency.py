"""Many processes and threads on one cache, and holders of its locks that die or stop."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import jobs
import pytest
import torch

from dsl_kernels import cutedsl
from dsl_kernels.runtime.resolving import jit

# Without torch, a second process takes a tenth of the time to start.
HOLDER = """
    from dsl_kernels.policy.spec import Spec
    from dsl_kernels.runtime.resolving import jit
    from dsl_kernels.runtime.compiling.compiler import Compiler
    from types import SimpleNamespace
    op = SimpleNamespace(builder="hostop_kernel:build")
    jit.build(op, Spec.of("shrink", "float32", "host", width=8), Compiler())
"""


def test_sixteen_processes_forked_after_import_compile_one_key_once(cold, workers):
    code = """
        import multiprocessing
        fork = multiprocessing.get_context("fork")
        barrier, printing = fork.Barrier(16), fork.Lock()

        def rank():
            barrier.wait()
            with cutedsl.enabled():
                shrink()
            with printing:
                report()

        ranks = [fork.Process(target=rank) for _ in range(16)]
        [each.start() for each in ranks]
        [each.join() for each in ranks]
    """
    reports = jobs.run(code).reports
    assert [report["calls"]["shrink"]["jit"] for report in reports] == [1] * 16
    assert sum(report["compiles"] for report in reports) == len(workers()) == 1


def test_torchrun_ranks_with_no_main_guard_compile_once_and_record_together(
    cold, workers, tmp_path
):
    code = f"""
        with cutedsl.enabled(strict=True), cutedsl.record({str(tmp_path / "calls.json")!r}):
            shrink(1 + int(os.environ["RANK"]))
        with open({str(tmp_path / "runs")!r}, "a") as runs:
            runs.write(str(cutedsl.stats()["calls"]["shrink"]["jit"]))
    """
    (tmp_path / "job.py").write_text(jobs.script(code))
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    jobs.finish(jobs.start(*torchrun, "--nproc-per-node=2", tmp_path / "job.py"))
    assert (tmp_path / "runs").read_text() == "11"
    assert len(workers()) == 1
    recorded = json.loads((tmp_path / "calls.json").read_text())["calls"]
    assert sorted(call["n"] for call in recorded) == [1, 2]


def shrink_in_threads(sizes, while_running=lambda: None):
    inputs = [torch.linspace(-2, 2, n) for n in sizes]
    with cutedsl.enabled(strict=True), ThreadPoolExecutor(len(sizes)) as pool:
        results = pool.map(torch.hardshrink, inputs)
        while_running()
        for x, y in zip(inputs, results, strict=True):
            assert torch.equal(y, x * (x.abs() > 0.5))
    assert cutedsl.stats()["calls"]["shrink"]["jit"] == len(sizes)


def test_eight_threads_compile_different_keys_in_parallel(cold, workers, gate):
    def open_once_all_have_started():
        jobs.wait_until(lambda: len(workers()) == 8)
        gate.touch()

    shrink_in_threads([2**n for n in range(3, 11)], open_once_all_have_started)


@pytest.mark.parametrize("fault", ["", "raise"])
def test_threads_on_one_key_compile_once_even_with_no_cache(
    cold, workers, warned, monkeypatch, fault
):
    cold.touch()  # A file where the folder should be, so there are no file locks either.
    monkeypatch.setenv("HOSTOP_FAULT", fault)
    with cutedsl.enabled(), ThreadPoolExecutor(8) as pool:
        assert all(y.item() == 2 for y in pool.map(torch.hardshrink, [torch.tensor([2.0])] * 8))
    assert cutedsl.stats()["calls"]["shrink"]["stock" if fault else "jit"] == 8
    assert len(workers()) == 1
    assert len(warned()) == (2 if fault else 1)


@pytest.fixture
def holder(cold, workers):
    """A process that holds the lock of the kernel of width 8, with a worker that has hung."""
    with jobs.start("-c", jobs.script(HOLDER, preamble=""), HOSTOP_FAULT="hang") as process:
        try:
            jobs.wait_until(workers)
            yield process
        finally:
            process.kill()


def test_a_killed_holder_frees_the_lock_and_takes_its_worker_along(holder, shrink, workers, warned):
    threading.Timer(0.3, holder.kill).start()
    with cutedsl.enabled():
        assert shrink() == "jit"
    assert warned() == []
    assert not any(map(jobs.is_running, workers()))


def test_a_stopped_holder_is_waited_for_only_so_long(holder, shrink, warned, monkeypatch):
    holder.send_signal(signal.SIGSTOP)
    monkeypatch.setenv("DSL_KERNELS_LOCK_TIMEOUT", "0.3")
    with cutedsl.enabled():
        assert shrink() == "jit"
    (warning,) = warned()
    assert "DSL_KERNELS_LOCK_TIMEOUT" in warning


@pytest.mark.usefixtures("each_hook")
def test_data_loader_workers_forked_after_use_and_during_a_compile(entries, cold, workers, gate):
    jit.store().put(entries[8])
    code = """
        class Sizes(torch.utils.data.Dataset):
            def __getitem__(self, n):
                open(os.environ["HOSTOP_GATE"], "w").close()
                with cutedsl.enabled(strict=True):
                    shrink(n)
                return n

        cutedsl.enable(compile="background")
        shrink(8)
        shrink(16)
        while not os.path.getsize(os.environ["HOSTOP_LOG"]):
            time.sleep(0.01)
        loader = torch.utils.data.DataLoader(
            Sizes(), None, sampler=[8, 16, 16, 8], num_workers=2, multiprocessing_context="fork"
        )
        report(served=list(loader))
    """
    assert jobs.run(code).report["served"] == [8, 16, 16, 8]
    assert len(workers()) == 1

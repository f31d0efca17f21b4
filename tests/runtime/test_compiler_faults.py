"""A compiler that misbehaves costs one warning, and leaves nothing behind."""

import gc
import os
import signal
import sys
import threading
import tracemalloc
from contextlib import closing

import hostop
import jobs
import pytest
import torch

from dsl_kernels import Spec, cutedsl
from dsl_kernels.runtime.compiling import fork_server, toolchain
from dsl_kernels.runtime.resolving import jit, loader
from dsl_kernels.runtime.resolving.prewarm import prewarm


@pytest.mark.parametrize(
    ("fault", "messages"),
    [
        ("raise", ["failed", "ValueError: the tile does not fit", "hostop_kernel.py"]),
        ("crash", ["crashed (Segmentation fault)", "about to read address zero"]),
        ("exit", ["failed", "leaving early"]),
    ],
)
def test_stock_serves_and_the_log_says_why(
    cold, shrink, workers, warned, monkeypatch, fault, messages
):
    monkeypatch.setenv("HOSTOP_FAULT", fault)
    for _ in range(2):
        with cutedsl.enabled():
            assert [shrink(8), shrink(8), shrink(5)] == ["stock"] * 3
    (warning,), (worker,) = warned(), workers()
    assert all(message in warning for message in messages)
    assert not jobs.is_running(worker)
    assert cutedsl.stats()["failures"] == 1


def test_a_worker_imports_no_framework(cold, shrink, tmp_path, monkeypatch):
    """Each takes seconds, and the compiler's packages would import them if they could."""
    for framework in ("jax", "torch"):
        (tmp_path / f"{framework}.py").write_text("import os; os._exit(1)")
    monkeypatch.syspath_prepend(tmp_path)
    with cutedsl.enabled(strict=True):
        assert shrink() == "jit"


def test_a_hung_worker_is_killed(cold, shrink, workers, warned, monkeypatch):
    monkeypatch.setenv("HOSTOP_FAULT", "hang")
    monkeypatch.setenv("DSL_KERNELS_COMPILE_TIMEOUT", "2")
    with cutedsl.enabled():
        assert [shrink(), shrink()] == ["stock", "stock"]
    (warning,) = warned()
    assert "took over 2 s (DSL_KERNELS_COMPILE_TIMEOUT)" in warning
    assert not any(map(jobs.is_running, workers()))


def test_a_failure_is_not_stored(cold, shrink, restart, monkeypatch):
    with cutedsl.enabled():
        with monkeypatch.context() as patch:
            patch.setenv("HOSTOP_FAULT", "raise")
            assert shrink() == "stock"
        restart()
        assert shrink() == "jit"


def test_a_compiler_that_is_not_installed_costs_one_warning_in_all(
    cold, shrink, warned, monkeypatch
):
    monkeypatch.delitem(sys.modules, "nvidia_cutlass_dsl", raising=False)
    without = [path for path in sys.path if not os.path.exists(f"{path}/nvidia_cutlass_dsl")]
    with cutedsl.enabled(), monkeypatch.context() as patch:
        patch.setattr(sys, "path", without)
        toolchain.toolchain.cache_clear()
        toolchain.runtime_library.cache_clear()
        assert "not installed" in cutedsl.explain(torch.hardshrink, torch.ones(3)).reason
        assert [shrink(8), shrink(16), shrink(8)] == ["stock"] * 3
    (warning,) = warned()
    assert "nvidia-cutlass-dsl is not installed" in warning


@pytest.mark.parametrize("builder", ["no_such_module:build", "hostop_kernel:no_such_function"])
def test_a_builder_that_does_not_exist(cold, shrink, change_op, warned, builder):
    change_op(builder=builder)
    with cutedsl.enabled():
        assert shrink() == "stock"
    (warning,) = warned()
    assert "no_such_" in warning


def test_a_worker_that_cannot_start(cold, shrink, warned, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with cutedsl.enabled():
        assert shrink() == "stock"
    (warning,) = warned()
    assert "/no/such/python" in warning


def test_ctrl_c_stops_a_compile_and_condemns_nothing(cold, shrink, workers, gate):
    def interrupt():
        jobs.wait_until(workers)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread hears Ctrl-C")
    threading.Thread(target=interrupt).start()
    with cutedsl.enabled():
        with pytest.raises(KeyboardInterrupt):
            shrink()
        assert not any(map(jobs.is_running, workers()))
        gate.touch()
        assert shrink() == "jit"


def test_prewarm_compiles_in_parallel_skips_what_is_cached_and_outlives_a_failure(
    entries, cold, workers, gate
):
    jit.store().put(entries[8])
    specs = [Spec.of("shrink", "int4", "host", width=8), *hostop.OP.specs("sm_90a") * 2]
    opener = threading.Thread(
        target=lambda: (jobs.wait_until(lambda: len(workers()) == 2), gate.touch())
    )
    opener.start()
    outcomes = {outcome.spec: outcome for outcome in prewarm(specs, jobs=2)}
    opener.join()
    statuses = [outcomes[spec].status for spec in dict.fromkeys(specs)]
    assert statuses == ["failed", "cached", "compiled", "compiled", "compiled"]
    assert "int4" in outcomes[specs[0]].error
    assert not any(map(jobs.is_running, workers()))


def test_closing_prewarm_ends_its_workers(entries, cold, workers, gate):
    jit.store().put(entries[8])
    with closing(prewarm(hostop.OP.specs("host"), jobs=2)) as outcomes:
        assert next(outcomes).status == "cached"
        jobs.wait_until(lambda: len(workers()) == 2)
    jobs.wait_until(lambda: not any(map(jobs.is_running, workers())))
    assert [jit.store().read(digest) for digest in jit.store().scan()] == [entries[8]]


def resources():
    jobs.wait_until(lambda: fork_server.THREAD not in {x.name for x in threading.enumerate()})
    gc.collect()
    return threading.active_count(), len(os.listdir("/proc/self/fd"))


def test_a_hundred_compiles_leak_nothing(entries, cold, shrink, workers, monkeypatch):
    monkeypatch.setattr(fork_server, "IDLE_SECONDS", 0.5)
    with cutedsl.enabled():  # The first switch imports the ops.
        loader.load(entries[8])
    specs = [Spec.of("shrink", "float32", "host", width=width) for width in range(129, 229)]
    before, kernels = resources(), []
    try:
        for done, outcome in enumerate(prewarm(specs)):
            kernels.append(loader.load(outcome.entry))
            if done == 9:  # Lazy imports are over by now.
                tracemalloc.start()
        with cutedsl.enabled():
            assert shrink(8) == "jit"
            monkeypatch.setenv("HOSTOP_FAULT", "crash")
            assert [shrink(2**n) for n in range(4, 8)] == ["stock"] * 4
        assert resources() == before
        # The largest may be Python's table of interned strings, which grows when it happens to.
        blocks = sorted(each.size for each in tracemalloc.take_snapshot().traces)
        assert sum(blocks[:-1]) < 1_000_000  # The payloads alone are more.
    finally:
        tracemalloc.stop()
    assert cutedsl.stats()["compiles"] == 101
    assert not any(map(jobs.is_running, workers()))

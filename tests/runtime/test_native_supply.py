"""Where the native hook comes from, and what happens while it is not there."""

import dataclasses
import os
import threading
from pathlib import Path

import hostop
import jobs
import native_hook
import pytest
import torch

from dsl_kernels import cutedsl
from dsl_kernels.cache.store import Store
from dsl_kernels.runtime import compat, progress
from dsl_kernels.runtime.compiling import capacity
from dsl_kernels.runtime.native import build, supply
from dsl_kernels.runtime.resolving import ahead

HALF = torch.linspace(-2, 2, 8).half()
HAS_NAMES = hasattr(torch.Tensor, "names")
WITHOUT_WAITING = "background" if HAS_NAMES else "wait"
pytestmark = pytest.mark.usefixtures("native")


@pytest.fixture
def compiler(cold, tmp_path, monkeypatch, hook_entry):
    """A C++ compiler that logs its pid, waits for a gate, and then gives the real one's result."""
    (tmp_path / "hook.so").write_bytes(hook_entry.payload)
    (tmp_path / "log").touch()
    (tmp_path / "c++").write_text(
        f"#!/bin/bash\ncd {tmp_path}; echo $$ $TMPDIR >> log\n"
        'until [ -e gate ]; do sleep 0.01; done\ncp hook.so "${@: -1}"\n'
    )
    (tmp_path / "c++").chmod(0o755)
    monkeypatch.setenv("CXX", str(tmp_path / "c++"))
    monkeypatch.delenv("DSL_KERNELS_AOT_PATH")
    yield lambda: [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    (tmp_path / "gate").touch()
    jobs.wait_until(lambda: not is_building())


def is_building():
    return any(thread.name == supply.THREAD for thread in threading.enumerate())


def test_it_takes_over_under_load_and_is_cached_from_then_on(compiler, tmp_path, warned):
    expected, done, results = torch.hardshrink(HALF), threading.Event(), []

    def call():
        while not done.is_set():
            results.append(torch.equal(torch.hardshrink(HALF), expected))

    threads = [threading.Thread(target=call) for _ in range(2)]
    with cutedsl.enabled(compile=WITHOUT_WAITING):
        [thread.start() for thread in threads]
        jobs.wait_until(lambda: compiler() and results)
        assert not native_hook.is_on_top()
        (tmp_path / "gate").touch()
        jobs.wait_until(lambda: not is_building() and native_hook.table().size())
        done.set()
        [thread.join() for thread in threads]
    assert all(results) and cutedsl.stats()["calls"]["shrink"]["stock"] == len(results)

    native_hook.remove()
    with cutedsl.enabled(compile="never"):
        assert native_hook.is_on_top()
    assert (len(compiler()), warned()) == (1, [])


@pytest.mark.skipif(not HAS_NAMES, reason="this torch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
def test_named_tensors_work_from_the_first_call_on_an_empty_cache(compiler, tmp_path):
    threading.Timer(0.3, (tmp_path / "gate").touch).start()
    with cutedsl.enabled():
        assert torch.cummax(torch.ones(2, 3, names=("a", "b")), 1).values.names == ("a", "b")
    assert len(compiler()) == 1


def test_a_switch_that_waits_says_so_and_has_foreseen_kernels_compiled(
    compiler, tmp_path, workers, shrink, capfd, monkeypatch
):
    def open_gate():
        jobs.wait_until(lambda: workers() and progress._spell.told)
        (tmp_path / "gate").touch()

    kernel = hostop.OP, hostop.decide(hostop.ShrinkCall(8), "host")
    monkeypatch.delenv("DSL_KERNELS_QUIET")
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(progress, "_spell", progress._Spell())
    monkeypatch.setattr(compat, "has_names", compat.has_names or (lambda tensor: False))
    monkeypatch.setattr(capacity, "cores", lambda: [(os.getpid(), n) for n in range(2)])
    monkeypatch.setattr(ahead, "seers", [lambda awaited: [] if awaited else [kernel]])
    threading.Thread(target=open_gate).start()
    with cutedsl.enabled():
        assert native_hook.is_on_top() and shrink(8) == "jit"
    assert len(workers()) == 1 and "Compiling the native hook" in capfd.readouterr().err


def test_it_does_not_bury_a_kernel_that_came_while_it_was_built(compiler, tmp_path):
    library = torch.library.Library("aten", "IMPL")
    with cutedsl.enabled(compile=WITHOUT_WAITING):
        library.impl("hardshrink", lambda x, *_: x * 0 + 7, "CPU", allow_override=True)
        (tmp_path / "gate").touch()
        jobs.wait_until(lambda: not is_building())
        value = torch.hardshrink(HALF)[0].item()
    library._destroy()
    assert value == 7 and native_hook.is_on_top("aten::hardshrink.out")


@pytest.mark.parametrize(
    ("mode", "variables"),
    [
        ("never", {}),
        ("wait", {"DSL_KERNELS_DISABLE_JIT": "1"}),
        ("wait", {"DSL_KERNELS_DISABLE_NATIVE_HOOK": "1"}),
        ("wait", {"CXX": "", "PATH": ""}),
    ],
)
def test_where_nothing_may_be_built_python_serves_silently(
    compiler, cold, warned, monkeypatch, mode, variables
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with cutedsl.enabled(compile=mode):
        torch.hardshrink(HALF)
    assert not (is_building() or native_hook.is_on_top() or cold.exists() or warned())
    assert cutedsl.stats()["calls"]["shrink"]["stock"] == 1


@pytest.mark.parametrize("fault", ["No such file", "took over 0.2 s"])
def test_a_failed_build_costs_one_warning(compiler, tmp_path, warned, monkeypatch, fault):
    if fault == "No such file":
        (tmp_path / "hook.so").unlink()
        (tmp_path / "gate").touch()
    else:
        monkeypatch.setenv("DSL_KERNELS_COMPILE_TIMEOUT", "0.2")
    for _ in range(2):
        with cutedsl.enabled(strict=True):
            jobs.wait_until(lambda: not is_building())
            torch.hardshrink(HALF)
    (warning,) = warned()
    assert fault in warning and not native_hook.is_on_top()


def test_an_entry_that_does_not_load_here_is_built_again(compiler, tmp_path, hook_entry):
    Store.from_environment().put(dataclasses.replace(hook_entry, payload=b"from another host"))
    (tmp_path / "gate").touch()
    with cutedsl.enabled():
        jobs.wait_until(lambda: not is_building())
    assert native_hook.is_on_top()
    assert Store.from_environment().peek(build.key()) == hook_entry


def test_a_killed_job_leaves_no_compiler_and_no_files(compiler):
    with jobs.start("-c", jobs.script("cutedsl.enable(); time.sleep(600)")) as job:
        try:
            jobs.wait_until(compiler)
        finally:
            job.kill()
    ((pid, folder),) = compiler()
    jobs.wait_until(lambda: not (jobs.is_running(pid) or Path(folder).exists()))


def test_a_stop_at_any_moment_leaves_no_compiler_and_no_files(compiler, tmp_path):
    script = Path(build.__file__).with_name("watch.py")
    for count in range(1, 41):
        with jobs.start("-I", "-S", script, os.getpid(), jobs.TIMEOUT, tmp_path / "c++") as watcher:
            while len(compiler()) < count:
                assert watcher.poll() is None
            while watcher.poll() is None:
                watcher.terminate()
    assert not [pid for pid, folder in compiler() if jobs.is_running(pid) or Path(folder).exists()]


def test_a_bundle_serves_it_with_no_compiler_and_no_cache(cold):
    code = """
        import atexit, native_hook
        half = torch.ones(8).half()
        atexit.register(torch.hardshrink, half)
        cutedsl.enable()
        report(is_native=native_hook.is_on_top(), imported_store="diskcache" in sys.modules)
    """
    result = jobs.run(code, PATH=os.devnull)
    assert result.report["is_native"] and not result.report["imported_store"]
    assert result.stderr == "" and not cold.exists()


def test_a_switch_that_moves_as_python_exits_starts_no_thread(compiler):
    code = """
        import gc

        class Late:
            def __del__(self):
                with cutedsl.enabled(compile="background"):
                    report(is_exiting=sys.is_finalizing())

        with cutedsl.enabled(compile="never"):
            gc.set_threshold(10**9)  # Only the collection at exit finds this cycle.
            late = Late()
            late.cycle = late
            del late
    """
    assert jobs.run(code).report["is_exiting"] and not compiler()


def test_ctrl_c_while_it_goes_in_does_not_leave_it_behind_at_exit():
    code = """
        import atexit
        atexit.register(lambda: shrink())  # Before PyTorch's handler, so that it runs afterwards.
        import signal, torch, hostop
        from dsl_kernels import cutedsl
        from dsl_kernels.runtime.native import table

        def shrink():
            torch.hardshrink(torch.ones(8), out=torch.hardshrink(torch.ones(8)))
            print("{}")

        def attach(self, *arguments, attach=table.Table.attach):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            attach(self, *arguments)

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        table.Table.attach, table._SETTLE_MICROSECONDS = attach, 5_000_000
        try:
            cutedsl.enable(ops=["shrink"])
        except KeyboardInterrupt:
            print("{}")
    """
    assert jobs.finish(jobs.start("-c", jobs.script(code, preamble=""))).reports == [{}, {}]

"""Kernels that are compiled before their calls come, and what that must not change."""

import json
import os
import signal
import threading
import time

import hostop
import jobs
import pytest

from dsl_kernels import cutedsl
from dsl_kernels.cache.bundle import write_bundle
from dsl_kernels.runtime.compiling import capacity
from dsl_kernels.runtime.resolving import ahead, jit, layers, remote
from dsl_kernels.runtime.settings import Environment

# Cores that no other test's process claims.
FORESEEING = """
    from dsl_kernels.runtime.compiling import capacity
    from dsl_kernels.runtime.resolving import ahead
    capacity.cores = lambda job=os.getpid(): [(job, n) for n in range(3)]
    kernels = [(hostop.OP, hostop.decide(hostop.ShrinkCall(2**n), "host")) for n in range(3, 9)]
"""


def kernel(n):
    return hostop.OP, hostop.decide(hostop.ShrinkCall(n), "host")


def is_settled():
    return all(thread.name != ahead.THREAD for thread in threading.enumerate())


@pytest.fixture(autouse=True)
def cores(cold, monkeypatch):
    given = [(os.getpid(), n) for n in range(3)]
    monkeypatch.setattr(capacity, "cores", lambda: given)
    yield given
    ahead.cancel()
    jobs.wait_until(is_settled)


@pytest.fixture
def foresee(monkeypatch):
    """`foresee(16, 32)` has those widths foreseen. It returns what the seer has been told."""

    def use(*sizes):
        told = []
        monkeypatch.setattr(ahead, "seers", [lambda x: told.append(x) or map(kernel, sizes)])
        return told

    return use


@pytest.fixture
def open_at(workers, gate):
    """Opens the gate once so many compiles have started, which they can only do side by side."""
    return lambda count: threading.Thread(
        target=lambda: (jobs.wait_until(lambda: len(workers()) == count), gate.touch())
    ).start()


def test_the_kernels_of_one_call_compile_together(open_at):
    open_at(2)
    found = layers.resolve_all([kernel(8), kernel(16)], Environment.read(), "wait", lambda: None)
    assert found.route == "jit" and jit.is_loaded(kernel(16)[1])
    assert cutedsl.stats()["compiles"] == 2


def test_a_foreseen_kernel_counts_only_once_a_call_takes_it(
    foresee, open_at, shrink, workers, warned, tmp_path
):
    told = foresee(8, 16, 32)
    open_at(3)
    with cutedsl.enabled(strict=True), cutedsl.record(tmp_path / "calls.json"):
        assert shrink(8) == "jit"
        jobs.wait_until(is_settled)
        assert (cutedsl.stats()["compiles"], told) == (1, [kernel(8)[1]])
        assert shrink(16) == "jit"
    stats = cutedsl.stats()
    assert (stats["compiles"], stats["hits"]["disk"], len(workers()), warned()) == (2, 0, 3, [])
    recorded = json.loads((tmp_path / "calls.json").read_text())["calls"]
    assert sorted(call["n"] for call in recorded) == [8, 16]


def test_it_is_kept_in_memory_where_there_is_no_cache(cold, foresee, shrink, workers, warned):
    cold.touch()
    foresee(16)
    with cutedsl.enabled(strict=True):
        shrink(8)
        jobs.wait_until(is_settled)
        assert (shrink(16), len(workers()), len(warned())) == ("jit", 2, 1)


def test_a_failure_before_the_call_is_silent_and_final_for_nobody(shrink, warned, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("HOSTOP_FAULT", "crash")
        ahead.start([kernel(16)])
        jobs.wait_until(is_settled)
    with cutedsl.enabled():
        assert shrink(16) == "jit"
    assert (warned(), cutedsl.stats()["failures"]) == ([], 0)


def test_a_failure_that_a_call_waited_for_is_reported_and_not_repeated(
    shrink, workers, gate, warned, monkeypatch
):
    monkeypatch.setenv("HOSTOP_FAULT", "raise")
    ahead.start([kernel(16)])
    jobs.wait_until(workers)
    threading.Thread(
        target=lambda: (jobs.wait_until(lambda: ahead._schedule.awaited), gate.touch())
    ).start()
    with cutedsl.enabled():
        assert shrink(16) == "stock"
    (warning,) = warned()
    assert "the tile does not fit" in warning and len(workers()) == 1


def test_a_seer_that_raises_changes_nothing(shrink, warned, monkeypatch):
    monkeypatch.setattr(ahead, "seers", [lambda awaited: 1 / 0])
    with cutedsl.enabled(strict=True):
        assert (shrink(), warned()) == ("jit", [])


def test_with_no_core_to_spare_each_call_compiles_its_own(cores, foresee, shrink, workers):
    del cores[1:]
    foresee(16, 32)
    with cutedsl.enabled(strict=True):
        assert [shrink(8), shrink(16)] == ["jit"] * 2
    assert len(workers()) == 2


@pytest.mark.parametrize("mode", ["wait", "background", "never"])
def test_only_a_wait_looks_ahead(entries, foresee, shrink, mode):
    jit.store().put(entries[8])
    told = foresee(32)
    with cutedsl.enabled(compile=mode):
        assert shrink(8) == "jit"
        if mode == "never":
            assert shrink(16) == "stock"
        while mode == "background" and shrink(16) == "stock":
            time.sleep(0.05)
    assert told == []


@pytest.mark.parametrize("place", ["cache", "bundle", "remote"])
def test_a_kernel_that_can_be_found_is_not_compiled(
    entries, foresee, shrink, workers, place, tmp_path, monkeypatch, request
):
    if place == "cache":
        jit.store().put(entries[16])
    elif place == "bundle":
        folder = write_bundle(tmp_path / "bundle", [entries[16]]).folder
        monkeypatch.setenv("DSL_KERNELS_AOT_PATH", str(folder))
    else:
        request.getfixturevalue("remote_folder")
        remote.current().upload(entries[16])
    foresee(16)
    with cutedsl.enabled(strict=True):
        shrink(8)
        jobs.wait_until(is_settled)
        shrink(16)
    hits = cutedsl.stats()["hits"]
    assert len(workers()) == hits[{"cache": "disk", "bundle": "aot"}.get(place, place)] == 1


def test_ctrl_c_in_a_wait_stops_the_foreseen_compiles_too(foresee, shrink, workers, gate):
    def interrupt():
        jobs.wait_until(lambda: len(workers()) == 3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread hears Ctrl-C")
    foresee(16, 32, 64)
    threading.Thread(target=interrupt).start()
    with cutedsl.enabled():
        with pytest.raises(KeyboardInterrupt):
            shrink()
        jobs.wait_until(is_settled)
        jobs.wait_until(lambda: not any(map(jobs.is_running, workers())))
        assert len(workers()) == 3
        gate.touch()
        assert shrink(16) == "jit"


def test_a_compile_that_hangs_holds_up_neither_a_forked_child_nor_the_exit(workers):
    code = """
    os.environ["HOSTOP_FAULT"] = "hang"
    ahead.start(kernels[1:])
    while len(open(os.environ["HOSTOP_LOG"]).readlines()) < 2:
        time.sleep(0.01)
    del os.environ["HOSTOP_FAULT"]
    if os.fork():
        os.wait()
    else:
        with cutedsl.enabled(strict=True):
            shrink(256)
    report()
    """
    result = jobs.run(FORESEEING + code, DSL_KERNELS_COMPILE_TIMEOUT=3600)
    assert [each["compiles"] for each in result.reports] == [1, 0]
    assert "dsl-kernels" not in result.stderr
    jobs.wait_until(lambda: not any(map(jobs.is_running, workers())))


def test_a_child_that_is_forked_as_a_process_starts_holds_up_no_compile(monkeypatch):
    pipe, forkers = os.pipe, []
    waiting, ending = pipe()

    def fork():
        if (pid := os.fork()) == 0:
            os.close(ending)
            os._exit(len(os.read(waiting, 1)))
        os.waitpid(pid, 0)

    def pipe_and_fork():
        ends = pipe()
        forkers.append(threading.Thread(target=fork))
        forkers[-1].start()
        time.sleep(0.05)
        return ends

    with open(waiting), open(ending, "w"), monkeypatch.context() as patch:
        patch.setenv("PYTHON_THAT_NEEDS_A_NEW_SERVER", "1")
        patch.setattr(os, "pipe", pipe_and_fork)
        ahead.start([kernel(16)])
        jobs.wait_until(is_settled)
    [each.join() for each in forkers]
    assert ahead.take(kernel(16)[1]).entry.linked and len(forkers) >= 2


def test_eight_ranks_share_the_cores_and_compile_each_kernel_once(workers, gate):
    code = """
    import multiprocessing
    ahead.seers.append(lambda awaited: kernels)
    fork = multiprocessing.get_context("fork")
    barrier, printing = fork.Barrier(9), fork.Lock()

    def rank():
        with cutedsl.enabled(strict=True):
            barrier.wait()
            for n in range(3, 9):
                shrink(2**n)
        with printing:
            report()

    def started():
        return len(open(os.environ["HOSTOP_LOG"]).readlines())

    ranks = [fork.Process(target=rank) for _ in range(8)]
    [each.start() for each in ranks]
    barrier.wait()
    while started() < 3:
        time.sleep(0.01)
    time.sleep(1)
    report(at_once=started())
    open(os.environ["HOSTOP_GATE"], "w").close()
    [each.join() for each in ranks]
    """
    result = jobs.run(FORESEEING + code)
    parent, *ranks = result.reports
    assert parent["at_once"] == 3 and "dsl-kernels" not in result.stderr
    assert [each["calls"]["shrink"]["jit"] for each in ranks] == [6] * 8
    assert sum(each["compiles"] for each in ranks) == len(workers()) == 6

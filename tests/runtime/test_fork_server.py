"""The process that imports the compiler once for many compiles."""

import os
import signal
import socket
import threading
from pathlib import Path

import jobs
import pytest

from dsl_kernels import cutedsl
from dsl_kernels.runtime.compiling import capacity, fork_server

GIB = 1 << 30


def server():
    return fork_server._current["sm_90a"]._process.pid


def test_compiles_share_one_import_and_no_worker_and_then_it_ends(
    cold, shrink, workers, monkeypatch
):
    monkeypatch.setattr(fork_server, "IDLE_SECONDS", 3600)
    with cutedsl.enabled(strict=True):
        first = shrink(8), server()
        monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
        assert (shrink(16), server()) == first and len({server(), *workers()}) == 3
        monkeypatch.setattr(fork_server, "IDLE_SECONDS", 0.5)
        jobs.wait_until(lambda: not os.path.exists(f"/proc/{server()}"))
        assert shrink(32) == "jit"


def test_a_server_that_dies_takes_its_worker_along_and_is_replaced(
    cold, shrink, workers, gate, warned
):
    threading.Thread(
        target=lambda: (jobs.wait_until(workers), os.kill(server(), signal.SIGKILL))
    ).start()
    with cutedsl.enabled():
        assert shrink(8) == "stock"
        jobs.wait_until(lambda: not any(map(jobs.is_running, workers())))
        gate.touch()
        assert shrink(16) == "jit"
    (warning,) = warned()
    assert "crashed (Killed)" in warning


def test_an_import_that_fails_is_reported(cold, shrink, warned, tmp_path, monkeypatch):
    (tmp_path / "cutlass.py").write_text("raise ImportError('libmlir is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    with cutedsl.enabled():
        assert shrink() == "stock"
    (warning,) = warned()
    assert "libmlir is missing" in warning


def test_a_job_may_ignore_its_children_and_give_sockets_a_timeout(cold, shrink):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread sets handlers")
    previous = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    socket.setdefaulttimeout(0.001)
    try:
        with cutedsl.enabled(strict=True):
            assert shrink() == "jit"
    finally:
        socket.setdefaulttimeout(None)
        signal.signal(signal.SIGCHLD, previous)


def test_a_kernel_compiles_as_python_exits_and_nothing_is_left(cold):
    code = """
        import atexit
        from dsl_kernels.runtime.compiling import fork_server

        def late():
            shrink(16)
            report(server=fork_server._current["sm_90a"]._process.pid)

        cutedsl.enable(strict=True)
        atexit.register(late)
    """
    result = jobs.run(code, PYTHONWARNINGS="error::ResourceWarning")
    assert result.report["compiles"] == 1 and result.stderr == ""
    jobs.wait_until(lambda: not jobs.is_running(result.report["server"]))


@pytest.mark.parametrize(
    ("groups", "files", "count"),
    [
        ("0::/", {}, 16),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/job/step", {"job/cpu.max": "200000 100000", "job/step/cpu.max": "max 100000"}, 2),
        ("0::/job", {"job/memory.max": 8 * GIB, "job/memory.stat": f"anon {GIB}\nshmem {GIB}"}, 6),
        ("0::/", {"memory.max": GIB, "memory.stat": f"anon {2 * GIB}\nshmem 0"}, 0),
        ("0::/", {"meminfo": f"MemTotal: {GIB} kB\nMemAvailable: {5 << 20} kB"}, 5),
        ("3:cpu,io:/a", {"cpu,io/cpu.cfs_quota_us": -1, "cpu,io/cpu.cfs_period_us": 10}, 16),
        ("3:cpu,io:/a", {"cpu,io/cpu.cfs_quota_us": 40, "cpu,io/cpu.cfs_period_us": 10}, 4),
        (
            "4:memory:/",
            {
                "memory/memory.limit_in_bytes": 4 * GIB,
                "memory/memory.stat": f"total_cache {GIB}\ntotal_rss {GIB}\ntotal_shmem 0",
            },
            3,
        ),
    ],
)
def test_the_limits_of_a_container_bound_the_compiles(groups, files, count, tmp_path, monkeypatch):
    usual = {"self/cgroup": groups, "meminfo": f"MemAvailable: {GIB} kB"}
    for name, text in (usual | files).items():
        Path(tmp_path, name).parent.mkdir(parents=True, exist_ok=True)
        Path(tmp_path, name).write_text(f"{text}\n")
    for name in "_PROC", "_CGROUPS":
        monkeypatch.setattr(capacity, name, tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64, 128)))
    assert capacity.cores() == [*range(64, 64 + count)]

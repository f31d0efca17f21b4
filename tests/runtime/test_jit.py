"""Memory, then disk, then one compile, and what each of the `compile` modes does on a miss."""

import dataclasses
import shutil

import jobs
import pytest

from dsl_kernels import cutedsl
from dsl_kernels.runtime.resolving import jit

ONE_CALL = """
    with cutedsl.enabled(strict=True):
        shrink()
    report()
"""


@pytest.fixture
def warm(entries, cold):
    """A cache of this test's own that holds the kernel of width 8."""
    jit.store().put(entries[8])
    (file,) = cold.rglob("*.kernel")
    return file


def counters():
    stats = cutedsl.stats(reset=True)
    return {name: n for name, n in {**stats["hits"], "compiles": stats["compiles"]}.items() if n}


def test_one_compile_then_memory_then_disk(cold, shrink, restart):
    with cutedsl.enabled():
        assert shrink(8) == "jit"
        assert cutedsl.stats()["compile_seconds"] > 0
        assert counters() == {"compiles": 1}
        assert shrink(5) == "jit"
        assert counters() == {"memory": 1}
        restart()
        assert shrink(8) == "jit"
        assert counters() == {"disk": 1}
    report = jobs.run(ONE_CALL).report
    assert (report["compiles"], report["hits"]["disk"]) == (0, 1)
    assert not report["imported_compiler"]


def test_kernels_loaded_in_turn_are_not_mistaken_for_each_other(entries, shrink, restart):
    restart()
    with cutedsl.enabled(compile="never"):
        assert [shrink(8), shrink(16), shrink(8)] == ["jit"] * 3


def test_a_host_with_no_linker_works_and_a_later_one_finishes_the_job(cold, tmp_path, shrink):
    def stored():
        (digest,) = jit.store().scan()
        return jit.store().read(digest)

    result = jobs.run(ONE_CALL, PATH=tmp_path)
    assert (result.report["calls"]["shrink"]["jit"], result.stderr) == (1, "")
    assert not stored().linked
    with cutedsl.enabled():
        assert shrink() == "jit"
    assert counters() == {"disk": 1}
    assert stored().linked


@pytest.mark.skipif(not shutil.which("ld"), reason="needs ld")
def test_a_bare_linker_is_enough(cold, tmp_path, monkeypatch, shrink):
    (tmp_path / "ld").symlink_to(shutil.which("ld"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with cutedsl.enabled():
        assert shrink() == "jit"
    assert [jit.store().read(digest).linked for digest in jit.store().scan()] == [True]


def test_nowhere_to_write_at_all_still_compiles_and_runs_from_memory(tmp_path):
    (blocked := tmp_path / "file").touch()  # not a folder, which stops root too
    code = f"import tempfile; tempfile.tempdir = {str(blocked)!r}" + jobs.script(ONE_CALL, "\n")
    result = jobs.run(code, DSL_KERNELS_CACHE_DIR=blocked / "cache")
    assert result.report["calls"]["shrink"]["jit"] == 1
    (warning,) = result.stderr.splitlines()
    assert "cache is not working" in warning


@pytest.mark.parametrize("damage", ["flipped", "unloadable"])
def test_a_bad_entry_costs_one_rebuild_then_hits(warm, entries, shrink, restart, warned, damage):
    if damage == "flipped":
        data = bytearray(warm.read_bytes())
        data[-100] ^= 1
        warm.write_bytes(data)
    else:
        jit.store().put(dataclasses.replace(entries[8], payload=b"for another C library"))
    with cutedsl.enabled():
        assert shrink() == "jit"
        restart()
        assert shrink() == "jit"
    assert counters() == {"compiles": 1, "disk": 1}
    assert len(warned()) == 1


def test_a_running_job_survives_the_loss_of_its_cache(warm, cold, shrink):
    with cutedsl.enabled():
        assert shrink() == "jit"
        warm.write_bytes(b"")
        shutil.rmtree(cold)
        assert [shrink(), shrink(3)] == ["jit", "jit"]
    assert counters() == {"disk": 1, "memory": 1}


def test_never_uses_only_what_is_built(warm, entries, shrink, workers):
    with cutedsl.enabled(compile="never"):
        assert [shrink(8), shrink(16)] == ["jit", "stock"]
    jit.store().put(entries[16])
    with cutedsl.enabled(compile="never"):
        assert shrink(16) == "jit"
    assert workers() == []


def test_background_serves_stock_until_the_kernel_is_there(warm, shrink, workers, gate):
    with cutedsl.enabled(compile="background"):
        assert shrink(8) == "jit"
        assert [shrink(16), shrink(16), shrink(15)] == ["stock"] * 3
        jobs.wait_until(workers)
        assert shrink(16) == "stock"
        gate.touch()
        jobs.wait_until(lambda: shrink(16) == "jit")
        assert shrink(15) == "jit"
    assert len(workers()) == 1


def test_wait_joins_a_background_compile(cold, shrink, workers):
    with cutedsl.enabled(compile="background"):
        assert shrink() == "stock"
        jobs.wait_until(workers)
    with cutedsl.enabled():
        assert shrink() == "jit"
    assert len(workers()) == 1


def test_a_background_failure_is_reported_once(cold, shrink, workers, warned, monkeypatch):
    monkeypatch.setenv("HOSTOP_FAULT", "raise")
    with cutedsl.enabled(compile="background"):
        jobs.wait_until(lambda: shrink() and "unavailable" in str(cutedsl.stats()["reasons"]))
        assert shrink(3) == "stock"
    assert len(workers()) == len(warned()) == 1


def test_a_process_exits_without_waiting_for_a_background_compile(cold, workers):
    code = """
        with cutedsl.enabled(compile="background"):
            shrink()
        while not os.path.getsize(os.environ["HOSTOP_LOG"]):
            time.sleep(0.01)
    """
    assert jobs.run(code, HOSTOP_FAULT="hang").stderr == ""
    (worker,) = workers()
    jobs.wait_until(lambda: not jobs.is_running(worker))


def test_strict_raises_where_an_eligible_call_would_fall_back(cold, shrink, monkeypatch):
    def assert_raises(message, **options):
        with cutedsl.enabled(**options):
            assert shrink() == "stock"
        with cutedsl.enabled(strict=True, **options):
            for _ in range(2):
                with pytest.raises(cutedsl.KernelUnavailable, match=message):
                    shrink()

    assert_raises("not built", compile="never")
    with monkeypatch.context() as patch:
        patch.setenv("DSL_KERNELS_DISABLE_JIT", "1")
        assert_raises("JIT is off")
    monkeypatch.setenv("HOSTOP_FAULT", "raise")
    assert_raises("the compiler failed")

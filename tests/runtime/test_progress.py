"""What a job says while it waits."""

import os
import pty
import sys
import threading
import time
from types import SimpleNamespace

import jobs
import pytest

from dsl_kernels import cutedsl
from dsl_kernels.runtime import progress
from dsl_kernels.runtime.progress import Task


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.delenv("DSL_KERNELS_QUIET")
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(progress, "_PAUSE_SECONDS", 3600)
    monkeypatch.setattr(progress, "_ERASING_SECONDS", jobs.TIMEOUT)
    monkeypatch.setattr(progress, "_spell", progress._Spell())


def wait(*titles, is_told=True):
    """A wait that is to be told of lasts until it has been."""
    tasks = [*map(Task, titles)]
    with progress.waiting(*tasks):
        if is_told:
            jobs.wait_until(lambda: progress._spell.told.issuperset(tasks))
        else:
            time.sleep(0.2)


def test_a_compile_gets_a_line_and_a_cached_kernel_none(cold, shrink, restart, gate, capfd):
    threading.Thread(
        target=lambda: (jobs.wait_until(lambda: progress._spell.told), gate.touch())
    ).start()
    with cutedsl.enabled():
        assert shrink(8) == "jit"
        out, err = capfd.readouterr()
        assert out == "" and err.count("\n") == 1
        assert err.startswith("dsl-kernels: Compiling shrink. This happens once")
        restart()
        progress._spell = progress._Spell()
        assert shrink(8) == "jit"
    assert capfd.readouterr() == ("", "")


def test_short_waits_add_up(capfd, monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 3600)
    wait("first", is_told=False)
    assert capfd.readouterr().err == ""
    progress._spell.waited += 3599.8
    wait(*"abcdef")
    assert "Compiling a, b, c, d and 2 more." in capfd.readouterr().err


def test_a_wait_gets_another_line_only_for_what_the_last_did_not_cover(capfd):
    progress.expect(Task("second"))
    wait("first")
    wait("second", is_told=False)
    wait("third")
    first, second = capfd.readouterr().err.splitlines()
    assert "Compiling first and second." in first and "Compiling third." in second


def test_it_can_be_turned_off(capfd, monkeypatch):
    monkeypatch.setenv("DSL_KERNELS_QUIET", "1")
    wait("anything", is_told=False)
    assert capfd.readouterr() == ("", "")


def test_stderr_may_be_any_object(monkeypatch, capfd):
    raised, written = [], []
    monkeypatch.setattr(threading, "excepthook", raised.append)
    monkeypatch.setattr(sys, "__stderr__", None)
    for stream in None, SimpleNamespace(write=written.append, flush=lambda: 1 / 0):
        monkeypatch.setattr(sys, "stderr", stream)
        wait(f"for {type(stream).__name__}")
    assert (raised, len(written), capfd.readouterr().err) == ([], 1, "")


def test_a_job_whose_stderr_has_no_reader_ends_well():
    code = """
        import os, signal, time
        from dsl_kernels.runtime import progress

        progress.PATIENCE_SECONDS = 0
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        reading, writing = os.pipe()
        os.close(reading)
        os.dup2(writing, 2)
        with progress.waiting(progress.Task("attention")):
            while not progress._spell.told:
                time.sleep(0.01)
    """
    process = jobs.start("-c", jobs.script(code, preamble=""), PYTHONUNBUFFERED="")
    assert jobs.finish(process).stderr == ""


def test_a_terminal_gets_a_bar_that_is_erased(capfd, monkeypatch):
    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    shown, stdout = b"", sys.stdout
    with open(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        with progress.waiting(Task("attention"), Task("norm")):
            progress.finish(Task("norm"))
            while not (b"1/2" in shown and b"attention" in shown):
                shown += os.read(screen, 4096)
            assert sys.stdout is stdout
        stream.write("the job's own\n")
        while b"own" not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)
    assert b"once" in shown and shown.endswith(b"\x1b[2Kthe job's own\r\n")
    assert shown.index(b"\x1b[?25h") < shown.index(b"attention")  # The cursor stays visible.


def test_ranks_that_share_a_stream_write_one_line():
    code = """
        import multiprocessing, time
        from dsl_kernels.runtime import progress

        progress.PATIENCE_SECONDS = 0
        fork = multiprocessing.get_context("fork")
        barrier = fork.Barrier(8)

        def rank():
            with progress.waiting(progress.Task("attention")):
                while not progress._spell.told:
                    time.sleep(0.01)
                barrier.wait()

        ranks = [fork.Process(target=rank) for _ in range(8)]
        [each.start() for each in ranks]
        [each.join() for each in ranks]
    """
    result = jobs.finish(jobs.start("-c", jobs.script(code, preamble="")))
    assert result.stderr.count("\n") == result.stderr.count("Compiling attention") == 1

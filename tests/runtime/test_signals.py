"""An exception from the job's own signal handler reaches the job, and no kernel is blamed."""

import functools
import signal
import threading

import hostop
import jobs
import pytest
import torch

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.cache.locks import locked
from dsl_kernels.cache.store import Store
from dsl_kernels.runtime.compiling import linker
from dsl_kernels.runtime.resolving import jit, keys, loader

SPEC = hostop.decide(hostop.ShrinkCall(8), "host")


def watchdog(number, frame):
    del number, frame
    raise TimeoutError("the step took too long")


def only_once(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    watchdog(*arguments)


class Watchdog:
    def __call__(self, number, frame):
        del number, frame
        raise TimeoutError("the step took too long")


@pytest.fixture(autouse=True)
def handler(warned):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread runs signal handlers")
    previous = signal.signal(signal.SIGUSR1, watchdog)
    yield
    signal.signal(signal.SIGUSR1, previous)
    assert cutedsl.stats()["failures"] == 0


def send():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)


def signalling(function):
    """`function`, but the signal comes as its first call starts."""
    sent = []

    def call(*args, **kwargs):
        if not sent:
            sent.append(True)
            send()
        return function(*args, **kwargs)

    return call


def interrupted():
    return pytest.raises(TimeoutError, match="the step took too long")


@pytest.mark.usefixtures("each_hook")
@pytest.mark.parametrize("function", [torch.hardshrink, dsl_kernels.direct(hostop.OP)])
@pytest.mark.parametrize("kind", [watchdog, only_once, Watchdog(), functools.partial(watchdog)])
def test_during_a_launch(shrink, change_op, warned, kind, function):
    signal.signal(signal.SIGUSR1, kind)
    change_op(bind=lambda *args: signalling(hostop.bind(*args)))
    with cutedsl.enabled():
        with interrupted():
            shrink(function=function)
        assert shrink(function=function) == "jit"
    assert warned() == []


@pytest.mark.usefixtures("each_hook")
@pytest.mark.parametrize("field", ["describe", "decide", "bind"])
def test_while_a_call_is_decided(shrink, change_op, warned, field):
    change_op(**{field: signalling(getattr(hostop.OP, field))})
    with cutedsl.enabled():
        with interrupted():
            shrink()
        assert shrink() == "jit"
    assert warned() == []


@pytest.mark.usefixtures("each_hook")
def test_while_a_call_is_only_recorded(shrink, change_op, tmp_path):
    change_op(describe=signalling(hostop.describe))
    with cutedsl.record(tmp_path / "job.json"), interrupted():
        shrink()


@pytest.mark.parametrize(("owner", "name"), [(Store, "read"), (Store, "index"), (loader, "load")])
def test_while_the_cache_is_read(entries, cold, shrink, warned, monkeypatch, owner, name):
    jit.store().put(entries[8])
    monkeypatch.setattr(owner, name, signalling(getattr(owner, name)))
    with cutedsl.enabled():
        with interrupted():
            shrink()
        assert shrink() == "jit"
    assert warned() == [] and cutedsl.stats()["compiles"] == 0


def test_while_explain_reads_the_cache(cold, warned, monkeypatch):
    monkeypatch.setattr(Store, "require_trusted", signalling(Store.require_trusted))
    with interrupted():
        cutedsl.explain(torch.hardshrink, torch.ones(8))
    assert warned() == []


def test_during_a_compile_and_then_its_link(cold, shrink, workers, gate, warned, monkeypatch):
    threading.Thread(target=lambda: (jobs.wait_until(workers), send())).start()
    with cutedsl.enabled():
        with interrupted():
            shrink()
        jobs.wait_until(lambda: not any(map(jobs.is_running, workers())))
        gate.touch()
        monkeypatch.setattr(linker, "runtime_library", signalling(linker.runtime_library))
        with interrupted():
            shrink()
        assert shrink() == "jit"
    assert warned() == []


def test_while_another_process_holds_the_lock(entries, cold, shrink, warned, monkeypatch):
    store = jit.store()
    store.create()
    monkeypatch.setattr(Store, "create", signalling(Store.create))  # just before it waits
    with cutedsl.enabled():
        with locked(store.path(keys.key(hostop.OP, SPEC).digest).with_suffix(".lock"), 5):
            with interrupted():
                shrink()
            store.put(entries[8])
        assert shrink() == "jit"
    assert warned() == []


@pytest.mark.usefixtures("each_hook")
def test_every_one_of_many_alarms_arrives(shrink, warned):
    previous, x = signal.signal(signal.SIGVTALRM, watchdog), torch.ones(8)
    with cutedsl.enabled():
        shrink()
        for _ in range(50):
            with interrupted():
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                for _ in range(200_000):
                    torch.hardshrink(x)
        assert shrink() == "jit"
    signal.signal(signal.SIGVTALRM, previous)
    assert warned() == []


def test_a_process_that_can_start_no_thread_still_gets_its_kernel(
    entries, cold, shrink, monkeypatch
):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    jit.store().put(entries[8])
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with cutedsl.enabled():
        assert shrink() == "jit"


def test_calls_made_as_python_ends_do_not_hang_it(tmp_path):
    code = f"""
        run, x = dsl_kernels.direct(hostop.OP), torch.ones(8)

        class Late:
            def __del__(self, run=run, x=x, write=os.write):
                write(1, b'{{"sum": %d}}' % run(x).sum().item())

        late, recording = Late(), cutedsl.record({str(tmp_path / "job.json")!r})
        recording.__enter__()
    """
    assert jobs.run(code).report == {"sum": 8}

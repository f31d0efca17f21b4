"""Real processes and threads on one store."""

import os
import random
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsl_kernels.cache import maintenance

HOLD_THE_LOCK = """
    store.get_or_build(entry().key, lambda: print("building") or time.sleep(600))
"""
ASK = """
    print("ready")
    sys.stdin.readline()
    def build():
        print("built")
        time.sleep(0.3)
        return entry()
    assert store.get_or_build(entry().key, build) == entry()
"""


def release(processes):
    for process in processes:
        assert process.stdout.readline() == "ready\n"
    for process in processes:
        print(file=process.stdin, flush=True)


def finish(processes):
    """The number of builds, and the warnings."""
    outputs, errors = zip(*(process.communicate(timeout=60) for process in processes), strict=True)
    assert [process.returncode for process in processes] == [0] * len(processes), errors
    return "".join(outputs).count("built"), "".join(errors).splitlines()


def test_16_processes_on_one_cold_key_build_it_once(store, spawn):
    processes = [spawn(ASK) for _ in range(16)]
    release(processes)
    assert finish(processes) == (1, [])
    assert maintenance.verify(store) == (1, {})
    assert not list(store.folder.glob("?" * 64 + ".lock"))


def test_threads_build_different_keys_at_once_and_one_key_once(store, entry, warned):
    together, builds = threading.Barrier(8), []

    def ask(name):
        def build():
            builds.append(name)
            together.wait(timeout=30)
            return entry(name)

        return store.get_or_build(entry(name).key, build)

    names = list("abcdefgh") * 2
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, names)) == [entry(name) for name in names]
    assert (sorted(builds), warned) == (names[:8], [])


def test_when_the_holder_is_killed_one_waiter_takes_over(spawn, monkeypatch):
    monkeypatch.setenv("DSL_KERNELS_LOCK_TIMEOUT", "600")
    holder = spawn(HOLD_THE_LOCK)
    assert holder.stdout.readline() == "building\n"
    waiters = [spawn(ASK) for _ in range(3)]
    release(waiters)
    time.sleep(0.5)
    assert [waiter.poll() for waiter in waiters] == [None] * 3
    holder.kill()
    assert finish(waiters) == (1, [])


def test_when_the_holder_is_stopped_waiters_give_up_and_build(store, entry, spawn, monkeypatch):
    monkeypatch.setenv("DSL_KERNELS_LOCK_TIMEOUT", "0.5")
    holder = spawn(HOLD_THE_LOCK)
    assert holder.stdout.readline() == "building\n"
    holder.send_signal(signal.SIGSTOP)
    waiters = [spawn(ASK) for _ in range(2)]
    release(waiters)
    builds, warnings = finish(waiters)
    assert builds >= 1
    assert warnings and all("Waited 0.5 s" in warning for warning in warnings)
    assert store.get(entry().key) == entry()


def test_a_process_stopped_inside_the_database_blocks_nobody(store, entry, spawn, warned):
    store.put(entry("a"))
    holder = spawn("""
        store.remove = lambda digest: print("evicting") or time.sleep(600)
        store.trim(0)
    """)
    assert holder.stdout.readline() == "evicting\n"
    holder.send_signal(signal.SIGSTOP)
    store.lock_timeout = 0.2
    assert store.get(entry("a").key) == entry("a")
    assert store.get_or_build(entry("b").key, lambda: entry("b")) == entry("b")
    assert store.get(entry("b").key) == entry("b")
    assert len(warned) == 1


def test_a_kill_at_any_line_of_a_first_write_leaves_a_store_that_verifies(spawn):
    process = spawn(
        """
        import itertools, shutil, signal
        from dsl_kernels.cache import maintenance

        ours = os.path.dirname(maintenance.__file__)
        writers = {os.path.join(ours, name) for name in ("store.py", "files.py", "index.py")}

        def write_and_die_at(line):
            seen = set()
            def trace(frame, event, argument):
                if frame.f_code.co_filename not in writers:
                    return None
                seen.add((frame.f_code, frame.f_lineno))
                if len(seen) == line:
                    os.kill(os.getpid(), signal.SIGKILL)
                return trace
            try:
                sys.settrace(trace)
                store.get_or_build(entry().key, entry)
                os._exit(0)
            finally:
                os._exit(1)

        for line in itertools.count(1):
            shutil.rmtree(store.root, ignore_errors=True)
            if not (child := os.fork()):
                write_and_die_at(line)
            survived = os.waitpid(child, 0)[1] == 0
            assert maintenance.verify(store)[1] == {}, line
            assert store.get_or_build(entry().key, entry) == entry()
            assert maintenance.verify(store) == (1, {}), line
            if survived:
                break
        print(line)
        """
    )
    output, errors = process.communicate(timeout=300)
    assert (process.returncode, errors) == (0, "")
    assert int(output) > 100


def test_kills_at_random_moments_inside_sqlite_leave_a_store_that_verifies(store, spawn):
    chance = random.Random(0)
    for _ in range(5):
        writer = spawn("""
            store.size_limit = 100_000
            for number in range(10**6):
                store.put(entry(str(number)))
                print("wrote")
        """)
        assert writer.stdout.readline() == "wrote\n"
        time.sleep(chance.uniform(0, 0.1))
        writer.kill()
        assert writer.communicate()[1] == ""
        count, problems = maintenance.verify(store)
        assert count > 0 and problems == {}


@pytest.mark.parametrize(
    ("disturb", "is_quiet"),
    [
        (maintenance.clear, True),
        (lambda store: maintenance.prune(store, size=0), True),
        (lambda store: shutil.rmtree(store.root, ignore_errors=True), False),
    ],
    ids=["clear", "evict", "rm -rf"],
)
def test_emptying_the_store_under_running_jobs_costs_only_builds(store, spawn, disturb, is_quiet):
    jobs = [
        spawn("""
            print("ready")
            sys.stdin.readline()
            for name in "abc" * 15:
                build = lambda: print("built") or entry(name)
                assert store.get_or_build(entry(name).key, build) == entry(name)
        """)
        for _ in range(2)
    ]
    release(jobs)
    while any(job.poll() is None for job in jobs):
        disturb(store)
        time.sleep(0.02)
    builds, warnings = finish(jobs)
    assert builds > 3
    assert not (is_quiet and warnings)
    assert maintenance.verify(store)[1] == {}


def test_a_child_forked_while_a_thread_writes_can_use_the_store(spawn):
    process = spawn("""
        import threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads

        def keep_writing():
            while True:
                store.put(entry("busy"))
                time.sleep(0.02)

        threading.Thread(target=keep_writing, daemon=True).start()
        for number in range(20):
            time.sleep(0.007)
            if not (child := os.fork()):
                kernel = entry(str(number))
                store.get_or_build(kernel.key, lambda: kernel)
                os._exit(kernel.key.digest not in store.index().last_used())
            assert os.waitpid(child, 0)[1] == 0
    """)
    assert finish([process]) == (0, [])


def test_use_leaves_no_descriptor_open(store, entry):
    before = len(os.listdir("/proc/self/fd"))
    for name in "abcabc":
        store.get_or_build(entry(name).key, lambda name=name: entry(name))
    maintenance.prune(store)
    assert len(os.listdir("/proc/self/fd")) <= before

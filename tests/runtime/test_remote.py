"""Hosts with disk caches of their own share kernels through a remote, and survive its faults."""

import base64
import dataclasses
import logging
import shutil
import threading

import jobs
import pytest
import remotes
import torch

from dsl_kernels import cutedsl
from dsl_kernels.cache.remote import Remote, signing
from dsl_kernels.runtime.compiling.compiler import Compiler
from dsl_kernels.runtime.resolving import jit, remote

SECRET = remotes.SECRET.encode()


@pytest.fixture(autouse=True)
def quick_compiler(entries, monkeypatch):
    """In this process, a compile gives the kernel that the run has already built."""
    monkeypatch.setattr(Compiler, "compile", lambda self, builder, spec: b"")
    built = {entry.key: entry for entry in entries.values()}
    monkeypatch.setattr(jit.linker, "link", lambda e: e if e.linked else built[e.key])


@pytest.fixture
def new_host(cold, restart):
    def forget():
        finish_uploads()
        shutil.rmtree(cold, ignore_errors=True)
        restart()
        cutedsl.stats(reset=True)

    return forget


def finish_uploads():
    for thread in threading.enumerate():
        if thread.name == remote.UPLOADER:
            thread.join()


def counters():
    finish_uploads()
    stats = cutedsl.stats(reset=True)
    counts = {**stats["hits"], **stats["remote"], "compiles": stats["compiles"]}
    return {name: count for name, count in counts.items() if count}


def serve(server, entry):
    server.files[f"/kernels/{Remote.file_name(entry.key)}"] = signing.sign(entry, SECRET)


def reason(n=8):
    return cutedsl.explain(torch.hardshrink, torch.ones(n)).reason


def test_one_host_compiles_and_the_next_fetches(remote_folder, shrink, new_host, restart, warned):
    with cutedsl.enabled():
        assert "will be compiled" in reason()
        assert (shrink(), counters()) == ("jit", {"misses": 1, "compiles": 1, "uploads": 1})
        new_host()
        assert reason() == f"the kernel is in the remote cache {remote_folder}"
        assert counters() == {} and not jit.store().root.exists()
        assert (shrink(), counters()) == ("jit", {"remote": 1})
        restart()
        assert reason() == "the kernel is cached"
        assert (shrink(), counters()) == ("jit", {"disk": 1})
    assert warned() == []


FORGERIES = {
    "unsigned": lambda entry, other: entry.to_bytes(),
    "altered": lambda entry, other: (
        signing.sign(entry, SECRET).partition(b"\n")[0]
        + b"\n"
        + dataclasses.replace(entry, payload=other.payload).to_bytes()
    ),
    "moved": lambda entry, other: signing.sign(other, SECRET),
    "another secret": lambda entry, other: signing.sign(entry, b"another"),
    "empty": lambda entry, other: b"",
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_bad_entry_is_never_loaded_and_a_compile_replaces_it(
    remote_folder, entries, shrink, warned, monkeypatch, forgery
):
    file = remote_folder / Remote.file_name(entries[8].key)
    file.write_bytes(FORGERIES[forgery](entries[8], entries[16]))
    with monkeypatch.context() as patch, cutedsl.enabled(compile="never"):
        patch.setattr(jit.loader, "load", lambda entry: pytest.fail("it was loaded"))
        assert "not built" in reason()
        assert (shrink(), counters()) == ("stock", {"rejected": 1})
    with cutedsl.enabled():
        assert (shrink(), counters()) == ("jit", {"compiles": 1, "uploads": 1})
    (warning,) = warned()
    assert entries[8].key.name in warning
    assert signing.verify(file.read_bytes(), entries[8].key, SECRET) == entries[8]


def test_an_entry_that_does_not_load_here_is_compiled(remote_server, entries, shrink, warned):
    serve(remote_server, dataclasses.replace(entries[8], payload=b"for another C library"))
    with cutedsl.enabled():
        assert (shrink(), counters()) == ("jit", {"rejected": 1, "compiles": 1, "uploads": 1})
    (warning,) = warned()
    assert "does not load" in warning


def test_with_no_key_the_remote_is_not_used(remote_server, entries, shrink, warned, monkeypatch):
    serve(remote_server, entries[8])
    monkeypatch.setenv("DSL_KERNELS_REMOTE_KEY", " ")
    with cutedsl.enabled():
        assert (shrink(8), shrink(16), counters()) == ("jit", "jit", {"compiles": 2})
    (warning,) = warned()
    assert "DSL_KERNELS_REMOTE_KEY is not set" in warning and remote_server.methods == []


def test_with_jit_off_the_remote_is_not_used(remote_server, entries, shrink, monkeypatch):
    serve(remote_server, entries[8])
    monkeypatch.setenv("DSL_KERNELS_DISABLE_JIT", "1")
    with cutedsl.enabled():
        assert shrink() == "stock" and "JIT is off" in reason()
    assert remote_server.methods == []


def test_never_fetches_and_asks_once_for_what_is_missing(remote_server, entries, shrink):
    serve(remote_server, entries[8])
    with cutedsl.enabled(compile="never"):
        assert [shrink(n) for n in (8, 16, 15, 14)] == ["jit", "stock", "stock", "stock"]
    assert (counters(), remote_server.methods) == ({"remote": 1, "misses": 1}, ["GET", "GET"])


def test_no_call_waits_for_an_upload(remote_server, shrink):
    remote_server.held = {"PUT"}
    with cutedsl.enabled():
        assert [shrink(8), shrink(16)] == ["jit", "jit"]
    assert remote_server.files == {}
    remote_server.release.set()
    assert counters() == {"misses": 2, "compiles": 2, "uploads": 2}


def test_in_the_background_no_call_waits_for_a_fetch(remote_server, entries, shrink):
    serve(remote_server, entries[8])
    with cutedsl.enabled(compile="background"):
        assert reason().endswith("until the kernel has been fetched from the remote cache")
        remote_server.held = {"GET"}
        assert shrink() == "stock"
        jobs.wait_until(lambda: len(remote_server.methods) == 2)
        assert [shrink(), shrink(7)] == ["stock", "stock"]
        remote_server.release.set()
        jobs.wait_until(lambda: shrink() == "jit")
    assert counters() == {"remote": 1, "memory": 1}


def test_a_background_compile_is_uploaded(remote_server, shrink):
    with cutedsl.enabled(compile="background"):
        assert shrink() == "stock"
        jobs.wait_until(lambda: shrink() == "jit")
    assert counters()["uploads"] == len(remote_server.files) == 1


def test_a_remote_that_hangs_costs_one_wait(remote_server, shrink, warned, monkeypatch):
    monkeypatch.setenv("DSL_KERNELS_REMOTE_TIMEOUT", "0.5")
    remote_server.held = {"GET", "PUT"}
    with cutedsl.enabled():
        assert (shrink(8), shrink(16), counters()) == ("jit", "jit", {"faults": 1, "compiles": 2})
    (warning,) = warned()
    assert "no answer in 0.5 s (DSL_KERNELS_REMOTE_TIMEOUT)" in warning


@pytest.mark.parametrize("status", [403, 507], ids=["read-only", "full"])
def test_a_remote_that_takes_no_uploads_still_serves(
    remote_server, entries, shrink, warned, status
):
    serve(remote_server, entries[16])
    remote_server.refused = {"PUT": status}
    with cutedsl.enabled():
        assert (shrink(8), counters()) == ("jit", {"misses": 1, "compiles": 1, "faults": 1})
        assert (shrink(16), counters()) == ("jit", {"remote": 1})
    remote.current().upload(entries[8])
    (warning,) = warned()
    assert f"takes no uploads: HTTP status {status}" in warning
    assert remote_server.methods == ["GET", "PUT", "GET"]


def test_credentials_reach_the_server_and_no_output(
    remote_server, shrink, monkeypatch, caplog, capfd
):
    url = remote_server.url.replace("//", "//someone:hunter2@") + "?token=t0ken"
    monkeypatch.setenv("DSL_KERNELS_REMOTE", url)
    caplog.set_level(logging.DEBUG)
    with cutedsl.enabled():
        assert (shrink(8), counters()["uploads"]) == ("jit", 1)
        remote_server.refused = {"GET": 500}
        assert (shrink(16), counters()["faults"]) == ("jit", 1)
    login = f"Basic {base64.b64encode(b'someone:hunter2').decode()}"
    assert remote_server.credentials == {(login, "token=t0ken")}
    output = caplog.text + "".join(capfd.readouterr())
    assert f"{remote_server.url} is not working: HTTP status 500" in output
    assert not any(word in output for word in ("someone", "hunter2", "t0ken", remotes.SECRET))


FIRST_HOST = """
    with cutedsl.enabled(strict=True):
        shrink(8)
"""
LATER_HOST = """
    def wait_for(name):
        while not os.path.exists(os.path.join(os.environ["CUES"], name)):
            time.sleep(0.01)

    with cutedsl.enabled(strict=True):
        wait_for("uploaded")
        shrink(8)
        report()
        wait_for("killed")
        shrink(16)
        report()
"""


@pytest.mark.python_hook
def test_a_fleet_shares_through_s3_and_outlives_the_server(tmp_path):
    with remotes.s3_server(tmp_path / "server.log") as (server, variables):
        variables |= {"DSL_KERNELS_REMOTE_KEY": remotes.SECRET, "DSL_KERNELS_REMOTE_TIMEOUT": 120}
        caches = [tmp_path / f"host-{n}" for n in range(4)]
        first, *later = hosts = [
            jobs.start(
                "-c", jobs.script(code), DSL_KERNELS_CACHE_DIR=cache, CUES=tmp_path, **variables
            )
            for code, cache in zip([FIRST_HOST, *[LATER_HOST] * 3], caches, strict=True)
        ]
        try:
            assert jobs.finish(first).stderr == ""  # Its exit waits for its upload.
            (tmp_path / "uploaded").touch()
            jobs.wait_until(lambda: all(any(cache.rglob("*.kernel")) for cache in caches))
            server.kill()
            server.wait()
            (tmp_path / "killed").touch()
            results = [jobs.finish(host) for host in later]
        finally:
            for host in hosts:
                host.kill()
    for result in results:
        before, after = result.reports
        assert (before["hits"]["remote"], before["compiles"]) == (1, 0)
        assert not before["imported_compiler"]
        assert (after["remote"]["faults"], after["compiles"], after["failures"]) == (1, 1, 0)
        (warning,) = result.stderr.splitlines()
        assert "s3://fleet/kernels is not working" in warning and "dummy" not in warning

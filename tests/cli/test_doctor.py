import dataclasses

import pytest

from dsl_kernels.cache import Bundle, Entry, Key
from dsl_kernels.cache.bundle import write_bundle
from dsl_kernels.cache.entry import HOOK_NAME
from dsl_kernels.cache.store import Store
from dsl_kernels.runtime import registry


def checks(result):
    return {check["name"]: (check["status"], check["detail"]) for check in result.json["checks"]}


@pytest.fixture
def only_the_host_op(monkeypatch):
    """Doctor compiles a kernel of the first op, and this one's are the quickest."""
    import hostop

    import dsl_kernels

    dsl_kernels.registered_ops()
    monkeypatch.setattr(registry, "ops", {"shrink": hostop.OP})


def test_a_machine_with_no_gpu_is_healthy(cli, cold, no_gpu, only_the_host_op):
    result = cli("doctor --json")
    statuses = {name: status for name, (status, _) in checks(result).items()}
    assert (result.status, result.json["ok"], statuses.pop("gpu")) == (0, True, "warning")
    assert statuses.pop("hook") == "warning"  # Tests turn the native one off.
    assert {"torch", "cache", "compiler", "compile", "linker"} <= statuses.keys()
    assert set(statuses.values()) == {"ok"}
    assert not cold.exists()


def test_the_native_hook_is_counted_apart_from_kernels(cli, cold, no_gpu, only_the_host_op):
    for name in "kernel", f"{HOOK_NAME}[torch=2.9]":
        Store(cold).put(Entry(Key(name, {}), b"", linked=True))
    detail = f"1 kernel and 1 native hook in {cold}, limit 1.0 GiB"
    assert checks(cli("doctor --json"))["cache"] == ("ok", detail)


def test_a_broken_compiler_and_cache_are_errors(cli, cold, only_the_host_op, monkeypatch):
    monkeypatch.setenv("HOSTOP_FAULT", "raise")
    cold.write_text("a file")
    result = cli("doctor --json")
    assert result.status == 1
    assert checks(result)["cache"][0] == "error"
    assert checks(result)["compile"] == (
        "error",
        "shrink[float32,width=8,host]: ValueError: the tile does not fit",
    )


def test_a_bundle_from_other_sources_is_an_error(cli, tmp_path, monkeypatch):
    cli("aot build --import hostop --op shrink --dtype fp32 --out", tmp_path / "bundle")
    monkeypatch.setenv("DSL_KERNELS_AOT_PATH", str(tmp_path / "bundle"))
    monkeypatch.setenv("DSL_KERNELS_DISABLE_JIT", "1")
    result = cli("doctor --json")
    assert (result.status, checks(result)["jit"][0]) == (0, "warning")
    assert checks(result)["bundle"] == ("ok", f"{tmp_path / 'bundle'}: 1 kernel for host")

    bundle = Bundle.open(tmp_path / "bundle")
    [entry] = map(bundle.read, bundle.kernels.values())
    stale = Key(entry.key.name, {**entry.key.facts, "sources": "older"})
    write_bundle(bundle.folder, [dataclasses.replace(entry, key=stale)])
    result = cli("doctor")
    assert result.status == 1 and "was built with sources older" in result.out


@pytest.mark.gpu
def test_the_gpu_is_found(cli):
    result = cli("doctor --json")
    assert result.status == 0, result.out
    assert checks(result)["gpu"][1].startswith("cuda:")
    assert checks(result)["compile"][0] == "ok"

"""The native hook in `prewarm`, `aot` and `doctor`."""

import json

import pytest

from dsl_kernels.cache.store import Store

SHRINK = "--import hostop --op shrink --dtype fp32 -j 1"


@pytest.fixture(autouse=True)
def allowed(hook_entry, monkeypatch):
    monkeypatch.delenv("DSL_KERNELS_DISABLE_NATIVE_HOOK", raising=False)
    monkeypatch.setattr("dsl_kernels.cli.doctor._trial_compile", lambda *_: ())


def checks(cli):
    found = cli("doctor --json").json["checks"]
    return {check["name"]: (check["status"], check["detail"]) for check in found}


def test_prewarm_builds_it_once_and_doctor_says_so(cli, cold, workload, hook_entry, monkeypatch):
    monkeypatch.setattr("dsl_kernels.runtime.native.build.compile_entry", lambda: hook_entry)
    assert checks(cli)["hook"][1].startswith("Python until a job or prewarm has built")
    line = f"prewarm {SHRINK} --workload", workload({"op": "shrink", "n": 0})
    assert cli(*line, "--json").json["hook"] == {"status": "compiled", "reason": None}
    assert cli(*line).out.endswith("Native hook: cached\n")
    assert Store.from_environment().peek(hook_entry.key) == hook_entry
    assert checks(cli)["hook"] == ("ok", "native, from the cache")


def test_a_bundle_carries_it_beside_its_kernels(cli, tmp_path, hook_entry, monkeypatch):
    bundle = tmp_path / "bundle"
    assert "Wrote 1 kernel and the native hook" in cli(f"aot build {SHRINK} --out", bundle).out
    listed = cli("aot list --json", bundle).json
    assert [each["kernel"] for each in listed["kernels"]] == ["shrink[float32,width=8,host]"]
    assert listed["hook"]["name"] == hook_entry.key.name
    monkeypatch.setenv("DSL_KERNELS_AOT_PATH", str(bundle))
    found = checks(cli)
    assert found["hook"] == ("ok", f"native, from the bundle {bundle}")
    assert found["bundle"] == ("ok", f"{bundle}: 1 kernel for host")

    manifest = json.loads((bundle / "manifest.json").read_text())
    assert (manifest["version"], len(manifest["kernels"])) == (1, 1)

    (bundle / listed["hook"]["file"]).unlink()
    assert cli("aot verify", bundle).status == 1
    assert checks(cli)["hook"] == ("ok", "native, from the cache")


def test_a_host_with_no_cpp_compiler_is_told_and_nothing_fails(cli, cold, workload, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    result = cli(f"prewarm {SHRINK} --workload", workload({"op": "shrink", "n": 0}))
    assert result.status == 0
    assert result.out.endswith("Native hook: skipped, since no C++ compiler is on PATH\n")
    status, detail = checks(cli)["hook"]
    assert status == "warning" and detail.startswith("Python") and "no C++ compiler" in detail


def test_the_cache_lists_it_apart_from_the_kernels(cli, cold, hook_entry):
    Store.from_environment().put(hook_entry)
    listed = cli("cache list --json").json
    assert listed["kernels"] == []
    assert [each["kernel"] for each in listed["hooks"]] == [hook_entry.key.name]
    assert "0 kernels and 1 native hook (" in cli("cache list").out

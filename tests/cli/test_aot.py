import json
import os

import pytest

from dsl_kernels.cache import Bundle

BUILD = "aot build --import hostop --op shrink -j 1 --out"


@pytest.fixture
def bundle(cli, tmp_path):
    result = cli(BUILD, tmp_path / "bundle", "--json")
    assert (result.status, result.json["bundle"]) == (0, str(tmp_path / "bundle"))
    return tmp_path / "bundle"


@pytest.mark.python_hook
def test_a_bundle_holds_the_common_kernels_and_no_database(cli, bundle):
    kernels = cli("aot list --json", bundle).json["kernels"]
    assert [each["kernel"] for each in kernels] == [
        "shrink[float32,width=8,host]",
        "shrink[float64,width=8,host]",
    ]
    assert set(os.listdir(bundle)) == {"manifest.json", *(each["file"] for each in kernels)}
    assert "shrink  host  float64  1\n" in cli("aot list", bundle).out
    assert cli("aot verify --json", bundle).json == {"ok": True, "checked": 2, "damaged": []}


def test_explain_tells_a_covered_call_from_an_uncovered_one(cli, bundle, monkeypatch):
    monkeypatch.setenv("DSL_KERNELS_AOT_PATH", str(bundle))
    routes = [cli(f"explain shrink --n {n} --json").json["route"] for n in (8, 9)]
    assert routes == ["aot", "jit"]


@pytest.mark.parametrize("pattern", ["*float64*.so", "manifest.json"])
def test_verify_names_the_damaged_file(cli, bundle, pattern):
    [file] = bundle.glob(pattern)
    file.chmod(0o644)
    file.write_bytes(file.read_bytes()[:-20])
    result = cli("aot verify", bundle)
    assert result.status == 1 and result.out.startswith(f"{file} is damaged")
    [damaged] = cli("aot verify --json", bundle).json["damaged"]
    assert damaged["file"] == file.name


def test_a_failed_compile_leaves_the_earlier_bundle(cli, bundle, workload, monkeypatch):
    before = Bundle.open(bundle)
    monkeypatch.setenv("HOSTOP_FAULT", "raise")
    path = workload({"op": "shrink", "n": 8}, {"op": "shrink", "n": 50_000, "dtype": "double"})
    result = cli(BUILD, bundle, "--workload", path)
    assert result.status == 1 and "was not written" in result.err
    assert Bundle.open(bundle) == before


def test_what_cannot_work_is_refused_before_any_compile(cli, cold, tmp_path, workload, monkeypatch):
    nothing = workload({"op": "shrink", "n": 0})
    assert "no call has a kernel" in cli(BUILD, tmp_path / "new", "--workload", nothing).err
    assert "holds workload.json, which is no part of a bundle" in cli(BUILD, tmp_path).err
    assert "Not a directory" in cli(BUILD, nothing / "new").err
    monkeypatch.setenv("PATH", "")
    assert "needs a linker" in cli(BUILD, tmp_path / "new").err
    assert os.listdir(tmp_path) == ["workload.json"]


def test_gpu_kernels_for_two_archs_build_where_no_gpu_is_visible(command, tmp_path, workload):
    path = workload({"op": "topk", "shape": [8192, 256], "k": 16, "dtype": "bf16"})
    line = "aot build --arch sm_90 --arch sm_100f --workload"
    result = command(line, path, "--out", tmp_path / "bundle", CUDA_VISIBLE_DEVICES="")
    assert result.status == 0, result.err
    kernels = json.loads((tmp_path / "bundle/manifest.json").read_text())["kernels"]
    assert sorted(each["facts"]["arch"] for each in kernels) == ["sm_100f", "sm_90a"]
    for each in kernels:
        library = (tmp_path / "bundle" / each["file"]).read_bytes()
        assert library.startswith(b"\x7fELF") and b"TopK" in library

"""One package of ops on the CPU, made by the command and run by PyTorch's own loaders."""

import json
import re
import zipfile
from types import SimpleNamespace

import jobs
import packages
import pytest
import torch
import torch.nn.functional as F
from hostscan import LONGEST
from torch.export import Dim

from dsl_kernels.ops.attention.function import through_custom_ops
from dsl_kernels.runtime.compiling import toolchain


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, x, query, mask):
        heads = query.transpose(1, 2)
        return (
            *torch.cummax(x, 1),
            torch.cummax(x.T, 0).indices,
            torch.cummax(query[0, :, 0].double(), 1).values,
            *torch.cond(x[0, 0] > 0, lambda x: (x.cummax(-1)[0],), lambda x: (x.clone(),), (x,)),
            *torch.ops.dsl_kernels.topk(heads, query.shape[1], 2, False, True),
            F.scaled_dot_product_attention(heads, heads, heads, mask, scale=0.3),
            F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2),
            through_custom_ops(heads, heads, heads, mask, 0.0, False, None, False),
            through_custom_ops(heads * self.weight, heads, heads, None, 0.0, True, None, False),
        )


def inputs(rows, length, queries=5):
    torch.manual_seed(rows * length)
    x = torch.randn(rows, length)
    x[0, 0] = 1
    mask = (torch.rand(queries, queries) > 0.5) | torch.eye(queries, dtype=torch.bool)
    return x, torch.randn(2, queries, 3, 8), mask


SERVED = [inputs(4, 9), inputs(1, 1, 1), inputs(1, LONGEST), inputs(700, 1), inputs(3, 65, 30)]
TOO_LONG = inputs(2, LONGEST + 1)
OTHER_DTYPE = SERVED[0][0].double(), *SERVED[0][1:]
RUNS = {
    **{place: {"args": args} for place, args in enumerate(SERVED)},
    "too long": {"args": TOO_LONG},
    "other dtype": {"args": OTHER_DTYPE},
    "decoy": {"args": inputs(2, 2, queries=37)},
    "autocast": {"args": SERVED[0], "autocast": torch.bfloat16},
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    import dsl_kernels.ops.topk.function  # noqa: F401

    folder = tmp_path_factory.mktemp("package")
    saved, package, queries = folder / "program.pt2", folder / "model.pt2", Dim("queries", max=64)
    sizes = {0: Dim("rows"), 1: Dim("length", max=5000)}, {1: queries}, {0: queries, 1: queries}
    with packages.cpp_example(folder) as serve, packages.python_loader(folder) as run:
        torch.export.save(torch.export.export(Model(), SERVED[0], dynamic_shapes=sizes), saved)
        options = "--import", "hostdecoys", "--json", "--out", package
        command = jobs.start("-m", "dsl_kernels", "package", saved, *options)
        stdout, stderr = command.communicate(timeout=2 * jobs.TIMEOUT)
        assert command.returncode == 0, stderr
        results, metadata = run(package, list(RUNS.values()))
        yield SimpleNamespace(
            package=package,
            report=json.loads(stdout),
            results=dict(zip(RUNS, results, strict=True)),
            metadata=metadata,
            serve=serve,
        )


def check(outputs, args, **tolerances):
    with torch.no_grad():
        expected = Model()(*args)
    for got, wanted in zip(outputs, expected, strict=True):
        torch.testing.assert_close(got, wanted, check_stride=1 not in got.shape, **tolerances)


def count(name, result):
    return result["ran"].count(f"aten::{name}")


@pytest.mark.parametrize("place", range(len(SERVED)))
def test_the_kernel_serves_every_size_that_the_policy_accepts(built, place):
    check(built.results[place]["outputs"], SERVED[place])
    assert count("_cummax_helper", built.results[place]) == 1  # the one in float64


def test_no_kernel_keeps_the_path_of_a_closed_descriptor(built):
    paths = [path for path in built.results[0]["libraries"] if "/self/" in path]
    assert paths and not any(path.startswith("/proc") for path in paths)


def test_stock_serves_any_other_size(built):
    check(built.results["too long"]["outputs"], TOO_LONG)
    assert count("_cummax_helper", built.results["too long"]) == 4


def test_stock_gets_every_kind_of_argument(built):
    assert count("topk", built.results[0]) == 1
    assert count("scaled_dot_product_attention", built.results[0]) == 4


def test_a_callers_autocast_changes_no_results_dtype(built):
    check(built.results["autocast"]["outputs"], SERVED[0], atol=0.2, rtol=0)


def test_an_input_of_another_dtype_is_refused(built):
    assert "error" in built.results["other dtype"]
    done, _ = built.serve(built.package, OTHER_DTYPE)
    assert done.returncode == 1
    assert "another rank, dtype or device than it had when the program was exported" in done.stderr


def test_a_launch_that_fails_is_an_error(built):
    assert "error" in built.results["decoy"]
    done, _ = built.serve(built.package, RUNS["decoy"]["args"])
    assert re.search(r"cannot launch decoy_\w+\[float32,host\]: Expects 4 parameters", done.stderr)


def test_the_report_is_also_in_the_package(built):
    assert built.report.pop("path") == str(built.package)
    assert json.loads(built.metadata["dsl_kernels"]) == built.report
    scans = [calls for calls in built.report["calls"] if calls["op"] == "scan"]
    assert sum(calls["count"] for calls in scans) == 4
    assert {tuple(calls["kernels"]) for calls in scans} == {("scan[float32,host]",), ()}
    assert all(calls["stock"] == [f"needs 1 to {LONGEST} elements of float32"] for calls in scans)


def test_the_package_leaves_out_the_dsls_runtime_library(built):
    with zipfile.ZipFile(built.package) as archive:
        size = sum(each.file_size for each in archive.infolist())
    assert size < toolchain.runtime_library().stat().st_size // 4
    assert sorted(path.name for path in built.package.parent.glob(".*")) == []


@pytest.mark.parametrize("args", [SERVED[-1], TOO_LONG], ids=["ours", "stock"])
def test_the_cpp_example_runs_it(built, args):
    done, outputs = built.serve(built.package, args)
    assert done.returncode == 0, done.stderr
    check(outputs, args)


def test_the_libraries_can_be_anywhere_and_a_missing_one_is_named(built, tmp_path):
    import tvm_ffi.libinfo

    for library in toolchain.runtime_library(), tvm_ffi.libinfo.find_libtvm_ffi():
        name = str(library).rpartition("/")[2]
        done, _ = built.serve(built.package, SERVED[0], DSL_KERNELS_RUNTIME_PATH=tmp_path)
        assert done.returncode == 1
        assert f"dsl-kernels: cannot load {name}" in done.stderr
        assert built.report["needs"] in done.stderr
        (tmp_path / name).symlink_to(library)
    done, outputs = built.serve(built.package, SERVED[0], DSL_KERNELS_RUNTIME_PATH=tmp_path)
    check(outputs, SERVED[0])

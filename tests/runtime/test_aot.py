"""Three layers: a bundle, then JIT, then stock."""

import dataclasses
import json
import os

import hostop
import jobs
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dsl_kernels import cutedsl, registered_ops
from dsl_kernels.cache import Entry, Key
from dsl_kernels.cache.bundle import write_bundle
from dsl_kernels.policy.arch import ROUTED
from dsl_kernels.runtime.dispatch import devices
from dsl_kernels.runtime.explaining.explain import explain_call
from dsl_kernels.runtime.resolving import keys

COVERED, UNCOVERED = 8, 16


@pytest.fixture
def bundle(tmp_path, monkeypatch, entries, restart):
    """A function that puts a bundle on the path: by default, the sound kernel of width 8."""
    paths = []

    def write(entry=entries[COVERED], **facts):
        entry = dataclasses.replace(entry, key=Key(entry.key.name, {**entry.key.facts, **facts}))
        paths.append(write_bundle(tmp_path / f"bundle{len(paths)}", [entry]).folder)
        monkeypatch.setenv("DSL_KERNELS_AOT_PATH", os.pathsep.join(map(str, paths)))
        return paths[-1]

    yield write
    restart()


@pytest.mark.parametrize(
    ("off", "routes"),
    [
        ([], ["aot", "jit"]),
        (["DSL_KERNELS_DISABLE_JIT"], ["aot", "stock"]),
        (["DSL_KERNELS_DISABLE_AOT"], ["jit", "jit"]),
        (["TORCH_DISABLE_NATIVE_AOT"], ["jit", "jit"]),
        (["DSL_KERNELS_DISABLE_JIT", "DSL_KERNELS_DISABLE_AOT"], ["stock", "stock"]),
    ],
)
def test_each_call_takes_the_first_layer_that_is_on(
    bundle, shrink, warned, monkeypatch, off, routes
):
    bundle()
    for variable in off:
        monkeypatch.setenv(variable, "1")
    sizes = COVERED, UNCOVERED
    with cutedsl.enabled():
        assert [cutedsl.explain(torch.hardshrink, torch.ones(n)).route for n in sizes] == routes
        assert [shrink(n) for n in sizes] == routes
        with cutedsl.disabled():
            assert [shrink(n) for n in sizes] == [None, None]
        assert [shrink(n) for n in sizes] == routes
    assert warned() == []


@pytest.mark.python_hook
def test_serving_from_a_bundle_imports_no_compiler_and_writes_nothing(bundle, tmp_path):
    bundle()
    (home := tmp_path / "home").mkdir()
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    code = """
        with cutedsl.enabled(strict=True):
            shrink()
        report(imported_store="diskcache" in sys.modules)
    """
    everywhere = ("HOME", "TMPDIR", "XDG_CACHE_HOME", "DSL_KERNELS_CACHE_DIR")
    result = jobs.run(code, **dict.fromkeys(everywhere, home))
    assert result.report["calls"] == {"shrink": {"aot": 1, "jit": 0, "stock": 0}}
    assert not (result.report["imported_compiler"] or result.report["imported_store"])
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
    assert result.stderr == ""


def test_relative_paths_start_where_the_package_was_imported(bundle, tmp_path, monkeypatch):
    bundle()
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    code = """
        os.chdir("elsewhere")
        for n in 8, 16:
            with cutedsl.enabled(compile="never"):
                shrink(n)
            os.chdir("/")
        report()
    """
    cache = os.path.relpath(os.environ["DSL_KERNELS_CACHE_DIR"])
    result = jobs.run(code, DSL_KERNELS_AOT_PATH="bundle0", DSL_KERNELS_CACHE_DIR=cache)
    assert result.report["calls"] == {"shrink": {"aot": 1, "jit": 1, "stock": 0}}


def overwrite(path, content):
    path.unlink()
    path.write_bytes(content)


def escape(folder):
    (kernel,) = folder.glob("*.so")
    kernel.symlink_to(kernel.rename(folder.parent / "outside.so"))


def newer_format(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    overwrite(folder / "manifest.json", json.dumps({**manifest, "version": 99}).encode())


@pytest.mark.parametrize(
    ("facts", "spoil", "cause"),
    [
        ({"sources": "0123"}, None, "sources 0123"),
        ({"cuda": "cu11"}, None, "cuda cu11"),
        ({"compiler": "4.0"}, None, "compiler 4.0"),
        ({"cpu": "riscv"}, None, "cpu riscv"),
        ({}, lambda folder: overwrite(next(folder.glob("*.so")), b"\x7fELF"), ".so is damaged"),
        ({}, lambda folder: overwrite(folder / "manifest.json", b"{"), "manifest.json is damaged"),
        ({}, lambda folder: folder.rename(folder.parent / "moved"), "cannot be read"),
        ({}, escape, "leads out of the bundle"),
        ({}, newer_format, "version 99"),
    ],
)
def test_an_unusable_bundle_costs_one_warning_and_the_next_layer_serves(
    bundle, shrink, warned, facts, spoil, cause
):
    folder = bundle(**facts)
    if spoil:
        spoil(folder)
    with cutedsl.enabled():
        assert [shrink(8), shrink(7)] == ["jit", "jit"]
    (warning,) = warned()
    assert cause in warning
    assert str(folder) in warning


def test_a_kernel_that_does_not_load_here_falls_to_the_next_bundle(bundle, entries, shrink, warned):
    bundle(dataclasses.replace(entries[COVERED], payload=b"for another C library"))
    bundle()
    with cutedsl.enabled():
        assert [shrink(8), shrink(7)] == ["aot", "aot"]
    (warning,) = warned()
    assert "does not load" in warning


@pytest.mark.parametrize(
    ("built", "device", "route"),
    [
        ("sm_100f", "sm_100f", "aot"),
        ("sm_80", "sm_89", "aot"),
        ("sm_89", "sm_80", "stock"),
        ("sm_100f", "sm_90a", "stock"),
    ],
)
def test_a_bundle_serves_just_the_devices_that_can_run_it(
    bundle, entries, shrink, warned, monkeypatch, built, device, route
):
    # Host code is the same for every arch, so only the label needs to change.
    key = keys.key(hostop.OP, hostop.decide(hostop.ShrinkCall(COVERED), built))
    bundle(dataclasses.replace(entries[COVERED], key=key))
    monkeypatch.setattr(devices, "target", lambda *_: device)
    monkeypatch.setenv("DSL_KERNELS_EXTRA_ARCHS", "sm_80,sm_89")
    with cutedsl.enabled(compile="never"):
        assert [shrink(8), shrink(7)] == [route, route]
    expected = [f"was built for {built}, not for {device}."] if route == "stock" else []
    assert [warning[warning.index("was built") :] for warning in warned()] == expected


def test_what_a_default_bundle_covers_is_jit_eligible_with_the_same_spec(tmp_path, monkeypatch):
    op = registered_ops()["topk"]
    specs = [spec for arch in ROUTED for spec in op.specs(arch, only_common=True)]
    # explain loads nothing, so the kernels need not be compiled.
    write_bundle(tmp_path / "bundle", [Entry(keys.key(op, spec), b"", True) for spec in specs])
    monkeypatch.setenv("DSL_KERNELS_AOT_PATH", str(tmp_path / "bundle"))
    sizes, routes = st.integers(0, 18).flatmap(lambda bits: st.integers(1, 2**bits)), set()

    @settings(max_examples=150, deadline=None, derandomize=True, database=None)
    @given(
        call=st.builds(
            op.call,
            shape=st.tuples(sizes, sizes),
            k=st.sampled_from([1, 8, 32, 64, 1024]),
            dtype=st.sampled_from(["float32", "bfloat16", "float64"]),
            dim=st.sampled_from([-1, 0]),
            largest=st.booleans(),
        ),
        arch=st.sampled_from(ROUTED),
    )
    def check(call, arch):
        with_bundle = explain_call(op, call, arch)
        with monkeypatch.context() as patch:
            patch.setenv("DSL_KERNELS_DISABLE_AOT", "1")
            without = explain_call(op, call, arch)
        assert without.kernel == with_bundle.kernel
        assert without.route == with_bundle.route.replace("aot", "jit")
        routes.add(with_bundle.route)

    check()
    assert routes == {"aot", "jit", "stock"}

"""A key changes with all that a kernel depends on, and with nothing else."""

import dataclasses
import gc
import importlib
import os
import py_compile
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import hostop
import pytest
import torch

import dsl_kernels
from dsl_kernels import Spec, cutedsl
from dsl_kernels.runtime.compiling import sources, toolchain
from dsl_kernels.runtime.resolving import keys

BUILDER = "fancy.kernel:build"
FILES = {
    "fancy/__init__.py": "",
    "fancy/kernel.py": """
from typing import TYPE_CHECKING
import os, torch, filelock
import loose, colorsys
from . import sibling
from .deep.er import NAME
if TYPE_CHECKING:
    from fancy import typed
try:
    import absent
except ImportError:
    pass
def build(spec):
    from fancy.lazy import thing
""",
    "fancy/sibling.py": "from fancy import kernel, second_hand\n",
    "fancy/second_hand.py": "",
    "fancy/deep/er.py": "from ..exports import NAME\n",
    "fancy/exports/__init__.py": "from .inner import NAME\n",
    "fancy/exports/inner.py": "NAME = 1\n",
    "fancy/lazy.py": "raise SystemExit('reading imports must not run them')\n",
    "loose.py": "",
    "colorsys.py": "# hides a module of the standard library\n",
    "fancy/typed.py": "",
    "fancy/other_op.py": "from fancy import sibling\n",
}
UNRELATED = {"fancy/typed.py", "fancy/other_op.py"}


def write(folder, files, monkeypatch):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    monkeypatch.syspath_prepend(folder)
    return folder


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    return write(tmp_path / "project", FILES, monkeypatch)


@pytest.mark.parametrize("edited", FILES)
def test_an_edit_matters_only_if_the_builder_imports_the_file(project, edited):
    before = sources.fresh_digest(BUILDER)
    (project / edited).write_text(FILES[edited] + "EDITED = True\n")
    assert (sources.fresh_digest(BUILDER) == before) == (edited in UNRELATED)
    assert "fancy" not in sys.modules


@pytest.mark.parametrize(
    "text",
    [
        "import loose\ndef build(spec): ...\n",
        "def build(spec): ...\nimport loose\nclass Late: ...\n",
        "def first(): ...\ndef build(spec):\n    import loose\ndef last(): ...\n",
        'import loose\nTEXT = """\ndef inside_a_string(): ...\n"""\n',
        "import loose\n@print  # important\ndef build(spec): ...\n",
        "from fancy import (\n    typed,\n)\nimport os, \\\n    loose\ndef build(spec): ...\n",
    ],
)
def test_an_import_is_found_wherever_it_stands(project, text):
    (project / "fancy/kernel.py").write_text(text)
    assert "loose" in sources.dependencies(BUILDER)


def test_the_place_and_line_endings_of_a_checkout_do_not_matter(project, tmp_path, monkeypatch):
    before = sources.fresh_digest(BUILDER)
    shutil.rmtree(project)
    crlf = {name: text.replace("\n", "\r\n") for name, text in FILES.items()}
    write(tmp_path / "elsewhere", crlf, monkeypatch)
    assert sources.fresh_digest(BUILDER) == before


def test_an_installed_library_counts_by_version_and_torch_not_at_all(project):
    found = sources.dependencies(BUILDER)
    assert found["filelock"] == version("filelock").encode()
    assert not {"torch", "os", "typing"} & set(found)


def test_built_in_kernels_depend_on_no_binding_and_top_k_shares_only_device_helpers():
    for name, op in dsl_kernels.registered_ops().items():
        modules = [module.split(".") for module in sources.dependencies(op.builder)]
        assert not any("binding" in parts for parts in modules)
        folders = {parts[2] for parts in modules if parts[:2] == ["dsl_kernels", "ops"] != parts}
        assert folders == {"topk", "device"} if name == "topk" else "topk" not in folders


def test_each_part_of_the_spec_and_toolchain_changes_the_key(monkeypatch):
    spec = Spec.of("shrink", "float32", "sm_90a", width=8)
    changes = [{}, {"dtype": "float64"}, {"arch": "sm_80"}]
    changes += [{"rung": (("width", width),)} for width in (16, "8")]
    found = [keys.key(hostop.OP, dataclasses.replace(spec, **change)) for change in changes]
    real = toolchain.toolchain()
    for field in dataclasses.asdict(real):
        other = dataclasses.replace(real, **{field: "other"})
        monkeypatch.setattr(keys, "toolchain", lambda other=other: other)
        found.append(keys.key(hostop.OP, spec))
    assert len({key.digest for key in found}) == len(found) == 11


@pytest.mark.parametrize(("driver", "variant"), [(None, "cu13"), (12, "cu12"), (14, "cu13")])
def test_the_cuda_variant_follows_the_driver(tmp_path, monkeypatch, driver, variant):
    libraries = {f"nvidia_cutlass_dsl/cu{n}/lib/libcute_dsl_runtime.so": "" for n in (12, 13)}
    write(tmp_path, {"nvidia_cutlass_dsl/__init__.py": "", **libraries}, monkeypatch)
    monkeypatch.delitem(sys.modules, "nvidia_cutlass_dsl", raising=False)
    monkeypatch.setattr(toolchain, "_driver_major_version", lambda: driver)
    assert toolchain.runtime_library.__wrapped__().parent.parent.name == variant
    monkeypatch.setattr(toolchain, "_driver_major_version", lambda: 11)
    with pytest.raises(toolchain.Missing, match="CUDA 11 driver"):
        toolchain.runtime_library.__wrapped__()


FILL = """
from cutlass import Float32, cute
from fill_value import VALUE

@cute.jit
def fill(y: cute.Tensor):
    y[0] = Float32(VALUE)

def build(spec):
    host = cute.AddressSpace.generic
    return fill, (cute.runtime.make_fake_compact_tensor(Float32, (1,), memspace=host),)
"""


@pytest.fixture
def fill(tmp_path, monkeypatch, cold, scratch_registry):
    """An op whose kernel takes a tensor and writes a helper's constant. Stock writes 0."""
    write(tmp_path, {"fill_kernel.py": FILL, "fill_value.py": "VALUE = 1\n"}, monkeypatch)
    importlib.invalidate_caches()
    op = dataclasses.replace(
        hostop.OP,
        name="fill",
        decide=lambda call, arch: Spec.of("fill", call.dtype, arch),
        builder="fill_kernel:build",
        bind=lambda kernel, *_: kernel,
        stock=torch.Tensor.zero_,
        overrides=(),
    )
    function = dsl_kernels.direct(op)

    def call():
        function(y := torch.full((1,), -1.0))
        return y.item()

    return call


def test_an_edited_helper_gives_a_new_kernel_even_past_stale_bytecode(fill, tmp_path, restart):
    helper = tmp_path / "fill_value.py"
    py_compile.compile(helper)
    assert fill() == 1
    before = helper.stat()
    helper.write_text("VALUE = 2\n")
    os.utime(helper, ns=(before.st_atime_ns, before.st_mtime_ns))
    restart()
    assert fill() == 2
    helper.write_text("VALUE = 1\n")
    restart()
    assert fill() == 1
    assert cutedsl.stats()["compiles"] == 2


def test_an_edit_under_a_running_job_cannot_poison_the_cache(fill, tmp_path, cold, warned):
    sources.digest("fill_kernel:build")
    (tmp_path / "fill_value.py").write_text("VALUE = 2\n")
    assert fill() == 0
    (warning,) = warned()
    assert "changed while this job was running" in warning
    assert not list(cold.rglob("*.kernel"))


def test_threads_may_find_imports_at_once_while_the_collector_switches_between_them():
    def find(depth, number):
        if depth:
            return find(depth - 1, number)
        return sources._imports(b"x = [[1, 2]]\n" * 300 + b"import m%d" % number, "")

    def switch(phase, info):
        time.sleep(1e-4)

    gc.callbacks.append(switch)
    try:
        with ThreadPoolExecutor(4) as threads:
            found = list(threads.map(find, range(16), range(16)))
    finally:
        gc.callbacks.remove(switch)
    assert found == [(f"m{number}",) for number in range(16)]

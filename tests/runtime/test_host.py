"""A kernel runs on any host, and loading it leaves that host's process as it was."""

import dataclasses
import platform
import re
import shutil
import signal
import subprocess

import jobs
import pytest

from dsl_kernels import cutedsl, registered_ops
from dsl_kernels.cache import Key, maintenance
from dsl_kernels.cache.bundle import write_bundle
from dsl_kernels.runtime.resolving import jit
from dsl_kernels.runtime.resolving.prewarm import prewarm


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("objdump"), reason="needs objdump and x86"
)
def test_host_code_uses_no_extension_of_the_cpu_that_built_it(entries, tmp_path):
    (launcher,) = prewarm(registered_ops()["minimum_backward"].specs("sm_90a")[:1], jobs=1)
    for entry in entries[8], launcher.entry:
        (tmp_path / "kernel.so").write_bytes(entry.payload)
        listing = subprocess.check_output(["objdump", "-d", tmp_path / "kernel.so"], text=True)
        used = set(re.findall(r"\t[0-9a-f ]+\t(\w+)", listing))
        assert "movups" in used
        # Every AVX instruction starts with v or k, and the others are BMI's.
        assert not [name for name in used if re.match(r"v|k|(sh[lr]|sar|ror|mul)x|andn$", name)]


def test_a_kernel_with_no_baseline_is_listed_and_verified_but_never_loaded(
    entries, cold, tmp_path, monkeypatch, shrink, warned
):
    facts = {name: fact for name, fact in entries[8].key.facts.items() if name != "baseline"}
    old = dataclasses.replace(entries[8], key=Key(entries[8].key.name, facts))
    jit.store().put(old)
    bundle = write_bundle(tmp_path / "bundle", [old])
    monkeypatch.setenv("DSL_KERNELS_AOT_PATH", str(bundle.folder))
    with cutedsl.enabled(compile="never"):
        assert shrink() == "stock"
    (warning,) = warned()
    assert "was built with baseline unset" in warning
    assert [stored.key for stored in maintenance.contents(jit.store())] == [old.key]
    assert maintenance.verify(jit.store()) == (1, {})
    assert (list(bundle.kernels), bundle.verify()) == ([old.key.name], {})


CRASH = """
    import ctypes, faulthandler, resource, signal, warnings

    def state():
        actions = {number: ctypes.create_string_buffer(256) for number in signal.Signals}
        for number, action in actions.items():
            ctypes.CDLL(None).sigaction(number, None, action)
        return [action.raw[:8] for action in actions.values()], sys.excepthook

    faulthandler.enable()
    warnings.simplefilter("error")
    before = state()
    with cutedsl.enabled(strict=True):
        shrink()
    assert state() == before
    assert ("cutlass" in sys.modules) == (not os.environ["PATH"])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)
"""


@pytest.mark.parametrize("has_linker", [True, False])
def test_loading_a_kernel_keeps_the_handlers_of_the_process(entries, tmp_path, has_linker):
    environment = {} if has_linker else {"PATH": "", "DSL_KERNELS_CACHE_DIR": tmp_path}
    job = jobs.start("-c", jobs.script(CRASH), **environment)
    _, stderr = job.communicate(timeout=jobs.TIMEOUT)
    assert job.returncode == -signal.SIGSEGV, stderr
    assert "Fatal Python error: Segmentation fault" in stderr and "in string_at" in stderr


def test_a_kernels_error_is_raised_whatever_files_were_opened_since_it_loaded(each_hook):
    code = """
        import loaded, tempfile
        from dsl_kernels.runtime.resolving import jit

        with cutedsl.enabled(strict=True):
            shrink()
        empty = [tempfile.TemporaryFile() for _ in range(20)]
        (kernel,) = jit._loaded.values()
        try:
            kernel(1)
        except TypeError as error:
            report(error=str(error), paths=loaded.library_paths())
    """
    report = jobs.run(code).report
    assert "Expects 4 parameters" in report["error"]
    assert not [path for path in report["paths"] if path.startswith("/proc/self")]

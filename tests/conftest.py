"""What every test gets: a cache of its run's own, switches at rest, and `tests/support`."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SUPPORT = ROOT / "tests" / "support"
# Set this to keep compiled kernels from run to run. xdist's workers inherit it.
SHARED_CACHE = "DSL_KERNELS_TEST_CACHE"

# Not in the hook below: given a path, pytest imports that folder's conftest before any hook runs.
PATHS = [str(SUPPORT), str(ROOT)]
sys.path[:0] = PATHS


def pytest_configure(config):
    if not os.environ.get(SHARED_CACHE):
        folder = os.environ[SHARED_CACHE] = tempfile.mkdtemp(prefix="dsl-kernels-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    for name in list(os.environ):
        if name.startswith(("DSL_KERNELS_", "TORCH_DISABLE_NATIVE_")) and name != SHARED_CACHE:
            del os.environ[name]
    os.environ["DSL_KERNELS_CACHE_DIR"] = os.environ[SHARED_CACHE]

    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(PATHS + [os.path.abspath(p) for p in inherited if p])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def runtime_at_rest():
    """Loaded kernels are kept, to save time. The `cold` fixture drops those too."""
    if switches := sys.modules.get("dsl_kernels.runtime.switches"):
        from dsl_kernels.runtime import layers, settings

        layers.failed.clear()
        switches.set_base(settings.Switch())
        for router in switches._routers.values():
            router.forget()
            router._environment = None
    if stats := sys.modules.get("dsl_kernels.runtime.stats"):
        stats.reset()
    if log := sys.modules.get("dsl_kernels.runtime.log"):
        log._warned.clear()


@pytest.fixture
def restart():
    """A function that makes this process forget its kernels, bundles and sources."""
    from dsl_kernels.runtime import aot, jit, layers, sources, switches

    def forget():
        for memory in (jit._loaded, jit._stores, aot._loaded, layers.failed):
            memory.clear()
        for function in (aot.open_bundle, aot._archs, sources.digest):
            function.cache_clear()
        switches.forget_routes()

    return forget


@pytest.fixture
def cold(tmp_path, monkeypatch, restart):
    """An empty cache folder, and no kernel in memory."""
    monkeypatch.setenv("DSL_KERNELS_CACHE_DIR", str(tmp_path / "cache"))
    restart()
    yield tmp_path / "cache"
    restart()


@pytest.fixture
def kernel_names():
    """A function that calls its argument, and returns the names of the CUDA kernels that ran."""
    from profiling import kernel_names

    return kernel_names


@pytest.fixture(scope="session")
def inductor_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("inductor")


@pytest.fixture
def fresh_compiler(inductor_cache, monkeypatch):
    """`torch.compile` with nothing in memory, and on disk only what this run has compiled."""
    import torch
    from torch._dynamo.utils import counters
    from torch._inductor import config

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(inductor_cache))
    torch.compiler.reset()
    counters.clear()
    # Probing the CPU's vector instructions and starting a pool of workers take seconds each.
    with config.patch({"cpp.vec_isa_ok": True, "compile_threads": 1}):
        yield

"""What every test gets: a cache of its run's own, switches at rest, and `tests/support`."""

import gc
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SUPPORT = ROOT / "tests" / "support"
# Set this to keep compiled kernels from run to run. xdist's workers inherit it.
SHARED_CACHE = "DSL_KERNELS_TEST_CACHE"
STAND_IN = "DSL_KERNELS_STAND_IN"

# Not in the hook below: given a path, pytest imports that folder's conftest before any hook runs.
PATHS = [str(SUPPORT), str(ROOT)]
sys.path[:0] = PATHS


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background run ignores it.
    if not os.environ.get(SHARED_CACHE):
        folder = os.environ[SHARED_CACHE] = tempfile.mkdtemp(prefix="dsl-kernels-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    for name in os.environ.keys() - {SHARED_CACHE, STAND_IN}:
        if name.startswith(("DSL_KERNELS_", "TORCH_DISABLE_NATIVE_")):
            del os.environ[name]
    if os.environ.get(STAND_IN):
        os.environ["DSL_KERNELS_DISABLE_CHECKS"] = "1"  # A kernel's test must see its faults.
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # The cores are shared out among processes.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each job would compile our sources again.
    os.environ["DSL_KERNELS_CACHE_DIR"] = os.environ[SHARED_CACHE]
    os.environ["DSL_KERNELS_QUIET"] = "1"  # Whether a wait is announced depends on the load.
    os.environ["DSL_KERNELS_DISABLE_NATIVE_HOOK"] = "1"
    os.environ["DSL_KERNELS_PROFILE"] = "none"  # `as_users_have_it` undoes both.

    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(PATHS + [os.path.abspath(p) for p in inherited if p])


def pytest_collection_finish():
    gc.freeze()  # Each full collection would walk all of torch and transformers.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def runtime_at_rest():
    """Loaded kernels are kept, to save time. The `cold` fixture drops those too."""
    if switches := sys.modules.get("dsl_kernels.runtime.dispatch.switches"):
        from dsl_kernels.runtime import settings
        from dsl_kernels.runtime.resolving import layers

        layers.failed.clear()
        switches.set_base(settings.Switch())
        for router in switches._routers.values():
            router.forget()
            router._environment, router.has_pins = None, False
    if checkpoints := sys.modules.get("dsl_kernels.runtime.dispatch.checkpoints"):
        checkpoints._by_draw.clear()  # The other pins go with their checkpoints.
    if stats := sys.modules.get("dsl_kernels.runtime.reporting.stats"):
        stats.reset()
    if log := sys.modules.get("dsl_kernels.runtime.log"):
        log._warned.clear()


@pytest.fixture(autouse=True)
def as_users_have_it(request, monkeypatch):
    """The native hook and the shipped profiles, for each test that can have them."""
    marks = {mark.name for mark in request.node.iter_markers()}
    if not marks & {"gpu", "no_profile"}:  # A kernel's test runs it even where stock is faster.
        monkeypatch.delenv("DSL_KERNELS_PROFILE")
    # With a cold cache, each job would start a C++ compiler.
    if "python_hook" in marks or {"cold", "each_hook", "native"} & {*request.fixturenames}:
        yield
        return
    import native_hook

    request.getfixturevalue("hook_entry")
    monkeypatch.delenv("DSL_KERNELS_DISABLE_NATIVE_HOOK")
    yield
    native_hook.remove()


@pytest.fixture
def profile(tmp_path, monkeypatch):
    """`profile(topk=["k > 8"])` leaves those calls to stock from the next switch on.

    Other ops follow the shipped profiles, so `profile()` is what a user has.
    """

    def use(**rules):
        ops = {op: {"stock_where": each} for op, each in rules.items()}
        path = tmp_path / f"profile-{len(list(tmp_path.glob('profile-*')))}.json"
        path.write_text(json.dumps({"version": 1, "card": "a test", "ops": ops}))
        monkeypatch.setenv("DSL_KERNELS_PROFILE", str(path))
        return path

    return use


@pytest.fixture
def remote_folder(cold, tmp_path, monkeypatch):
    """An empty folder as the remote cache. Its timeout is one that a busy machine never meets."""
    from remotes import SECRET

    (tmp_path / "remote").mkdir()
    monkeypatch.setenv("DSL_KERNELS_REMOTE", str(tmp_path / "remote"))
    monkeypatch.setenv("DSL_KERNELS_REMOTE_KEY", SECRET)
    monkeypatch.setenv("DSL_KERNELS_REMOTE_TIMEOUT", "120")
    return tmp_path / "remote"


@pytest.fixture
def remote_server(remote_folder, monkeypatch):
    """An HTTP server in that folder's place."""
    from remotes import web_server

    with web_server() as server:
        monkeypatch.setenv("DSL_KERNELS_REMOTE", server.url)
        yield server


@pytest.fixture
def restart():
    """A function that makes this process forget its kernels, bundles, profiles and sources."""
    from dsl_kernels.runtime.compiling import sources
    from dsl_kernels.runtime.dispatch import profiles, switches
    from dsl_kernels.runtime.resolving import ahead, aot, jit, layers, remote

    def forget():
        ahead.cancel()
        for memory in (jit._loaded, jit._stores, aot._loaded, remote._caches, layers.failed):
            memory.clear()
        for function in (aot.open_bundle, aot._archs, profiles.sources, sources.digest):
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


@pytest.fixture(scope="session")
def hook_entry():
    """The native hook, from the cache that the whole run shares."""
    from dsl_kernels.cache.store import Store
    from dsl_kernels.runtime.native import build

    return Store(Path(os.environ[SHARED_CACHE])).get_or_build(build.key(), build.compile_entry)


@pytest.fixture(scope="session")
def hook_bundle(hook_entry, tmp_path_factory):
    from dsl_kernels.cache.bundle import write_bundle

    return write_bundle(tmp_path_factory.mktemp("hook") / "bundle", [], hook_entry).folder


@pytest.fixture
def native(hook_bundle, monkeypatch):
    """The next switch puts the native hook in, here and in the jobs that the test starts."""
    import native_hook

    monkeypatch.delenv("DSL_KERNELS_DISABLE_NATIVE_HOOK")
    monkeypatch.setenv("DSL_KERNELS_AOT_PATH", str(hook_bundle))
    yield
    native_hook.remove()


@pytest.fixture(params=["python", "native"])
def each_hook(request):
    if request.param == "native":
        request.getfixturevalue("native")
    return request.param


@pytest.fixture
def repeatable(monkeypatch):
    """A fixed seed, and the setting that cuBLAS needs in deterministic mode."""
    import torch

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.manual_seed(0)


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

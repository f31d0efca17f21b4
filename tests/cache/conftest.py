import random
import subprocess
import sys
import textwrap

import pytest

from dsl_kernels.cache import Entry, Key
from dsl_kernels.cache.store import Store


@pytest.fixture
def warned():
    return []


@pytest.fixture
def store(tmp_path, warned):
    return Store(tmp_path / "cache", warn=warned.append)


@pytest.fixture(scope="session")
def entry():
    """`entry(name)` is always the same entry, with a payload of its own."""

    def make(name="kernel", size=4096, **facts):
        key = Key(name, {"arch": "sm_90a", **facts})
        return Entry(key, random.Random(name).randbytes(size), linked=True)

    return make


@pytest.fixture
def spawn(store):
    """Start Python on code that has `store` and `entry` too. Its warnings go to stderr."""
    preamble = f"""
        import os, pathlib, random, sys, time
        from dsl_kernels.cache import Entry, Key
        from dsl_kernels.cache.store import Store
        os.environ["DSL_KERNELS_CACHE_DIR"] = {str(store.root)!r}
        store = Store.from_environment(lambda message: print(message, file=sys.stderr))
        def entry(name="kernel", size=4096):
            return Entry(Key(name, {{"arch": "sm_90a"}}), random.Random(name).randbytes(size), True)
    """
    started = []

    def start(code, *args, under=()):
        source = textwrap.dedent(preamble) + textwrap.dedent(code)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*under, sys.executable, "-uc", source, *map(str, args)]
        started.append(subprocess.Popen(command, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()

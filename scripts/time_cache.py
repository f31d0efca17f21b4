"""Times the disk cache at two sizes, and reading from a bundle. It needs no GPU."""

import os
import statistics
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

from dsl_kernels.cache import Entry, Key
from dsl_kernels.cache.bundle import write_bundle
from dsl_kernels.cache.store import Store

KERNEL = Entry(Key("kernel", {}), os.urandom(60_000), linked=True)  # the size of a top-k kernel


def filled_store(root: Path, entries: int) -> Store:
    store = Store(root)
    store.create()
    for number in range(entries - 1):
        other = Entry(Key(str(number), {}), b"", linked=True)
        store.path(other.key.digest).write_bytes(other.to_bytes())
    store.put(KERNEL)
    return store


def report(actions: dict[str, Callable[[], object]]) -> None:
    """The actions take turns, so that a busy machine slows them alike."""
    rounds = [[timeit.timeit(each, number=1) for each in actions.values()] for _ in range(101)]
    for label, times in zip(actions, zip(*rounds, strict=True), strict=True):
        print(f"{label:30}{statistics.median(times) * 1e3:8.2f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        stores = {n: filled_store(Path(folder, str(n)), n) for n in (100, 10_000)}
        report({f"hit among {n:,}": partial(each.get, KERNEL.key) for n, each in stores.items()})
        report({f"write among {n:,}": partial(each.put, KERNEL) for n, each in stores.items()})
        bundle = write_bundle(Path(folder, "bundle"), [KERNEL])
        report({"read from a bundle": partial(bundle.get, KERNEL.key)})

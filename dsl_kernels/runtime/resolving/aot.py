"""The first layer: kernels from the bundles on `DSL_KERNELS_AOT_PATH`. It only reads."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator

from dsl_kernels.cache import Bundle, BundleError, Entry
from dsl_kernels.policy.arch import compatible
from dsl_kernels.policy.spec import Spec
from dsl_kernels.runtime.log import warn_once
from dsl_kernels.runtime.op import Kernel, Op
from dsl_kernels.runtime.reporting import stats
from dsl_kernels.runtime.resolving import keys, loader

_loaded: dict[tuple[str, Spec], Kernel] = {}


def is_loaded(spec: Spec, paths: Iterable[str]) -> bool:
    return any((path, spec) in _loaded for path in paths)


def kernel(op: Op, spec: Spec, paths: Iterable[str]) -> Kernel | None:
    for path in paths:
        if loaded := _loaded.get((path, spec)):
            stats.hits["memory"].count += 1
            return loaded
        for entry in entries(op, spec, path):
            try:
                loaded = _loaded.setdefault((path, spec), loader.load(entry))
            except (OSError, AttributeError) as error:
                _skip(path, f"{entry.key.name} in {path} does not load on this host: {error}")
            else:
                stats.hits["aot"].count += 1
                return loaded
    return None


def entries(op: Op, spec: Spec, path: str) -> Iterator[Entry]:
    """Yield the bundle's valid kernels that can serve `spec`, best first."""
    bundle = open_bundle(path)
    if bundle is None:
        return
    usable, built = compatible(spec.arch), _archs(path, op.name)
    if built and built.isdisjoint(usable):
        _skip(path, f"{path} was built for {', '.join(sorted(built))}, not for {spec.arch}")
    # Only the arch varies. The rung stays the one chosen for this device, which may have less
    # shared memory than the compatible arch.
    for candidate in (dataclasses.replace(spec, arch=arch) for arch in usable):
        try:
            if str(candidate) in bundle.kernels and (entry := bundle.get(keys.key(op, candidate))):
                yield entry
        except BundleError as error:
            _skip(path, str(error))


@functools.cache
def open_bundle(path: str) -> Bundle | None:
    try:
        return Bundle.open(path)
    except BundleError as error:
        _skip(path, str(error))
        return None


@functools.cache
def _archs(path: str, op: str) -> frozenset[str]:
    bundle = open_bundle(path)
    facts = [kernel.key.facts for kernel in bundle.kernels.values()] if bundle else []
    return frozenset(fact.get("arch", "") for fact in facts if fact.get("op") == op)


def _skip(path: str, cause: str) -> None:
    warn_once(("bundle", path), f"Skipping a bundle: {cause}.")

"""Proof that calls were served by our kernels, since a silent fallback gives right values too."""

from contextlib import contextmanager

from dsl_kernels import cutedsl


@contextmanager
def served(op, **options):
    """Turns routing on. Every call to `op` inside must run a kernel, and there must be one."""
    cutedsl.stats(reset=True)
    with cutedsl.enabled(strict=True, **options):
        yield
    stats = cutedsl.stats()
    calls = stats["calls"].get(op, {})
    assert not calls.get("stock"), stats["reasons"]
    assert calls.get("jit") or calls.get("aot")

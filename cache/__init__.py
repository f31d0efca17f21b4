"""Checksummed kernel storage: a disk cache filled on demand, and bundles built ahead of time.

`Store` is in `dsl_kernels.cache.store`, so that a process served by bundles alone never imports
diskcache or filelock.
"""

from dsl_kernels.cache.bundle import Bundle, BundleError
from dsl_kernels.cache.entry import Entry, Key

__all__ = ["Bundle", "BundleError", "Entry", "Key"]

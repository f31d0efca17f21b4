"""Signed entries at an fsspec URL, which many hosts share.

Only `transfers.py` imports fsspec, and it runs in a process of its own.
"""

from dsl_kernels.cache.remote.client import Remote
from dsl_kernels.cache.remote.courier import RemoteFault, RemoteMissing, RemoteSilent

__all__ = ["Remote", "RemoteFault", "RemoteMissing", "RemoteSilent"]

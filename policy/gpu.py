"""The sizes of a device, which a kernel's tiles and a launch are fitted to."""

from typing import NamedTuple


class Gpu(NamedTuple):
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one block may ask for."""

"""The sizes of a device that a launch is fitted to. No spec depends on them."""

from typing import NamedTuple


class Gpu(NamedTuple):
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one block may ask for."""

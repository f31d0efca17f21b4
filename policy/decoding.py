"""How much room a replayed decoding step gives its cache. Each size needs a program of its own."""

from __future__ import annotations

TILE = 64
_CHEAP_BYTES, _MOST_CHEAP_SLOTS = 128 << 20, 1024
_FEWEST_SPARE_SLOTS = 256


def whole_tiles(count: int) -> int:
    return -(-count // TILE) * TILE


def capacity(length: int, token_bytes: int) -> int:
    """Slots for a text of this length: at most half as many again, unless more are cheap."""
    step = _step(length)
    while 2 * step <= _MOST_CHEAP_SLOTS and 2 * step * token_bytes <= _CHEAP_BYTES:
        step *= 2
    return (length // step + 1) * step


def window_capacity(window: int) -> int:
    """Slots for a window that is full. When they run out, its keys move back to the start."""
    return whole_tiles(window + max(_FEWEST_SPARE_SLOTS, window // 4))


def source_capacity(length: int) -> int:
    """Slots for an encoder's text. One is always spare, to show that the mask hides it."""
    step = _step(length)
    return (length // step + 1) * step


def _step(length: int) -> int:
    return max(TILE, 1 << max(0, length.bit_length() - 2))

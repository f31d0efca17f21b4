"""Sizes and durations, as people write them."""

from __future__ import annotations

import re

_BYTES = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _BYTES |= {_prefix: 1024**_power, f"{_prefix}i": 1024**_power, f"{_prefix}ib": 1024**_power}
    _BYTES[f"{_prefix}b"] = 1000**_power
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def parse_size(text: str) -> int:
    """Bytes. As in `du`, 1G and 1GiB are powers of 1024, and 1GB is a power of 1000."""
    return int(_parse(text, _BYTES, "a size such as 500MB or 2GiB"))


def parse_duration(text: str, *, needs_unit: bool = False) -> float:
    """Seconds, which is also what a bare number means where one is allowed."""
    units = _SECONDS if needs_unit else {"": 1, **_SECONDS}
    return _parse(text, units, "a duration such as 90s, 15m, 12h or 30d")


def _parse(text: str, units: dict[str, int], wanted: str) -> float:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d*)?|\.\d+) *([a-z]*)", text.strip().lower())
    if not match or match[2] not in units:
        raise ValueError(f"{text!r} is not {wanted}")
    return float(match[1]) * units[match[2]]

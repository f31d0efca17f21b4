"""Which compile target serves a device."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass

from dsl_kernels.policy.spec import Decline

HOST = "host"
"""The target of a `cute.jit` function that runs on the CPU."""

HOPPER = "sm_90a"
PROVEN = (HOST, HOPPER)
"""The targets that we have run. On any other, a kernel is checked before it first serves."""

ROUTED = (HOPPER, "sm_100f")
OPT_IN = ("sm_80", "sm_86", "sm_89", "sm_110f", "sm_120a", "sm_121a")
TARGETS = ROUTED + OPT_IN

OPT_IN_VARIABLE = "DSL_KERNELS_EXTRA_ARCHS"

_EXACT = {
    (8, 0): "sm_80",
    (8, 6): "sm_86",
    (8, 9): "sm_89",
    (9, 0): HOPPER,
    (12, 0): "sm_120a",
    (12, 1): "sm_121a",
}
_FAMILIES = {10: "sm_100f", 11: "sm_110f"}
# CUDA 12 calls Thor 10.1, though it is not of the SM10x family. CUDA 13 calls it 11.0.
_THOR_IN_CUDA_12 = (10, 1)
# Code for a target with no suffix also runs on later minor versions.
_OLDER = {"sm_86": ("sm_80",), "sm_89": ("sm_86", "sm_80")}


@dataclass(frozen=True)
class Device:
    """A CUDA device's compute capability."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"sm_{self.major}{self.minor}"


def target(device: Device, opted_in: Collection[str] = ()) -> str | Decline:
    """The target whose kernels are routed on `device`."""
    arch = _compile_target(device)
    if arch is None:
        return Decline(f"there are no kernels for {device}; the targets are {', '.join(TARGETS)}")
    return routed(arch, opted_in)


def routed(arch: str, opted_in: Collection[str] = ()) -> str | Decline:
    """Returns `arch`, or a `Decline` if it is an opt-in target that the user has not enabled."""
    if arch in OPT_IN and arch not in opted_in:
        remedy = f"run `dsl-kernels tune`, or set {OPT_IN_VARIABLE}={arch}"
        return Decline(f"{arch} is untested; to route on it, {remedy}")
    return arch


def compatible(arch: str) -> tuple[str, ...]:
    """The targets whose kernels run wherever those of `arch` do, best first."""
    return (arch, *_OLDER.get(arch, ()))


def parse(spelling: str) -> str:
    """The target that `sm_90`, `sm90`, `SM_90a`, `90` or `9.0` means. Raises `ValueError`."""
    match = re.fullmatch(r"(?:sm[_-]?)?([0-9]{1,2})\.?([0-9])[af]?", spelling.strip().lower())
    arch = _compile_target(Device(int(match[1]), int(match[2]))) if match else None
    if arch is None:
        raise ValueError(f"unknown arch {spelling!r}; the valid ones are {', '.join(TARGETS)}")
    return arch


def _compile_target(device: Device) -> str | None:
    if (capability := (device.major, device.minor)) == _THOR_IN_CUDA_12:
        return None
    return _EXACT.get(capability) or _FAMILIES.get(device.major)

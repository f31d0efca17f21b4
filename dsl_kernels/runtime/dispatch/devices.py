"""Maps a call's device to its card, and makes that device current for the launch."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import torch

from dsl_kernels.policy import arch
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.op import Launch


def target(device: torch.device, opted_in: Collection[str]) -> str | Decline:
    if device.type == "cpu":
        return arch.HOST
    if torch.version.hip:
        return Decline("kernels need an NVIDIA GPU")
    return arch.target(_capability(device.index), opted_in)


def card(device: torch.device) -> Card | Decline:
    """The card of any device that kernels can compile for, whether or not its arch is routed."""
    found = target(device, arch.OPT_IN)
    if isinstance(found, Decline):
        return found
    return Card(found, arch.HOST) if device.type == "cpu" else card_at(device.index, found)


def local_cards() -> list[Card]:
    """The kinds of GPU that are visible."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = (card(torch.device("cuda", index)) for index in range(count))
    return list(dict.fromkeys(each for each in cards if isinstance(each, Card)))


def local_targets() -> list[str]:
    return list(dict.fromkeys(each.arch for each in local_cards()))


def guarded(launch: Launch, device: torch.device) -> Launch:
    """Wrap `launch` to run with `device` current. The dispatcher does not do that for Python."""
    if device.type != "cuda" or torch.cuda.device_count() == 1:
        return launch
    index, current_device = device.index, compat.current_device

    def launch_on_device(*args: Any, **kwargs: Any) -> Any:
        if current_device() == index:
            return launch(*args, **kwargs)
        with torch.cuda.device(index):
            return launch(*args, **kwargs)

    return launch_on_device


@functools.cache
def card_at(index: int, target: str) -> Card:
    """Without CUDA it is the usual card, as a fake tensor may be on a device that is not there."""
    if not torch.cuda.is_available():
        return Card(target)
    found: Any = torch.cuda.get_device_properties(index)
    gpu = Gpu(found.multi_processor_count, found.shared_memory_per_block_optin)
    return Card(target, found.name, gpu)


@functools.cache
def _capability(index: int) -> arch.Device:
    return arch.Device(*torch.cuda.get_device_capability(index))

"""Maps a call's device to its card, and makes that device current for the launch."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import torch

from dsl_kernels.policy import arch, cards
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime import compat, settings
from dsl_kernels.runtime.op import Launch

_NOT_HOPPER = Decline(f"{settings.STAND_IN} is set, and only Hopper can stand in for another card")


def target(device: torch.device, opted_in: Collection[str]) -> str | Decline:
    if device.type == "cpu":
        return arch.HOST
    if torch.version.hip:
        return Decline("kernels need an NVIDIA GPU")
    found = arch.target(_capability(device.index), opted_in)
    if other := settings.stand_in():
        return other.arch if found == arch.HOPPER else _NOT_HOPPER
    return found


def card(device: torch.device) -> Card | Decline:
    """The card of any device that kernels can compile for, whether or not its arch is routed."""
    found = target(device, arch.OPT_IN)
    if isinstance(found, Decline):
        return found
    return Card(found, arch.HOST) if device.type == "cpu" else card_at(device.index, found)


def one_of_each_kind() -> dict[Card, torch.device]:
    """The kinds of GPU that are visible, each with its first device."""
    kinds: dict[Card, torch.device] = {}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        if isinstance(found := card(device := torch.device("cuda", index)), Card):
            kinds.setdefault(found, device)
    return kinds


def local_cards() -> list[Card]:
    return list(one_of_each_kind())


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
def card_at(index: int, usual: str) -> Card:
    """The usual card of that target stands for a fake tensor's device that is not there."""
    if not torch.cuda.is_available():
        return Card(usual)
    own = target(torch.device("cuda", index), arch.OPT_IN)
    found: Any = torch.cuda.get_device_properties(index)
    gpu = Gpu(found.multi_processor_count, found.shared_memory_per_block_optin)
    real = Card(usual if isinstance(own, Decline) else own, found.name, gpu)
    return cards.standing_in(real, other) if (other := settings.stand_in()) else real


@functools.cache
def _capability(index: int) -> arch.Device:
    return arch.Device(*torch.cuda.get_device_capability(index))

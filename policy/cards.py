"""The card that a policy decides for, and the cards to expect where no GPU can be asked."""

from __future__ import annotations

import re
from contextlib import suppress

from dsl_kernels.policy import arch as archs
from dsl_kernels.policy.gpu import Gpu

# For each compile target: the KiB of shared memory that a block may ask for, and each card's
# multiprocessors. The first card stands in for any that is not named.
_KNOWN: dict[str, tuple[int, dict[str, int]]] = {
    archs.HOST: (0, {archs.HOST: 1}),
    "sm_80": (163, {"NVIDIA A100-SXM4-80GB": 108, "NVIDIA A30": 56}),
    "sm_86": (99, {"NVIDIA A40": 84, "NVIDIA A10": 72, "NVIDIA GeForce RTX 3090": 82}),
    "sm_89": (99, {"NVIDIA L40S": 142, "NVIDIA L4": 58, "NVIDIA GeForce RTX 4090": 128}),
    "sm_90a": (
        227,
        {
            "NVIDIA H100 80GB HBM3": 132,
            "NVIDIA H100 NVL": 132,
            "NVIDIA H100 PCIe": 114,
            "NVIDIA H200": 132,
            "NVIDIA H20": 78,
        },
    ),
    "sm_100f": (227, {"NVIDIA B200": 148, "NVIDIA GB200": 152}),
    "sm_110f": (227, {"NVIDIA Thor": 20}),
    "sm_120a": (
        99,
        {"NVIDIA GeForce RTX 5090": 170, "NVIDIA RTX PRO 6000 Blackwell Server Edition": 188},
    ),
    "sm_121a": (99, {"NVIDIA GB10": 48}),
}


class Card(str):
    """A compile target, such as `"sm_90a"`, with the name and the sizes of one GPU that runs it.

    It equals its target's string. Two cards are equal only if they are the same kind of GPU, so a
    cache never confuses them.
    """

    name: str | None
    """As `nvidia-smi -L` prints it, or None where only the compile target is known."""
    gpu: Gpu

    def __new__(cls, arch: str, name: str | None = None, gpu: Gpu | None = None) -> Card:
        """Without `gpu`, the sizes are those of the named card, or else of the usual one."""
        card = super().__new__(cls, arch)
        card.name, card.gpu = name, gpu or _sizes(card.arch, name)
        return card

    @property
    def arch(self) -> str:
        return str(self)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Card) and (self.name, self.gpu) != (other.name, other.gpu):
            return False
        return self.arch == (other.arch if isinstance(other, Card) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def known(arch: str) -> list[Card]:
    """A card of each size that runs the kernels of `arch`. Kernels built ahead cover them all."""
    sizes = (
        _sizes(target, name)
        for target, (_, cards) in _KNOWN.items()
        if arch in archs.compatible(target)
        for name in cards
    )
    return [Card(arch, gpu=gpu) for gpu in dict.fromkeys(sizes)]


def parse(spelling: str) -> Card:
    """The card that an arch means, or words of a name such as `RTX 4090`. Raises `ValueError`."""
    with suppress(ValueError):
        return Card(archs.parse(spelling))
    words = re.compile(rf"\b{re.escape(spelling.strip())}\b", re.IGNORECASE)
    named = {name: arch for arch, (_, cards) in _KNOWN.items() for name in cards}
    found = [name for name in named if words.search(name)]
    if len(found) != 1:
        choices = ", ".join(found or sorted(named.keys() - {archs.HOST}))
        raise ValueError(f"{spelling!r} must be an arch such as sm_89, or one of {choices}")
    return Card(named[found[0]], found[0])


def standing_in(real: Card, other: Card) -> Card:
    """`real` in the place of `other`. It has a name of its own, and the lesser of each size."""
    gpu = Gpu(*map(min, real.gpu, other.gpu))
    return Card(other.arch, f"{real.name} as {other.name or other.arch}", gpu)


def _sizes(arch: str, name: str | None) -> Gpu:
    shared_kib, cards = _KNOWN[arch]
    usual, *_ = cards.values()
    return Gpu(cards.get(name or "", usual), shared_kib << 10)

"""Where a GPU's time went: pure functions over a profile's events."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

OPTIMIZER = "the optimizer"
"""The name of the block round an optimizer's step, and of the kernels in it."""
_OURS = "dsl_kernels"
_SHOWN = 5


class HostEvent(NamedTuple):
    """An op, an autograd node or an annotated block. Times are in nanoseconds."""

    name: str
    start: int
    end: int
    thread: int
    id: int
    sequence: int = -1
    """The number of the autograd node that it may make, or that it runs."""
    forward_thread: int = 0
    """If it runs an autograd node, the thread that made that node."""


class DeviceEvent(NamedTuple):
    """A kernel, a copy or a fill."""

    name: str
    start: int
    end: int
    device: int
    launcher: int
    """The `id` of the host event that launched it, or 0."""


class Hooked(NamedTuple):
    """What became of the calls of an aten op that we override."""

    why: str
    """Why a kernel of stock's ran in such a call."""
    is_moot: bool
    has_backward: bool


@dataclass(frozen=True)
class Left:
    """The kernels of one op that are not ours."""

    op: str
    kernel: str
    """The one that took the most time."""
    share: float
    why: str


@dataclass(frozen=True)
class GpuTime:
    busy_seconds: float
    """For how long the busiest GPU ran anything, in a step."""
    our_share: float
    optimizer_share: float
    left: list[Left]


def analyse(
    host: Sequence[HostEvent],
    device: Sequence[DeviceEvent],
    hooked: Mapping[str, Hooked],
    steps: int,
) -> GpuTime | None:
    """`hooked` is by the aten op's name, such as `aten::mm`. None if the GPU did nothing."""
    if not (total := sum(each.end - each.start for each in device)):
        return None
    callers, ours = _Callers(host), 0
    groups = defaultdict[tuple[str, str], Counter[str]](Counter)
    for each in device:
        if _OURS in each.name:
            ours += each.end - each.start
        else:
            cause = _cause(each.name, *callers.of(each.launcher), hooked)
            groups[cause][each.name] += each.end - each.start
    left = [
        Left(op, short_name(kernels.most_common(1)[0][0]), kernels.total() / total, why)
        for (op, why), kernels in groups.items()
    ]
    left.sort(key=lambda each: -each.share)
    optimizer = sum(each.share for each in left if each.op == OPTIMIZER)
    return GpuTime(_busy(device) / 1e9 / steps, ours / total, optimizer, left[:_SHOWN])


def short_name(kernel: str) -> str:
    """A C++ kernel's name without its type, namespaces and arguments."""
    name = re.split(r"[<(]", kernel.replace("(anonymous namespace)::", ""))[0]
    return name.removeprefix("void ").rpartition("::")[2].strip() or kernel


def _cause(
    kernel: str, callers: list[str], forward: list[str], hooked: Mapping[str, Hooked]
) -> tuple[str, str]:
    """The op that a kernel of stock's belongs to, and why it is not ours."""
    if OPTIMIZER in callers:
        return OPTIMIZER, "we have no kernels for optimizers"
    if kernel.startswith("triton_"):
        return "compiled code", "Inductor generated it"
    if kernel.startswith("nccl"):
        return "communication", "it moves data between GPUs"
    if kernel.startswith(("Memcpy HtoD", "Memcpy DtoH")):
        return "transfers", "it copies between the host and the GPU"
    ops = [name for name in callers if name.startswith("aten::")]
    if not ops:
        return short_name(kernel), "a CUDA graph or another library launched it"
    found = [hooked[name] for name in forward if name in hooked and hooked[name].has_backward]
    found += [hooked[name] for name in ops if name in hooked]
    # The outermost op that could have gained has the reason, since its parts follow from it.
    telling = min(found, key=lambda each: each.is_moot, default=None)
    return ops[-1], telling.why if telling else "we have no kernel for it"


class _Callers:
    def __init__(self, events: Iterable[HostEvent]) -> None:
        self._by_id: dict[int, HostEvent] = {}
        self._parents: dict[int, int] = {}
        self._makers: dict[tuple[int, int], int] = {}
        stacks = defaultdict[int, list[HostEvent]](list)
        for each in sorted(events, key=lambda each: (each.start, -each.end)):
            stack = stacks[each.thread]
            while stack and stack[-1].end < each.end:
                stack.pop()
            self._by_id[each.id], self._parents[each.id] = each, stack[-1].id if stack else 0
            stack.append(each)
            # Each op has the next node's number, so the last op to have it made that node.
            if each.sequence >= 0 and not each.forward_thread:
                self._makers[each.thread, each.sequence] = each.id

    def of(self, id: int) -> tuple[list[str], list[str]]:
        """The names of an event and of those round it, outermost first.

        In a backward pass it also gives those of the forward call that is being differentiated.
        """
        chain = self._chain(id)
        node = next((each for each in reversed(chain) if each.forward_thread), None)
        maker = self._makers.get((node.forward_thread, node.sequence), 0) if node else 0
        return [each.name for each in chain], [each.name for each in self._chain(maker)]

    def _chain(self, id: int) -> list[HostEvent]:
        chain = []
        while id and id in self._by_id:
            chain.append(self._by_id[id])
            id = self._parents[id]
        return chain[::-1]


def _busy(events: Iterable[DeviceEvent]) -> int:
    """Kernels that overlap, as on several streams, count once."""
    busy, until = Counter[int](), dict[int, int]()
    for each in sorted(events, key=lambda each: each.start):
        start = max(each.start, until.get(each.device, each.start))
        until[each.device] = max(start, each.end)
        busy[each.device] += until[each.device] - start
    return max(busy.values())

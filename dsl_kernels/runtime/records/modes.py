"""Launches a kernel while dispatch modes are watching, which would otherwise see none of it.

A selective checkpoint saves or recomputes each op as its policy says, and policies name stock's
ops. So the modes are hidden during our launch, and then shown the stock op that it replaces.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from dsl_kernels.runtime import compat
from dsl_kernels.runtime.op import Op

hidden: ContextVar[Sequence[Any]] = ContextVar("hidden modes", default=())
"""The modes that this thread has hidden, outermost first."""


class Listener(Protocol):
    """A mode of our own, under which fused layers run their kernels, and tell it of each."""

    def paused(self) -> AbstractContextManager[None]: ...
    def launch(self, op: Op, function: Callable[..., Any], args: Sequence[Any]) -> Any: ...


listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def watching() -> list[Any]:
    """The thread's modes, or none if one of them is a tracer's, under which no kernel may run."""
    modes = [*map(compat.mode_at, range(compat.count_modes()))]
    return [] if any(mode.is_infra_mode() for mode in modes) else modes


def are_selective(modes: Sequence[Any]) -> bool:
    return all(isinstance(mode, compat.SELECTIVE_MODES) for mode in modes)


@contextmanager
def hiding(modes: Sequence[Any]) -> Iterator[None]:
    token = hidden.set(modes)
    for _ in modes:
        compat.pop_mode(None)
    try:
        yield
    finally:
        for mode in modes:
            compat.push_mode(mode)
        hidden.reset(token)


def shown_as(overload: Any, args: Sequence[Any], launch: Callable[[], Any]) -> Any:
    """The tensors that `launch` makes, or those that a selective checkpoint saved of it."""
    twins = []
    for mode in hidden.get():
        if are_selective([mode]) or compat.counts_flops(mode):
            twins.append(_Twin(overload, launch))
            launch = functools.partial(mode.__torch_dispatch__, twins[-1], (), tuple(args), {})
    try:
        return launch()
    finally:
        for twin in twins:  # A checkpoint keeps it as a key, and must not keep the inputs.
            twin.launch = None


class _Twin:
    """Passes for a stock overload, but runs our launch."""

    def __init__(self, overload: Any, launch: Any) -> None:
        self.overload, self.launch = overload, launch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.launch()

    def __eq__(self, other: object) -> bool:
        return self.overload is (other.overload if isinstance(other, _Twin) else other)

    def __hash__(self) -> int:
        return hash(self.overload)

    def __str__(self) -> str:
        return str(self.overload)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.overload, name)

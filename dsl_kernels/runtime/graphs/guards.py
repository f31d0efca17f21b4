"""Dynamo guards that tie a graph to the state of the switch that it was compiled under.

Code that runs with routing off is therefore exactly what Inductor would have made without us. A
CUDA graph, whose replay runs no Python, is captured again when a switch would change its kernels.
"""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any, Literal, cast

import torch

from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import checkpoints, profiles
from dsl_kernels.runtime.dispatch.router import Router
from dsl_kernels.runtime.settings import Environment

State = Literal["off", "on", "built kernels only"]

readers = SimpleNamespace()
"""A `_Reader` per op name. They are attributes, since a guard follows those from a module."""


class _Reader:
    def __init__(self, router: Router) -> None:
        self.router = router

    @property
    def state(self) -> State:
        return self._state(draws_on=None)

    @property
    def profiles(self) -> str:
        """Where profiles are looked for. This identifies the rules, as each file is read once."""
        return _places(self.router.environment())

    @property
    def state_of_random_call(self) -> State:
        is_cuda = self.router.op.device == "cuda"
        return self._state(torch.device(torch.cuda.current_device() if is_cuda else "cpu"))

    def _state(self, draws_on: torch.device | None) -> State:
        router, state = self.router, "off"
        if router.hooked:
            is_limited = router.switch.compile == "never" and not router.switch.strict
            state = "built kernels only" if is_limited else "on"
        if not compat.CHECKPOINTS.missing:
            state = checkpoints.as_in_first_pass(state, router, draws_on)
        return cast(State, state)


def state(router: Router, *, is_random: bool = False) -> State:
    """Whether PyTorch's own calls of the op are routed in the graph that is being compiled."""
    result: State = _guarded(router, "state_of_random_call" if is_random else "state")
    if result != "off" and router.op.features:
        _guarded(router, "profiles")
    return result


def direct_calls(router: Router) -> None:
    """Tie the graph to whether the op's direct calls run kernels."""
    _guarded(router, "router", "off")


@functools.cache
def _places(environment: Environment) -> str:
    return repr((environment.profile, profiles.folders(environment)))


def _guarded(router: Router, *attributes: str) -> Any:
    reader = vars(readers).setdefault(router.op.name, _Reader(router))
    # The process that loads precompiled code may lack this module.
    if not compat.tracing().is_precompiling():
        compat.tracing().guard(__name__, "readers", router.op.name, *attributes)
    return functools.reduce(getattr, attributes, reader)

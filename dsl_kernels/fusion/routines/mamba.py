"""Mamba-2's scan, and its step that overwrites the state."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsl_kernels.fusion.examples import Example
from dsl_kernels.fusion.routines.convolution import SEQUENCE_NUMBERS
from dsl_kernels.fusion.routines.routine import Clues, Launch, Role, Routine, Sizes, few_heads
from dsl_kernels.fusion.tape import Action, Kind, Mismatch, Tape, actions_in
from dsl_kernels.ops.delta_rule import binding, mamba, step, traced

_KINKS = "softplus", "clamp"
_SOFTPLUS = {"beta": 1, "threshold": 20}


class Form(NamedTuple):
    softplus: bool
    limits: tuple[float, float]


def forms(clues: Clues) -> Iterator[Form]:
    """A trial's values may reach no kink, so each must be just where the formula has it."""
    tape, timing = clues.tape, {x for name, x in clues.actions.items() if name in ("dt", "bias")}
    kinks = [each for each in tape.actions if each.name in _KINKS]
    names = [each.name for each in kinks]
    if names != [name for name in _KINKS if name in names]:
        return
    if all(_is_on_every_step(tape, each, timing) for each in kinks):
        limits = _limits(kinks[-1]) if "clamp" in names else (-math.inf, math.inf)
        yield Form("softplus" in names, limits)


def _is_on_every_step(tape: Tape, kink: Action, timing: set[Action]) -> bool:
    """Whether it takes the sum of `timing`, or the softplus of that, and nothing goes round it."""
    earlier = tape.between((), [kink])
    rest = {each for each in earlier if each.kind not in (Kind.CAST, Kind.MOVE)}
    sums = {each for each in rest if each.name == "add" and len(each.operands) == 2}
    if {each for each in rest - sums if each.name not in _KINKS} != timing:
        return False
    if kink.name == "softplus":
        given = dict(zip(_SOFTPLUS, kink.args[1:], strict=False)) | kink.kwargs
        if _SOFTPLUS | given != _SOFTPLUS:
            return False
    ends = [*actions_in(tape.result), *(each for each in tape.actions if each.is_in_place)]
    later = [each for each in ends if each not in earlier]
    return timing.isdisjoint(tape.between([kink], later))


def _limits(clamp: Action) -> tuple[float, float]:
    given = dict(zip(("min", "max"), clamp.args[1:], strict=False)) | clamp.kwargs
    if any(type(each) is Action for each in given.values()):
        raise Mismatch("it clamps to a tensor")
    low, high = given.get("min"), given.get("max")
    return -math.inf if low is None else low, math.inf if high is None else high


def scan(
    launch: Launch, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **rest: Any
) -> Any:
    dt, gives_state = mamba.time_steps(dt, rest.get("bias"), *launch.form), len(launch.dtypes) > 1
    given = mamba.as_delta_rule(x, dt, a, b, c, rest.get("state"), launch.packing, gives_state)
    if (found := launch.run(*given)) is None:
        return None
    return mamba.with_skip(found[0], x, rest.get("d"), launch.dtypes[0]), found[1]


def one_step(
    launch: Launch,
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    **rest: Any,
) -> Any:
    bias, d = (rest[name][:, 0] if name in rest else None for name in ("bias", "d"))
    dt = mamba.time_steps(dt[:, None, :, 0], bias, *launch.form)
    given = mamba.as_delta_rule(
        x[:, None], dt, a[:, 0, 0], b[:, None], c[:, None], state, None, True
    )
    if (out := launch.run(*step.arguments(given))) is None:
        return None
    return [mamba.with_skip(out[:, 0], x, d, launch.dtypes[0])]


def shrink(sizes: Sizes, few: int) -> Sizes:
    """Code that multiplies by broadcasting makes a tensor of chunk x chunk x heads x size."""
    return few_heads(sizes, few) | {letter: min(sizes[letter], 32 // few) for letter in "pn"}


def _positive(normal: Tensor) -> Tensor:
    return 0.1 * normal.abs()


def _negative(normal: Tensor) -> Tensor:
    return -0.1 * normal.abs()


def _examples(*shapes: tuple[int, ...]) -> tuple[Example, ...]:
    return tuple(Example(shape, torch.float32) for shape in shapes)


_SCAN = _examples((2, 5, 4, 8), (2, 5, 4), (4,), (2, 5, 2, 16), (2, 5, 2, 16))
_STEP = _examples((2, 4, 1, 1), (2, 4, 1), (2, 4, 1), (4, 1, 1), (2, 2, 1), (2, 2, 1))

SCAN = Routine(
    title="Mamba-2 scan",
    op=binding.OP,
    is_hinted=lambda words: "exp" in words and not words.isdisjoint(["cumsum", "range"]),
    examples=[_SCAN, (*_SCAN, 4)],
    roles=[
        Role("x", "blHp"),
        Role("dt", "blH", _positive),
        Role("a", "H", _negative),
        Role("b", "blhn"),
        Role("c", "blhn"),
        Role("d", "H", is_optional=True),
        Role("bias", "H", _positive, is_optional=True),
        Role("state", "bHpn", is_optional=True),
    ],
    shrink=shrink,
    vocabulary=["clamp", "softplus"],
    forms=forms,
    compute=scan,
    packing=SEQUENCE_NUMBERS,
    traced=traced.gated_delta_rule,
)
STEP = Routine(
    title="Mamba-2 step",
    op=step.OP,
    is_hinted=lambda words: {"exp", "copy"} <= words,
    examples=[_STEP],
    roles=[
        Role("state", "bHpn"),
        Role("x", "bHp"),
        Role("dt", "bHp", _positive, repeats="p"),
        Role("a", "Hpn", _negative, repeats="pn"),
        Role("b", "bhn"),
        Role("c", "bhn"),
        Role("d", "Hp", is_optional=True, repeats="p"),
        Role("bias", "Hp", _positive, is_optional=True, repeats="p"),
    ],
    shrink=shrink,
    vocabulary=["clamp", "softplus"],
    forms=forms,
    compute=one_step,
)

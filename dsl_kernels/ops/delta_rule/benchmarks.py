"""The calls that `dsl-kernels bench` times."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from random import Random
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import direct
from dsl_kernels.cases import Case, Trials, log_uniform
from dsl_kernels.ops.delta_rule import formula, step, traced
from dsl_kernels.ops.delta_rule.binding import OP
from dsl_kernels.ops.delta_rule.formula import Arguments
from dsl_kernels.policy.delta_rule import DeltaCall

CALLS = {
    "prompt": DeltaCall(1, 8192, 32, 32, 128, 128),
    "prompts-4": DeltaCall(4, 2048, 32, 32, 128, 128),
    "grouped": DeltaCall(4, 2048, 16, 32, 128, 128),
    "packed": DeltaCall(1, 8192, 32, 32, 128, 128, packed=12),
    "training": DeltaCall(1, 8192, 32, 32, 128, 128, gradients=True),
    "training-4": DeltaCall(4, 2048, 32, 32, 128, 128, gradients=True),
    "step": DeltaCall(1, 1, 32, 32, 128, 128),
    "step-32": DeltaCall(32, 1, 32, 32, 128, 128),
}

ours = direct(OP, traced=traced.gated_delta_rule)
our_step = direct(step.OP)


def cases() -> Iterator[Case]:
    return (case(name, call) for name, call in CALLS.items())


def case(name: str, call: DeltaCall) -> Case:
    row = call.key_heads * call.key_size + call.heads * call.value_size
    tokens = 4 * call.batch * call.length * row
    states = 8 * call.sequences * call.heads * call.key_size * call.value_size
    return Case(
        name=name,
        dtype=call.dtype,
        shape=f"{call.batch} x {call.length} x {call.key_heads}/{call.heads} x {call.key_size}",
        inputs=lambda: random_arguments(call),
        run=lambda *args: both_passes(ours, Arguments(*args)),
        check=_is_accurate,
        bytes=(tokens + states) * (3 if call.gradients else 1),
    )


def step_cases() -> Iterator[Case]:
    return (step_case(name, call) for name, call in CALLS.items() if call.is_step)


def step_case(name: str, call: DeltaCall) -> Case:
    """The step forgets all, so that its result is the same however often it runs."""

    def inputs() -> tuple[Any, ...]:
        given = random_arguments(call)
        return step.arguments(given._replace(g=torch.full_like(given.g, -torch.inf)))

    def check(out: Tensor, *args: Any) -> bool:
        return _is_accurate([out, args[6]], *formula.as_forward(*args))

    return replace(case(name, call), inputs=inputs, run=our_step, check=check)


def both_passes(function: Callable[..., Any], given: Arguments) -> list[Tensor]:
    """The results, and then the inputs' gradients. Each result is its own incoming gradient."""
    results = [each for each in function(*given) if each is not None]
    values = [each.detach() for each in results]
    wanted = [each for each in given if isinstance(each, Tensor) and each.requires_grad]
    return [*values, *(torch.autograd.grad(results, wanted, values) if wanted else ())]


def random_arguments(call: DeltaCall, device: str = "cuda") -> Arguments:
    """Some heads forget within a few tokens, and others remember for thousands."""
    dtype = getattr(torch, call.dtype)

    def normal(*shape: int) -> Tensor:
        return torch.randn(call.batch, call.length, *shape, dtype=dtype, device=device)

    q, k = (normal(call.key_heads, call.key_size) for _ in "qk")
    rates = torch.logspace(-3, 0, call.heads, device=device)
    g = -rates * torch.nn.functional.softplus(normal(call.heads).float())
    v, beta = normal(call.heads, call.value_size), normal(call.heads).sigmoid()
    state = torch.randn(call.sequences, call.heads, call.key_size, call.value_size, device=device)
    offsets = None
    if call.packed is not None:
        offsets = torch.arange(call.packed + 1, device=device) * call.length // call.packed
    for each in q, k, v, g, beta, state:
        each.requires_grad_(call.gradients)
    return Arguments(q, k, v, g, beta, call.key_size**-0.5, state, True, True, offsets)


def _is_accurate(results: list[Tensor], *args: Any) -> bool:
    """Products take 16-bit operands, so the results may be a rounding or two from the formula's."""
    expected = both_passes(formula.gated_delta_rule, Arguments(*args))
    allowed = 2 * torch.finfo(results[0].dtype).eps
    pairs = zip(results, expected, strict=True)
    return all((x.float() - y).norm() <= allowed * y.float().norm() for x, y in pairs)


def draw(rng: Random) -> DeltaCall:
    key_heads, size = rng.choice([2, 4, 16]), rng.choice([64, 128, 192, 256])
    heads, length = key_heads * rng.choice([1, 2]), rng.choice([1, log_uniform(rng, 2, 2048)])
    gradients = length > 1 and rng.random() < 0.5
    return DeltaCall(
        log_uniform(rng, 1, 8), length, key_heads, heads, size, size, gradients=gradients
    )


def draw_step(rng: Random) -> DeltaCall:
    return replace(draw(rng), batch=log_uniform(rng, 1, 128), length=1, gradients=False)


STEP_TRIALS = Trials(draw=draw_step, case=lambda call, rng: step_case("trial", call), calls=20)
TRIALS = Trials(draw=draw, case=lambda call, rng: case("trial", call), calls=40)

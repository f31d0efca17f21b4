"""The thin products that `dsl-kernels bench` times."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

from torch import Tensor

from dsl_kernels.cases import Case, Trials, log_uniform
from dsl_kernels.cases.passes import as_accurate, random_tensor
from dsl_kernels.ops.thin_linear import formula
from dsl_kernels.ops.thin_linear.binding import thin_linear
from dsl_kernels.policy.thin_linear import ThinCall
from dsl_kernels.policy.thin_linear.arguments import ITEM_SIZE


def cases() -> Iterator[Case]:
    """The products of a decoder with 8 billion parameters."""
    for rows in 1, 32:
        yield case("qkv", ThinCall(rows, 4096, (4096, 1024, 1024), norm=True))
        yield case("output", ThinCall(rows, 4096, (4096,), residual=True))
        yield case("gate-up", ThinCall(rows, 4096, (14336, 14336), activation="silu", norm=True))
        yield case("down", ThinCall(rows, 14336, (4096,), residual=True))
        yield case("head", ThinCall(rows, 4096, (128256,), norm=True))


def case(name: str, call: ThinCall) -> Case:
    run, stock = (on_tensors(each, call) for each in (thin_linear, formula.thin_linear))
    elements = (sum(call.widths) + call.rows) * call.k + call.rows * sum(call.result_widths)
    return Case(
        name=f"{name}-{call.rows}",
        dtype=call.dtype,
        shape=f"{call.rows} x {call.k} x {' + '.join(map(str, call.widths))}",
        inputs=functools.partial(random_inputs, call),
        run=run,
        stock=stock,
        check=functools.partial(as_accurate, stock),
        bytes=elements * ITEM_SIZE,
    )


def random_inputs(call: ThinCall) -> tuple[Tensor, ...]:
    """x, the weights, and whichever of the biases, the norm's weight and the residual it has."""
    weights = [random_tensor((n, call.k), call.dtype).div_(call.k**0.5) for n in call.widths]
    shapes = [(n,) for n in call.widths if call.bias] + [(call.k,)] * call.norm
    others = [random_tensor(shape, call.dtype) for shape in shapes]
    if call.residual:
        others.append(random_tensor((call.rows, call.widths[0]), call.dtype))
    return random_tensor((call.rows, call.k), call.dtype), *weights, *others


def on_tensors(
    function: Callable[..., formula.Results], call: ThinCall
) -> Callable[..., list[Tensor]]:
    """Wraps `function` to take `random_inputs(call)`, and to leave out results that are None."""
    weights = [i < len(call.widths) for i in range(3)]
    present = [*weights, *(each and call.bias for each in weights), call.norm, call.residual]
    options = 1e-6 if call.norm else None, 0.0, call.activation

    def run(x: Tensor, *others: Tensor) -> list[Tensor]:
        given = iter(others)
        tensors: list[Any] = [next(given) if is_present else None for is_present in present]
        results = function(x, *tensors[:-1], *options, tensors[-1], False)
        return [each for each in results if each is not None]

    return run


def draw(rng: Random) -> ThinCall:
    rows, k, n = log_uniform(rng, 1, 64), 8 * log_uniform(rng, 8, 2048), log_uniform(rng, 64, 16384)
    count = rng.choice([1, 1, 2, 3])
    form: Any = {"activation": "silu" if count == 2 else "none", "norm": rng.random() < 0.5}
    return ThinCall(rows, k, (n,) * count, residual=count == 1 and rng.random() < 0.5, **form)


TRIALS = Trials(draw=draw, case=lambda call, rng: case("trial", call), calls=100)

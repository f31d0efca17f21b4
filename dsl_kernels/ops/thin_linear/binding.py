"""The thin product on the torch side: its op, and its direct function."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsl_kernels import Buffer, Decline, LaunchRecord, Op, Spec, direct, misalignment
from dsl_kernels.ops import host
from dsl_kernels.ops.thin_linear import formula
from dsl_kernels.policy import thin_linear as policy
from dsl_kernels.policy.thin_linear import ThinCall
from dsl_kernels.policy.thin_linear.arguments import (
    ACTIVATIONS,
    Activation,
    Layer,
    Problem,
    read_rung,
)


class Arguments(NamedTuple):
    """A call's arguments, in the order of the schema. Its tensors may be stand-ins."""

    x: Any
    w0: Any
    w1: Any
    w2: Any
    b0: Any
    b1: Any
    b2: Any
    norm_weight: Any
    eps: float | None
    weight_offset: float
    activation: Activation
    residual: Any
    are_weights_constant: bool

    @property
    def weights(self) -> list[Any]:
        return _present(self.w0, self.w1, self.w2)

    @property
    def biases(self) -> list[Any]:
        """One for each weight, which may be None."""
        return [self.b0, self.b1, self.b2][: len(self.weights)]

    def misplaced(self) -> str | None:
        """Names an argument that was given without the one that it belongs to."""
        if self.w1 is None and self.w2 is not None:
            return "w2 needs w1"
        if len(_present(*self.biases)) != len(_present(self.b0, self.b1, self.b2)):
            return "a bias needs its weight"
        if self.eps is None and self.norm_weight is not None:
            return "norm_weight needs eps"
        return None

    def call(self) -> ThinCall:
        return ThinCall(
            rows=math.prod(self.x.shape[:-1]),
            k=self.x.shape[-1],
            widths=tuple(weight.shape[0] for weight in self.weights),
            dtype=host.dtype_name(self.x.dtype),
            activation=self.activation,
            norm=self.eps is not None,
            bias=bool(_present(*self.biases)),
            residual=self.residual is not None,
        )


def describe(*args: Any) -> ThinCall | Decline:
    given = Arguments(*args)
    x, weights = given.x, given.weights
    if problem := given.misplaced():
        return Decline(problem)
    if x.ndim == 0 or any(tuple(each.shape[1:]) != (x.shape[-1],) for each in weights):
        return Decline("x must be [..., k], and each weight [n, k]")
    call = given.call()
    shapes = [
        *((bias, (n,)) for bias, n in zip(given.biases, call.widths, strict=True)),
        (given.norm_weight, (call.k,)),
        (given.residual, (*x.shape[:-1], call.widths[0])),
    ]
    if any(each is not None and tuple(each.shape) != shape for each, shape in shapes):
        return Decline("a bias must be [n], norm_weight [k], and the residual like the result")
    parameters = _present(*weights, *given.biases, given.norm_weight)
    others = _present(*parameters, given.residual)
    if any((each.dtype, each.device) != (x.dtype, x.device) for each in others):
        return Decline("the tensors must have one dtype and one device")
    if not all(each.is_contiguous() for each in parameters):
        return Decline("the weights and biases must be contiguous")
    if any(map(misalignment, _present(*weights, given.norm_weight))):
        return Decline("the weights must start at multiples of 16 bytes")
    return call


def launch_record(spec: Spec, call: ThinCall, device: torch.device, *args: Any) -> LaunchRecord:
    given, (tiling, norm) = Arguments(*args), read_rung(spec)
    x = given.x
    results = [Buffer.dense((*x.shape[:-1], n), x.dtype) for n in call.result_widths]
    layers: list[Any] = [*itertools.zip_longest(given.weights, given.biases, results, call.widths)]
    first, second, third = (Layer(*each) for each in _three(layers, (None, None, None, 0)))
    fields: dict[str, Any] = {
        "x": Buffer.copy_of(x) if misalignment(x) else host.contiguous(x),
        "normalized": Buffer.dense(x.shape, x.dtype) if norm == "before" else None,
    }
    problem = Problem(
        **fields,
        rows=call.rows,
        k=call.k,
        first=first,
        second=second,
        third=third,
        norm_weight=given.norm_weight,
        eps=0.0 if given.eps is None else given.eps,
        # The kernel reads zeros for an absent weight.
        weight_offset=1.0 if given.norm_weight is None else given.weight_offset,
        activation=ACTIVATIONS.index(call.activation),
        is_gated=int(call.is_gated),
        residual=host.contiguous(given.residual),
        are_weights_constant=int(given.are_weights_constant),
        blocks=call.tiles(tiling) * tiling.splits,
        shared_bytes=policy.shared_bytes(call, tiling, norm),
    )
    return LaunchRecord(arguments=(problem, LaunchRecord.STREAM), results=_three(results, None))


def _present(*tensors: Any) -> list[Any]:
    return [each for each in tensors if each is not None]


def _three(items: list[Any], filler: Any) -> list[Any]:
    return [*items, filler, filler][:3]


OP = Op(
    name=policy.NAME,
    call=ThinCall,
    describe=describe,
    decide=policy.decide,
    grid=policy.grid,
    builder="dsl_kernels.ops.thin_linear.kernels.build:build",
    launch_record=launch_record,
    schema="(Tensor x, Tensor w0, Tensor? w1, Tensor? w2, Tensor? b0, Tensor? b1, Tensor? b2, "
    "Tensor? norm_weight, float? eps, float weight_offset, str activation, Tensor? residual, "
    "bool are_weights_constant) -> (Tensor, Tensor?, Tensor?)",
    stock=formula.thin_linear,
    transparent=True,
    benchmarks="dsl_kernels.ops.thin_linear.benchmarks:cases",
    features=policy.features,
    trials="dsl_kernels.ops.thin_linear.benchmarks:TRIALS",
)
_run = direct(OP)


def thin_linear(
    x: Tensor,
    w0: Tensor,
    w1: Tensor | None = None,
    w2: Tensor | None = None,
    b0: Tensor | None = None,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
    activation: str = "none",
    residual: Tensor | None = None,
    are_weights_constant: bool = False,
) -> formula.Results:
    """`F.linear(x, w, b)` for up to three weights, in one launch if x has at most 64 rows.

    With `eps`, x first goes through an RMS norm whose scale is `weight_offset + norm_weight`. An
    `activation` applies to the first product, and the second, if any, then multiplies it. The
    `residual` is added last. Results that the call does not have are None.

    `are_weights_constant` promises that no kernel still in flight writes the weights, the biases
    or the norm's weight. They are then loaded while the previous kernel runs.
    """
    parameters: Any = w0, w1, w2, b0, b1, b2, norm_weight
    options: Any = None if eps is None else float(eps), float(weight_offset), activation
    given = Arguments._make((x, *parameters, *options, residual, bool(are_weights_constant)))
    tensors = x, w0, *_present(*parameters, residual)
    if not all(isinstance(each, Tensor) for each in tensors):
        raise TypeError("x, the weights, the biases and the residual must be tensors")
    if x.ndim == 0 or any(each.ndim != 2 for each in given.weights):
        raise ValueError("x must have a dimension, and each weight two")
    if problem := given.misplaced() or policy.malformed(given.call()):
        raise ValueError(problem)
    results: formula.Results = _run(*given)
    return results

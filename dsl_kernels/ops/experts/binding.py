"""The experts on the torch side: what a call is, and what its kernels are given."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import (
    Backward,
    Buffer,
    Decline,
    Gradient,
    Gradients,
    LaunchRecord,
    Spec,
    misalignment,
    register,
)
from dsl_kernels.ops import host, rowwise
from dsl_kernels.ops.experts import formula
from dsl_kernels.ops.experts.formula import DIFFERENTIABLE, Arguments
from dsl_kernels.policy import experts as policy
from dsl_kernels.policy.experts import ExpertsCall, arguments
from dsl_kernels.policy.gemm import COLUMNS
from dsl_kernels.policy.sizes import ceil_div

_BUILDER = "dsl_kernels.ops.experts.kernels.build:build"


def problem_of(given: Arguments) -> str | None:
    """Why these arguments mean nothing, if they do not."""
    x, up, down = given.x, given.up, given.down
    if given.activation not in policy.ACTIVATIONS or given.gate not in policy.GATES:
        return f"activation must be one of {policy.ACTIVATIONS}, and gate one of {policy.GATES}"
    if (given.activation, given.gate) == ("clamped", "none"):
        return "the clamped activation needs a gate"
    if not (x.ndim == given.ids.ndim == 2 and given.ids.shape == given.weights.shape):
        return "x must be [tokens, width], and ids and weights [tokens, chosen]"
    if x.shape[0] != given.ids.shape[0] or given.ids.dtype not in (torch.int32, torch.int64):
        return "ids must have a row of int32 or int64 for each token"
    if down.ndim != 3 or down.shape[1] != x.shape[1]:
        return "down must be [experts, width, inner width]"
    if tuple(up.shape) != (down.shape[0], down.shape[2] * (1 + (given.gate != "none")), x.shape[1]):
        return "up must be [experts, inner width, width], with twice the rows if there is a gate"
    pairs = (given.up_bias, up), (given.down_bias, down)
    if any(bias is not None and tuple(bias.shape) != tuple(w.shape[:2]) for bias, w in pairs):
        return "a bias must have a number for each row of its weight"
    return None


def describe(*args: Any) -> ExpertsCall | Decline:
    given = Arguments(*args[:-1])
    x, parameters = given.x, [each for each in given.parameters if each is not None]
    if problem := problem_of(given):
        return Decline(problem)
    if any(each.device != x.device for each in (given.ids, given.weights, *parameters)):
        return Decline("the tensors must all be on one device")
    if any(each.dtype != x.dtype for each in parameters):
        return Decline("x, the weights and the biases must have one dtype")
    transposed = not given.up.is_contiguous()
    if any(tuple(w.stride()) != _strides(w, transposed) or misalignment(w) for w in parameters[:2]):
        return Decline("up and down must be aligned, and both contiguous or both transposed")
    return replace(
        given.call,
        dtype=host.dtype_name(x.dtype),
        transposed=transposed,
        bias=len(parameters) > 2,
        gradients=host.needed_gradients("".join(DIFFERENTIABLE), *_differentiable(given)),
    )


def _strides(weight: Tensor, transposed: bool) -> tuple[int, ...]:
    _, rows, columns = weight.shape
    return (rows * columns, 1, rows) if transposed else (rows * columns, columns, 1)


def _differentiable(given: Arguments) -> list[Any]:
    return [getattr(given, name) for name in DIFFERENTIABLE.values()]


def launch_record(spec: Spec, call: ExpertsCall, device: torch.device, *args: Any) -> LaunchRecord:
    given: Any = Arguments(*args[:-1])
    gives_kept = args[-1]
    dtype, out = given.x.dtype, Buffer.dense(given.x.shape, given.x.dtype)
    is_kept = call.gradients or gives_kept
    before = Buffer.dense((call.slots, call.outer), dtype) if is_kept else None
    tables: Any = [Buffer.dense((size,), torch.int32) for size in call.table_sizes]
    counts: Any = Buffer.dense((ceil_div(call.entries, call.chunk), call.experts), torch.int32)
    ids, weights = (
        host.contiguous(given.ids, torch.int64),
        host.contiguous(given.weights, torch.float32),
    )
    launch = _call(call, device, given, tables, before, out, keeps_hidden=True)
    gradients = None
    if call.gradients:  # Stock keeps the two weights, and otherwise only what it has gathered.
        own = "x", "ids", "weights", "up_bias", "down_bias"
        kept = {name: Buffer.copy_of(x) for name in own if (x := getattr(given, name)) is not None}
        passed = Gradient(out), before, *tables, call.gradients, *given._replace(**kept)
        gradients = Gradients(of=_differentiable(given), arguments=passed)
    choices = arguments.Choices(ids, weights, counts, call.chunk)
    results = [out, *(each if gives_kept else None for each in (before, *tables))]
    return LaunchRecord(
        arguments=(launch, choices, LaunchRecord.STREAM), results=results, gradients=gradients
    )


def describe_backward(*passed: Any) -> ExpertsCall | Decline:
    grad, before, tables, letters, args = formula.split_backward(*passed)
    if isinstance(call := describe(*args, False), Decline):
        return call
    found = [(tuple(each.shape), each.dtype) for each in (grad, before, *tables)]
    rows = [
        (shape, args.x.dtype) for shape in ((call.tokens, call.width), (call.slots, call.outer))
    ]
    if found != rows + [((size,), torch.int32) for size in call.table_sizes]:
        return Decline("the gradient, or what the forward kept, does not fit the inputs")
    return replace(call, gradients=letters)


def backward_record(
    spec: Spec, call: ExpertsCall, device: torch.device, *passed: Any
) -> LaunchRecord:
    grad, before, tables, letters, given = formula.split_backward(*passed)
    dtype = given.x.dtype
    new: Any = {
        "x": Buffer.dense(given.x.shape, dtype),
        "w": Buffer.dense(given.weights.shape, torch.float32),
        "u": Buffer(given.up.shape, given.up.stride(), dtype),
        "d": Buffer(given.down.shape, given.down.stride(), dtype),
        "b": Buffer.dense(given.up.shape[:2], dtype),
        "c": Buffer.dense(given.down.shape[:2], dtype),
    }
    needed: Any = rowwise.if_needed(call.gradients, **new)
    of_x, of_weights, *of_parameters = needed
    of_before: Any = Buffer.dense(before.shape, dtype)
    parts: Any = Buffer.dense((call.slots, ceil_div(call.inner, COLUMNS)), torch.float32)
    launch = _call(
        call,
        device,
        given,
        map(_readable, tables),
        _readable(before),
        of_x,
        keeps_hidden="d" in letters,
    )
    gradients = arguments.Gradients(
        _readable(grad), of_before, arguments.Parameters(*of_parameters), of_weights, parts
    )
    if of_weights and given.weights.dtype != torch.float32:
        of_weights = Buffer.dense(given.weights.shape, given.weights.dtype, source=of_weights)
    results = [of_x, of_weights, *of_parameters]
    return LaunchRecord(arguments=(launch, gradients, LaunchRecord.STREAM), results=results)


def _call(
    call: ExpertsCall,
    device: torch.device,
    given: Any,
    tables: Any,
    before: Any,
    out: Any,
    *,
    keeps_hidden: bool,
) -> arguments.Call:
    sizes = call.tokens, call.chosen, call.experts, call.width, call.inner, call.slots
    problem = arguments.Problem(*sizes, host.gpu(device).multiprocessors, given.alpha, given.limit)
    parameters = arguments.Parameters(
        given.up, given.down, _readable(given.up_bias), _readable(given.down_bias)
    )
    hidden: Any = Buffer.dense((call.slots, call.inner), given.x.dtype) if keeps_hidden else None
    rows: Any = out and Buffer.dense((call.slots, call.width), given.x.dtype)
    return arguments.Call(
        problem,
        arguments.Tables(*tables),
        parameters,
        _readable(given.x),
        before,
        hidden,
        rows,
        out,
    )


def _readable(x: Any) -> Any:
    return Buffer.copy_of(x) if x is not None and misalignment(x) else host.contiguous(x)


_ARGUMENTS = (
    "Tensor x, Tensor ids, Tensor weights, Tensor up, Tensor down, Tensor? up_bias, "
    "Tensor? down_bias, str activation, str gate, float alpha, float limit"
)
_TABLES = ", ".join(f"Tensor {name}" for name in arguments.Tables._fields)
BACKWARD_ARGUMENTS = f"Tensor grad, Tensor before, {_TABLES}, str gradients, {_ARGUMENTS}"
ARGUMENTS = f"{_ARGUMENTS}, bool gives_kept"
_SIX = ", ".join(["Tensor?"] * 6)
BACKWARD = rowwise.op(
    policy.BACKWARD,
    policy,
    call=ExpertsCall,
    builder=_BUILDER,
    describe=describe_backward,
    launch_record=backward_record,
    schema=f"({BACKWARD_ARGUMENTS}) -> ({_SIX})",
    stock=formula.gradients,
)
OP = register(
    rowwise.op(
        policy.FORWARD,
        policy,
        call=ExpertsCall,
        builder=_BUILDER,
        describe=describe,
        launch_record=launch_record,
        schema=f"({ARGUMENTS}) -> (Tensor, {_SIX})",
        stock=formula.results,
        backward=Backward(op=BACKWARD),
        benchmarks="dsl_kernels.ops.experts.benchmarks:cases",
        features=policy.features,
        trials="dsl_kernels.ops.experts.benchmarks:TRIALS",
    )
)

"""Attention with sinks, on kernels that know of none, and with a derivative of any order.

A sink multiplies a row's output by sigmoid(LSE - sink). Given that output, and statistics that
count the sink, the ordinary backward gives the right gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Op
from dsl_kernels.ops.attention import backward, dropout, shapes
from dsl_kernels.ops.attention.arguments import Arguments, BackwardArguments, InGraph
from dsl_kernels.ops.attention.binding import OP
from dsl_kernels.ops.attention.folding import broadcasts
from dsl_kernels.ops.attention.formula import Formula, widened
from dsl_kernels.policy.attention.arguments import WINDOW
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import switches, tensors
from dsl_kernels.runtime.dispatch.direct import in_python

Results = tuple[Tensor, Tensor]
"""The output, and for each row the maximum score and the LSE minus that maximum."""

_OPTIONS = "dropout_p", "is_causal", "scale", "cap"


@dataclass(frozen=True)
class Kernels:
    """Both passes of a call, whose sinks they ignore. Each returns None to decline."""

    op: Op
    forward: Callable[[Formula, bool], Results | None]
    """`forward(call, is_trained)` declines a training call whose backward has no kernel.

    The torch ops in that kernel's place are slower than a model's own.
    """
    backward: Callable[[Formula, Results, Tensor, str], Sequence[Tensor | None] | None]
    """`backward(call, results, grad_out, wanted)` gives the gradients of q, k, v and the mask."""


def or_nothing(op: Op) -> Callable[..., Any]:
    """A direct function that takes more arguments than the op's schema, and may return None."""
    return in_python(switches.router_of(op), None, False, lambda *args: None)


_run, _run_backward = or_nothing(OP), or_nothing(backward.OP)


def finds_both_passes(op: Op, *args: Any) -> bool:
    with torch.enable_grad():
        return switches.router_of(op).find(args, {}, use_rules=False)[1].launch is not None


def _forward(call: Formula, is_trained: bool) -> Results | None:
    args = *_inputs(call)[:4], call.dropout_p, call.is_causal, call.scale, True
    if is_trained and not finds_both_passes(OP, *args):
        return None
    return _run(*args, None, InGraph(True, call.seed))


def _backward(call: Formula, results: Results, grad_out: Tensor, wanted: str) -> Any:
    query, key = call.query, call.key
    is_window = query.shape[1] == key.shape[1] and max(query.shape[2], key.shape[2]) <= WINDOW
    if is_window and call.sinks is not None:  # That kernel reads no statistics.
        return None
    inputs = query, key, call.value, results[0], grad_out, results[1], call.mask, call.seed
    options = call.dropout_p, call.is_causal, call.scale, wanted
    return _run_backward(*BackwardArguments(*inputs, *options))


KERNELS = Kernels(OP, _forward, _backward)


def results_of(kernels: Kernels, call: Formula) -> Results | None:
    """A kernel's results, with the sinks counted. Autograd knows nothing of them."""
    is_trained = tensors.need_gradients([x for x in _inputs(call) if x is not None])
    device_type = call.query.device.type
    if torch.is_autocast_enabled(device_type):  # It would have a float32 mask cast.
        with torch.autocast(device_type, enabled=False):
            return results_of(kernels, call)
    with torch.no_grad():
        if (found := kernels.forward(call, is_trained)) is None or call.sinks is None:
            return found
        out, statistics = found
        maximum, log_total = statistics.split(1, -1)
        out.mul_((maximum - call.sinks).add_(log_total).sigmoid_())
        if is_trained:
            top = torch.maximum(maximum, call.sinks)
            log_total = torch.logaddexp(maximum - top + log_total, call.sinks - top)
            statistics = torch.cat([top, log_total], -1)
        return out, statistics


def tracked(kernels: Kernels, call: Formula, results: Results | None) -> Tensor:
    """The output, with its gradients. The backward keeps it and the call's own tensors.

    Where there are no `results`, torch ops compute them.
    """
    if results is None:
        with torch.no_grad():
            results = call.forward()
    inputs = _inputs(call)
    if not tensors.need_gradients([each for each in inputs if each is not None]):
        return results[0]
    return _Attention.apply(kernels, call, results, *inputs)


def with_sinks(given: Arguments, sinks: Tensor) -> Tensor:
    """The direct function's call."""
    query, key, value, mask = given[:4]
    _check(given, sinks)
    if query.is_cuda and (dtype := shapes.autocast_dtype()):
        query, key, value = (each.to(dtype) for each in (query, key, value))
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)]
    seed = dropout.new_seed(query.device) if given.dropout_p else None
    wide = widened(sinks)
    wide = wide.clamp_min(torch.finfo(wide.dtype).min)  # A hidden row then has no NaN.
    by_row = wide[:, None, None].expand(*query.shape[:3], 1)
    call = Formula(query, key, value, mask, seed, *given[4:7], by_row)
    is_traced = torch.compiler.is_compiling() or compat.under_transform()
    if is_traced or not tensors.are_plain([x for x in _inputs(call) if x is not None]):
        return call.forward()[0]
    return tracked(KERNELS, call, results_of(KERNELS, call))


def _check(given: Arguments, sinks: Tensor) -> None:
    query, key, value, mask = given[:4]
    if not query.ndim == key.ndim == value.ndim == 4:
        raise ValueError("with sinks, query, key and value must each have four dimensions")
    if not (query.dtype == key.dtype == value.dtype and query.is_floating_point()):
        raise ValueError("query, key and value must have one floating-point dtype")
    heads, kv_heads = query.shape[1], key.shape[1]
    if not (isinstance(sinks, Tensor) and sinks.shape == (heads,) and sinks.is_floating_point()):
        raise ValueError(f"sinks must be a tensor of {heads} floats, one for each query head")
    if key.shape[:3] != value.shape[:3] or key.shape[0] != query.shape[0]:
        raise ValueError("key and value must have the query's batch, and sizes that match")
    if heads != kv_heads and not (given.enable_gqa and heads % kv_heads == 0):
        raise ValueError("the key's heads must be the query's, or divide them with enable_gqa")
    if mask is not None and not broadcasts(mask, (*query.shape[:3], key.shape[2])):
        raise ValueError("attn_mask does not broadcast to the scores")
    if not 0 <= given.dropout_p < 1:
        raise ValueError("dropout_p must be from 0 to under 1")


def _inputs(call: Formula) -> tuple[Tensor | None, ...]:
    return call.query, call.key, call.value, call.mask, call.sinks


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, call: Formula, results: Results, *inputs: Any) -> Any:
        # Autograd refuses to save a tensor that was made in inference mode.
        kept = (x.clone() if x is not None and x.is_inference() else x for x in inputs)
        ctx.save_for_backward(*results, call.seed, *kept)
        ctx.kernels, ctx.options = kernels, {name: getattr(call, name) for name in _OPTIONS}
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        out, statistics, seed, query, key, value, mask, sinks = ctx.saved_tensors
        call = Formula(query, key, value, mask, seed, sinks=sinks, **ctx.options)
        needs = ctx.needs_input_grad[3:]
        wanted = "".join(name for name, needed in zip("qkvm", needs, strict=False) if needed)
        found: Any = None
        if not torch.is_grad_enabled():  # Or else this pass is to be differentiated in its turn.
            with torch.autocast(out.device.type, enabled=False):
                found = [None] * 4
                if wanted:
                    found = ctx.kernels.backward(call, (out, statistics), grad_out, wanted)
        if found is None:
            found = call.backward(grad_out, of_mask="m" in wanted)
        elif needs[4]:
            maximum, log_total = statistics.split(1, -1)
            delta = (grad_out * widened(out)).sum(-1, keepdim=True)
            found = [*found, -delta * (sinks - maximum - log_total).exp()]
        return None, None, None, *(found[i] if needed else None for i, needed in enumerate(needs))

"""Runs attention's kernels in the place of the code, with the results that the code would give."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.fusion.patterns import obstacle
from dsl_kernels.fusion.patterns.attention.masking import HIDING, Masking
from dsl_kernels.fusion.patterns.attention.products import Heads, Operands
from dsl_kernels.fusion.patterns.attention.scores import Scores
from dsl_kernels.fusion.tape import Mismatch, Tape
from dsl_kernels.ops import host
from dsl_kernels.ops.attention import dropout, general
from dsl_kernels.ops.attention.binding import OP, is_backend_forced
from dsl_kernels.ops.attention.folding import broadcasts
from dsl_kernels.ops.attention.formula import Formula
from dsl_kernels.ops.attention.general import Kernels
from dsl_kernels.policy.attention import by_hand
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import checkpoints, switches, tensors
from dsl_kernels.runtime.dispatch.router import Router
from dsl_kernels.runtime.records import modes
from dsl_kernels.runtime.settings import NO_PROFILE

Order = tuple[int, ...]

IN_A_STEP = "dsl_kernels::fused_attention"
_AS_IT_IS = 0, 1, 2, 3


def kernels_for(cap: float | None) -> Kernels:
    if cap is None:
        return general.KERNELS
    from dsl_kernels.ops.flex_attention import capped  # Few models need its tracer.

    return capped.KERNELS


def is_too_small(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """A quick look at the first two tensors, which are q and k or what they are made of."""
    given = [each for each in (*args, *kwargs.values()) if type(each) is Tensor][:2]
    if not given or not given[0].ndim:
        return False
    most = max(given[0].numel(), given[-1].numel()), max(given[0].shape[:-1], default=1)
    return not by_hand.may_be_worth_it(*most) and _leaves_small(switches.router_of(OP))


def _leaves_small(router: Router) -> bool:
    """Counts a small call as declined, unless every size is to be served."""
    if modes.listener.get() or router.environment().profile == NO_PROFILE:
        return False
    router.decline(by_hand.TOO_SMALL).tally.count += not router.off
    return True


def check_served(tape: Tape, heads: Sequence[Heads], dtype: torch.dtype) -> None:
    """Raises `Mismatch` if the card, the dtype or the heads rule the kernels out at any length."""
    (_, count, _, size), (_, kv_heads, _, value_size) = heads[0].shape, heads[2].shape
    sizes = {"heads": count, "kv_heads": kv_heads, "head_dim": size, "value_dim": value_size}
    call = OP.call(**sizes, q_len=1, kv_len=1, dtype=host.dtype_name(dtype))
    if tape.device and (why := obstacle(OP, call, tape.device)):
        raise Mismatch(why.reason)


def plan(tape: Tape, operands: Operands, scores: Scores, in_memory: Order) -> Launch:
    """`in_memory` has the result's dimensions, slowest first."""
    has_sinks = scores.sinks is not None
    masking = Masking(scores.steps, operands.dtype, has_sinks=has_sinks, is_gated=scores.is_gated)
    if not all(each <= HIDING for each in masking.values):
        raise Mismatch("it fills scores with a number that may not hide them")
    if scores.cap and scores.dropout_p:
        raise Mismatch("it has both a soft cap and dropout")
    if scores.dropout_p >= 1:
        raise Mismatch("it drops every weight")
    check_served(tape, operands.heads, operands.dtype)
    slow = [operands.result_order[dim] for dim in in_memory]
    return Launch(
        kernels=kernels_for(scores.cap),
        orders=[each.order for each in operands.heads],
        dtype=operands.dtype,
        powers=[power for _, power in scores.factors],
        masking=masking,
        sinks_lack_keys=scores.sinks_lack_keys,
        scale=scores.scale,
        cap=scores.cap,
        dropout_p=scores.dropout_p,
        slowest_first=(*range(4 - len(slow)), *(dim + 4 - len(slow) for dim in slow)),
        result_order=tuple(map(slow.index, operands.result_order)),
    )


@dataclass(frozen=True, kw_only=True)
class Launch:
    kernels: Kernels
    orders: Sequence[Order]
    dtype: torch.dtype
    powers: Sequence[int]
    masking: Masking
    sinks_lack_keys: bool
    scale: float
    cap: float | None
    dropout_p: float
    slowest_first: Order
    """How the dimensions of the kernel's output are to lie in memory."""
    result_order: Order
    """Turns that order into the result's."""

    def __call__(self, *inputs: Any) -> Tensor | None:
        """`inputs` are q, k, v, the sinks or None, the factors, and the masks."""
        router, is_written_down = switches.router_of(self.kernels.op), modes.listener.get()
        if not self._is_worth_it(inputs[0], inputs[1]) and _leaves_small(router):
            return None
        given, device = [each for each in inputs if each is not None], inputs[0].device
        is_on = not (router.off or is_backend_forced()) and _are_usual(given, device)
        if not as_at_first("is on", is_on and (not self.dropout_p or _may_draw())):
            return None

        # The code's own backward may keep only copies of these, so the caller may change them.
        is_trained = tensors.need_gradients(given)
        q, k, v = map(self._heads, inputs[:3], self.orders, [is_trained] * 3)
        sinks, rest = inputs[3], inputs[4:]
        if sinks is not None:
            sinks = sinks.clone() if is_trained else sinks
            sinks = (sinks[..., None] if self.sinks_lack_keys else sinks).expand(*q.shape[:3], 1)
        for factor, power in zip(rest, self.powers, strict=False):
            q = (q * factor if power > 0 else q / factor).to(self.dtype)
        mask = self.masking(rest[len(self.powers) :], is_kept=is_trained)
        if not _fit(q, k, v, mask.tensor):  # The code then raises its own error.
            return None
        if mask.even_rows is not None:
            q = q.masked_fill(mask.even_rows, 0)

        if is_written_down:
            out = _in_a_step(q, k, v, mask.tensor, sinks, self.scale, self.cap)
        else:
            seed = dropout.new_seed(device) if self.dropout_p else None
            options = self.dropout_p, False, self.scale
            call = Formula(q, k, v, mask.tensor, seed, *options, sinks, self.cap)
            results = general.results_of(self.kernels, call)
            if not as_at_first("is served", results is not None):
                return None
            out = general.tracked(self.kernels, call, results)
        return self._laid_out(out, mask.nan_rows, is_trained)

    def _is_worth_it(self, query: Tensor, key: Tensor) -> bool:
        *batch, heads, q_len, size = map(query.shape.__getitem__, self.orders[0])
        kv_heads, kv_len = (key.shape[dim] for dim in self.orders[1][-3:-1])
        sizes = math.prod(batch) * heads, q_len, kv_len, size * (kv_heads < heads)
        return by_hand.is_worth_it(*sizes)

    def _heads(self, x: Tensor, order: Order, copies: bool) -> Tensor:
        x = x if order == _AS_IT_IS else x.permute(order)
        x = x.to(self.dtype, copy=copies) if copies or x.dtype != self.dtype else x
        return x if len(order) == 4 else x[None]

    def _laid_out(self, out: Tensor, nan_rows: Tensor | None, copies: bool) -> Tensor:
        out = out.permute(self.slowest_first)
        out = out.clone(memory_format=torch.contiguous_format) if copies else out.contiguous()
        if nan_rows is not None:
            out.masked_fill_(nan_rows.permute(self.slowest_first), torch.nan)
        return (out if len(self.result_order) == 4 else out[0]).permute(self.result_order)


def as_at_first(name: str, value: bool) -> bool:
    """A checkpoint's second pass must save what its first did."""
    return value if compat.CHECKPOINTS.missing else checkpoints.as_in_first_pass(value, name, None)


def _may_draw() -> bool:
    """Whether this is neither pass of a reentrant checkpoint, nor a decoding step.

    Those two passes must draw the same numbers, and a hook or a mode may keep us out of just one.
    """
    return (
        torch.is_grad_enabled() and not compat.CHECKPOINTS.missing and compat.graph_task_id() == -1
    )


def _are_usual(given: Sequence[Tensor], device: torch.device) -> bool:
    """A tensor that the module holds has not been looked at yet."""
    plain = torch.Tensor, torch.nn.Parameter
    return all(type(x) in plain and (x.device == device or not x.ndim) and x.numel() for x in given)


def _fit(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    scores = *q.shape[:3], k.shape[2]
    is_masked = mask is None or (mask.device == q.device and broadcasts(mask, scores))
    return is_masked and k.shape == (q.shape[0], *v.shape[1:3], q.shape[3])


@torch.library.custom_op(IN_A_STEP, mutates_args=())
def _in_a_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    cap: float | None,
) -> Tensor:
    """One instruction of a decoding step's program, whose layout is the same on any route."""
    call, kernels = Formula(q, k, v, mask, None, 0.0, False, scale, sinks, cap), kernels_for(cap)
    return (general.results_of(kernels, call) or call.forward())[0].contiguous()

"""Attention's kernels on the CPU, by the arithmetic that they do.

They get the arguments that the real ops get, and the real policy decides on each call. The backward
knows only the output and the statistics, as a kernel does, and so nothing of any sink.
"""

import dataclasses
import math
from collections import Counter

import torch

from dsl_kernels import Decline
from dsl_kernels.fusion.patterns import grouped
from dsl_kernels.fusion.patterns.attention import launch
from dsl_kernels.ops.attention import backward, dropout, general, shapes
from dsl_kernels.ops.attention.arguments import Arguments, BackwardArguments
from dsl_kernels.ops.attention.binding import OP
from dsl_kernels.ops.flex_attention import backward as flex_backward
from dsl_kernels.ops.flex_attention import binding as flex
from dsl_kernels.ops.flex_attention import capped
from dsl_kernels.ops.flex_attention.formula import Formula as FlexFormula
from dsl_kernels.policy.attention import by_hand
from dsl_kernels.policy.cards import Card
from dsl_kernels.runtime.dispatch import switches

launches = Counter()
calls = []
"""Each op that has run, with its description of the call."""


def obstacle(op, call, device=None):
    """As on an H100, and in float32 too, where a fault cannot hide behind rounding."""
    if getattr(call, "dtype", None) == "float32":
        call = dataclasses.replace(call, dtype="bfloat16")
    found = call if isinstance(call, Decline) else op.kernels(call, Card("sm_90a"))
    return found if isinstance(found, Decline) else None


def is_served(op, name, *args):
    call = op.describe(*args)
    if switches.router_of(op).off or obstacle(op, call):
        return False
    launches[name] += 1
    calls.append((op, call))
    return True


@torch.enable_grad()
def finds_both_passes(op, *args):
    return obstacle(op, op.describe(*args)) is None


def scores_of(given, mask):
    key = given.key.float().repeat_interleave(given.query.shape[1] // given.key.shape[1], 1)
    scores = given.query.float() @ key.mT * (given.scale or key.shape[-1] ** -0.5)
    if given.is_causal:
        mask = torch.ones(scores.shape[2:], dtype=torch.bool).tril()
    if mask is None:
        return scores
    return scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask


def weights_of(scores, statistics):
    maximum, log_total = statistics.split(1, -1)
    return (scores - maximum - log_total).exp().masked_fill(maximum.isneginf(), 0)


def dropped(x, seed, p):
    return x if seed is None else x * dropout.kept(seed, p, x.shape, slice(None)) / (1 - p)


def forward(*args):
    given = Arguments(*args)
    if not is_served(OP, "attention", *args):
        return None
    scores = scores_of(given, given.attn_mask)
    maximum = scores.amax(-1, keepdim=True)
    total = (scores - maximum.nan_to_num(neginf=0)).exp().sum(-1, keepdim=True)
    statistics = torch.cat([maximum, total.log()], -1)
    p = dropped(weights_of(scores, statistics), given.in_graph.seed, given.dropout_p)
    value = given.value.float().repeat_interleave(p.shape[1] // given.value.shape[1], 1)
    return shapes.new_result(given.query, given.value).copy_(p @ value), statistics


def gradients(*args):
    given = BackwardArguments(*args)
    if not is_served(backward.OP, "attention backward", *args):
        return None
    query, key, value, out, grad_out = (each.float() for each in given[:5])
    group, scale = query.shape[1] // key.shape[1], given.scale or key.shape[-1] ** -0.5
    p = weights_of(scores_of(given, given.attn_mask), given.statistics)
    dp = dropped(grad_out @ value.repeat_interleave(group, 1).mT, given.seed, given.dropout_p)
    ds = p * (dp - (grad_out * out).sum(-1, keepdim=True))
    by_head = ds.mT @ query * scale, dropped(p, given.seed, given.dropout_p).mT @ grad_out
    found = (
        ds @ key.repeat_interleave(group, 1) * scale,
        *(each.unflatten(1, (-1, group)).sum(2) for each in by_head),
    )
    pairs = zip("qkvm", [*found, ds], [*given[:3], given.attn_mask], strict=True)
    return [
        x.sum_to_size(like.shape).to(like.dtype) if name in given.wanted else None
        for name, x, like in pairs
    ]


def capped_forward(*args):
    """It evaluates the expression that a kernel would be compiled from, and obeys the blocks."""
    if not is_served(flex.OP, "flex_attention", *args):
        return None
    blocks, scale, mods = args[4], args[5], args[-1]
    scores = flex_backward.Scores.of(mods.score, mods.mask, blocks, scale)
    out, statistics = FlexFormula(*args[:3], *scores).forward()
    return out, None, statistics


def capped_gradients(*args):
    if not is_served(flex_backward.OP, "flex_attention backward", *args):
        return None
    (query, key, value, out, grad_out), statistics, _, scores, *_ = args
    formula = FlexFormula(query, key, value, *scores)
    # The formula has statistics of its own, so the given ones come in by way of the gradients.
    share = (formula.forward()[1] - statistics).sum(-1, keepdim=True).exp().nan_to_num(1)
    to_lse = ((1 - share) * grad_out * out).sum(-1)
    return formula.backward(grad_out * share, to_lse, ())


def in_groups(*args):
    return OP.stock(*args) if is_served(OP, "attention", *args) else None


def install(setattr=setattr):
    launches.clear()
    calls.clear()
    setattr(general, "_run", forward)
    setattr(general, "_run_backward", gradients)
    setattr(general, "finds_both_passes", finds_both_passes)
    setattr(capped, "_run", capped_forward)
    setattr(capped, "_run_backward", capped_gradients)
    setattr(grouped, "kernel", in_groups)
    setattr(launch, "obstacle", obstacle)
    setattr(by_hand, "LEAST_ELEMENTS", 0)

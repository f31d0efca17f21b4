"""The FlexAttention calls that `dsl-kernels tune` measures.

The calls are compiled, since PyTorch's eager function is unfused and always far slower. All use
ALiBi and a causal block mask. Those also replace the job's own functions when its calls are
measured.
"""

from __future__ import annotations

from random import Random

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

from dsl_kernels.cases import Case, Trials, log_uniform
from dsl_kernels.ops.attention.accuracy import agree
from dsl_kernels.ops.attention.benchmarks import operands
from dsl_kernels.ops.flex_attention.benchmarks import compiled_stock
from dsl_kernels.policy.flex_attention import FlexCall


def draw(rng: Random) -> FlexCall:
    length, heads = rng.choice([256, 512, 1024, 2048, 4096]), rng.choice([8, 16, 32])
    return FlexCall(
        batch=max(log_uniform(rng, 1 << 24, 1 << 31) // (heads * length**2), 1),
        heads=heads,
        q_len=length,
        kv_len=length,
        head_dim=rng.choice([64, 128]),
        score_mod="t0:f32[_]; add(score,mul(t0[h],f32(sub(kv,q))))",
        mask_mod="le(kv,q)",
        gradients=rng.choice(["", "qkv"]),
    )


def case(call: FlexCall, rng: Random) -> Case:
    kv_heads = call.kv_heads or call.heads
    sizes = call.batch, call.heads, kv_heads, call.q_len, call.kv_len, call.head_dim
    slopes = torch.exp2(-8 * torch.arange(1, call.heads + 1, device="cuda") / call.heads)
    causal = create_block_mask(lambda b, h, q, kv: kv <= q, None, None, call.q_len, call.kv_len)
    compiled = compiled_stock(call)  # With routing on, it is compiled again, around our kernels.

    def alibi(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return score + slopes[h] * (kv - q)

    def inputs() -> tuple[Tensor, ...]:
        tensors = operands(sizes, getattr(torch, call.dtype))
        return tuple(each.requires_grad_(bool(call.gradients)) for each in tensors)

    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        out = compiled(*tensors, alibi, causal, enable_gqa=kv_heads != call.heads)
        if not call.gradients:
            return (out,)
        return out.detach(), *torch.autograd.grad(out, tensors, tensors[0].detach())

    return Case(
        name="alibi-causal",
        dtype=call.dtype,
        shape=str(sizes),
        inputs=inputs,
        run=run,
        check=lambda results, *tensors: agree(results, run(*tensors)),
        bytes=0,
    )


TRIALS = Trials(draw=draw, case=case, calls=32, compiled=True)

"""What `overheads.py` times. This imports only PyTorch."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as attention

HALF = {"device": "cuda", "dtype": torch.bfloat16}
CHAINED = 4
LONGEST = 8192  # More sizes than a run has calls, so that none comes twice.


class Case(NamedTuple):
    name: str
    run: Callable[[], object]
    layer: torch.nn.Module | None = None
    """What to fuse before timing."""
    count: int = 1
    """How many calls `run` makes."""


class Norm(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.ones(256, **HALF), False), 1e-6

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, True) + self.eps)).to(x.dtype)


class Rotary(torch.nn.Module):
    def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return q * cos + _turned(q) * sin, k * cos + _turned(k) * sin


class Gate(torch.nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return torch.nn.functional.silu(gate) * up


def _turned(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def calls() -> Iterator[Case]:
    x, q = torch.randn(64, 256, device="cuda"), torch.randn(1, 12, 197, 64, **HALF)
    yield Case("declined attention", partial(attention, q, q, q))
    yield Case("declined topk", partial(torch.topk, x.double(), 8))
    yield Case("declined layer_norm", partial(torch.layer_norm, x, [256], x[0], x[1]))
    yield Case("declined softmax", partial(torch.softmax, x, 1))
    yield Case("declined linear", partial(torch.nn.functional.linear, x, x, x[0, :64]))
    yield Case("declined minimum", partial(torch.minimum, x, x))
    yield Case(
        "declined minimum, with gradients", partial(torch.minimum, x.clone().requires_grad_(), x)
    )
    yield Case("routed topk, k = 1", partial(torch.topk, x, 1))
    yield Case("routed topk, unsorted", partial(torch.topk, x, 8, sorted=False))
    yield Case("routed topk, 1 x 128256", partial(torch.topk, x.new_empty(1, 128256).normal_(), 50))

    tokens, keys = torch.randn(LONGEST, 256, device="cuda"), torch.randn(1, 8, LONGEST, 128, **HALF)
    logits, wide, step = tokens.view(-1), tokens.double(), keys[:, :, :1].clone()
    mask = torch.ones(1, 1, 1, LONGEST, device="cuda", dtype=torch.bool)

    def decode(n: int) -> Tensor:
        seen = keys[:, :, :n]
        return attention(step, seen, seen, mask[..., :n])

    yield _new_sizes("declined topk, new rows", lambda n: wide[:n].topk(8))
    yield _new_sizes("routed topk, new rows", lambda n: tokens[:n].topk(8))
    yield _new_sizes("routed topk, a new length", lambda n: logits[: 4096 + n].topk(8))
    yield Case("masked prefill", partial(attention, q, q, q, mask[..., :197]))
    yield Case("masked decode", partial(decode, 512))
    yield _new_sizes("masked decode, one more key", decode)
    yield from _fused_layers()
    yield from _chained_attention()


def _fused_layers() -> Iterator[Case]:
    """The inputs are cut beforehand, and are short enough for the GPU to keep up."""
    x, heads = torch.randn(1, LONGEST, 256, **HALF), torch.randn(1, LONGEST, 2, 64, **HALF)
    for name, layer, whole in (
        ("norm", Norm(), [x]),
        ("rotary", Rotary(), [heads, heads, *[heads[:, :, :1].contiguous()] * 2]),
        ("gate", Gate(), [x, x]),
    ):
        inputs = itertools.cycle([[each[:, :n] for each in whole] for n in range(64, LONGEST)])
        run = partial(lambda layer, inputs: layer(*next(inputs)), layer, inputs)
        yield Case(f"fused {name}, a new length", run, layer)


def _chained_attention() -> Iterator[Case]:
    def chain(x: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0) -> Tensor:
        for _ in range(CHAINED):
            x = attention(x, key, value, mask, dropout_p)
        return x

    def both_passes(function: Callable[..., Tensor]) -> None:
        torch.autograd.grad(function(*learned), learned, frozen[0])

    frozen = torch.randn(3, 1, 8, 256, 64, **HALF).unbind()
    learned = [each.clone().requires_grad_() for each in frozen]
    mask = torch.ones(256, 256, device="cuda", dtype=torch.bool).tril()
    compiled, dropping = torch.compile(chain), partial(chain, dropout_p=0.1)
    yield Case("masked attention, both passes", partial(both_passes, chain), count=CHAINED)
    yield Case("the same with dropout", partial(both_passes, dropping), count=CHAINED)
    yield Case("compiled masked attention", partial(compiled, *frozen), count=CHAINED)
    yield Case(
        "compiled masked attention, both passes", partial(both_passes, compiled), count=CHAINED
    )


def _new_sizes(name: str, function: Callable[[int], object]) -> Case:
    sizes = itertools.cycle(range(64, LONGEST))
    return Case(name, lambda: function(next(sizes)))

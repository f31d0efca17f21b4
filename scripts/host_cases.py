"""What `overheads.py` times. This imports only PyTorch."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention as attention

HALF = {"device": "cuda", "dtype": torch.bfloat16}
LONGEST = 8192  # More sizes than a run has calls, so that none comes twice.


class Case(NamedTuple):
    name: str
    run: Callable[[], object]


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

    def decode(n: int) -> torch.Tensor:
        seen = keys[:, :, :n]
        return attention(step, seen, seen, mask[..., :n])

    yield _new_sizes("declined topk, new rows", lambda n: wide[:n].topk(8))
    yield _new_sizes("routed topk, new rows", lambda n: tokens[:n].topk(8))
    yield _new_sizes("routed topk, a new length", lambda n: logits[: 4096 + n].topk(8))
    yield Case("masked prefill", partial(attention, q, q, q, mask[..., :197]))
    yield Case("masked decode", partial(decode, 512))
    yield _new_sizes("masked decode, one more key", decode)


def _new_sizes(name: str, function: Callable[[int], object]) -> Case:
    sizes = itertools.cycle(range(64, LONGEST))
    return Case(name, lambda: function(next(sizes)))

"""Models for packages on a GPU: what each is exported with, and the inputs that it then gets."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.export import Dim

RING = 512


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def half_visible(*shape):
    """The later keys are hidden."""
    return (torch.arange(shape[-1], device="cuda") < (shape[-1] + 1) // 2).expand(shape).clone()


class Case(torch.nn.Module):
    dynamic_shapes = None

    def runs(self):
        """The first is the example to export with."""
        raise NotImplementedError

    def exported(self):
        return torch.export.export(self, self.runs()[0].args, dynamic_shapes=self.dynamic_shapes)


@dataclass
class Run:
    args: tuple
    served: bool = True


class RingBuffer(Case):
    """A cache that wraps around, with a window over it. No mask is ever an input."""

    dynamic_shapes = {2: Dim("queries", max=256)}, None, None, None

    def forward(self, query, key, value, position):
        last = position + query.shape[2] - 1
        held = last - (last - torch.arange(RING, device=query.device)) % RING
        age = (position + torch.arange(query.shape[2], device=query.device))[:, None] - held
        mask = (held >= 0) & (age >= 0) & (age < RING // 2)
        return (F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True),)

    def runs(self):
        cache = randn(2, 4, RING, 64), randn(2, 4, RING, 64)
        steps = (8, 0), (1, 0), (1, 255), (1, RING - 1), (1, RING), (5, RING - 2), (256, 1400)
        return [
            Run((randn(2, 16, count, 64), *cache, torch.tensor(position, device="cuda")))
            for count, position in steps
        ]


class HeadSize80(Case):
    """Every size but the head's is dynamic. The result is read through a view of its transpose."""

    _batch, _queries, _keys = Dim("batch", max=64), Dim("queries"), Dim("keys")
    dynamic_shapes = (
        {0: _batch, 1: _queries},
        {0: _batch, 1: _keys},
        {0: _batch, 1: _keys},
        {0: _batch, 2: _queries, 3: _keys},
    )

    def forward(self, query, key, value, mask):
        heads = (each.transpose(1, 2) for each in (query, key, value))
        out = F.scaled_dot_product_attention(*heads, mask)
        return out, out.transpose(1, 2), out.transpose(1, 2).view(*query.shape[:2], -1) * 2

    def runs(self):
        sizes = (2, 300, 400), (1, 1, 1), (1, 1, 5000), (3, 7, 129), (4, 1000, 1023), (64, 130, 77)
        return [
            Run(
                (
                    randn(b, q, 8, 80),
                    randn(b, k, 8, 80),
                    randn(b, k, 8, 80),
                    half_visible(b, 1, q, k),
                )
            )
            for b, q, k in sizes
        ]


class BiasAndCausal(Case):
    """Static sizes: a bias whose keys lie apart, then no mask, then a head size that is stock's."""

    def forward(self, x, bias):
        biased = F.scaled_dot_product_attention(x, x, x, bias.permute(2, 0, 1)[None], scale=0.05)
        causal = F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.05)
        narrow = x[..., :20]
        return biased, causal, F.scaled_dot_product_attention(narrow, narrow, narrow)

    def runs(self):
        return [Run((randn(4, 8, 500, 64), randn(500, 500, 8))) for _ in range(2)]


class TopK(Case):
    dynamic_shapes = ({0: Dim("rows", max=4096), 1: Dim("length", min=64, max=1 << 18)},)

    def forward(self, scores):
        return tuple(torch.topk(scores, 50))

    def runs(self):
        """No two scores are equal, so there is one right answer."""
        sizes = (8, 32000), (1, 64), (1, 1 << 18), (4096, 100), (300, 4097), (33, 128256)
        return [Run((torch.rand(size, device="cuda").argsort().float(),)) for size in sizes]


CASES = {each.__name__: each for each in (RingBuffer, HeadSize80, BiasAndCausal, TopK)}

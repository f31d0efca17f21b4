"""Models for packages on a GPU: what each is exported with, and the inputs that it then gets."""

import torch
import torch.nn.functional as F
from torch.export import Dim

import dsl_kernels

RING = 512


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def half_visible(*shape):
    """The later keys are hidden."""
    return (torch.arange(shape[-1], device="cuda") < (shape[-1] + 1) // 2).expand(shape).clone()


class Case(torch.nn.Module):
    dynamic_shapes = None
    launches = 1
    """The calls in one run that our kernels serve."""
    stock_where = {}  # noqa: RUF012
    """The rules of the profile that it is packaged under."""

    def runs(self):
        """The first is the example to export with."""
        raise NotImplementedError

    def served(self, *args):
        return self.launches

    def exported(self):
        return torch.export.export(self, self.runs()[0], dynamic_shapes=self.dynamic_shapes)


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
            (randn(2, 16, count, 64), *cache, torch.tensor(position, device="cuda"))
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
            (*(randn(b, n, 8, 80) for n in (q, k, k)), half_visible(b, 1, q, k))
            for b, q, k in sizes
        ]


class OtherForms(Case):
    """A bias whose keys lie apart, no mask, other ranks, and a head size that is stock's."""

    launches = 4

    def forward(self, x, bias, mask):
        biased = F.scaled_dot_product_attention(x, x, x, bias.permute(2, 0, 1)[None], scale=0.05)
        causal = F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.05)
        three, five, narrow = x.flatten(0, 1), x.unflatten(1, (2, 4)), x[..., :20]
        return (
            biased,
            causal,
            F.scaled_dot_product_attention(three, three, three, mask[0, 0, 0], scale=0.05),
            F.scaled_dot_product_attention(five, five, five, mask, scale=0.05),
            F.scaled_dot_product_attention(narrow, narrow, narrow),
        )

    def runs(self):
        return [(randn(4, 8, 500, 64), randn(500, 500, 8), randn(4, 1, 1, 500, 500) > 0)]


class TopK(Case):
    dynamic_shapes = ({0: Dim("rows", max=4096), 1: Dim("length", min=64, max=1 << 18)},)

    def forward(self, scores):
        return tuple(torch.topk(scores, 50))

    def runs(self):
        """No two scores are equal, so there is one right answer."""
        sizes = (8, 32000), (1, 64), (1, 1 << 18), (4096, 100), (300, 4097), (33, 128256)
        return [(torch.rand(size, device="cuda").argsort().float(),) for size in sizes]


class Decoder(Case):
    """Weights, a cache that is written in place, direct functions, and sizes that are stock's."""

    dynamic_shapes = {1: Dim("tokens", max=300)}, None
    stock_where = {"attention": ["q_len > 100"], "topk": ["rows > 400"]}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(64, dtype=torch.bfloat16, device="cuda"))
        self.register_buffer("cache", randn(2, 4, RING, 64))

    def forward(self, x, start):
        places = start + torch.arange(x.shape[1], device=x.device)
        query = (x * self.gain).transpose(1, 2)
        self.cache.index_copy_(2, places, x.transpose(1, 2))
        mask = torch.arange(RING, device=x.device) <= places[:, None]
        out = dsl_kernels.attention(query, self.cache, self.cache, mask, scale=0.05)
        return out, dsl_kernels.topk(x.flatten(2), 8).values

    def runs(self):
        steps = (20, 0), (1, 20), (100, 21), (101, 121), (250, 222), (1, 472)
        return [(randn(2, n, 4, 64), torch.tensor(start, device="cuda")) for n, start in steps]

    def served(self, x, start):
        return (x.shape[1] <= 100) + (x.shape[1] <= 200)


CASES = {each.__name__: each for each in (RingBuffer, HeadSize80, OtherForms, TopK, Decoder)}

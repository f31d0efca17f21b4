"""Layers of stacked experts as people write them, and what their tests share."""

import torch
import torch.nn.functional as F
from torch import nn

ONE_LAYER = ["dsl_kernels.experts.default"]
EXPERTS, WIDTH, INNER, CHOSEN = 12, 64, 40, 3


class Loop(nn.Module):
    """The layer that the others vary."""

    def __init__(self, experts=EXPERTS, width=WIDTH, inner=INNER):
        super().__init__()
        self.count, self.width, self.inner, self.chosen = experts, width, inner, CHOSEN
        self.up = nn.Parameter(torch.randn(experts, 2 * inner, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, width, inner) / inner**0.5)
        self.act = nn.SiLU()

    def forward(self, x, ids, weights):
        out = torch.zeros_like(x)
        for number in range(self.count):
            tokens, choices = self.rows(*torch.where(ids == number))
            if tokens.numel():
                rows = self.expert(x[tokens], number) * weights[tokens, choices, None]
                out.index_add_(0, tokens, rows.to(out.dtype))
        return out

    def rows(self, tokens, choices):
        return tokens, choices

    def expert(self, x, number):
        return F.linear(self.gated(F.linear(x, self.up[number])), self.down[number])

    def gated(self, both):
        return self.act(both[:, : self.inner]) * both[:, self.inner :]


class Masks(Loop):
    def forward(self, x, weights, ids):
        flat, ids = x.reshape(-1, self.width), ids.reshape(-1, self.chosen)
        out, weights = flat.new_zeros(flat.shape), weights.reshape(ids.shape)
        for choice in range(self.chosen):
            for number in range(len(self.up)):
                if (mask := ids[:, choice] == number).any():
                    out[mask] += weights[mask, choice, None] * self.expert(flat[mask], number)
        return out.view_as(x)


class Sorted(Loop):
    def forward(self, x, ids, weights):
        order = ids.flatten().argsort()
        counts = torch.bincount(ids.flatten(), minlength=self.count).tolist()
        parts = x[order // ids.shape[1]].split(counts)
        rows = torch.cat([self.expert(part, number) for number, part in enumerate(parts)])
        rows = rows[order.argsort()].view(*ids.shape, -1)
        return (rows.float() * weights[..., None]).sum(1).to(x.dtype)


class Grouped(Loop):
    def forward(self, x, ids, weights):
        numbers, order = ids.flatten().sort()
        ends = torch.bincount(numbers, minlength=self.count).cumsum(0, dtype=torch.int32)
        both = F.grouped_mm(x[order // self.chosen], self.up.mT, offs=ends)
        rows = F.grouped_mm(self.gated(both), self.down.mT, offs=ends)
        rows = rows * weights.flatten()[order, None]
        return torch.zeros_like(x).index_add(0, order // self.chosen, rows)


class Gathering(Loop):
    def forward(self, x, ids, weights):
        gate, up = torch.einsum("tkoh,th->tko", self.up[ids], x).chunk(2, -1)
        rows = torch.einsum("tkhi,tki->tkh", self.down[ids], F.gelu(gate) * up)
        return (rows * weights.unsqueeze(-1)).sum(1)


class Repeating(Loop):
    def forward(self, x, ids, weights):
        rows, flat = x.repeat_interleave(self.chosen, dim=0), ids.view(-1)
        out = torch.empty_like(rows)
        for number in range(self.count):
            out[flat == number] = self.expert(rows[flat == number], number)
        return (out.view(*weights.shape, -1) * weights.unsqueeze(-1)).sum(dim=1)


class Biased(Loop):
    """It has its inputs first, no gate, and a width that is also its inner width."""

    def __init__(self):
        super().__init__()
        shapes = [(EXPERTS, WIDTH, WIDTH)] * 2 + [(EXPERTS, WIDTH)] * 2
        self.down, self.up, self.b, self.a = (nn.Parameter(torch.randn(n) / 8) for n in shapes)

    def expert(self, x, number):
        hidden = F.relu(x @ self.up[number] + self.a[number]) ** 2
        return hidden @ self.down[number] + self.b[number]


class InAMethod(Loop):
    def forward(self, x, ids, weights):
        return x + self.mixture(x, ids, weights)

    mixture = Loop.forward


class Routed(Loop):
    """The router is in the same method, with a shared expert and a loss that balances the load."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.shared = nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH))

    def forward(self, x):
        batch, length, width = x.shape
        flat = x.view(batch * length, width)
        scores = self.router(flat).float().softmax(-1)
        weights, ids = torch.topk(scores, self.chosen)
        weights /= weights.sum(-1, keepdim=True)
        out = Loop.forward(self, flat, ids, weights.to(x.dtype))
        out += self.shared(flat)
        load = F.one_hot(ids, self.count).float().mean((0, 1))
        return out.reshape(batch, length, width), self.count * (load * scores.mean(0)).sum()


class TopTwo(Biased):
    def __init__(self):
        super().__init__()
        self.router = nn.Parameter(torch.randn(EXPERTS, WIDTH))

    def forward(self, x):
        best, out = (x @ self.router.T).topk(2, dim=-1), torch.zeros_like(x)
        weights = best.values.softmax(-1)
        for number in range(self.count):
            *tokens, choices = torch.where(best.indices == number)
            rows = self.expert(x[tuple(tokens)], number)
            out[tuple(tokens)] += weights[(*tokens, choices)].unsqueeze(-1) * rows
        return x + out, None


def variant(**methods):
    return type("Variant", (Loop,), methods)


def inputs(module, tokens=(30,), seed=0):
    generator, weight = torch.Generator().manual_seed(seed), module.up
    x = torch.randn(*tokens, module.width, generator=generator).to(weight).requires_grad_()
    weights, ids = torch.rand(*tokens, module.count, generator=generator).topk(module.chosen)
    ids, weights = ids.to(weight.device), weights.to(weight).requires_grad_()
    return (x, weights, ids) if isinstance(module, Masks) else (x, ids, weights)


def passes(module, given, call=None):
    out = (call or module)(*given)
    leaves = [x for x in (*given, *module.parameters()) if x.requires_grad]
    return [out, *torch.autograd.grad(out, leaves, torch.ones_like(out))]


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        allowed = 1e-5 if found[0].dtype == torch.float32 and found[0].is_cpu else 0.03
        assert (ours - theirs).float().norm() <= allowed * theirs.float().norm()


def served(launches):
    return launches().get("experts", 0)

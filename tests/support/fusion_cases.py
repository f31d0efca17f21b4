"""Layers as people write them by hand, and a way to hold a fused model against its original."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS = 64, 2


class Norm(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.weight, self.eps = nn.Parameter(1 + torch.randn(width) / 4), 1e-6

    def forward(self, x):
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * wide.to(x.dtype)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, 96), nn.Linear(WIDTH, 96)
        self.down, self.act = nn.Linear(96, WIDTH), nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


def turn(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.register_buffer("angles", torch.randn(40, WIDTH // HEADS // 2))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        angles = self.angles[: x.shape[1]]
        q, k = (turn(each, angles.cos(), angles.sin()) for each in (q, k))
        scores = q @ k.mT / 8
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


class Block(nn.Module):
    LAUNCHES = {"norm": 2, "rotary": 2, "gated": 1}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.first, self.mixer, self.second, self.mlp = Norm(), Mixer(), Norm(), Mlp()

    def forward(self, x):
        x = x + self.mixer(self.first(x))
        return x + self.mlp(self.second(x))


def variant(base, forward):
    """A module of a new class, which is `base` with that `forward`."""
    return type("Variant", (base,), {"forward": forward})()


def tokens(device, dtype=torch.float32, shape=(2, 9, WIDTH)):
    return torch.randn(shape, device=device).to(dtype).requires_grad_()


def passes(model, x):
    """The result, and the gradients of the input and of every parameter."""
    out = model(x)
    grad = torch.linspace(-1, 2, out.numel(), device=out.device).view(out.shape).bfloat16()
    wanted = [each for each in (x, *model.parameters()) if each.requires_grad]
    return out, *torch.autograd.grad(out, wanted, grad.to(out.dtype), materialize_grads=True)


def assert_like_original(model, x, tolerance=1e-4):
    """A copy is not fused, so it is the original."""
    for ours, theirs in zip(passes(model, x), passes(copy.deepcopy(model), x), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def swiglu(self, x):
    return F.silu(self.gate(x)) * self.up(x)


def widened_loss(logits, labels):
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())

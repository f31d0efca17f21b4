"""Attention as people write it by hand."""

import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, SIZE, LONGEST = 64, 4, 16, 48


class NanoGpt(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.attn_dropout, self.resid_dropout = nn.Dropout(dropout), nn.Dropout(dropout)
        self.n_head, self.n_embd = HEADS, WIDTH
        self.register_buffer("bias", torch.ones(1, 1, LONGEST, LONGEST).tril())

    def forward(self, x):
        B, T, C = x.size()
        q, k, v = self.c_attn(x).split(self.n_embd, dim=2)
        k = k.view(B, T, self.n_head, C // self.n_head).transpose(1, 2)
        q = q.view(B, T, self.n_head, C // self.n_head).transpose(1, 2)
        v = v.view(B, T, self.n_head, C // self.n_head).transpose(1, 2)
        att = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        att = att.masked_fill(self.bias[:, :, :T, :T] == 0, float("-inf"))
        y = self.attn_dropout(F.softmax(att, dim=-1)) @ v
        return self.resid_dropout(self.c_proj(y.transpose(1, 2).contiguous().view(B, T, C)))


class OneHead(nn.Module):
    """It has three dimensions, fills in place, and scales after it masks."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, SIZE, bias=False) for _ in range(3))
        self.register_buffer("future", torch.ones(LONGEST, LONGEST).triu(1))

    def forward(self, x):
        keys, length = self.key(x), x.shape[1]
        scores = self.query(x) @ keys.transpose(1, 2)
        scores.masked_fill_(self.future.bool()[:length, :length], -torch.inf)
        return torch.softmax(scores / keys.shape[-1] ** 0.5, dim=-1) @ self.value(x)


class Vit(nn.Module):
    """It scales the queries, and has a softmax for a child."""

    def __init__(self):
        super().__init__()
        self.qkv, self.softmax, self.scale = nn.Linear(WIDTH, 3 * WIDTH), nn.Softmax(-1), 0.3

    def forward(self, x):
        b, n, c = x.shape
        q, k, v = self.qkv(x).reshape(b, n, 3, HEADS, c // HEADS).permute(2, 0, 3, 1, 4).unbind(0)
        weights = self.softmax((q * self.scale) @ k.transpose(-2, -1))
        return (weights @ v).transpose(1, 2).reshape(b, n, c)


class Einsums(nn.Module):
    """It keeps its heads after the length, makes its own mask, and learns a temperature."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.temperature = nn.Parameter(2 + torch.rand(HEADS, 1, 1))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, SIZE)).unbind(2)
        places = torch.arange(x.shape[1], device=x.device)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / self.temperature
        scores = torch.where(places[:, None] >= places, scores, -1e4)
        scores = scores - scores.amax(-1, keepdim=True).detach()
        return torch.einsum("b h i j, b j h d -> b i h d", scores.softmax(3), v).flatten(2)


class Method(nn.Module):
    """Its attention is a method, with grouped keys and a sink before them."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 2 * WIDTH)
        self.sinks, self.group = nn.Parameter(torch.randn(HEADS)), 2

    def attend(self, q, k, v):
        k, v = (each.repeat_interleave(self.group, 1) for each in (k, v))
        sinks = self.sinks[:, None, None].expand(*q.shape[:3], 1)
        weights = torch.cat([sinks, q @ k.mT / 4], -1).float().softmax(-1)[..., 1:]
        return weights.type_as(v) @ v, weights

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (-1, SIZE)).transpose(1, 2)
        return self.attend(*heads.split([HEADS, HEADS // 2, HEADS // 2], 1))[0].cumsum(2)


LAYERS = [NanoGpt, OneHead, Vit, Einsums, Method]


def calling(function):
    """A module whose `forward` returns what the function does. A global is what `fuse` patches."""
    space = {"attend": function, "__name__": __name__}
    exec("def forward(self, *args):\n    return attend(*args)", space)
    return type("Calls", (nn.Module,), {"forward": space["forward"]})()


def heads(device, dtype, q_len=9, kv_len=None, kv_heads=HEADS, batch=2, size=SIZE):
    sizes = (q_len, HEADS), *[(kv_len or q_len, kv_heads)] * 2
    made = (torch.randn(batch, *each, size, device=device).to(dtype) for each in sizes)
    return [each.transpose(1, 2).requires_grad_() for each in made]


def capped(q, k, v, mask):
    return ((q @ k.mT / 8).tanh() * 2 + mask).softmax(-1) @ v


def repeated(q, k, v, mask):
    k, v = (each.repeat_interleave(2, 1) for each in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).contiguous()

"""Functions that people write, and the corners of PyTorch's semantics, by name."""

import math
import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

INF = float("inf")
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


def cases(device="cpu"):
    """Those of five parameters are score_mods, and those of four are mask_mods."""
    generator = torch.Generator().manual_seed(1)

    def rand(*shape, dtype=torch.float32):
        return (torch.randn(shape, generator=generator) * 4).to(dtype).to(device)

    def ints(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=device)

    slopes, table, rows, bias = rand(3), rand(15), rand(2, 8), rand(2, 3, 7, 9)
    ragged, places, transposed = rand(2, 5), rand(9, 2), rand(9, 7).T
    lengths, long_lengths, offset = ints([0, 6]), ints([-(2**40), 2**40 + 1], torch.int64), ints(3)
    documents = ints([0, 0, 0, 1, 1, 2, 2, 2, 2], torch.int64)
    divisors, keep = ints([-3, -1, 5]), rand(2, 9) > 0
    weight = torch.nn.Parameter(rand(3), requires_grad=False)
    single, on_cpu, flag = rand(1), torch.tensor(1.25), torch.tensor(True)
    half, sliced, expanded = rand(9, dtype=torch.bfloat16), rand(30)[3::3], rand(1).expand(9)

    wide = rand(9, 64)

    def causal(b, h, q, kv):
        return q >= kv

    def window(b, h, q, kv):
        return q - kv < 3

    def alibi(s, b, h, q, kv):
        return s + slopes[h] * (kv - q)

    def t5_bucket(s, b, h, q, kv):
        distance = (q - kv).abs()
        far = 2 + (torch.log(distance.float().clamp(min=1) / 2) / math.log(4) * 2).long()
        return (
            s + table[torch.where(distance < 2, distance, torch.min(far, torch.full_like(far, 5)))]
        )

    def neighbourhood(b, h, q, kv):
        (qx, qy), (kx, ky) = ((i // 3, i % 3) for i in (q, kv))
        return ((qx.clamp(1, 1) - kx).abs() <= 1) & ((qy - ky).abs() <= 1)

    def in_place(s, b, h, q, kv):
        x = s * 2
        alias, before = x, x + 0
        x += q
        x.mul_(0.5).clamp_(max=4)
        allowed = q > 1
        allowed &= kv > 1
        return (alias - before).masked_fill_(~allowed, 7)

    def detached(s, b, h, q, kv):
        x = s * 2
        same = x.detach()
        same += 1
        x *= q
        return x + same

    def unpacked(s, b, h, q, kv):
        x, y = places[kv]
        return s + x * y / rows[b].size(-1) + table.shape[0] + len(rows[b]) + rows[b].ndim

    both, either = and_masks(causal, window), or_masks(causal, and_masks(noop_mask, window))
    found = {
        "identity": lambda s, b, h, q, kv: s,
        "a number": lambda s, b, h, q, kv: 2,
        "an index": lambda s, b, h, q, kv: q - kv,
        "causal": lambda s, b, h, q, kv: torch.where(q >= kv, s, -INF),
        "alibi": alibi,
        "alibi from h": lambda s, b, h, q, kv: s + torch.exp2(-((h + 1) * 8.0 / 3)) * (kv - q),
        "soft cap": lambda s, b, h, q, kv: 5 * torch.tanh(s / 5),
        "wrapped": lambda s, b, h, q, kv: alibi(s, b, h, q, kv).tanh(),
        "padded": lambda s, b, h, q, kv: torch.where((kv < lengths[b]) & (q >= kv), s, -INF),
        "0-dim": lambda s, b, h, q, kv: s + offset,
        "0-dim on the CPU": lambda s, b, h, q, kv: torch.where(flag & (q > 2), s * on_cpu, s),
        "made inside": lambda s, b, h, q, kv: s + torch.tensor(2.5, device=s.device),
        "captured alone": lambda s, b, h, q, kv: s + (slopes * 2)[h] + table[3] + (offset + 1),
        "tensor on the left": lambda s, b, h, q, kv: offset // (q + 1) + offset % (kv + 1) - s,
        "tensor power": lambda s, b, h, q, kv: (
            offset**h + (offset < q) + (offset & kv) + offset / s
        ),
        "tensor shifts": lambda s, b, h, q, kv: (offset << h) + (offset >> b) + (offset ^ q),
        "one element": lambda s, b, h, q, kv: s * single,
        "parameter": lambda s, b, h, q, kv: s * weight[h],
        "relative": lambda s, b, h, q, kv: s + table[q - kv + 8],
        "negative index": lambda s, b, h, q, kv: s + table[q - kv] + rows[b, -1] + rows[-1 - b][q],
        "full bias": lambda s, b, h, q, kv: s + bias[b, h, q, kv] * bias[b][h][q][kv],
        "layouts": lambda s, b, h, q, kv: transposed[q, kv] + sliced[kv] + expanded[kv],
        "slices": lambda s, b, h, q, kv: bias[..., kv][b, :, q][h] + rows[b, 1::2][-1 - h],
        "None": lambda s, b, h, q, kv: (rows[b, None, :3] * slopes[:, None]).sum(0)[h],
        "squeeze": lambda s, b, h, q, kv: s.unsqueeze(0).squeeze() + rows[b].sum(0, True)[0],
        "nested index": lambda s, b, h, q, kv: table[documents[kv] - documents[q]],
        "sum": lambda s, b, h, q, kv: s + rows[b].sum(dim=-1),
        "ragged": lambda s, b, h, q, kv: ragged[b].mean() + ragged[b].prod() + ragged[b].amax(0),
        "extremes": lambda s, b, h, q, kv: ragged[b].abs().min() + torch.max(s, rows[b].max()),
        "any and all": lambda b, h, q, kv: (ragged[b] > q).any() ^ (ragged[b] < kv).all(),
        "count": lambda s, b, h, q, kv: keep[b].sum() + (documents == kv).sum(),
        "distance": lambda s, b, h, q, kv: (places[q] - places[kv]).pow(2).sum(-1).sqrt(),
        "dot": lambda s, b, h, q, kv: places[q] @ places[kv] + torch.dot(rows[b], rows[0]),
        "long dot": lambda s, b, h, q, kv: s + wide[q] @ wide[kv] / 64,
        "nested loops": lambda s, b, h, q, kv: (bias[b, h] * s).amax(1).sum() + bias[b].mean(),
        "loop in a loop": lambda s, b, h, q, kv: (wide[q] / wide[kv].abs().sum()).amin(),
        "integer loops": lambda s, b, h, q, kv: (documents - q).amax() + (documents + 1).prod(),
        "unpacked": unpacked,
        "detached": detached,
        "t5": t5_bucket,
        "in place": in_place,
        "floor division": lambda s, b, h, q, kv: (q - kv) // 3 + 10 * ((q - kv) // -2) + kv // 1,
        "remainder": lambda s, b, h, q, kv: (q - kv) % 3 + 10 * ((q - kv) % -4) + kv % 4,
        "by a tensor": lambda s, b, h, q, kv: (q - kv) // divisors[h] * 9 + (q - kv) % divisors[h],
        "large division": lambda s, b, h, q, kv: ((q - kv) * 268435455 // 7) % 1000003,
        "long division": lambda s, b, h, q, kv: (long_lengths[b] + q) // (kv + 1) % 1000,
        "truncation": lambda s, b, h, q, kv: torch.div(q - kv, divisors[h], rounding_mode="trunc"),
        "fmod": lambda s, b, h, q, kv: torch.fmod(q - kv, 3) + s.fmod(1.5),
        "float remainder": lambda s, b, h, q, kv: s % 1.5 + s % -0.7 + (q * 1e7) % 0.3,
        "float floor division": lambda s, b, h, q, kv: s // 0.7 + (q * 1.0) // 0.1,
        "exact quotient": lambda s, b, h, q, kv: (q * 41 / 41).floor() + (kv * 47 / 47).int(),
        "powers": lambda s, b, h, q, kv: s**2 + s.abs() ** 0.5 + (q + 1.0) ** -2 + s**3 + s**0,
        "any power": lambda s, b, h, q, kv: s.abs() ** 1.7 + 2.0 ** (-h) + (s / 4) ** 5,
        "integer powers": lambda s, b, h, q, kv: (q - 3) ** (h + 3) + (-1) ** (q * 37) + q**2,
        "bits": lambda s, b, h, q, kv: ((q << h) ^ (~kv >> 1)) | (q & 5),
        "far shifts": lambda s, b, h, q, kv: (1 << (q * 8)) % 1001 + (-5 >> (kv * 8)),
        "roundings": lambda s, b, h, q, kv: s.floor() + s.ceil() * s.trunc() + (q / 2).round(),
        "signs": lambda s, b, h, q, kv: s.sign() + torch.sign(q - kv) * s.frac() - (+s) + abs(-q),
        "clamps": lambda s, b, h, q, kv: s.clamp(-1, 2) + torch.clamp(q, max=2.5) + s.clamp_min(h),
        "tensor bounds": lambda s, b, h, q, kv: torch.clamp(q, min=h, max=kv) + q.clip(max=offset),
        "mixed bounds": lambda s, b, h, q, kv: torch.clamp(q, 2, kv) + kv.clamp(min=h, max=5),
        "as_tensor": lambda s, b, h, q, kv: torch.as_tensor(q, dtype=s.dtype) / 2 + s.clone(),
        "numpy": lambda s, b, h, q, kv: np.float32(2) * s + np.int64(3) * q + s / np.sqrt(2),
        "autograd.Function": lambda s, b, h, q, kv: Doubled.apply(s),
        "module": lambda s, b, h, q, kv: torch.nn.SiLU()(s),
        "nan": lambda s, b, h, q, kv: torch.minimum(s.log(), s).clamp(min=-1),
        "tests": lambda b, h, q, kv: (q / kv).isnan() | (q / kv).isinf() & q.isfinite(),
        "keywords": lambda s, b, h, q, kv: torch.add(s, other=q, alpha=2).sub(h).where(q > 1, s),
        "casts": lambda s, b, h, q, kv: (
            s.int() + s.bool() + s.half() + s.to(torch.bfloat16).float()
        ),
        "narrow casts": lambda s, b, h, q, kv: (
            (q * 50).char() + (q * -50).byte() + (q << 14).short()
        ),
        "dtype of": lambda s, b, h, q, kv: s.to((q + documents[q]).dtype) + q.type_as(s) / 2,
        "half arithmetic": lambda s, b, h, q, kv: s + half[kv] * half[q] + half[kv] * (q + 3),
        "double": lambda s, b, h, q, kv: (s.double().abs().sqrt().exp2().log2() - 1).tanh().erf(),
        "double precision": lambda s, b, h, q, kv: (
            (s.double() + 1e9) - 1e9 + s.double().exp().log()
        ),
        "bool arithmetic": lambda s, b, h, q, kv: ((q > 2) + (kv > 2)) * 3 + (q > 2) * (h > 0) * s,
        "where of numbers": lambda s, b, h, q, kv: torch.where(q > kv, 1, 0.5) + s.new_ones(()),
        "noop": noop_mask,
        "and_masks": both,
        "or_masks": either,
        "documents": lambda b, h, q, kv: (documents[q] == documents[kv]) & keep[b, kv],
        "long lengths": lambda b, h, q, kv: (kv < long_lengths[b]) ^ (documents[q] >= q - kv),
        "neighbourhood": neighbourhood,
        "logic": lambda b, h, q, kv: torch.logical_xor(q % 2, kv > 3).logical_not() != (h == 1),
        "no limit": lambda b, h, q, kv: (q - kv).long() < sys.maxsize,
    }

    def applied(function, positive=False):
        return lambda s, b, h, q, kv: function(s.abs() if positive else s)

    everywhere = [torch.exp, torch.exp2, torch.expm1, torch.erf, torch.sin, torch.cos, torch.atan]
    everywhere += [torch.tan, torch.sigmoid, torch.special.expit, torch.square, torch.reciprocal]
    everywhere += [torch.relu, F.relu6, F.silu, F.gelu, F.softplus, F.logsigmoid, F.elu, F.mish]
    everywhere += [F.leaky_relu, F.hardtanh, F.softsign, F.tanh, F.sigmoid]
    found.update({f"{f.__name__} {i}": applied(f) for i, f in enumerate(everywhere)})
    positive = [torch.log, torch.log2, torch.log10, torch.log1p, torch.sqrt, torch.rsqrt]
    found.update({f.__name__: applied(f, positive=True) for f in positive})
    found["tanh gelu"] = applied(lambda s: F.gelu(s, approximate="tanh"))
    found["parameters"] = applied(lambda s: F.softplus(s, 2, threshold=3) + F.leaky_relu(s, 0.2))

    for dtype in (torch.bool, *INTEGERS, *FLOATS):
        values = (rand(9) * 9).int().to(dtype) if dtype in INTEGERS else rand(9, dtype=dtype)
        found[str(dtype)] = lambda s, b, h, q, kv, t=values: s + t[kv] * t[q]
    return found

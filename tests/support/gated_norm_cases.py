"""Calls of the gated RMS norm, and its definition in float64."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from conv_cases import bf16, f16, f32, roundings

from dsl_kernels.ops.gated_rms_norm.binding import gated_rms_norm

LAYOUTS = {
    "dense": lambda new, b, n, c: new(b, n, c),
    "a slice of a projection": lambda new, b, n, c: new(b, n + 1, c + 24)[:, 1:, 8:-16],
    "an unaligned slice": lambda new, b, n, c: new(b, n, c + 3)[..., 1:-2],
    "transposed": lambda new, b, n, c: new(b, c, n).mT,
}


class Form(NamedTuple):
    """What selects the kernels."""

    dtype: torch.dtype = bf16
    gate_first: bool = False
    gate_dtype: torch.dtype | None = None
    weight_dtype: torch.dtype | None = None
    out_dtype: torch.dtype | None = None


FORMS = {
    "gate last": Form(),
    "gate first": Form(gate_first=True),
    "float32 with a narrow gate": Form(f32, True, bf16, bf16),
    "float16 with wide results": Form(f16, weight_dtype=f32, out_dtype=f32),
}
# Each shape, and its groups.
SHAPES = [
    ((1, 1, 128), 1),
    ((3, 4099, 128), 1),
    ((2, 37, 21), 3),
    ((2, 150, 4096), 8),
    ((1, 70, 2000), 200),
    ((1, 301, 5120), 1),
    ((1, 75, 2 * 20008), 2),
]


def arguments(form, layout, shape, device="cuda"):
    """x, the gate and the weight. The memory round a slice holds NaN."""

    def tensor(dtype):
        def poisoned(*size):
            return torch.full(size, torch.nan, dtype=dtype or form.dtype, device=device)

        return LAYOUTS[layout](poisoned, *shape).normal_(std=2)

    weight = torch.randn(shape[-1], dtype=form.weight_dtype or form.dtype, device=device)
    return [each.requires_grad_() for each in (tensor(None), tensor(form.gate_dtype), weight)]


def definition(x, gate, weight, eps=1e-6, *, groups=1, gate_first=False, out_dtype=None):
    parts = (x * F.silu(gate) if gate_first else x).chunk(groups, -1)
    normal = torch.cat([u / (u.square().mean(-1, keepdim=True) + eps).sqrt() for u in parts], -1)
    return normal * weight * (1 if gate_first else F.silu(gate))


def both_passes(function, form, groups, grad, *tensors):
    options = {"groups": groups, "gate_first": form.gate_first, "out_dtype": form.out_dtype}
    out, learned = function(*tensors, 1e-3, **options), [x for x in tensors if x.requires_grad]
    return out.detach(), *torch.autograd.grad(out, learned, grad.to(out.dtype))


def errors(form, groups, grad, *tensors):
    ours = both_passes(gated_rms_norm, form, groups, grad, *tensors)
    exact = both_passes(definition, form, groups, grad, *(each.double() for each in tensors))
    return [*map(roundings, ours, exact)]

"""Calls of the causal convolution, and its definition token by token in float64."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from dsl_kernels.ops.causal_conv1d.function import causal_conv1d

bf16, f16, f32 = torch.bfloat16, torch.float16, torch.float32

LAYOUTS = {
    "channels last": lambda new, b, c, n: new(b, n, c).mT,
    "a slice of a projection": lambda new, b, c, n: new(b, n + 1, c + 24)[:, 1:, 8:-16].mT,
    "an unaligned slice": lambda new, b, c, n: new(b, n, c + 3)[..., 1:-2].mT,
    "length last": lambda new, b, c, n: new(b, c, n),
    "a slice of the length": lambda new, b, c, n: new(b, c + 1, n + 5)[:, 1:, 3:-2],
    "every other token": lambda new, b, c, n: new(b, c, 2 * n)[..., ::2],
}


class Form(NamedTuple):
    """What selects the kernels, but for the layout."""

    dtype: torch.dtype = bf16
    width: int = 4
    activation: str | None = "silu"
    packed: bool = False
    weight_dtype: torch.dtype | None = None


FORMS = {
    "usual": Form(),
    "packed": Form(packed=True),
    "float16, linear": Form(f16, 3, None, weight_dtype=f32),
    "float32, packed": Form(f32, 2, packed=True),
}
SHAPES = [
    (2, 40, 1),
    (3, 8, 2),
    (1, 264, 3),
    (2, 7, 13),
    (2, 136, 67),
    (1, 24, 1024),
    (3, 16, 2051),
]


def arguments(form, layout, shape, has_bias=True, device="cuda"):
    """x, the weight, the bias and `seq_idx`. The memory round a slice holds NaN."""
    batch, channels, length = shape

    def poisoned(*size):
        return torch.full(size, torch.nan, dtype=form.dtype, device=device)

    x = LAYOUTS[layout](poisoned, *shape).normal_()
    options = {"dtype": form.weight_dtype or form.dtype, "device": device, "requires_grad": True}
    weight, bias = torch.randn(channels, form.width, **options), torch.randn(channels, **options)
    seq_idx = (torch.rand(batch, length, device=device) < 0.2).cumsum(1, dtype=torch.int32)
    return x.requires_grad_(), weight, bias if has_bias else None, seq_idx if form.packed else None


def definition(x, weight, bias=None, activation=None, *, seq_idx=None):
    width, tokens = weight.shape[1], torch.arange(x.shape[2], device=x.device)
    sources = tokens[:, None] + torch.arange(1 - width, 1, device=x.device)
    is_seen, sources = (sources >= 0)[None], sources.clamp(min=0)
    if seq_idx is not None:
        is_seen = is_seen & (seq_idx[:, sources] == seq_idx[..., None])
    z = (x[:, :, sources].where(is_seen[:, None], 0) * weight[:, None]).sum(-1)
    z = z if bias is None else z + bias[:, None]
    return F.silu(z) if activation else z


def both_passes(function, activation, grad, x, weight, bias, seq_idx):
    out = function(x, weight, bias, activation, seq_idx=seq_idx)
    learned = [each for each in (x, weight, bias) if each is not None and each.requires_grad]
    return out.detach(), *torch.autograd.grad(out, learned, grad.to(out.dtype))


def errors(activation, grad, x, weight, bias, seq_idx):
    """Each result's worst error, in roundings of its dtype. Correct rounding gives up to 0.5."""
    ours = both_passes(causal_conv1d, activation, grad, x, weight, bias, seq_idx)
    wide = (each if each is None else each.double() for each in (x, weight, bias))
    return [*map(roundings, ours, both_passes(definition, activation, grad, *wide, seq_idx))]


def roundings(result, exact):
    """Sums in float32 may add a few of its roundings, at the size of the largest result."""
    assert result.shape == exact.shape
    unit = torch.finfo(result.dtype).eps * exact.abs() + 2e-6 * exact.abs().max() + 1e-30
    return ((result - exact).abs() / unit).max().item()

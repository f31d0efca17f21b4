"""Top-k's sort-based reference, and the kinds of data that break top-k kernels."""

import torch


def bits(x):
    return x.view(torch.int32 if x.dtype == torch.float32 else torch.int16)


def reference(x, k, dim=-1, largest=True):
    """A stable sort on integer keys: every NaN is greatest, and +0 is above -0."""
    top = torch.iinfo(bits(x).dtype).max
    keys = torch.where(bits(x) < 0, bits(x) ^ top, bits(x)).masked_fill(x.isnan(), top)
    order = keys.sort(dim=dim, descending=largest, stable=True).indices.narrow(dim, 0, k)
    return bits(x).gather(dim, order).view(x.dtype), order


def assert_exact(result, x, k, dim=-1, largest=True):
    values, indices = reference(x, k, dim, largest)
    torch.testing.assert_close(result[1], indices, rtol=0, atol=0)
    torch.testing.assert_close(bits(result[0]), bits(values), rtol=0, atol=0)


def _mostly(x, share, value):
    return x.masked_fill(torch.rand_like(x, dtype=torch.float32) < share, value)


def _ramp(x):
    return torch.linspace(-4, 4, x.shape[-1], device=x.device).to(x.dtype).expand_as(x).clone()


def _periodic(x):
    return (torch.arange(x.shape[-1], device=x.device) % 128).to(x.dtype).expand_as(x).clone()


def _one_finite(x):
    masked = torch.full_like(x, -torch.inf)
    masked[..., x.shape[-1] * 2 // 3] = 1
    return masked


def _random_bits(x):
    limits = torch.iinfo(bits(x).dtype)
    return torch.randint_like(bits(x), limits.min, limits.max).view(x.dtype)


def _negative_nans(x):
    """With payloads, which must come back."""
    nans = bits(_random_bits(x)) | bits(torch.full_like(x, -torch.inf)) | 1
    return torch.where(torch.rand_like(x, dtype=torch.float32) < 0.02, nans, bits(x)).view(x.dtype)


# Each turns normal samples into its kind.
KINDS = {
    "normal": lambda x: x,
    "near-one": lambda x: 0.99 + 0.02 * torch.rand_like(x),
    "equal": lambda x: torch.full_like(x, 3),
    "ascending": _ramp,
    "descending": lambda x: -_ramp(x),
    "periodic": _periodic,
    "relu": lambda x: _mostly(x.abs(), 0.99, 0),
    "small-integers": lambda x: torch.randint_like(x, 50),
    "one-finite": _one_finite,
    "mostly-nan": lambda x: _mostly(x, 0.9, torch.nan),
    "negative-nans": _negative_nans,
    "signed-zeros": lambda x: x.sign() * 0,
    "infinities": lambda x: _mostly(_mostly(x, 0.3, torch.inf), 0.3, -torch.inf),
    "random-bits": _random_bits,
}


def make(kind, shape, dtype, device="cuda"):
    return KINDS[kind](torch.randn(shape, device=device).to(dtype))

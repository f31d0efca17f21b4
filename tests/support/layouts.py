"""Random strided tensors, and a kernel's walk over them carried out on the CPU."""

import math

import torch

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(x):
    x = torch.view_as_real(x) if x.dtype == torch.complex128 else x
    return x.view(INTEGERS[x.element_size()])


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if not torch.equal(bits(actual), bits(expected)):
        torch.testing.assert_close(bits(actual), bits(expected), rtol=0, atol=0)


def random_bits(shape, dtype, device):
    size = (math.prod(shape) * dtype.itemsize,)
    return torch.randint(256, size, dtype=torch.uint8, device=device).view(dtype).view(shape)


def random_shape(rng, most_elements, most_rank=6):
    """Half of them have only sizes that vectors divide."""
    sizes = rng.choice([(1, 2, 3, 4, 5, 6, 7, 12, 31, 33, 65, 130, 257), (2, 4, 8, 16, 24, 136)])
    rank = rng.randint(0, most_rank)
    while math.prod(shape := [rng.choice(sizes) for _ in range(rank)]) > most_elements:
        pass
    return tuple(shape)


def random_view(rng, shape, dtype, device, *, broadcast=False):
    """A permuted view of random bits, which may be sliced, misaligned or broadcast."""
    order = list(reversed(range(len(shape))))
    if rng.random() < 0.7:
        rng.shuffle(order)
    sliced, stretched = rng.random() < 0.3, broadcast and rng.random() < 0.3
    strides, span = [0] * len(shape), 1
    for i in order:
        if stretched and rng.random() < 0.4:
            continue
        strides[i] = span * (2 if sliced and rng.random() < 0.15 else 1)
        span = strides[i] * (shape[i] + (rng.choice((0, 0, 1, 8)) if sliced else 0))
    offset = rng.choice((0, 0, 0, 0, 1, 2, 4, 16))
    size = offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return random_bits((size + 16,), dtype, device).as_strided(shape, strides, offset)


def whole(view):
    """All of a view's storage, so that a test can see a write outside the view."""
    return view.as_strided((view.untyped_storage().nbytes() // view.element_size(),), (1,), 0)


def divide(numbers, by):
    return (numbers + (numbers * by.multiplier >> 32)) >> by.shift


def walk_offsets(walk):
    """For each tensor, the offset of every step."""
    steps, offsets = torch.arange(walk.steps), 0
    for axis in walk.axes[: walk.rank]:
        outer = divide(steps, axis.size)
        along = steps - outer * axis.size.value
        if hasattr(axis, "extent"):
            along = (along * axis.extent).clamp(max=axis.last)
        steps, offsets = outer, offsets + torch.tensor(axis.strides)[:, None] * along
    return list(offsets)


def sweep_offsets(sweep, item_size):
    """For each tensor, the offset of every element, counted in elements."""
    if not sweep.by_vectors:
        return walk_offsets(sweep.walk)
    width, offsets = 16 // item_size, []
    tail = sweep.walk.steps * width + torch.arange(sweep.tail)
    for starts, step in zip(walk_offsets(sweep.walk), sweep.walk.axes[0].strides, strict=True):
        vectors = starts[:, None] * (width if step else 1) + torch.arange(width) * step
        offsets.append(torch.cat([vectors.flatten(), tail * step]))
    return offsets

"""The calls with additive masks that `dsl-kernels bench` times, with and without the backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from dsl_kernels.cases import Case
from dsl_kernels.ops.attention.accuracy import attend, errors, gradient_errors, gradients, masking


class Sizes(NamedTuple):
    batch: int
    heads: int
    length: int
    size: int


def padding(hidden: float | None, sizes: Sizes) -> Tensor:
    """Returns a padding mask that adds `hidden` to padded keys, or a boolean mask if it is None."""
    lengths = torch.linspace(sizes.length // 8, sizes.length, sizes.batch, device="cuda")
    visible = torch.arange(sizes.length, device="cuda") < lengths.view(-1, 1, 1, 1)
    return visible if hidden is None else torch.where(visible, 0, hidden).bfloat16()


def full(sizes: Sizes) -> Tensor:
    return _random(sizes.batch, sizes.heads, sizes.length, sizes.length)


def heads_innermost(sizes: Sizes) -> Tensor:
    return _random(sizes.batch, sizes.length, sizes.length, sizes.heads).permute(0, 3, 1, 2)


def shared(sizes: Sizes) -> Tensor:
    return full(sizes._replace(batch=1))


_PADDED, _T5, _SWIN = Sizes(16, 16, 2048, 64), Sizes(32, 16, 512, 64), Sizes(4096, 3, 49, 32)
CALLS: dict[str, tuple[Sizes, Callable[[Sizes], Tensor]]] = {
    "padded-boolean": (_PADDED, functools.partial(padding, None)),
    "padded-finfo-min": (_PADDED, functools.partial(padding, torch.finfo(torch.bfloat16).min)),
    "padded-10000": (_PADDED, functools.partial(padding, -1e4)),
    "full-bias": (_T5, full),
    "t5-layout": (_T5, heads_innermost),
    "swin": (_SWIN, shared),
    "swin-shifted": (_SWIN, full),
}


def cases(*, trains: bool) -> Iterator[Case]:
    for name, (sizes, make_mask) in CALLS.items():
        yield _case(name, sizes, make_mask, trains)


def _case(name: str, sizes: Sizes, make_mask: Callable[[Sizes], Tensor], trains: bool) -> Case:
    """In training, a bias needs its gradient and padding does not."""
    batch, heads, length, size = sizes
    leaves = 3 if sizes == _PADDED else 4

    def inputs() -> tuple[Tensor, ...]:
        grad_out, *operands = (
            _random(batch, length, heads, size).transpose(1, 2) for _ in range(4)
        )
        return grad_out, *operands, make_mask(sizes)

    def run(grad_out: Tensor, *tensors: Tensor) -> Any:
        if not trains:
            return scaled_dot_product_attention(*tensors)  # type: ignore[arg-type]
        function = functools.partial(_with_rest, scaled_dot_product_attention, tensors[leaves:])
        return gradients(function, tensors[:leaves], grad_out)

    def check(result: Any, grad_out: Tensor, *tensors: Tensor) -> bool:
        """Checks the first sequence only, since the formula needs every score in memory."""
        q, k, v, mask = (each[:1] for each in tensors)
        if trains:
            formula = functools.partial(attend, modify=masking(mask), scale=None)
            pairs = gradient_errors(
                [each[:1] for each in result[:3]], formula, (q, k, v), grad_out[:1]
            )
        else:
            pairs = [errors(result[:1], q, k, v, masking(mask))]
        return all(ours <= 2 * plain for ours, plain in pairs)

    def visible_scores() -> int:
        mask = make_mask(sizes)
        visible = mask if mask.dtype == torch.bool else mask > -100
        return int(visible.sum()) * batch * heads * length**2 // mask.numel()

    passes = 3 if trains else 1
    return Case(
        name=name,
        dtype="bfloat16",
        shape=f"{batch} x {heads} x {length} x {size}",
        inputs=inputs,
        run=run,
        check=check,
        bytes=lambda: passes * (8 * batch * heads * length * size + make_mask(sizes).nbytes),
        flops=lambda: (14 if trains else 4) * size * visible_scores(),
    )


def _with_rest(function: Callable[..., Tensor], rest: tuple[Tensor, ...], *first: Tensor) -> Tensor:
    return function(*first, *rest)


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

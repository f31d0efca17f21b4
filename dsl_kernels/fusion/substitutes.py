"""Checks that a Hub kernel computes what the code that it stands in for does.

A Hub kernel cannot be traced, so the class's own `forward` is traced in its place. The Hub requires
a layer to keep no state, and to match the original. The second is tried here, once for each trace.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsl_kernels.fusion.slots import original_of
from dsl_kernels.fusion.tape import Mismatch, leaves_of, map_leaves
from dsl_kernels.runtime import signals

_SCALES = (1.0, 1e-3)
_ROUNDINGS, _LEAST_TOLERANCE = 4, 1e-4


class HubCall(NamedTuple):
    module: nn.Module
    forward: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


def check(call: HubCall) -> None:
    for scale in _SCALES:
        try:
            theirs = _run(call.forward, call, scale)
        except Exception as error:
            signals.reraise_if_from_handler(error)
            raise Mismatch(f"its Hub kernel raised {type(error).__name__} in a trial") from None
        ours = _run(original_of(type(call.module), "forward"), call, scale)
        if len(ours) != len(theirs) or not all(map(_is_close, ours, theirs)):
            raise Mismatch("its Hub kernel computes something else")


def _run(forward: Callable[..., Any], call: HubCall, scale: float) -> list[Any]:
    generator = torch.Generator().manual_seed(0)
    first = next(
        each for each in leaves_of((call.args, *call.kwargs.values())) if isinstance(each, Tensor)
    )

    def drawn(leaf: Any) -> Any:
        if not (isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.ndim):
            return leaf
        values = torch.randn(leaf.shape, generator=generator, device="cpu")
        half = leaf.shape[-1] // 2
        if leaf is first:
            values *= scale
        else:  # A kernel may read only half of a rotary table, since a model's repeats itself.
            values[..., half : 2 * half] = values[..., :half]
        return torch.empty_like(leaf).copy_(values)

    kwargs = {key: map_leaves(drawn, value) for key, value in call.kwargs.items()}
    with torch.no_grad():
        return leaves_of(forward(call.module, *map_leaves(drawn, call.args), **kwargs))


def _is_close(ours: Any, theirs: Any) -> bool:
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        return ours is theirs
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return False
    tolerance = max(_ROUNDINGS * torch.finfo(ours.dtype).eps, _LEAST_TOLERANCE)
    return bool((ours.float() - theirs.float()).norm() <= tolerance * ours.float().norm())

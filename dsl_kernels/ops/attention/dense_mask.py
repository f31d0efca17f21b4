"""Hands a mask tensor to the kernels of either pass."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from dsl_kernels import address
from dsl_kernels.ops import host
from dsl_kernels.policy.attention import dense_masks
from dsl_kernels.policy.attention.arguments import Rung
from dsl_kernels.policy.attention.dense_masks import MaskPlan


def plan_for(mask: Any, query: Any, key: Any, rung: Rung) -> MaskPlan:
    """Plans how the kernels read a mask. Takes tensors, or their stand-ins in a launch record."""
    own = zip(mask.shape, mask.stride(), strict=True)
    expanded = [0] * (4 - mask.ndim) + [stride if size > 1 else 0 for size, stride in own]
    return dense_masks.plan((*query.shape[:3], key.shape[2]), expanded, rung)


class DenseMask:
    """Builds the kernel's mask arguments for calls that have one signature."""

    def __init__(self, mask: Tensor, query: Tensor, key: Tensor, rung: Rung) -> None:
        plan = plan_for(mask, query, key, rung)
        self.summary, self._gather = plan.summary, plan.gather
        self._copy_bytes = plan.copy_elements * mask.element_size()
        fields = (plan.layout, plan.gather) if rung.is_additive else (plan.layout,)
        self._packed = [host.pack(each) for each in fields]

    def arguments(self, mask: Tensor) -> tuple[tuple[Any, ...], Tensor | None]:
        """Returns the kernel's `mask` field, and any buffer to keep alive until the launch."""
        if not self._copy_bytes:
            return (address(mask), *self._packed), None
        copy, start = host.scratch(self._copy_bytes)
        return (start, self._packed[0], self._gather._replace(source=address(mask))), copy

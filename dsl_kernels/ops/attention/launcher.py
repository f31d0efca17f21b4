"""Launches attention's kernels for one signature. FlexAttention's binding uses this too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from dsl_kernels import Spec, address, stream
from dsl_kernels.ops import host
from dsl_kernels.ops.attention.shapes import result_shape
from dsl_kernels.policy.attention_launch import Problem, Strides, long_plan, short_plan
from dsl_kernels.policy.strided import dense_strides


class Launcher:
    """Kernels move rows in aligned 16-byte pieces. Other tensors go through a copy."""

    def __init__(
        self,
        kernel: Callable[..., Any],
        spec: Spec,
        operands: Sequence[Tensor],
        out_strides: tuple[int, ...],
        *,
        causal: bool = False,
        state_bytes: int = 0,
        bit_bytes: int = 0,
    ) -> None:
        query, _, value = operands
        self._kernel, self._device = kernel, query.device.index
        self._shape, self._dtype = result_shape(query, value), query.dtype
        self._out_strides = out_strides
        layouts = [*((each.shape, each.stride()) for each in operands), (self._shape, out_strides)]
        self._usable = all(_is_usable(*layout) for layout in layouts)
        self._default_scale = query.shape[3] ** -0.5

        (batch, heads, q_len, head_dim), (_, kv_heads, kv_len, value_dim) = query.shape, value.shape
        kv_len = min(kv_len, q_len) if causal else kv_len
        sizes = (batch, heads, heads // kv_heads, q_len, kv_len, head_dim, value_dim, int(causal))
        self._sizes = sizes
        problem = Problem(*sizes, *(_strides(*layout) for layout in layouts))
        rung, gpu = dict(spec.rung), host.gpu(query.device)
        mask = str(rung["mask"])
        if rung["family"] == "long":
            plan = long_plan(problem, mask, state_bytes, bit_bytes, gpu)
        else:
            plan = short_plan(problem, mask, int(rung["width"]), state_bytes, gpu)
        self._problem, self._plan = host.pack(problem), host.pack(plan)
        self._nothing = host.pack((0,))
        self._scratch_bytes = plan.scratch_bytes

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        mask: Any = None,
        captured: Any = None,
        log_sums: int = 0,
        out: Tensor | None = None,
    ) -> Tensor:
        """`mask` and `captured` are the arguments of the spec's mask and score function."""
        if out is None:
            out = host.allocate(self._shape, self._out_strides, self._dtype)
        tensors, problem = (query, key, value, out), self._problem
        addresses = [address(query), address(key), address(value), out.data_ptr()]
        if not self._usable or (addresses[0] | addresses[1] | addresses[2] | addresses[3]) & 15:
            tensors = (
                _usable_copy(query),
                _usable_copy(key),
                _usable_copy(value),
                _usable_or_new(out),
            )
            addresses = [*map(address, tensors[:3]), tensors[3].data_ptr()]
            strides = (_strides(each.shape, each.stride()) for each in tensors)
            problem = host.pack(Problem(*self._sizes, *strides))
        _buffer, scratch = host.scratch(self._scratch_bytes)
        self._kernel(
            *addresses,
            log_sums,
            scratch,
            self._default_scale if scale is None else float(scale),
            problem,
            self._plan,
            mask or self._nothing,
            captured or self._nothing,
            stream(self._device),
        )
        return out if tensors[3] is out else out.copy_(tensors[3])


def _is_usable(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return strides[3] == 1 and all(stride % 8 == 0 for stride in _strides(shape, strides))


def _strides(shape: Sequence[int], strides: Sequence[int]) -> Strides:
    """A dimension of size 1 may have any stride, and TMA would refuse some."""
    return Strides(
        *(stride if size > 1 else 8 for size, stride in zip(shape[:3], strides[:3], strict=True))
    )


def _usable_or_new(tensor: Tensor) -> Tensor:
    if _is_usable(tensor.shape, tensor.stride()) and address(tensor) % 16 == 0:
        return tensor
    return host.allocate(tuple(tensor.shape), dense_strides(tensor.shape), tensor.dtype)


def _usable_copy(tensor: Tensor) -> Tensor:
    usable = _usable_or_new(tensor)
    return tensor if usable is tensor else usable.copy_(tensor)

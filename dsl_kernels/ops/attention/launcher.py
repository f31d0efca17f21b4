"""Launches the forward kernels for one signature. FlexAttention's binding uses this too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from dsl_kernels import Spec, address, stream
from dsl_kernels.ops import host
from dsl_kernels.ops.attention import layouts
from dsl_kernels.ops.attention.layouts import layout_of, usable_copy
from dsl_kernels.ops.attention.shapes import result_shape
from dsl_kernels.policy.attention import plans
from dsl_kernels.policy.attention.arguments import NO_DROPOUT, Call, DropoutArguments, Rung
from dsl_kernels.policy.attention.plans import NO_SUMMARY, MaskSummary


class Launcher:
    def __init__(
        self,
        kernel: Callable[..., Any],
        spec: Spec,
        operands: Sequence[Tensor],
        out_strides: tuple[int, ...],
        *,
        causal: bool = False,
        summary: MaskSummary = NO_SUMMARY,
    ) -> None:
        query, _, value = operands
        self._kernel, self._device, self._causal = kernel, query.device.index, causal
        self._shape, self._dtype = result_shape(query, value), query.dtype
        self._out_strides = out_strides
        given = [*map(layout_of, operands), (self._shape, out_strides)]
        self._usable = all(map(layouts.is_usable, given))
        self._default_scale = query.shape[3] ** -0.5

        problem = layouts.forward_problem(given, causal)
        plan = plans.plan(problem, Rung.of(spec), summary, host.gpu(query.device))
        self._group = problem.group
        self._problem, self._plan = host.pack(problem), host.pack(plan)
        self._nothing, self._no_dropout = host.pack((0,)), host.pack(NO_DROPOUT)
        self._scratch_bytes = plan.scratch_bytes
        self.classifies_tiles = bool(plan.prepares and summary.state_bytes)
        """Whether a launch leaves the states of the mask's tiles in its scratch."""

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        *,
        mask: Any = None,
        captured: Any = None,
        dropout: DropoutArguments | None = None,
        lse: int = 0,
        statistics: int = 0,
        scratch: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """The keyword arguments are fields of the kernel's `Call`."""
        if out is None:
            out = host.allocate(self._shape, self._out_strides, self._dtype)
        written, problem = out, self._problem
        q, k, v, o = address(query), address(key), address(value), out.data_ptr()
        if not self._usable or (q | k | v | o) & 15:
            query, key, value = map(usable_copy, (query, key, value))
            written = layouts.usable_or_new(out)
            q, k, v, o = address(query), address(key), address(value), written.data_ptr()
            given = [*map(layout_of, (query, key, value, written))]
            problem = layouts.forward_problem(given, self._causal)._replace(group=self._group)
        scratch = self.new_scratch() if scratch is None else scratch
        call = Call(
            query=q,
            key=k,
            value=v,
            out=o,
            lse=lse,
            statistics=statistics,
            scratch=0 if scratch is None else scratch.data_ptr(),
            scale=self._default_scale if scale is None else float(scale),
            problem=problem,
            plan=self._plan,
            dropout=dropout or self._no_dropout,
            mask=mask or self._nothing,
            captured=captured or self._nothing,
        )
        self._kernel(call, stream(self._device))
        return out if written is out else out.copy_(written)

    def new_scratch(self) -> Tensor | None:
        return host.scratch(self._scratch_bytes)[0]

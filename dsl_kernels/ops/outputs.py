"""Serves an op's `out=` form with the launch of its ordinary form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Buffer, Decline, Spec, address, stream
from dsl_kernels.ops import aliasing, host
from dsl_kernels.ops.rowwise import Binding
from dsl_kernels.policy import overlap


def objection(
    x: Tensor, shape: Sequence[int], *outputs: tuple[Tensor | None, torch.dtype]
) -> Decline | None:
    """Returns why the `out=` tensors cannot be used, or None if they can.

    Each output is paired with the dtype that it must have. An empty output may have any shape.
    """
    for out, dtype in outputs:
        if out is None:
            continue
        if out.dtype != dtype or out.device != x.device:
            return Decline("out= has the wrong dtype or device")
        if out.numel() and tuple(out.shape) != tuple(shape):
            return Decline("out= has the wrong shape")
        if not out.is_contiguous() and overlap.overlaps_itself(aliasing.footprint(out)):
            return Decline("out= has elements that share memory")
    return None


@dataclass(frozen=True)
class WritingBinding(Binding):
    """A `Binding` that also accepts `out=` tensors.

    The kernel writes directly to outputs that have the strides it expects and overlap no input.
    Otherwise it writes to new buffers, which are then copied to the outputs.
    """

    names: tuple[str, ...]
    """The keyword names of the outputs. In order, they replace the launch's first buffers."""

    def bind(
        self, kernel: Callable[..., Any], spec: Spec, call: Any, device: torch.device
    ) -> Callable[..., Any]:
        allocating, names = super().bind(kernel, spec, call, device), self.names
        buffers, constants, *_ = self.arrange(call, host.gpu(device), spec.arch)
        results = [each for each in buffers[: len(names)] if each]
        packed = [host.pack(each) for each in constants]

        def launch(*args: Any, **kwargs: Any) -> Any:
            if names[0] not in kwargs:
                return allocating(*args, **kwargs)
            outputs = tuple(kwargs[name] for name in names)
            operands = [each for each in self.operands(*args) if each is not None]
            if make_ready(outputs, results, operands):
                scratch = [_allocate(each) for each in buffers[len(names) :]]
                written = [0 if each is None else each.data_ptr() for each in (*outputs, *scratch)]
                kernel(*map(address, operands), *written, *packed, stream(device.index))
            else:
                made = allocating(*args, **kwargs)
                for out, result in zip(outputs, made if len(names) > 1 else [made], strict=True):
                    out.copy_(result)
            return outputs if len(names) > 1 else outputs[0]

        return launch


def _allocate(buffer: Buffer | None) -> Tensor | None:
    if buffer is None:
        return None
    return host.allocate(tuple(buffer.shape), tuple(buffer.strides), buffer.dtype)


def make_ready(
    outputs: Sequence[Tensor], results: Sequence[Buffer], operands: Sequence[Tensor]
) -> bool:
    """Resizes empty outputs. Returns whether the kernel may write to them as they are."""
    for out, result in zip(outputs, results, strict=True):
        if not out.numel():
            out.resize_(tuple(result.shape))
    return all(
        _has_strides(out, result.strides) and not any(aliasing.overlaps(out, x) for x in operands)
        for out, result in zip(outputs, results, strict=True)
    )


def _has_strides(out: Tensor, strides: Sequence[int]) -> bool:
    triples = zip(out.shape, out.stride(), strides, strict=True)
    return all(size == 1 or actual == wanted for size, actual, wanted in triples)

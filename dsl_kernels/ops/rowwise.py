"""Torch-side code that row-wise ops share: a launch described as data, and the autograd node."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from dsl_kernels import Buffer, CallerError, LaunchRecord, Op, Spec, address, stream
from dsl_kernels.ops import host
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.strided import Strides, dense_strides

T = TypeVar("T")
Operands = Sequence[Tensor | None]


class Launch(NamedTuple):
    """Describes one kernel launch.

    The kernel's arguments are the operands' addresses, the buffers' addresses, the constants and
    the stream, in that order. An operand or a buffer that is None is passed as the address 0.
    """

    buffers: Sequence[Buffer | None]
    constants: tuple[Any, ...]
    results: tuple[int, ...] = (0,)
    """The indices in `buffers` of the tensors that the call returns."""
    prepare: Callable[..., Operands] | None = None
    """Copies those operands that the kernel cannot read as they are."""
    node: Callable[[Operands, list[Any]], Any] | None = None
    """`node(operands, buffers)` returns the call's result, attached to the autograd graph."""


@dataclass(frozen=True)
class Binding:
    """Derives an op's `bind` and `launch_record` from one `Launch`, so they cannot disagree."""

    operands: Callable[..., Operands]
    """Picks, from a call's arguments, the tensors that the kernel reads."""
    arrange: Callable[[Any, Gpu, str], Launch]
    """`arrange(call, gpu, arch)` returns the `Launch` for a call."""

    def bind(
        self, kernel: Callable[..., Any], spec: Spec, call: Any, device: torch.device
    ) -> Callable[..., Any]:
        buffers, constants, results, prepare, node = self.arrange(call, host.gpu(device), spec.arch)
        layouts = [
            None if each is None else (tuple(each.shape), tuple(each.strides), each.dtype)
            for each in buffers
        ]
        packed = [host.pack(each) if isinstance(each, tuple) else each for each in constants]
        pick, allocate, index = self.operands, host.allocate, device.index
        returned = operator.itemgetter(*results)

        def launch(*args: Any, **kwargs: Any) -> Any:
            operands = pick(*args, **kwargs)
            readable = prepare(*operands) if prepare else operands
            made = [None if each is None else allocate(*each) for each in layouts]
            kernel(
                *[0 if each is None else address(each) for each in readable],
                *[0 if each is None else each.data_ptr() for each in made],
                *packed,
                stream(index),
            )
            if node:
                return node(operands, made)
            return returned(made)

        return launch

    def launch_record(
        self, spec: Spec, call: Any, device: torch.device, *args: Any, **kwargs: Any
    ) -> LaunchRecord | None:
        launch = self.arrange(call, host.gpu(device), spec.arch)
        if launch.prepare or launch.node:
            return None
        tensors = *self.operands(*args, **kwargs), *launch.buffers
        addresses = [0 if each is None else each for each in tensors]
        arguments = *addresses, *launch.constants, LaunchRecord.STREAM
        results = [launch.buffers[place] for place in launch.results]
        return LaunchRecord(arguments=arguments, results=results)


def op(name: str, policy: ModuleType, binding: Binding, **fields: Any) -> Op:
    """Builds an `Op`. `policy` needs `decide(op, call, arch)`, `grid(op, arch)` and `features`."""
    is_hooked = "overrides" in fields
    fields.setdefault("features", policy.features if is_hooked else None)
    return Op(
        name=name,
        decide=functools.partial(policy.decide, name),
        grid=functools.partial(policy.grid, name),
        bind=binding.bind,
        transparent=True,
        launch_record=binding.launch_record if is_hooked else None,
        waits_for_native_hook=is_hooked,
        **fields,
    )


def dense(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Buffer:
    return Buffer(shape, dense_strides(shape), dtype)


def strides_of(tensor: Tensor) -> Strides | None:
    return None if tensor.is_contiguous() else tuple(tensor.stride())


def summary(tensor: Tensor | None) -> Hashable:
    """A tensor's part of a signature. It omits alignment, which the kernels check at run time."""
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), tensor.requires_grad


def needed_gradients(letters: str, *tensors: Tensor | None) -> str:
    """Returns the letters of the tensors that need a gradient. `letters` has one per tensor."""
    needs = [each is not None and each.requires_grad for each in tensors]
    return chosen(letters, needs) if torch.is_grad_enabled() else ""


def chosen(letters: str, mask: Sequence[bool]) -> str:
    return "".join(letter for letter, is_set in zip(letters, mask, strict=False) if is_set)


def if_needed(gradients: str, **by_letter: T) -> list[T | None]:
    return [each if letter in gradients else None for letter, each in by_letter.items()]


def with_contiguous_gradient(grad: Tensor, *others: Tensor | None) -> Operands:
    return grad.contiguous(), *others


def fit_for_backward(
    grad: Tensor, x: Tensor, rows: int, dtype: torch.dtype, *statistics: Tensor
) -> bool:
    """Whether `grad` matches `x`, and each statistic is contiguous, with one value per row."""
    return (grad.shape, grad.dtype) == (x.shape, x.dtype) and all(
        each.dtype == dtype and each.numel() == rows and each.is_contiguous() for each in statistics
    )


def fit_as_parameters(shape: Sequence[int], *tensors: Tensor | None) -> bool:
    """Whether each tensor is either None, or contiguous and of the given shape."""
    given = [each for each in tensors if each is not None]
    return all(tuple(each.shape) == tuple(shape) and each.is_contiguous() for each in given)


class Done(NamedTuple):
    """The outcome of a forward launch that has already run, for `Node` to record."""

    result: Tensor
    saved: Operands
    """What the backward needs besides the node's inputs."""
    options: Any


class Node(torch.autograd.Function):
    """An autograd node for a forward launch that has already run.

    A subclass adds `backward`. Its `ctx.saved_tensors` holds the inputs, followed by `Done.saved`.
    """

    @staticmethod
    def forward(ctx: Any, done: Done, *inputs: Tensor | None) -> Tensor:
        ctx.save_for_backward(*inputs, *done.saved)
        ctx.options = done.options
        return done.result

    @classmethod
    def record(cls, done: Done, *inputs: Tensor | None) -> Any:
        try:
            # This is `apply` without its handling of `torch.func`, which costs microseconds. Calls
            # under a `torch.func` transform never get here.
            return super(torch.autograd.Function, cls).apply(done, *inputs)  # type: ignore[misc]
        except Exception as error:
            # The error comes from the caller's saved-tensor hooks, and not from our kernel. A
            # checkpoint stops its recomputation early by raising in such a hook.
            raise CallerError from error

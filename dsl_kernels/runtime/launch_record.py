"""A launch as data. The runtime derives the Python launch, the native one and the autograd node."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from dsl_kernels.policy.strided import dense_strides

if TYPE_CHECKING:
    import torch


@dataclass(eq=False, slots=True)
class Buffer:
    """A tensor that the kernel may write. By default each launch allocates it, uninitialised."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    _: KW_ONLY

    source: Any = None
    """An input that is copied here before the launch, or a buffer that is copied here after it."""

    into: Any = None
    """An input that takes the buffer's place, such as `out=`, a cache or a state.

    An empty one is resized. One with other strides is copied in and back out. If it
    shares memory with another input, stock serves the call.
    """

    may_be: Sequence[Any] = ()
    """The inputs that `into` may be the very same view as, since the kernel can work in place."""

    may_overlap: Sequence[Any] = ()
    """The inputs that `into` may share memory with in any way. It then gets a copy."""

    stands_for: Any = None
    """The input that a backward recovers from this buffer. A second derivative flows on to it."""

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: torch.dtype, **fields: Any) -> Buffer:
        return cls(shape, dense_strides(shape), dtype, **fields)

    @classmethod
    def copy_of(
        cls,
        source: Any,
        strides: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        shape: Sequence[int] | None = None,
    ) -> Buffer:
        """A copy, by default contiguous. `source` is broadcast to `shape`."""
        shape = source.shape if shape is None else shape
        strides = dense_strides(shape) if strides is None else strides
        return cls(shape, strides, dtype or source.dtype, source=source, stands_for=source)


class Computed:
    """The tensor `function(*arguments)`, for what only torch ops can give. It needs Python.

    It is computed before the launch if the kernel takes it, and otherwise afterwards.
    """

    def __init__(self, function: Callable[..., torch.Tensor], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments


@dataclass(frozen=True)
class Gradient:
    """Among a backward's arguments: the gradient of a result, or None if the result has none."""

    result: Buffer | Computed


@dataclass(frozen=True)
class Spare:
    """Among a backward's arguments: a buffer to overwrite, or None if it may be read again."""

    buffer: Buffer


@dataclass(frozen=True, kw_only=True)
class Gradients:
    """How the autograd node calls the op's backward."""

    of: Sequence[Any]
    """The inputs whose gradients the backward returns, in its order. None skips a result."""

    arguments: Sequence[Any]
    """The backward's arguments. Each tensor among them is kept until then.

    Name an input or a result only if stock's backward would keep it too, since the caller may
    otherwise change it. Name a copy in its place.
    """

    order: Sequence[Any] = ()
    """The kept tensors in the order in which stock saves them, if it saves the same ones.

    Other libraries' checkpoints pair them by position, and may take each route in one pass.
    """


class _Stream(enum.Enum):
    CURRENT = enum.auto()


@dataclass(frozen=True, kw_only=True)
class LaunchRecord:
    arguments: Sequence[Any] = ()
    """The kernel's arguments: numbers, `STREAM`, tuples, buffers and input tensors.

    A buffer or a tensor is passed as its address, and None as 0. A buffer that is named nowhere
    else is scratch memory. The kernel may write only to buffers. A number that is one of the call's
    own arguments passes through, so the record holds for other values of it too.
    """

    results: Sequence[Buffer | Computed | None]
    """What the call returns, in the order of its overload's schema. An absent tensor is None."""

    gradients: Gradients | None = None
    """For a call that needs gradients, of an op that declares a backward."""

    replaces: tuple[Any, ...] = ()
    """The stock overload that a selective checkpoint or a FLOP counter sees, then its tensors."""

    STREAM = _Stream.CURRENT
    """Stands for the handle of the device's current stream."""

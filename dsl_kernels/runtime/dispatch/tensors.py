"""Cheap questions about a call's tensors. None reads data, synchronises or copies."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.runtime import compat
from dsl_kernels.runtime.compat import key_bits, under_transform
from dsl_kernels.runtime.handles import address

_SCALAR_TYPES = (int, bool, float, type(None))


def among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors in a call, those in a list or tuple too."""
    found = []
    for argument in (*args, *kwargs.values()) if kwargs else args:
        if type(argument) in _SCALAR_TYPES:  # Skips isinstance, which is slow on non-tensors.
            continue
        if isinstance(argument, Tensor):
            found.append(argument)
        elif isinstance(argument, (list, tuple)):
            found += [item for item in argument if isinstance(item, Tensor)]
    return found


def need_gradients(inputs: Sequence[Tensor]) -> bool:
    for tensor in inputs:
        if tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def default_signature(*args: Any, **kwargs: Any) -> Hashable:
    """A signature that covers everything an op's `describe` is likely to read."""
    return (
        compat.is_deterministic(),
        *map(_summary, args),
        *kwargs,
        *map(_summary, kwargs.values()),
    )


def _summary(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        needs_gradient = value.requires_grad and torch.is_grad_enabled()
        alignment = address(value) % 16
        return value.shape, value.stride(), value.dtype, value.device, alignment, needs_gradient
    if isinstance(value, (list, tuple)):
        return tuple(map(_summary, value))
    if isinstance(value, float):
        return float, value.hex()  # As keys, 0.0 equals -0.0, and NaN does not equal itself.
    return type(value), value  # The type tells True from 1.


# These list the ordinary dispatch keys, so that any key that PyTorch adds later sends a call to
# stock.
_UNUSUAL_TENSOR = ~key_bits(
    "CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView"
)
_UNUSUAL_THREAD = ~key_bits("BackendSelect", "ADInplaceOrView")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_COMMON_TYPES = frozenset([*_PLAIN_TYPES, *_SCALAR_TYPES, str, tuple, list, torch.dtype])


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether these are just memory, with no tracer, mode, subclass or lazy negation in play."""
    if compat.thread_dispatch_keys().raw_repr() & _UNUSUAL_THREAD:
        return False
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES:
            return False
        if compat.dispatch_keys_of(tensor).raw_repr() & _UNUSUAL_TENSOR:
            return False
    return True


def suit_dispatcher(args: Sequence[Any]) -> bool:
    """Whether an op of our own can take these arguments, unseen by any mode or subclass."""
    if not _COMMON_TYPES.issuperset(map(type, args)) and (
        torch.overrides.has_torch_function(args)
        or any(isinstance(each, Tensor) and type(each) not in _PLAIN_TYPES for each in args)
    ):
        return False
    return not compat.thread_dispatch_keys().raw_repr() & _UNUSUAL_THREAD


def are_named(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Stock's kernels check names and pass them on, and ours do not."""
    return bool(compat.has_names) and any(map(compat.has_names, among(args, kwargs)))


def plain_keys(backend: str) -> tuple[int, int]:
    """A mask and a value: a call is plain if its dispatch keys under the mask equal the value."""
    wanted = key_bits(backend)
    return wanted | (_UNUSUAL_TENSOR & _UNUSUAL_THREAD), wanted


def plain_dispatch_to(backend: str) -> Callable[[Any], bool]:
    """A hook's version of `are_plain`, which tests the keyset that the dispatcher passes.

    The dispatcher has already merged the tensors' and the thread's keys, so it costs a tenth as
    much.
    """
    telling, wanted = plain_keys(backend)
    return lambda keyset: keyset.raw_repr() & telling == wanted and not under_transform()

"""What most ops' bindings ask about a call's tensors and its device."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Buffer
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.strided import Strides
from dsl_kernels.runtime.dispatch import devices


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def strides_of(tensor: Tensor) -> Strides | None:
    return None if tensor.is_contiguous() else tuple(tensor.stride())


def needed_gradients(letters: str, *tensors: Tensor | None) -> str:
    """Returns the letters of the tensors that need a gradient. `letters` has one per tensor."""
    pairs = zip(letters, tensors, strict=True)
    needed = "".join(letter for letter, x in pairs if x is not None and x.requires_grad)
    return needed if torch.is_grad_enabled() else ""


def contiguous(x: Any, dtype: torch.dtype | None = None) -> Any:
    """For a launch record: `x`, or a copy if that is not contiguous or has another dtype."""
    is_ready = x is None or (x.is_contiguous() and dtype in (None, x.dtype))
    return x if is_ready else Buffer.copy_of(x, dtype=dtype)


@functools.cache
def gpu(device: torch.device) -> Gpu:
    """The sizes of a device that a policy has accepted."""
    card = devices.card(device)
    assert isinstance(card, Card)
    return card.gpu

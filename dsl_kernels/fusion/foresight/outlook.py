"""What is known of a model's pass, from the arguments of the modules that this thread is in."""

from __future__ import annotations

import inspect
import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from dsl_kernels import Spec
from dsl_kernels.fusion import sites
from dsl_kernels.ops.host import dtype_name
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.stack import module_calls

_GUESSED_SIZES = {"batch": 8, "length": 1024}


@dataclass(frozen=True, kw_only=True)
class Outlook:
    device: torch.device
    batch: int
    length: int
    past: int = 0
    """The tokens that a cache holds."""
    width: int | None
    dtype: torch.dtype
    """That of the hidden states between layers."""
    cast: torch.dtype | None = None
    """Autocast's dtype."""
    mask: str | None = None
    """The dtype of attention's mask."""
    trains: bool = False
    has_labels: bool = False

    @property
    def product_dtype(self) -> torch.dtype:
        """That of a linear layer's result."""
        return self.cast or self.dtype

    @classmethod
    def of(cls, model: nn.Module, device: torch.device, **known: Any) -> Outlook:
        """What is not `known` is taken from the model's first layer, and the thread's modes."""
        first = next(each for each in model.parameters() if each.is_floating_point())
        is_cast = torch.is_autocast_enabled(device.type)
        usual: dict[str, Any] = {
            "width": first.shape[-1],
            "dtype": first.dtype,
            "cast": torch.get_autocast_dtype(device.type) if is_cast else None,
            "trains": torch.is_grad_enabled() and any(x.requires_grad for x in model.parameters()),
        }
        return cls(device=device, **usual | known)


def held(owner: Any, name: str) -> Any:
    """An attribute as it is stored, or None. Reading a parametrized weight would run its code."""
    stores = (getattr(owner, "__dict__", {}).get(each, {}) for each in compat.MODULE_STORES)
    found = next((each[name] for each in stores if name in each), None)
    return inspect.getattr_static(owner, name, None) if found is None else found


def guessed(model: nn.Module) -> tuple[nn.Module, Outlook] | None:
    """A large padded batch. None until the model is on a GPU, since the card decides."""
    if (weight := next(filter(sites.is_served, model.parameters()), None)) is None:
        return None
    known = Outlook.of(model, weight.device, mask="bool", **_GUESSED_SIZES)
    return model, replace(known, has_labels=known.trains)


def running(awaited: Spec) -> tuple[nn.Module, Outlook] | None:
    """The outermost module that this thread is in, if it was given a batch of sequences."""
    if not (stack := module_calls()[::-1]):
        return None
    model, named = stack[0][0], {name: x for _, _, kwargs in stack for name, x in kwargs.items()}
    tensors = (x for _, args, kwargs in stack for x in sites.tensors_in(args, kwargs))
    given = [*filter(sites.is_served, tensors)]
    widths = {held(each, "in_features") for each in model.modules()}
    hidden = (x for x in given if x.ndim == 3 and x.is_floating_point() and x.shape[2] in widths)
    tokens = (x for x in given if x.ndim == 2 and not x.is_floating_point())
    if (first := next(itertools.chain(hidden, tokens), None)) is None:
        return None
    batch, length = first.shape[:2]
    has_labels = named.get("labels") is not None
    known = Outlook.of(model, first.device, batch=batch, length=length, has_labels=has_labels)
    if first.ndim == 3:
        known = replace(known, width=first.shape[2], dtype=first.dtype)
    if known.product_dtype == torch.float32 and awaited.dtype in ("bfloat16", "float16"):
        known = replace(known, cast=getattr(torch, awaited.dtype))  # Its op has hidden autocast.
    masks = (x for x in given if x.ndim == 4 and x.shape[1:3] == (1, length))
    if (mask := next(masks, None)) is not None:
        return model, replace(known, mask=dtype_name(mask.dtype), past=mask.shape[3] - length)
    # The model may have yet to build its mask.
    return model, replace(known, mask=None if named.get("attention_mask") is None else "bool")

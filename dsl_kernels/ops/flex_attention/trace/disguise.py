"""A tape that shows a function real tensors, each of which stands for a proxy.

They have no memory, and every operation on one comes to the tape, which hands it to the proxy.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.ops.flex_attention.trace.compiling import as_under_dynamo
from dsl_kernels.ops.flex_attention.trace.errors import Place, UnsupportedMod
from dsl_kernels.ops.flex_attention.trace.tape import Proxy, Tape
from dsl_kernels.runtime import compat

_BLANK = torch.empty((), dtype=torch.int32, device="meta")
_QUESTIONS = (torch.is_floating_point, torch.is_complex, torch.numel, torch.unbind)


class DisguisedTape(Tape):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # Each tensor is kept alive, so that no other object takes its id.
        self._behind: dict[int, tuple[Proxy, Tensor]] = {}

    def run(self, function: Callable[..., Any]) -> Any:
        with as_under_dynamo(self):
            result = super().run(lambda *inputs: function(*self._disguised(inputs)))
        with compat.DisableTorchFunction():
            return self._revealed(result)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args = self._revealed(args)
        kwargs = {name: self._revealed(x) for name, x in kwargs.items()} if kwargs else {}
        if not (args and type(args[0]) is Proxy and _is_for_its_first_operand(func)):
            return self._disguised(super().__torch_function__(func, types, args, kwargs))
        if func.__name__ == "__get__":
            return getattr(args[0], _property_name(func.__self__))
        if not hasattr(args[0], func.__name__):
            raise UnsupportedMod(func.__name__, "the operation is not supported", Place.current())
        return self._disguised(getattr(args[0], func.__name__)(*args[1:], **kwargs))

    def _disguised(self, x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(self._disguised, x))
        if type(x) is not Proxy:
            return x
        tensor = _BLANK.as_subclass(Tensor)  # a new object, made without the dispatch modes
        self._behind[id(tensor)] = x, tensor
        return tensor

    def _revealed(self, x: Any) -> Any:
        kind = type(x)
        if kind is Tensor:
            if known := self._behind.get(id(x)):
                return known[0]
            if x.is_meta and compat.is_alias_of(x, _BLANK):
                raise UnsupportedMod("a value", "it was kept from an earlier call", Place.current())
        elif kind is tuple or kind is list:
            return kind(map(self._revealed, x))
        elif kind is slice:
            return slice(*self._revealed((x.start, x.stop, x.step)))
        return x


def _is_for_its_first_operand(func: Any) -> bool:
    """Whether it is a method or a property of tensors, or a function that asks what one is."""
    is_method = getattr(func, "__qualname__", "").startswith(("Tensor.", "TensorBase."))
    return is_method or func.__name__ == "__get__" or func in _QUESTIONS


def _property_name(descriptor: Any) -> str:
    return getattr(descriptor, "fget", descriptor).__name__

"""The sandbox's versions of the functions that would see through a proxy, or be misled by one."""

from __future__ import annotations

import builtins
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dsl_kernels.fusion.spies import Spy, StandIn, subject
from dsl_kernels.fusion.symbols import concrete
from dsl_kernels.fusion.tape import Mismatch, Shape
from dsl_kernels.runtime import compat

if TYPE_CHECKING:
    from dsl_kernels.fusion.sandbox import Sandbox

_GRAD_MODES = torch.no_grad, torch.enable_grad, torch.set_grad_enabled, torch.inference_mode


def handler_of(function: Any) -> Callable[..., Any] | None:
    """`handler(sandbox, *args, **kwargs)` stands for a call of `function`."""
    return next((handler for known, handler in _HANDLERS if known is function), None)


def changes_gradients(function: Any) -> bool:
    is_node = isinstance(function, type) and issubclass(function, torch.autograd.Function)
    return is_node or any(function is each for each in _GRAD_MODES)


def autocast_like(sandbox: Sandbox, spy: Spy) -> Any:
    """A block with the settings of an existing `torch.autocast`, such as a decorator's."""
    return _autocast(sandbox, *(getattr(spy, name) for name in compat.AUTOCAST_SETTINGS))


def _class_of(sandbox: Sandbox, value: Any) -> type:
    if type(value) is StandIn:
        return sandbox.tensors.class_of(value)
    if type(value) is Spy:
        return type(subject(value).value)
    return torch.Size if type(value) is Shape else type(concrete(value))


def _isinstance(sandbox: Sandbox, value: Any, kinds: Any) -> bool:
    if type(kinds) is tuple:
        return any(_isinstance(sandbox, value, each) for each in kinds)
    kind = kinds if type(kinds) is not Spy else sandbox.reveal(kinds)
    return issubclass(_class_of(sandbox, value), kind)


def _callable(sandbox: Sandbox, value: Any) -> bool:
    return callable(subject(value).value) if type(value) is Spy else callable(value)


def _id(sandbox: Sandbox, value: Any) -> int:
    if type(value) is not Spy:
        raise Mismatch("it uses id")
    return sandbox.identity(subject(value))


def _type(sandbox: Sandbox, *args: Any) -> None:
    raise Mismatch("it asks for an exact type, which a stand-in does not have")


def _super(sandbox: Sandbox, *args: Any) -> Any:
    if not args:
        frame: Any = inspect.currentframe()
        while type(frame.f_globals) is dict:  # Code in the sandbox has globals of another class.
            frame = frame.f_back
        args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    start, outer = sandbox.reveal(args[0]), subject(args[1])

    class Super:
        def __getattribute__(self, name: str) -> Any:
            return sandbox.attributes.inherited(outer, start, name)

    return Super()


@contextmanager
def _autocast(sandbox: Sandbox, *args: Any, **kwargs: Any) -> Iterator[None]:
    options = {key: sandbox.reveal(value) for key, value in kwargs.items()}
    sandbox.recorder.autocasts += 1
    with torch.autocast(*map(sandbox.reveal, args), **options):
        yield
    sandbox.recorder.autocasts -= 1


def _assert(sandbox: Sandbox, condition: Any, message: Any) -> None:
    if not condition:
        raise AssertionError


_HANDLERS: list[tuple[Any, Callable[..., Any]]] = [
    (builtins.isinstance, _isinstance),
    (builtins.callable, _callable),
    (builtins.id, _id),
    (builtins.type, _type),
    (builtins.super, _super),
    (torch.is_tensor, lambda sandbox, value: _isinstance(sandbox, value, Tensor)),
    (torch.Size, lambda sandbox, sizes=(): Shape(sizes)),
    (torch.autocast, _autocast),
    (
        torch.cuda.amp.autocast,
        lambda sandbox, enabled=True, dtype=torch.float16: _autocast(
            sandbox, "cuda", dtype, enabled
        ),
    ),
    (compat.torch_assert, _assert),
]

"""Runs a user's function on proxies and records what it does.

This happens on every call, so no kernel can be stale, and so the recording must be cheap. The steps
hold no tensors and no values of numbers, which lets them be the cache key for all later work.
"""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dsl_kernels.ops.flex_attention.trace.errors import Place, UnsupportedMod
from dsl_kernels.runtime.compat import is_alias_of

# A step is (operation, keywords, *operands), with the keywords' operands last. An operand is:
#   an int                    the result of that step, where the first steps are the inputs
#   "int", "long" or "float"  the next of the tape's numbers
#   ("tensor", i)             one of the tape's tensors
#   ("literal", x)            a bool, None, a dtype or the like
#   ("infinite", text)        inf, -inf or nan
#   ("tuple", *operands)      and likewise "list" and "slice"
TapeEntry = tuple[Any, ...]

_LITERALS = (bool, str, type(None), type(...), torch.dtype, torch.layout, torch.memory_format)
_IN_PLACE = re.compile(r"[a-z]\w*_|__setitem__|__i(?!n)\w+__")
_FROM_A_NUMBER = (torch.tensor, torch.as_tensor, torch.scalar_tensor)


class Setting(NamedTuple):
    """What a function's trace may depend on, of the call that it belongs to."""

    dtype: torch.dtype = torch.float32
    requires_grad: bool = False
    """These two are the query's."""
    bits: tuple[int, ...] = (30, 30, 30, 30)
    """How many bits hold every value of b, h, q_idx and kv_idx."""


class Tape(TorchFunctionMode):
    def __init__(
        self,
        steps: list[TapeEntry],
        device: torch.device,
        setting: Setting,
        inspect: Callable[[Tape, int], tuple[torch.dtype, torch.Size]],
    ) -> None:
        self.steps = steps
        self.numbers: list[Any] = []
        self.tensors: list[Tensor] = []
        self.device = device
        self.setting = setting
        self.inspect = inspect

    def run(self, function: Callable[..., Any]) -> Any:
        """Calls the function on the inputs, while this is the active mode."""
        return function(*[Proxy(self, step) for step in range(len(self.steps))])

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # `types` omits a proxy that PyTorch parses as a number or as tensor data.
        if Proxy in types or _holds_proxy(args) or (kwargs and _holds_proxy(kwargs.values())):
            return self.record(func, args, kwargs)
        # An operation that involves no proxy runs eagerly in PyTorch.
        kwargs = kwargs or {}
        if func in _FROM_A_NUMBER and args and isinstance(args[0], (int, float)):
            kwargs = {**kwargs, "device": "cpu"}  # a copy to the GPU would synchronise
        if self.tensors and self._has_read(_written(func, args, kwargs)):
            reason = "it changes a tensor that the function has already used"
            raise UnsupportedMod(func.__name__, reason, Place.current())
        return func(*args, **kwargs)

    def _has_read(self, x: Any) -> bool:
        """Whether `x` aliases a tensor on the tape.

        The kernel reads those tensors after the whole function has run, so they must not change.
        """
        return isinstance(x, Tensor) and any(is_alias_of(x, tensor) for tensor in self.tensors)

    def record(self, operation: Any, args: Any, kwargs: dict[str, Any] | None) -> Proxy:
        if kwargs:
            step = (operation, tuple(kwargs), *map(self.encode, (*args, *kwargs.values())))
        else:
            step = (operation, (), *map(self.encode, args))
        self.steps.append(step)
        return Proxy(self, len(self.steps) - 1)

    def encode(self, x: Any) -> Hashable:
        kind = type(x)
        if kind is Proxy:
            if x._tape is not self:
                raise UnsupportedMod("a value", "it was kept from an earlier call", Place.current())
            return x._step
        if kind is int:
            self.numbers.append(x)
            return "int" if -(2**31) <= x < 2**31 else "long"
        if kind is float:
            if x - x != 0:
                return "infinite", repr(x)
            self.numbers.append(x)
            return "float"
        if isinstance(x, Tensor):
            for position, tensor in enumerate(self.tensors):
                if tensor is x:
                    return "tensor", position
            self.tensors.append(x)
            return "tensor", len(self.tensors) - 1
        if isinstance(x, (tuple, list)):
            return "list" if kind is list else "tuple", *map(self.encode, x)
        if isinstance(x, (*_LITERALS, torch.device)):
            return "literal", x
        if kind is slice:
            return "slice", *map(self.encode, (x.start, x.stop, x.step))
        if isinstance(x, numbers.Real):
            return self.encode(int(x) if isinstance(x, numbers.Integral) else float(x))
        reason = "an operand must be a tensor or a Python number"
        raise UnsupportedMod(f"an operation on {kind.__name__}", reason, Place.current())


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What a call to PyTorch changes in place, if anything."""
    in_place = _IN_PLACE.fullmatch(getattr(func, "__name__", "")) or kwargs.get("inplace")
    return args[0] if in_place and args else kwargs.get("out")


def _holds_proxy(operands: Iterable[Any]) -> bool:
    for x in operands:
        kind = type(x)
        if kind is Proxy:
            return True
        if kind in (tuple, list) and _holds_proxy(x):
            return True
        if kind is slice and _holds_proxy((x.start, x.stop, x.step)):
            return True
    return False


def _operator(name: str) -> Callable[[Proxy, Any], Proxy]:
    def method(self: Proxy, other: Any) -> Proxy:
        tape = self._tape
        steps = tape.steps
        steps.append((name, (), self._step, tape.encode(other)))
        return Proxy(tape, len(steps) - 1)

    return method


def _operators(name: str) -> tuple[Callable[[Proxy, Any], Proxy], ...]:
    """The plain, the reflected and the in-place form."""

    def reflected(self: Proxy, other: Any) -> Proxy:
        tape = self._tape
        steps = tape.steps
        steps.append((name, (), tape.encode(other), self._step))
        return Proxy(tape, len(steps) - 1)

    return _operator(name), reflected, _method(name + "_")


def _method(name: str) -> Callable[..., Proxy]:
    return lambda self, *args, **kwargs: self._tape.record(name, (self, *args), kwargs)


def _refusal(operation: str, advice: str) -> Callable[..., NoReturn]:
    def method(self: Proxy, *args: Any) -> NoReturn:
        reason = f"the value is known only inside the kernel; {advice}"
        raise UnsupportedMod(operation, reason, Place.current())

    return method


class Proxy:
    """Stands for a tensor that depends on the score or on an index."""

    __slots__ = ("_step", "_tape")
    __array_ufunc__ = None  # so that a NumPy scalar on the left leaves the operation to us

    def __init__(self, tape: Tape, step: int) -> None:
        self._tape = tape
        self._step = step

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Lets PyTorch's functions accept a proxy. During tracing, the tape gets the call first."""
        raise UnsupportedMod(func.__name__, "its operand is from an earlier call", Place.current())

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("div")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __rdiv__ = __rtruediv__  # the name under which a tensor reports it
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = map(_operator, ("eq", "ne"))  # type: ignore[assignment]
    __hash__ = object.__hash__
    __neg__, __pos__, __abs__ = map(_method, ("neg", "positive", "abs"))
    __invert__ = _method("bitwise_not")
    __getitem__ = _operator("getitem")
    __setitem__ = _method("setitem")

    __bool__ = _refusal(
        "a Python branch (if, and, or, not, min, max)",
        "use torch.where, &, |, ~, torch.minimum or torch.maximum",
    )
    __index__ = _refusal("a Python index or count", "index a tensor instead")
    __int__ = _refusal("int()", "use .int()")
    __float__ = _refusal("float() or a math function", "use torch's functions")
    __round__ = _refusal("round()", "use torch.round")
    item = _refusal("item()", "leave it a tensor")
    tolist = _refusal("tolist()", "leave it a tensor")

    def __getattr__(self, name: str) -> Callable[..., Proxy]:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        if not callable(getattr(Tensor, name)):
            raise UnsupportedMod(f".{name}", "the attribute is not supported", Place.current())
        setattr(Proxy, name, _method(name))  # Cache it, to skip `__getattr__` next time.
        return getattr(self, name)

    @property
    def device(self) -> torch.device:
        return self._tape.device

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def requires_grad(self) -> bool:
        tape = self._tape
        if tape.steps[self._step][0] == "score":
            return tape.setting.requires_grad
        learns = tape.setting.requires_grad or any(each.requires_grad for each in tape.tensors)
        if learns and torch.is_grad_enabled() and self.is_floating_point():
            reason = "it is known only for the function's arguments"
            raise UnsupportedMod(".requires_grad", reason, Place.current())
        return False

    @property
    def dtype(self) -> torch.dtype:
        return self._tape.inspect(self._tape, self._step)[0]

    @property
    def shape(self) -> torch.Size:
        return self._tape.inspect(self._tape, self._step)[1]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_complex(self) -> bool:
        return False

    def element_size(self) -> int:
        return self.dtype.itemsize

    def unbind(self, dim: int = 0) -> tuple[Proxy, ...]:
        before = (slice(None),) * range(self.ndim)[dim]
        return tuple(self[(*before, i)] for i in range(self.shape[dim]))

    def __repr__(self, *, tensor_contents: object = None) -> str:
        return "tensor(...)"

    def __len__(self) -> int:
        if not (shape := self.shape):
            raise TypeError("len() of a 0-d tensor")
        return shape[0]

    def __iter__(self) -> Iterator[Proxy]:
        return (self[i] for i in range(len(self)))

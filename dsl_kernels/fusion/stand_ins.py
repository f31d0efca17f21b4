"""What traced code may ask of a tensor, and how its methods and operators reach the recorder."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Sequence
from types import FunctionType, GetSetDescriptorType, MethodType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dsl_kernels.fusion import vocabulary
from dsl_kernels.fusion.slots import ABSENT, member_of
from dsl_kernels.fusion.spies import Outer, Ranked, Spy, StandIn, subject
from dsl_kernels.fusion.symbols import Scalar, Size
from dsl_kernels.fusion.tape import Mismatch, map_leaves
from dsl_kernels.runtime import compat

if TYPE_CHECKING:
    from dsl_kernels.fusion.sandbox import Sandbox

_OF_DEVICE = {"device", "is_cuda", "is_cpu", "is_meta"}
_OF_CLASS = {"layout", "is_nested", "is_sparse"}
_REFLECTED = {"radd", "rsub", "rmul", "rtruediv", "rfloordiv", "rmod", "rpow", "rmatmul"}
_AUGMENTED = {"iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow"}


class Tensors:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._recorder, self._guards = sandbox, sandbox.recorder, sandbox.guards

    def class_of(self, tensor: StandIn) -> type:
        traced = subject(tensor)
        self._recorder.tape.inspected.add(traced.action)
        return type(traced.outer.value) if traced.outer else Tensor

    def attribute(self, tensor: StandIn, name: str) -> Any:
        traced = subject(tensor)
        kind = type(traced.outer.value) if traced.outer else Tensor
        member = member_of(kind, name)
        if name == "__class__":
            return self._sandbox.admit(self.class_of(tensor), self._guards.constant(kind), name)
        if type(member) is GetSetDescriptorType and name != "__dict__":
            return self._property(tensor, name)
        if callable(member) and (compat.is_torchs(member) or type(member) is FunctionType):
            return MethodType(self._member(kind, name), tensor)
        if traced.outer:
            return self._sandbox.attributes.plain(traced.outer, name)
        if member is not ABSENT or traced.is_guess:
            raise Mismatch(f"it uses {name}")
        self._sandbox.attributes.require_absent(Tensor, name)
        raise AttributeError(name)

    def operator(self, tensor: StandIn, name: str, others: Sequence[Any]) -> Any:
        traced, method = subject(tensor), f"__{name}__"
        kind = type(traced.outer.value) if traced.outer else Tensor
        if member_of(kind, method) is ABSENT:
            return NotImplemented
        member = self._member(kind, method)
        if not compat.is_torchs(subject(member).value):
            return member(tensor, *others)
        args = (*others, tensor) if name in _REFLECTED else (tensor, *others)
        word = name[1:] if name in _REFLECTED | _AUGMENTED else name
        function = getattr(operator, f"__{name if name in _AUGMENTED else word}__")
        if name == "setitem":
            return self._record(name, _assign, args, {}, True)
        return self._record(word, function, args, {}, name in _AUGMENTED)

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A call of one of PyTorch's own functions or methods."""
        name = vocabulary.name_of(function)
        if args and (answer := self._question(name, *args, *kwargs.values())) is not None:
            return answer
        if name in vocabulary.VALUE_READS:
            raise Mismatch("it depends on a tensor's values")
        if name == "checkpoint":
            raise Mismatch("it runs inside a checkpoint")
        if "out" in kwargs:
            raise Mismatch(f"it uses {name} with out=")
        if type(function) is FunctionType and "inplace" in inspect.signature(function).parameters:
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            first, *_ = kwargs = dict(bound.arguments)
            args = [kwargs.pop(first)]
        if name == "dropout" and not (kwargs.get("training", True) and kwargs.get("p", 1)):
            return args[0]
        return self._record(name, function, args, kwargs, vocabulary.is_in_place(function, kwargs))

    def call_child(
        self, child: Outer, args: Sequence[Any], kwargs: dict[str, Any], *, is_wrapped: bool
    ) -> Any:
        args, kwargs = self._unwrapped(args, kwargs, keeps_scalars=True)
        return self._wrapped(self._recorder.child(child, args, kwargs, is_wrapped))

    def _member(self, kind: type, name: str) -> Any:
        source = f"{self._guards.constant(kind)}.{name}"
        return self._sandbox.admit(member_of(kind, name), source, name)

    def _property(self, tensor: StandIn, name: str) -> Any:
        traced = subject(tensor)
        if name in ("T", "mT"):
            return self._record(name, operator.attrgetter(name), [tensor], {}, False)
        if name == "shape":
            return self._recorder.shape(traced)
        if name in ("dtype", "ndim"):
            return getattr(self._recorder.inspect(traced), name)
        if name in _OF_DEVICE:
            return getattr(self._recorder.inspect(traced, device=True), name)
        if name in ("requires_grad", *_OF_CLASS) and traced.outer:
            return self._guarded(traced.outer, name, getattr(traced.outer.value, name))
        if name in _OF_CLASS:
            return getattr(self._recorder.inspect(traced), name)
        raise Mismatch(f"it uses {name}")

    def _question(self, name: str, tensor: Any, *args: Any) -> Any:
        """The answer, if the method asks about the tensor and computes nothing. Otherwise None."""
        if type(tensor) is not StandIn:
            return None
        traced = subject(tensor)
        if name == "size":
            return tensor.shape[args[0]] if args else tensor.shape
        if name in ("numel", "nelement"):
            return math.prod(tensor.shape)
        if name in ("dim", "ndimension", "is_floating_point", "is_complex", "element_size"):
            return getattr(self._recorder.inspect(traced), name)()
        if name == "is_contiguous" and not args and traced.outer:
            return self._guarded(traced.outer, f"{name}()", traced.outer.value.is_contiguous())
        return None

    def _guarded(self, outer: Outer, question: str, answer: Any) -> Any:
        self._guards.equal(f"{outer.source}.{question}", answer)
        return answer

    def _record(
        self,
        name: str,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        overwrites: bool,
    ) -> Any:
        if name not in self._recorder.kinds:
            raise Mismatch(f"it uses {name}")
        given = args[0] if args else None
        args, kwargs = self._unwrapped(args, kwargs, keeps_scalars=name in vocabulary.ARITHMETIC)
        result = self._recorder.operation(name, function, args, kwargs, overwrites)
        return (
            given if type(given) is StandIn and result is subject(given) else self._wrapped(result)
        )

    def _unwrapped(
        self, args: Sequence[Any], kwargs: dict[str, Any], *, keeps_scalars: bool
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def unwrap(leaf: Any) -> Any:
            if type(leaf) is StandIn:
                return subject(leaf)
            if type(leaf) is Size or (type(leaf) is Scalar and keeps_scalars):
                return leaf
            if type(leaf) is Spy and type(subject(leaf).value) is list:
                return map_leaves(unwrap, list(leaf))
            return leaf if type(leaf) is type else self._sandbox.reveal(leaf)

        named = {key: map_leaves(unwrap, value) for key, value in kwargs.items()}
        return map_leaves(unwrap, tuple(args)), named

    def _wrapped(self, result: Any) -> Any:
        if type(result) is Ranked:
            return Ranked(*map(self._wrapped, result))
        return map_leaves(lambda each: each and StandIn(self._sandbox, each), result)


def _assign(target: Tensor, index: Any, value: Any) -> Tensor:
    """`target[index] = value`, which returns its target as every other in-place op does."""
    target[index] = value
    return target

"""Runs a function so that it can learn nothing without a guard, and can change nothing at all.

Its bytecode runs as it is, with globals, a closure, defaults and arguments that are ours. Each
value that comes in from outside is a guarded constant, a stand-in for a tensor, or a spy, and all
that a spy gives comes in the same way. A use that is not on an allow-list ends the trace.
"""

from __future__ import annotations

import enum
import functools
import itertools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from dsl_kernels.fusion import builtin_calls, code, huggingface, patches, vocabulary
from dsl_kernels.fusion.attributes import Attributes
from dsl_kernels.fusion.guards import is_constant
from dsl_kernels.fusion.slots import member_of
from dsl_kernels.fusion.spies import Outer, Spy, StandIn, subject
from dsl_kernels.fusion.stand_ins import Tensors
from dsl_kernels.fusion.symbols import Tried, is_symbol
from dsl_kernels.fusion.tape import Mismatch
from dsl_kernels.fusion.tracing import Recorder
from dsl_kernels.runtime import compat

_UNWATCHED = {
    code.ASSIGNS_VARIABLE: "it assigns to a variable outside itself",
    code.HAS_TRY: "it has a try",
    code.HAS_MATCH: "it has a match",
}
_NATIVE = BuiltinFunctionType, type(Tensor.float), type(Tensor.__getitem__)


class Sandbox:
    def __init__(self, recorder: Recorder, enters: Callable[[nn.Module], bool]) -> None:
        self.recorder, self.guards, self._enters = recorder, recorder.guards, enters
        self.attributes, self.tensors = Attributes(self), Tensors(self)
        self.integers: dict[int, None] = {}
        """The integer attributes that were read."""
        self.compares_identities = False
        self._outers: list[Outer] = []
        self._proxies: dict[int, Any] = {}
        self._members: dict[type, str] = {}
        self.running: list[FunctionType] = []

    def run(
        self,
        function: Any,
        module: nn.Module | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        hub: Any,
    ) -> Any:
        guards = self.guards
        given = [] if module is None else [self.admit(module, "module", "self", is_own=True)]
        for value, source in zip(args, guards.unpack("args", len(args)), strict=True):
            given.append(self._argument(value, source, "an argument"))
        guards.require(f"tuple(kwargs) == {tuple(kwargs)!r}" if kwargs else "kwargs", bool(kwargs))
        named = {key: self._argument(kwargs[key], f"kwargs[{key!r}]", key) for key in kwargs}
        if module is not None and hub:
            self.recorder.note_hub_layer(module, hub, given[1:], named)
        result = self.admit(function, guards.constant(function), "decorator")(*given, **named)
        if self.compares_identities:
            self._guard_identities()
        return result

    def close(self) -> None:
        """Lets go of the job's objects at once, since the proxies are in a cycle with `self`."""
        for outer in self._outers:
            outer.value = None
        vars(self).clear()

    def admit(
        self, value: Any, source: str, label: str, *, is_passed: bool = False, is_own: bool = False
    ) -> Any:
        """Guards an outer value, and returns what the function is to hold in its place."""
        guards, kind = self.guards, type(value)
        if is_constant(value):
            guards.equal(source, value)
            return value
        if (original := patches.unpatched(value)) is not value:
            return self.admit(original, f"{guards.constant(patches.unpatched)}({source})", label)
        if _is_permanent(value):
            source = guards.identical(source, value)
            if builtin_calls.changes_gradients(value):
                raise Mismatch("it has a backward of its own, or leaves a part without gradients")
            if vocabulary.is_pure(value):
                return self.recorder.builtins.get(value, value)
        else:
            source = guards.local(source)
            guards.require(f"type({source}) is {guards.constant(kind)}")
        if kind is MethodType:
            function = self.admit(value.__func__, f"{source}.__func__", label)
            return MethodType(function, self.admit(value.__self__, f"{source}.__self__", label))
        if kind is tuple:
            items = zip(value, guards.unpack(source, len(value)), strict=True)
            return tuple(self.admit(*item, label, is_passed=is_passed) for item in items)
        proxy = self._proxy(Outer(value, source, label, is_passed, is_own))
        return builtin_calls.autocast_like(self, proxy) if kind is torch.autocast else proxy

    def proxy_of(self, outer: Outer) -> Any:
        return self._proxies[id(outer)]

    def reveal(self, value: Any) -> Any:
        """The real value, which must be one that no guard can lose track of."""
        if type(value) is tuple:
            return tuple(map(self.reveal, value))
        if is_symbol(value):
            return value.value()
        if type(value) is Spy and _is_permanent(subject(value).value):
            return subject(value).value
        if is_constant(value) or issubclass(type(value), Tried):
            return value
        raise Mismatch("it hands an object of its own to another function")

    def identity(self, outer: Outer) -> int:
        if outer.is_own:  # A guard on it would keep the model alive.
            raise Mismatch(f"it depends on which object {outer.label} is")
        # `kernels` routes a function to each layer's own copy, which looks itself up in vain. A
        # guard on which copy that is would make every layer need a trace of its own.
        is_nested = len(self.running) > 1 and self.running[-1] is self.running[-2]
        if is_nested and huggingface.only_forwards(self.running[-1]):
            return 0
        self.guards.identical(outer.source, outer.value)
        return id(outer.value)

    def members(self, kind: type) -> str:
        """A source for the live dictionary of a class."""
        if kind not in self._members:
            self._members[kind] = self.guards.constant(vars(kind))
        return self._members[kind]

    def call(self, outer: Outer, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        function = outer.value
        if isinstance(function, nn.Module):
            return self._call_module(outer, args, kwargs)
        if handler := builtin_calls.handler_of(function):
            return handler(self, *args, **kwargs)
        if vocabulary.is_pure_of_constants(function):
            return function(*map(self.reveal, args), **kwargs)
        if function is Mapping.get and subject(args[0]).value is os.environ and not kwargs:
            return self._variable(subject(args[0]), *map(self.reveal, args[1:]))
        if (vocabulary.is_flag(function) or huggingface.is_flag(function)) and not kwargs:
            args = tuple(map(self.reveal, args))
            source = f"{outer.source}({', '.join(map(self.guards.constant, args))})"
            return self._flag(function(*args), source)
        if type(function) is functools.partial:
            spy = self.proxy_of(outer)
            return spy.func(*spy.args, *args, **{**dict(spy.keywords.items()), **kwargs})
        if self.recorder.unrolls and self._is_bypassed(function):
            self.guards.identical(outer.source, function)
            self.recorder.tape.has_substitutes = True
            return self.admit(function.__wrapped__, f"{outer.source}.__wrapped__", outer.label)(
                *args, **kwargs
            )
        if type(function) is FunctionType and _may_enter(function):
            run = functools.partial(self._enter, outer, args, kwargs)
            return self.recorder.nested(function, run, args, kwargs)
        if compat.is_torchs(function):
            if type(function) is FunctionType:
                self._guard_leaf(outer)
            return self.tensors.call(function, args, kwargs)
        if type(member_of(type(function), "__call__")) is FunctionType:
            return self.attributes.method(outer, "__call__")(*args, **kwargs)
        if _is_bare_module_class(function) and not (args or kwargs):
            self.guards.identical(f"{outer.source}.__init__", function.__init__)
            return self.admit(made := function(), self.guards.constant(made), outer.label)
        if isinstance(function, type) and hasattr(function, "__enter__"):
            raise Mismatch(f"it runs inside a with of {outer.label}")
        raise Mismatch(f"it uses {outer.label}")

    def _is_bypassed(self, function: Any) -> bool:
        """Whether it is a switch before PyTorch code, in whose place a kernel runs."""
        has_hub = self.recorder.tape.has_substitutes
        return huggingface.is_switch(function) and (has_hub or huggingface.has_package(function))

    def _guard_leaf(self, outer: Outer) -> None:
        """Guards one of PyTorch's Python functions, and the native one that does its work."""
        function, guards = outer.value, self.guards
        guards.identical(f"{outer.source}.__code__", function.__code__)
        if function.__defaults__:
            guards.identical(f"{outer.source}.__defaults__", function.__defaults__)
        for name in function.__code__.co_names:
            for space in compat.NATIVE_SPACES if name.startswith(function.__name__) else ():
                if callable(native := vars(space).get(name)):
                    guards.identical(f"{guards.constant(space)}.{name}", native)
                    if not (compat.is_torchs(native) and native.__name__ == name):
                        raise Mismatch(f"other code has replaced {space.__name__}.{name}")

    def _flag(self, value: Any, source: str) -> Any:
        if self.recorder.autocasts:
            raise Mismatch("it reads a mode inside a with")
        with self.guards.of_modes():
            self.guards.equal(source, value)
        return value

    def _variable(self, environ: Outer, name: str, default: Any = None) -> Any:
        """`os.environ.get`."""
        constant = self.guards.constant
        source = f"{environ.source}.get({constant(name)}, {constant(default)})"
        return self.admit(os.environ.get(name, default), source, name)

    def _argument(self, value: Any, source: str, label: str) -> Any:
        if type(value) not in (int, float):
            return self.admit(value, source, label, is_passed=True)
        source = self.guards.local(source)
        self.guards.require(f"type({source}) is {type(value).__name__}")
        return self.recorder.scalar(value, source)

    def _proxy(self, outer: Outer) -> Any:
        is_tensor = isinstance(outer.value, Tensor)
        for known in self._outers:
            # One tensor may be passed twice, and two others in the next call.
            if known.value is outer.value and (known.source == outer.source or not is_tensor):
                if known.source != outer.source:
                    self.guards.require(f"{outer.source} is {known.source}")
                return self.proxy_of(known)
        self._outers.append(outer)
        proxy = StandIn(self, self.recorder.given(outer)) if is_tensor else Spy(self, outer)
        return self._proxies.setdefault(id(outer), proxy)

    def _guard_identities(self) -> None:
        """Requires that objects which the function may have told apart stay apart."""
        for a, b in itertools.combinations(self._outers, 2):
            if a.value is b.value:
                raise Mismatch("it may ask whether two tensors are one")
            if type(a.value) is type(b.value) and not _is_permanent(a.value):
                self.guards.require(f"{a.source} is not {b.source}")

    def _enter(self, outer: Outer, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        function, source, guards = outer.value, outer.source, self.guards
        guards.identical(f"{source}.__code__", function.__code__)
        words = code.words_in(function.__code__)
        for marker in _UNWATCHED.keys() & words:
            raise Mismatch(_UNWATCHED[marker])
        if code.COMPARES_IDENTITIES in words and not huggingface.only_forwards(function):
            self.compares_identities = True
        if not _is_permanent(function):
            guards.identical(f"{source}.__globals__", function.__globals__)
        cells = tuple(
            CellType(self._cell(function, source, place, name))
            for place, name in enumerate(function.__code__.co_freevars)
        )
        # The code is copied since the interpreter specialises it for one set of globals.
        copy = FunctionType(function.__code__.replace(), _Globals(self, function), closure=cells)
        if function.__defaults__:
            copy.__defaults__ = self.admit(
                function.__defaults__, f"{source}.__defaults__", "default"
            )
        if function.__kwdefaults__:
            defaults = self.admit(function.__kwdefaults__, f"{source}.__kwdefaults__", "default")
            copy.__kwdefaults__ = dict(defaults.items())
        self.running.append(function)
        self.recorder.tape.entered.append(function)
        result = copy(*args, **kwargs)
        self.running.pop()
        return result

    def _cell(self, function: FunctionType, source: str, place: int, name: str) -> Any:
        cell = function.__closure__[place]  # type: ignore[index]
        return self.admit(cell.cell_contents, f"{source}.__closure__[{place}].cell_contents", name)

    def _call_module(self, outer: Outer, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        child = outer.value
        is_wanted = self._enters(child)
        if is_wanted and (forward := self._plain_forward(outer)):
            if stand_in := huggingface.hub_forward(child):
                self.recorder.note_hub_layer(child, stand_in, args, kwargs)
            return forward(*args, **kwargs)
        if not (outer.is_own and args and type(args[0]) is StandIn):
            raise Mismatch(
                f"its {outer.label} has a hook or a wrapper"
                if is_wanted
                else f"it calls {outer.label}"
            )
        return self.tensors.call_child(outer, args, kwargs, is_wrapped=is_wanted)

    def _plain_forward(self, outer: Outer) -> Callable[..., Any] | None:
        """The module's `forward`, if a call of the module runs nothing else."""
        child, kind, guards = outer.value, type(outer.value), self.guards
        own = guards.local(f"{outer.source}.__dict__")
        hooks = [f"{own}[{name!r}]" for name in compat.MODULE_HOOKS]
        hooks += map(guards.constant, compat.global_module_hooks)
        is_hooked = any(compat.hook_tables(child))
        guards.require(" or ".join(hooks), is_hooked)
        for name, stock in compat.MODULE_CALLS.items():
            guards.identical(f"{guards.constant(kind)}.{name}", found := getattr(kind, name))
            is_hooked |= found is not stock
        guards.require(f"'forward' in {own}", "forward" in vars(child))
        if "forward" in vars(child):
            standing = huggingface.standing_forward(child)
            source = f"{guards.constant(huggingface.standing_forward)}({outer.source})"
            guards.identical(source, standing)
            is_hooked |= standing is None
        if is_hooked:
            return None
        member = member_of(kind, "forward")
        return self.attributes.bind(outer, "forward", member, f"{guards.constant(kind)}.forward")


class _Globals(dict[str, Any]):
    """A function's globals and built-ins, as the sandbox admits them."""

    def __init__(self, sandbox: Sandbox, function: Any) -> None:
        super().__init__(__builtins__={"__import__": self._import})
        self._sandbox, self._function = sandbox, function

    def __missing__(self, name: str) -> Any:
        guards, space = self._sandbox.guards, self._function.__globals__
        if name not in space:
            guards.require(f"{name!r} in {guards.constant(space)}", False)
            space = self._function.__builtins__
        return self._sandbox.admit(space[name], f"{guards.constant(space)}[{name!r}]", name)

    def _import(self, name: str, _: Any, __: Any, members: Any, level: int) -> Any:
        if level or name not in sys.modules:
            raise Mismatch(f"it imports {name}")
        name = name if members else name.partition(".")[0]
        source = f"{self._sandbox.guards.constant(sys.modules)}[{name!r}]"
        return self._sandbox.admit(sys.modules[name], source, name)


def _is_permanent(value: Any) -> bool:
    """Whether a guard may hold the very object, since it belongs to no model."""
    if type(value) is FunctionType:
        return value.__closure__ is None or compat.is_torchs(value)
    return type(value) in _NATIVE or issubclass(type(value), (type, ModuleType, enum.Enum))


def _is_bare_module_class(value: Any) -> bool:
    """Whether making one has no effect, as when transformers makes an activation for each call."""
    is_module = type(value) is type and issubclass(value, nn.Module)
    return is_module and value.__init__ in (nn.Module.__init__, nn.SiLU.__init__)


def _may_enter(function: FunctionType) -> bool:
    """Whether the function is the user's, or a layer's of `torch.nn`."""
    module = str(function.__globals__.get("__name__"))
    if module.startswith("torch."):
        return module.startswith("torch.nn.modules.") or not compat.is_torchs(function)
    return not code.is_library(module)

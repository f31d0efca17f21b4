"""Writes down the ops of a step as it runs, and refuses whatever a graph could not repeat."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dsl_kernels import Op, direct
from dsl_kernels.fusion.decoding.program import Instruction, Memory, Operand, Refusal, among
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.records import modes

# Composite ops that stay whole, since a rewrite or a hook looks for them.
_WHOLE = {"linear", "scaled_dot_product_attention", "rms_norm", "layer_norm", "softmax"}
_RESIZES = {"resize_", "resize_as_", "set_"}
_INDEXES = {"index", "index_put", "index_put_", "_index_put_impl_"}
# These read a tensor's values with no op that a dispatch mode would see.
_READERS = Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__
_BUILDERS = torch.tensor, torch.as_tensor, Tensor.new_tensor
_WAITS = "the step waits for a tensor's values"


@functools.cache
def function_of(op: Op) -> Callable[..., Any]:
    """How a program calls one of our ops."""
    return direct(op, use_profile=False)


@functools.cache
def _written_by(op: Op) -> list[int]:
    parameters = compat.parse_schema(f"{op.name}{op.schema}").arguments
    return [place for place, each in enumerate(parameters) if each.is_write]


class Scribe(compat.TorchDispatchMode):
    """`given` are all the tensors that the step may read, but for those that it makes.

    Of those, it may change the `writable` ones. The first `weights` are the model's own, and it may
    overwrite one of them that it has not read.
    """

    def __init__(self, given: Sequence[Tensor], writable: Sequence[Tensor], weights: int) -> None:
        super().__init__()
        self.instructions: list[Instruction] = []
        self._memories = WeakKeyDictionary[torch.UntypedStorage, Memory]()
        for place, each in enumerate(given):
            self._memories.setdefault(each.untyped_storage(), Memory(each.device, place))
        self._unread = {x for x in self._memories.values() if x.given in range(weights)}
        self.has_overwritten = False
        self._constants = set[Memory]()
        self._refusal: str | None = None
        self._lookout = _Lookout(self._refuse)
        self._writable = {each.memory for each in self.operand(writable)}

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(modes.listener.reset, modes.listener.set(self))
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            stack.callback(compat.drop_modes_above, compat.mode_depths())
            stack.enter_context(compat.BelowAutograd())  # Composite ops then arrive whole.
            torch.set_autocast_cache_enabled(False)
            compat.push_mode(self)
            compat.push_function_mode(self._lookout)
            yield
        if self._refusal:  # The step has caught it.
            raise Refusal(self._refusal)

    @contextmanager
    def paused(self) -> Iterator[None]:
        token = modes.listener.set(None)
        compat.pop_mode(None)
        compat.pop_function_mode()
        try:
            yield
        finally:
            compat.push_function_mode(self._lookout)
            compat.push_mode(self)
            modes.listener.reset(token)

    def launch(self, op: Op, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        with self.paused():
            writes = [self.operand(args[place]).memory for place in _written_by(op)]
            self._check_writable(writes)
            if (result := function(*args)) is not None:
                self._note(op.name, function_of(op), args, {}, result, writes)
        return result

    def check_nothing_is_kept(self, but: Sequence[Tensor]) -> None:
        """A tensor that outlives the step has gone to someone who expects one at every step."""
        results = {each.memory for each in self.operand(but)}

        def is_any_kept() -> bool:
            return any(x.given is None and x not in results for x in self._memories.values())

        if is_any_kept():
            gc.collect()
        if is_any_kept():
            raise Refusal("the step keeps a tensor")

    def operand(self, value: Any) -> Any:
        """`value`, with an operand in the place of each tensor."""
        if type(value) in (tuple, list):
            return [*map(self.operand, value)]
        if not isinstance(value, Tensor):
            return value
        if value.is_conj() or value.is_neg():
            self._refuse("the step has a lazily negated or conjugated tensor")
        if (memory := self._memories.get(value.untyped_storage())) is None:
            self._refuse("the step reads a tensor that the model does not hold")
        return Operand.of(memory, value)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, _Kind.of(func)
        if types or kind.is_refused:
            self._refuse(f"the step calls {func}" + " on a tensor subclass" * bool(types))
        if kind.is_composite:
            compat.push_mode(self)
            try:
                return compat.run_composite(func, *args, **kwargs)
            finally:
                compat.pop_mode(None)
        if func is torch.ops.aten.lift_fresh.default:
            return self._literal(args[0])
        if kind.is_view:
            return func(*args, **kwargs)
        named = dict(zip(kind.parameters, args, strict=False)) | kwargs
        if kind.is_random and named.get("dropout_p", 0.0 if "dropout_p" in kind.parameters else 1):
            self._refuse("the step draws random numbers")
        read = [each.memory for each in among(self.operand([*named.values()]), Operand)]
        is_constant = self._constants.issuperset(read)
        if not is_constant and kind.waits(named):
            self._refuse(_WAITS)
        written = among(self.operand([named.get(name) for name in kind.written]), Operand)
        writes = [each.memory for each in written]
        if kind.name == "aten::copy_" and writes[0] in self._unread - {*read[1:]}:
            self.has_overwritten = True
        else:
            self._check_writable(writes)
        result = func(*args, **kwargs)
        if not isinstance(result, (int, float, complex)):
            self._note(kind.name, compat.unwrapped(func), args, kwargs, result, writes)
        return result

    def _check_writable(self, writes: Sequence[Memory]) -> None:
        if any(each.given is not None and each not in self._writable for each in writes):
            self._refuse("the step changes a tensor that is not in its cache")

    def _note(
        self,
        name: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: Any,
        writes: Sequence[Memory] = (),
    ) -> None:
        operands = tuple(map(self.operand, args))
        named = {key: self.operand(each) for key, each in kwargs.items()}
        results = [*map(self._result, among(result, Tensor))]
        if results and not (any(results) or writes):
            return  # It is a view, though its schema does not say so.
        new = Instruction(name, function, operands, results, named, writes)
        self.instructions.append(new)
        self._unread.difference_update(new.reads)
        for memory in writes:
            memory.is_written = True
        if self._constants.issuperset(new.reads) and not new.is_blank:
            self._constants.update(new.makes)
        else:
            self._constants.difference_update(writes)

    def _result(self, tensor: Tensor) -> Operand | None:
        if (storage := tensor.untyped_storage()) in self._memories:
            return None
        self._memories[storage] = memory = Memory(tensor.device)
        return Operand.of(memory, tensor)

    def _literal(self, tensor: Tensor) -> Tensor:
        """`torch.tensor(...)`. The step gets a copy, which it may change."""
        upload = functools.partial(tensor.to("cpu", copy=True).to, tensor.device, copy=True)
        self._note("literal", upload, (), {}, tensor)
        copy = tensor.clone()
        self._note("aten::clone", torch.clone, (tensor,), {}, copy)
        return copy

    def _refuse(self, reason: str) -> NoReturn:
        self._refusal = self._refusal or reason
        raise Refusal(reason)


class _Lookout(TorchFunctionMode):
    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self._refuse = refuse

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        listed = (each for each in args if type(each) in (tuple, list))
        if func in _READERS or (func in _BUILDERS and [*among([*listed], Tensor)]):
            self._refuse(_WAITS)
        return func(*args, **kwargs or {})


class _Kind:
    """What an overload's schema and tags say about it."""

    def __init__(self, func: Any) -> None:
        self.name, tags = func.name(), set(func.tags)
        schema, self._bare = compat.schema_of(self.name), func.overloadpacket.__name__
        self.parameters = [each.name for each in schema.arguments]
        self.written = [each.name for each in schema.arguments if each.is_write]
        self.is_refused = "c10d" in func.namespace or self._bare in _RESIZES
        self.is_composite = self._bare not in _WHOLE and compat.is_composite(self.name, "CUDA")
        self.is_view = func.is_view or torch.Tag.inplace_view in tags
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        gives_more = any("Tensor" not in str(each.type) for each in schema.returns)
        self._reads_values = torch.Tag.data_dependent_output in tags
        self._reads_values |= gives_more and func.namespace != "aten"
        self._has_dynamic_shape = torch.Tag.dynamic_output_shape in tags

    @staticmethod
    @functools.cache
    def of(func: Any) -> _Kind:
        return _Kind(func)

    def waits(self, named: dict[str, Any]) -> bool:
        if self._bare in _INDEXES:
            indices, value = [*among(named["indices"], Tensor)], named.get("values")
            is_number = value is not None and value.is_cpu and not value.ndim
            is_fill = is_number and len(indices) == 1 and not named.get("accumulate")
            return not is_fill and any(each.dtype.itemsize == 1 for each in indices)
        return self._reads_values or (self._has_dynamic_shape and not named.get("output_size"))

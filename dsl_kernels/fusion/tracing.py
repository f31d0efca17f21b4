"""Runs a function on stand-ins for its arguments and its module, and records what it does.

No child with parameters or hooks is called, no real tensor is touched, and the first PyTorch
function outside the vocabulary ends the trace before it runs.
"""

from __future__ import annotations

import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CodeType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dsl_kernels.fusion import attributes, code, sizes, vocabulary
from dsl_kernels.fusion.attributes import Blank, Path, Spy
from dsl_kernels.fusion.batches import cuts_the_batch
from dsl_kernels.fusion.examples import SMALL_SIZES, Example, batch_rank
from dsl_kernels.fusion.patches import unpatched
from dsl_kernels.fusion.sizes import Shape, Size
from dsl_kernels.fusion.surroundings import Surroundings
from dsl_kernels.fusion.tape import MODULE, Kind, Layout, Mismatch, Step, Tape, map_leaves
from dsl_kernels.runtime import compat, signals

_MOST_STEPS = 200
_VALUE_READS = {"bool", "item", "tolist", "numpy", "any", "all", "isnan", "isinf", "isfinite"}


def trace(
    function: Callable[..., Any],
    module: nn.Module | None,
    examples: Sequence[Any],
    keywords: Sequence[str],
    known: Surroundings,
) -> tuple[Tape, list[Path]]:
    """The tape, and the attributes that were read. The last examples are passed as `keywords`.

    `known` is what the function's own code reaches, which the tape's settings leave out.
    """
    tracer = _Tracer(known)
    try:
        # Restores grad mode if the function stops with it changed.
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            tracer.run(function, module, examples, keywords)
        tracer.check_that_nothing_is_kept()
    except Exception as error:
        signals.reraise_if_from_handler(error)
        tracer.tape.refusal = tracer.tape.refusal or f"tracing it raised {type(error).__name__}"
    return tracer.tape, [path for path in tracer.paths if path not in tracer.called]


def call_child(module: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return compat.attribute_of(module, name)(*args, **kwargs)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


class _Tracer(TorchFunctionMode):
    def __init__(self, known: Surroundings) -> None:
        super().__init__()
        self._known, self._entered = known, set(known.functions)
        self.tape = Tape()
        self.paths: dict[Path, Any] = {}
        self.called: set[Path] = set()
        """Children that a plan calls as black boxes, so only their types need to be guarded."""
        self.size_readers: set[tuple[CodeType, int]] = set()
        self._tensors: dict[int, tuple[Tensor, Step]] = {}
        self._is_paused = False
        self._records_gradients = torch.is_grad_enabled()
        self._autocast = autocast_dtype("cuda")
        self._given: set[int] = set()
        self._is_on_cpu = True

    def run(
        self,
        function: Callable[..., Any],
        module: nn.Module | None,
        examples: Sequence[Any],
        keywords: Sequence[str],
    ) -> None:
        values = list(map(self._argument, examples))
        split = len(values) - len(keywords)
        args = values[:split] if module is None else [Spy(module, (), self), *values[:split]]
        with self:
            result = function(*args, **dict(zip(keywords, values[split:], strict=True)))
        if self.size_readers:
            self.refuse(sizes.DEPENDS)
        is_sequence = type(result) in (tuple, list)
        if not all(isinstance(each, Tensor) for each in (result if is_sequence else [result])):
            self.refuse("it returns something other than tensors")
        self.tape.result = map_leaves(self._recorded, result)

    def check_that_nothing_is_kept(self) -> None:
        references = [weakref.ref(tensor) for tensor, _ in self._tensors.values()]
        self._tensors.clear()
        self.paths = dict.fromkeys(self.paths)
        if any(each() is not None for each in references):
            self.refuse("it keeps a tensor that it does not return")

    def refuse(self, reason: str) -> NoReturn:
        self.tape.refusal = self.tape.refusal or reason  # The function may catch the error.
        raise Mismatch(reason)

    def attribute(self, owner: Any, path: Path) -> Any:
        if path not in self.paths:
            with self._paused():
                value = attributes.read(owner, path[-1:])
                if isinstance(value, Tensor):
                    step = self._add(Kind.ATTRIBUTE, ".".join(path), attributes.read, MODULE, path)
                    device = "cpu" if self._is_on_cpu else value.device  # A guess is on the CPU.
                    blank = Blank.of(value, device, Spy(value, path, self))
                    value = self._track(blank, step, is_given=True)
            self.paths[path] = value
            if isinstance(value, type):
                self.tape.settings += self._known.settings_of(value)
            else:
                self.enter(unpatched(value), type(owner))
        return self.paths[path]

    def enter(self, function: Any, owner: type) -> None:
        function = code.function_of(function)
        if code.is_users(function) and inspect.unwrap(function) not in self._entered:
            with self._paused():
                found = Surroundings(function, owner)
            self._entered.update(found.functions)
            self.tape.settings += found.settings
            if reason := found.side_effect or found.blind_spot:
                self.refuse(reason)

    def call(self, path: Path, child: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = ".".join(path)
        if not isinstance(child, nn.Module):
            self.refuse(f"it calls {name}")
        has_own_call = type(child).__call__ is not nn.Module.__call__
        if _is_stateless(child) and not (has_own_call or attributes.is_wrapped(child)):
            self.enter(type(child).forward, type(child))
            return type(child).forward(Spy(child, path, self), *args, **kwargs)
        if len(path) != 1 or not args or not isinstance(args[0], Tensor):
            self.refuse(f"it calls {name}")
        with self._paused():
            step = self._add(Kind.PROJECTION, name, call_child, MODULE, name, *args, **kwargs)
            # A stateless child stays guarded, so that it is traced into if its hooks are removed.
            if _is_stateless(child):
                self.tape.wrapped.add(step)
            else:
                self.called.add(path)
            width = getattr(child, "out_features", None)
            return self._track(_projected(args[0], width if type(width) is int else None), step)

    def size(self, function: Callable[..., int], *args: Any, is_derived: bool = True) -> Size:
        step = self._add(Kind.SIZE, "size", function, *args)
        step.result = function(*map_leaves(_concrete, args))
        return Size(step, self, is_derived=is_derived)

    def combine(self, function: Any, tensor: Tensor, size: Size) -> Tensor:
        """Applies a tensor's operator to a size, which PyTorch does not take for a number."""
        self._check_grad_mode()
        with self._paused():
            return self._operation(vocabulary.name_of(function), function, (tensor, size), {})

    def __torch_function__(
        self,
        function: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, name = dict(kwargs or {}), vocabulary.name_of(function)
        self.size_readers.discard(sizes.caller())
        if self._is_paused:
            return function(*args, **kwargs)
        if name in vocabulary.FIXED_FACTS or name == "dtype":
            if name == "dtype":
                self.tape.inspected.add(self._recorded(args[0]))
            return function(*args, **kwargs)
        if name in ("shape", "size"):
            shape, dim = self._shape(args[0]), [*args[1:], *kwargs.values()]
            return shape[dim[0]] if dim else shape
        if name in _VALUE_READS:
            self.refuse("it depends on a tensor's values")
        self._check_grad_mode(is_being_set=name == "set_grad_enabled")
        if name not in vocabulary.KINDS or "out" in kwargs:
            self.refuse(f"it uses {name}")
        return self._operation(name, function, tuple(args), kwargs)

    def _operation(
        self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        kind = Kind.OTHER if kwargs.get("rounding_mode") else vocabulary.KINDS[name]
        recorded = function
        if vocabulary.is_in_place(function, kwargs):
            self._check_that_it_is_private(args[0])
            recorded = functools.partial(_on_a_copy, function)
        step = self._add(kind, name, recorded, *args, **kwargs)
        args, kwargs = (
            map_leaves(_concrete, args),
            {key: map_leaves(_concrete, value) for key, value in kwargs.items()},
        )
        if kind is Kind.PROJECTION:
            if args[1].ndim != 2:
                self.refuse(f"it uses {name}")
            result = _projected(args[0], args[1].shape[0 if name == "linear" else 1])
        elif kind is Kind.LOSS:
            result = args[0].new_zeros(args[1].shape if kwargs.get("reduction") == "none" else ())
        elif name in vocabulary.DROPOUTS:
            result = args[0].clone()  # A real dropout would advance the job's RNG.
        else:
            result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            if kind is Kind.CAST and result.device != args[0].device:
                self.refuse("it moves a tensor to another device")
            return self._track(result, step)
        if not isinstance(result, tuple):
            self.refuse(f"it uses {name}")
        if name in ("split", "unbind"):  # The number of pieces tells the function a size.
            self.tape.inspected.add(step.sources[0])
        return tuple(
            self._track(each, self._add(kind, "piece", operator.getitem, step, index))
            for index, each in enumerate(result)
        )

    def _check_grad_mode(self, *, is_being_set: bool = False) -> None:
        if is_being_set or torch.is_grad_enabled() != self._records_gradients:
            self.refuse("it has a backward of its own, or leaves a part without gradients")

    def _check_that_it_is_private(self, target: Tensor) -> None:
        """Refuses an in-place op unless its target is an intermediate with no aliases."""
        memory = target.untyped_storage().data_ptr()
        sharing = [
            id(tensor)
            for tensor, _ in self._tensors.values()
            if tensor.untyped_storage().data_ptr() == memory
        ]
        if self._given.intersection(sharing):
            self.refuse("it overwrites an input")
        if len(sharing) > 1:
            self.refuse("it writes through a view")

    def _shape(self, tensor: Tensor) -> tuple[Any, ...]:
        step = self._recorded(tensor)
        self.tape.inspected.add(step)
        if step.kind is Kind.ATTRIBUTE:
            return tensor.shape
        # A slice of a small batch may be all of it, one row or empty, where a large one's is not.
        is_cut = any(map(cuts_the_batch, self.tape.between((), [step])))
        shape = Shape(
            self.size(sizes.size_of, tensor, dim, is_derived=is_cut)
            if size in SMALL_SIZES or (dim < batch_rank(tensor) and (size > 1 or is_cut))
            else size
            for dim, size in enumerate(tensor.shape)
        )
        self.tape.widths.append(tuple(None if type(each) is Size else each for each in shape))
        return shape

    def _argument(self, example: Any) -> Any:
        step = Step(Kind.ARGUMENT, "argument")
        self.tape.arguments.append(step)
        if isinstance(example, Example):
            self.tape.steps.append(step)
            self._is_on_cpu &= example.device.type == "cpu"
            return self._track(example.make(), step, is_given=True)
        if not attributes.is_constant(example):
            self.refuse(f"it is given a {type(example).__name__}")
        return example

    def _add(self, kind: Kind, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Step:
        if len(self.tape.steps) > _MOST_STEPS:
            self.refuse("it is too long")
        self.tape.is_enclosed |= autocast_dtype("cuda") != self._autocast
        self.tape.is_enclosed |= code.is_inside_a_block(_Tracer.run.__code__)
        keywords = {key: map_leaves(self._recorded, value) for key, value in kwargs.items()}
        call = function, map_leaves(self._recorded, args), keywords
        # Reuse an identical step, since a helper may prepare the same table twice.
        if kind in (Kind.SIZE, Kind.CAST, Kind.MOVE):
            for step in self.tape.steps:
                if (step.function, step.args, step.kwargs) == call:
                    return step
        self.tape.steps.append(Step(kind, name, *call))
        return self.tape.steps[-1]

    def _track(self, tensor: Tensor, step: Step, *, is_given: bool = False) -> Tensor:
        step.result = Layout.of(tensor)
        self._tensors[id(tensor)] = tensor, step
        if is_given:
            self._given.add(id(tensor))
        return tensor

    def _recorded(self, leaf: Any) -> Any:
        if type(leaf) is Size:
            return leaf.step
        if type(leaf) is Spy:
            self.refuse("it hands an object of its own to another function")
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) not in self._tensors:
            self.refuse("it uses a tensor that is neither an argument nor an attribute")
        return self._tensors[id(leaf)][1]

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False


def _concrete(leaf: Any) -> Any:
    return leaf.step.result if type(leaf) is Size else leaf


def _projected(x: Tensor, width: int | None) -> Tensor:
    dtype = autocast_dtype(x.device.type) or x.dtype
    return x.new_zeros((*x.shape[:-1], width or x.shape[-1]), dtype=dtype)


def _is_stateless(module: nn.Module) -> bool:
    return not [*module.children(), *module.parameters(), *module.buffers()]


def _on_a_copy(function: Any, target: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return function(target.clone(), *args, **kwargs)

"""Records on a tape what a function does to its tensors, which are small zeros here."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dsl_kernels.fusion import batches, examples, symbols
from dsl_kernels.fusion.batches import Batch
from dsl_kernels.fusion.guards import Guards, is_constant
from dsl_kernels.fusion.simulation import Simulation, autocast_dtype
from dsl_kernels.fusion.spies import Outer, Ranked, StandIn, Traced, subject
from dsl_kernels.fusion.substitutes import HubCall
from dsl_kernels.fusion.symbols import Scalar, Size
from dsl_kernels.fusion.tape import (
    Action,
    Call,
    Kind,
    Layout,
    Mismatch,
    Shape,
    Tape,
    leaves_of,
    map_leaves,
)
from dsl_kernels.runtime import compat

_CPU = torch.device("cpu")


class Recorder:
    """`device_type` is None for a guessed call, whose tensors are all taken to be on the CPU."""

    most_actions = 200
    unrolls = False
    """Whether sizes are plain numbers, so that the code may loop over them."""

    def __init__(self, batch: Batch, kinds: Mapping[str, Kind], device_type: str | None) -> None:
        self.tape, self.guards, self.batch, self.kinds = Tape(), Guards(), batch, kinds
        self.hub_calls: list[HubCall] = []
        self.builtins: Mapping[Any, Callable[..., Any]] = {}
        """What the code gets in the place of some of Python's functions."""
        self.patches: Mapping[Any, Callable[..., Any]] = {}
        """For each function that is fused by itself, what a generated function may call."""
        self.autocasts = 0
        """How many of the function's own autocast blocks are open."""
        self._is_guess, self._device_type = device_type is None, device_type or "cpu"
        self._autocast = autocast_dtype(self._device_type)
        self._simulation = Simulation(is_frugal=not self.unrolls)
        self._tensors: list[Traced] = []
        self._devices: dict[Action, torch.device] = {}
        self._passed: list[Action] = []
        self._has_read_devices = self._is_placed = False

    def given(self, outer: Outer) -> Traced:
        """A tensor from outside. It is guarded, and joins the tape, when it is first used."""
        kind = Kind.ARGUMENT if outer.is_passed else Kind.HELD
        action = Action(kind, outer.label, source=outer.source)
        self._passed += [action] * outer.is_passed
        return Traced(action, None, outer)  # type: ignore[arg-type]

    def scalar(self, value: Any, source: str) -> Scalar:
        self._check_length()
        self.tape.actions.append(Action(Kind.NUMBER, "number", source=source, result=value))
        return Scalar(self.tape.actions[-1], self)

    def size(self, function: Callable[..., int], *args: Any) -> Size:
        action = self._add(Kind.NUMBER, "size", function, args, {})
        action.result = function(*map_leaves(_concrete, args))
        return Size(action, self)

    def inspect(self, traced: Traced, *, device: bool = False) -> Tensor:
        """The zeros, from which the function is to learn the dtype, the rank or the device."""
        self._use(traced)
        self.tape.inspected.add(traced.action)
        if device:
            self._has_read_devices = True
        return traced.zeros

    def shape(self, traced: Traced) -> Shape:
        zeros, action = self.inspect(traced), traced.action
        if action.kind is Kind.HELD:
            return Shape(zeros.shape)
        # A slice of a small batch may be all of it, one row or empty, where a large one's is not.
        is_cut = any(map(batches.may_cut_the_batch, self.tape.between((), [action])))
        shape: list[Any] = []
        for dim, size in enumerate(zeros.shape):
            if action.kind is Kind.ARGUMENT:
                is_batch = dim in self.batch.dims[action]
            else:
                is_leading = dim < examples.batch_rank(zeros)
                is_batch = size in examples.SMALL_SIZES or (is_leading and (size > 1 or is_cut))
            if is_batch:
                shape.append(self.size(symbols.size_of, traced, dim))
                shape[-1].is_derived = is_cut
            else:
                shape.append(size)
                self.batch.revealed.add((action, dim))
        return Shape(shape)

    def operation(
        self,
        name: str,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        overwrites: bool,
    ) -> Any:
        kind = Kind.OTHER if kwargs.get("rounding_mode") else self.kinds[name]
        action = self._add(kind, name, function, args, kwargs)
        action.is_in_place = overwrites
        if kind is Kind.CAST and any(
            type(each) is not torch.dtype for each in action.leaves[1:]
        ):  # It may name a device.
            self._has_read_devices = True
        if overwrites and not self.unrolls:
            self._check_that_it_is_private(args[0])
        result = self._run(action, args, kwargs)
        if overwrites:
            args[0].action, action.result = action, Layout.of(args[0].zeros)
            return args[0]
        if isinstance(result, tuple):
            self.tape.inspected.add(action.operands[0])  # The number of pieces tells a size.
            pieces = tuple(
                self._track(
                    each, self._add(kind, "piece", operator.getitem, (action, at), {}), args
                )
                for at, each in enumerate(result)
            )
            return Ranked(*pieces) if name in ("max", "topk", "sort") else pieces
        if not isinstance(result, Tensor):
            raise Mismatch(f"it uses {name}")
        first = args[0] if args and type(args[0]) is Traced else None
        if kind is Kind.CAST and first and result.device != first.zeros.device:
            raise Mismatch("it moves a tensor to another device")
        if (
            first and result is first.zeros and not first.is_guess
        ):  # Such as a cast to its own dtype.
            first.action, action.result = action, Layout.of(result)
            return first
        return self._track(result, action, (args, *kwargs.values()))

    def child(
        self, outer: Outer, args: tuple[Any, ...], kwargs: dict[str, Any], is_wrapped: bool
    ) -> Traced:
        """A child that is not run. Unless it tells its width, it is guessed to be square."""
        own = vars(outer.value)
        width = own.get("out_features", own.get("nf"))  # The second is that of GPT-2's `Conv1D`.
        shape_of = functools.partial(_with_width, width if type(width) is int else None)
        action = self._add(Kind.CHILD, outer.label, shape_of, args, kwargs)
        action.source = outer.source
        if is_wrapped:
            self.tape.wrapped.add(action)
        traced = self._track(self._run(action, args, kwargs), action, ())
        traced.is_guess = True
        return traced

    def note_hub_layer(
        self, module: nn.Module, forward: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        def zeros(leaf: Any) -> Any:
            return (
                self._use(subject(leaf)).zeros if type(leaf) is StandIn else symbols.concrete(leaf)
            )

        named = {key: map_leaves(zeros, value) for key, value in kwargs.items()}
        self.tape.has_substitutes = True
        self.hub_calls.append(HubCall(module, forward, map_leaves(zeros, tuple(args)), named))

    def nested(self, function: Any, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """`run()` traces a call of the function, which is noted if the function has a patch."""

        def recorded(leaf: Any) -> Any:
            return self._recorded(subject(leaf) if type(leaf) is StandIn else leaf)

        is_noted = function in self.patches and all(
            type(each) is StandIn or symbols.is_symbol(each) or is_constant(each)
            for each in leaves_of((tuple(args), *kwargs.values()))
        )
        if not is_noted:
            return run()
        named = {key: map_leaves(recorded, value) for key, value in kwargs.items()}
        given, start = map_leaves(recorded, tuple(args)), len(self.tape.actions)
        found = map_leaves(recorded, result := run())
        added = {each for each in self.tape.actions[start:] if each.function}
        self.tape.calls.append(Call(self.patches[function], given, named, found, added))
        return result

    def finish(self, result: Any) -> None:
        def recorded(leaf: Any) -> Any:
            if type(leaf) is not StandIn and not is_constant(leaf):
                raise Mismatch("it returns something other than tensors")
            return self._recorded(subject(leaf)) if type(leaf) is StandIn else leaf

        self.tape.result = map_leaves(recorded, result)
        self.tape.arguments = [each for each in self._passed if each.result]
        if not self._is_guess:
            self.tape.device = next(iter(self._devices.values()), None)
        self._tensors.clear()
        self.batch.resize(self.tape, self._devices)

    def guard_devices(self) -> None:
        for action, device in self._devices.items() if not self._is_guess else ():
            self.guards.require(f"{action.source}.device == {self.guards.constant(device)}")

    def guard_assumptions(self) -> None:
        """Adds the guards that only a finished tape shows the need for."""
        if self._has_read_devices:
            self.guard_devices()
        for number in self.tape.actions:
            if number in self.tape.assumed and number.source:
                self.guards.equal(number.source, number.result)
        with self.guards.of_modes():
            self._guard_modes()

    def _guard_modes(self) -> None:
        guards, device_type = self.guards, self._device_type
        is_enabled = f"{guards.constant(torch.is_autocast_enabled)}({device_type!r})"
        if self._autocast is None:
            guards.require(
                f"{guards.constant(compat.is_any_autocast_enabled)}() and {is_enabled}", False
            )
        else:
            guards.require(is_enabled)
            source = f"{guards.constant(torch.get_autocast_dtype)}({device_type!r})"
            guards.identical(source, self._autocast)
        if any(map(_takes_default_dtype, self.tape.actions)):
            source = f"{guards.constant(torch.get_default_dtype)}()"
            guards.identical(source, torch.get_default_dtype())

    def _use(self, traced: Traced) -> Traced:
        if traced.zeros is not None or traced.outer is None:
            return traced
        action, real, guards = traced.action, traced.outer.value, self.guards
        device = self._devices[action] = _CPU if self._is_guess else real.device
        guards.identical(f"{action.source}.dtype", real.dtype)
        # One device is enough, since a kernel declines tensors that are on several.
        if not (self._is_guess or self._is_placed) and device.type == self._device_type:
            guards.require(f"{action.source}.is_{device.type}")
            self._is_placed = True
        if action.kind is Kind.ARGUMENT:
            action.result = self.batch.shrink(action, real)
            self.batch.guard(action, real, guards)
            traced.zeros = examples.zeros(action.result, device)
        else:
            guards.require(f"{action.source}.shape == {guards.constant(real.shape)}")
            traced.zeros = examples.blank(Layout.of(real), device)
            action.result = Layout.of(traced.zeros)
        self._simulation.given(traced.zeros)
        self._tensors.append(traced)
        self.tape.actions.append(action)
        return traced

    def _run(self, action: Action, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = leaves_of((args, *kwargs.values()))
        values = {each.action: each.zeros for each in given if type(each) is Traced}
        return self._simulation.run(
            action, lambda x: values.get(x, x.result) if type(x) is Action else x
        )

    def _check_that_it_is_private(self, target: Traced) -> None:
        """Refuses an in-place op unless its target is an intermediate with no aliases."""
        sharing = [each for each in self._tensors if compat.is_alias_of(each.zeros, target.zeros)]
        if any(each.outer for each in sharing):
            raise Mismatch("it overwrites an input")
        if len(sharing) > 1:
            raise Mismatch("it writes through a view")

    def _add(
        self, kind: Kind, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Action:
        actions = self.tape.actions
        self._check_length()
        keywords = {key: map_leaves(self._recorded, value) for key, value in kwargs.items()}
        call = function, map_leaves(self._recorded, args), keywords
        # Reuse an identical action, since a helper may prepare the same table twice.
        if kind in (Kind.NUMBER, Kind.CAST, Kind.MOVE) and not self.unrolls:
            for action in actions:
                if (action.function, action.args, action.kwargs) == call:
                    return action
        is_enclosed = autocast_dtype(self._device_type) != self._autocast
        actions.append(Action(kind, name, *call, is_enclosed=is_enclosed))
        return actions[-1]

    def _check_length(self) -> None:
        if len(self.tape.actions) > self.most_actions:
            raise Mismatch("it is too long")

    def _track(self, zeros: Tensor, action: Action, inputs: Any) -> Traced:
        is_guess = any(type(each) is Traced and each.is_guess for each in leaves_of(inputs))
        action.result = Layout.of(zeros)
        self._tensors.append(Traced(action, zeros, is_guess=is_guess))
        return self._tensors[-1]

    def _recorded(self, leaf: Any) -> Any:
        if type(leaf) is Traced:
            return self._use(leaf).action
        return leaf.action if symbols.is_symbol(leaf) else leaf


def _concrete(leaf: Any) -> Any:
    return leaf.zeros if type(leaf) is Traced else symbols.concrete(leaf)


def _with_width(width: int | None, shape: torch.Size) -> tuple[int, ...]:
    return *shape[:-1], width or shape[-1]


def _takes_default_dtype(action: Action) -> bool:
    if action.kind in (Kind.ARGUMENT, Kind.HELD, Kind.CAST) or type(action.result) is not Layout:
        return False
    dtypes = (each.result.dtype for each in action.operands if each.result)
    is_made = action.name != "piece" and not any(each.is_floating_point for each in dtypes)
    return is_made and action.result.dtype.is_floating_point

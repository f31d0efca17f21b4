"""Keeps a call on one route when an activation checkpoint runs it for the second time.

Between the two passes an `enabled()` block may have closed, or a background compile may have
finished. A change of route would then do harm in two ways:

- A non-reentrant checkpoint pairs saved tensors by position, and our autograd node may save other
  tensors than stock's. Such a call is identified by how many tensors were saved before it.
- Our kernels draw different random numbers from stock's. Every kind of checkpoint restores the
  generator, so a call that draws random numbers is identified by the generator's state.

A call's first-pass route is remembered as a "pin". Only calls that our kernels served are pinned. A
first pass may have run before any hook was installed, so a call with no pin must mean stock.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch

from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import tensors
from dsl_kernels.runtime.dispatch.router import KernelUnavailable, Route, Router
from dsl_kernels.runtime.op import CallerError
from dsl_kernels.runtime.reporting import stats
from dsl_kernels.runtime.settings import Switch

T = TypeVar("T")

_FIRST_PASS_WAS_STOCK = Decline("a checkpoint is recomputing a call that stock served")
NOT_ROUTED = Route(stats.Tally())
_MOST_DRAWS = 1 << 14  # Far more than the random calls that can be waiting for their backward.


class _Pin(NamedTuple):
    signature: Hashable
    route: Route


_by_position: WeakKeyDictionary[Any, dict[tuple[Router, int], _Pin]] = WeakKeyDictionary()
_routed: WeakKeyDictionary[Any, set[tuple[Router, int]]] = WeakKeyDictionary()
_by_draw: OrderedDict[tuple[Router, Hashable], _Pin] = OrderedDict()
_values_by_position: WeakKeyDictionary[Any, dict[Hashable, Any]] = WeakKeyDictionary()
_values_by_draw: OrderedDict[Hashable, Any] = OrderedDict()


def as_in_first_pass(value: T, name: Hashable, draws_on: torch.device | None) -> T:
    """Return `value`, or during a recomputation, the value that this call had in the first pass.

    A compiled function has a graph for each state of the switch, and this chooses between them.
    `draws_on` is the device on which that function may draw random numbers, or None if it draws
    none.
    """
    saving = compat.saved_tensor_hooks(True)
    if saving and (position := compat.checkpoint_position(saving[0])):
        values, key = _values_by_position.setdefault(position.frame, {}), (name, position.saved)
        if not position.is_recomputing:
            values[key] = value
        return values.get(key, value)
    if draws_on is None:
        return value
    draw = name, _generator_state(draws_on)
    if compat.graph_task_id() != -1:
        return _values_by_draw.get(draw, value)
    _values_by_draw[draw] = value
    _values_by_draw.move_to_end(draw)
    if len(_values_by_draw) > _MOST_DRAWS:
        _values_by_draw.popitem(last=False)
    return value


def route(
    router: Router,
    is_on: bool,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    use_rules: bool = True,
) -> Route:
    """The route for a call of an op that has a backward. `is_on` is what the switches say."""
    saving = compat.saved_tensor_hooks(False)
    is_random = router.is_random is not None and bool(router.is_random(*args, **kwargs))
    if saving is None and not is_random:
        return router.find(args, kwargs, use_rules)[1] if is_on else NOT_ROUTED

    inputs = tensors.among(args, kwargs)
    saves = saving is not None and tensors.need_gradients(inputs)
    position = compat.checkpoint_position(saving[0]) if saves else None
    draw = (router, _generator_state(inputs[0].device)) if is_random else None

    if position and position.is_recomputing:
        pin = _by_position.get(position.frame, {}).get((router, position.saved))
        return _repeat(router, pin, is_on, is_random, args, kwargs, use_rules).route
    if draw and compat.graph_task_id() != -1:
        pin, draw = (
            _repeat(router, _by_draw.get(draw), is_on, is_random, args, kwargs, use_rules),
            None,
        )
    else:
        pin = _Pin(*router.find(args, kwargs, use_rules)) if is_on else _Pin(None, NOT_ROUTED)
        if draw:
            _by_draw.pop(draw, None)  # The job may have seeded the generator again.
    return _noting(router, pin, position, draw)


def was_on(router: Router, is_on: bool) -> bool:
    """Whether routing was on in the first pass, for a fallback that differs from stock."""
    saving = None if compat.CHECKPOINTS.missing else compat.saved_tensor_hooks(False)
    position = saving and compat.checkpoint_position(saving[0])
    if not position:
        return is_on
    if is_on and not position.is_recomputing:
        _routed.setdefault(position.frame, set()).add((router, position.saved))
    return (router, position.saved) in _routed.get(position.frame, ())


def _noting(
    router: Router,
    pin: _Pin,
    position: compat.CheckpointPosition | None,
    draw: tuple[Router, Hashable] | None,
) -> Route:
    """The pin's route, wrapped to store the pin after a successful launch.

    If the launch raises, stock serves the call, so no pin is stored.
    """
    launch = pin.route.launch
    if launch is None or not (position or draw):
        return pin.route

    def launch_and_note(*args: Any, **kwargs: Any) -> Any:
        result = launch(*args, **kwargs)
        router.has_pins = True
        if position:
            _by_position.setdefault(position.frame, {})[router, position.saved] = pin
        if draw:
            _by_draw[draw] = pin
            if len(_by_draw) > _MOST_DRAWS:
                _by_draw.popitem(last=False)
        return result

    return Route(pin.route.tally, launch_and_note, pin.route.spec)


def _repeat(
    router: Router,
    pin: _Pin | None,
    is_on: bool,
    is_random: bool,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    use_rules: bool,
) -> _Pin:
    """The route of the first pass, whatever the switches say now."""
    if pin is None:
        return _Pin(None, router.decline(_FIRST_PASS_WAS_STOCK) if is_on else NOT_ROUTED)
    # The signature may differ from the first pass's: a reentrant checkpoint's first pass needs no
    # gradients, and offloading may change strides.
    key, found = router.key(args, kwargs, use_rules), pin.route
    if key != pin.signature:
        found = router.find(args, kwargs, use_rules, Switch("enabled"))[1]
    if (launch := found.launch) is None:
        if is_random:
            raise KernelUnavailable(
                f"a checkpoint cannot recompute {router.op.public_name} with the random numbers "
                "of its first pass, since no kernel serves the call with gradients"
            )
        return _Pin(key, found)

    def launch_or_raise(*args: Any, **kwargs: Any) -> Any:
        try:
            return launch(*args, **kwargs)
        except CallerError:
            raise
        # Stock must not take over here, and a checkpoint stops its recomputation early by raising.
        except Exception as error:
            raise CallerError from error

    return _Pin(key, Route(found.tally, launch_or_raise, found.spec))


def _generator_state(device: torch.device) -> Hashable:
    if device.type == "cpu":
        return hash(bytes(torch.get_rng_state().tolist()))
    if torch.cuda.is_current_stream_capturing():
        # The offset cannot be read during a CUDA graph capture, and all of a capture's calls take
        # one route.
        return device
    generator = torch.cuda.default_generators[device.index]
    return device, generator.initial_seed(), generator.get_offset()

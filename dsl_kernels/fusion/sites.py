"""A function that matched a pattern, and the plan for each way in which it is called.

A function may branch on a dtype, a rank or an attribute, so a plan holds only for the calls and
the modules that agree in all that its trace could see. Any other call is traced anew.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsl_kernels import Decline
from dsl_kernels.fusion import attributes, batches, code
from dsl_kernels.fusion.attributes import Path, facts
from dsl_kernels.fusion.examples import Example, resized, shrunk
from dsl_kernels.fusion.patterns import Pattern, Plan
from dsl_kernels.fusion.resuming import Resumed
from dsl_kernels.fusion.surroundings import Reader, Surroundings
from dsl_kernels.fusion.tape import Mismatch, Tape
from dsl_kernels.fusion.tracing import autocast_dtype, trace
from dsl_kernels.fusion.vocabulary import SPLITS
from dsl_kernels.runtime import compat, signals
from dsl_kernels.runtime.dispatch import switches, tensors

DEVICE_TYPE = "cuda"
_MOST_TRACES, _MOST_SIGNATURES, _MOST_ELEMENTS = 128, 1024, 1 << 23
_WIDEST_GUESS = 1 << 15


class Miss(NamedTuple):
    reason: str
    is_near: bool = False
    is_whole: bool = False
    """Whether the trace ran to the end. If so, this miss's reason is preferred in the report."""


class _Verdict(NamedTuple):
    """What a trace found. It holds while the tape's settings are as they were."""

    found: Plan | Miss
    settings: list[tuple[Reader, Any]]

    def is_stale(self) -> bool:
        return any(facts(read()) != value for read, value in self.settings)


@dataclass
class _Memo:
    """Cached plans. A trace that reads a new attribute replaces the memo, so it needs no lock."""

    paths: tuple[Path, ...] = ()
    by_signature: dict[Hashable, _Verdict] = field(default_factory=dict)
    by_example: dict[Hashable, _Verdict] = field(default_factory=dict)


class Site:
    """A function and its plans. All modules of one class share a site.

    `owner` is that class, or None for a plain function.
    """

    def __init__(self, pattern: Pattern, function: Callable[..., Any], owner: type | None) -> None:
        self.pattern, self.function = pattern, function
        self._arguments = code.required_arguments(function) - (owner is not None)
        self._known = Surroundings(function, owner)
        self._router = switches.router_of(pattern.op)
        self._memos, self._traces = defaultdict[Hashable, _Memo](_Memo), 0

    def guess(self, module: nn.Module | None) -> Plan | Miss:
        """Whether the function matches, before any call has been seen."""
        best = Miss("it takes other arguments")
        with torch.inference_mode(False), torch.enable_grad():
            for examples in self._guesses(module):
                self._traces = 0
                if isinstance(found := self._judge(module, examples, ()).found, Plan):
                    return found
                best = max(best, found, key=lambda miss: (miss.is_near, miss.is_whole))
        return best

    def as_method(self) -> Callable[..., Any]:
        def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            result = self.serve(module, args, kwargs)
            if result is None:
                return self.function(module, *args, **kwargs)
            return self.function(result, *args, **kwargs) if type(result) is Resumed else result

        return method

    def serve(
        self, module: nn.Module | None, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Runs the call's plan and returns its result, or returns None if the call has no plan."""
        given = (*args, *kwargs.values()) if kwargs else args
        if not _are_ordinary(given):
            return None
        memo = self._memos[_classes(module)]
        try:
            signature = *map(facts, given), *kwargs, self._state(module, memo)
        except RuntimeError:  # A nested or a compressed tensor has no strides.
            return None
        verdict = memo.by_signature.get(signature)
        if verdict is None or (verdict.settings and verdict.is_stale()):
            verdict = self._judge(module, shrunk(given), tuple(kwargs))
            if len(memo.by_signature) >= _MOST_SIGNATURES:
                memo.by_signature.clear()
            memo.by_signature[signature] = verdict
        if type(found := verdict.found) is Plan:
            return found.run(module, given)
        if not self._router.off:
            why = Decline(f"a fused layer ran its own code, because {found[0]}")
            self._router.decline(why).tally.count += 1
        return None

    def _guesses(self, module: nn.Module | None) -> Iterator[tuple[Any, ...]]:
        """Yields guessed calls to trace.

        The first traces show which integer attributes the code reads. Later guesses try each of
        those as a row's width.
        """
        yield from self.pattern.examples(module, self._arguments, [])
        values = (attributes.read(module, path) for path in self._memos[_classes(module)].paths)
        if sizes := [each for each in values if type(each) is int and 1 < each <= _WIDEST_GUESS]:
            yield from self.pattern.examples(module, self._arguments, sizes)

    def _state(self, module: nn.Module | None, memo: _Memo) -> Hashable:
        state: list[Hashable] = [torch.is_grad_enabled(), autocast_dtype(DEVICE_TYPE)]
        for path in memo.paths:
            state.append(facts(attributes.read(module, path)))
        for read in self._known.settings:
            state.append(facts(read()))
        return tuple(state)

    def _judge(
        self, module: nn.Module | None, examples: Sequence[Any], keywords: Sequence[str]
    ) -> _Verdict:
        if self._known.side_effect:
            return _Verdict(Miss(self._known.side_effect, self.pattern.is_near(Tape())), [])
        if any(type(each) is Example and each.size > _MOST_ELEMENTS for each in examples):
            return _Verdict(Miss("its rows are too long to trace"), [])
        memo = self._memos[classes := _classes(module)]
        call = *(each if type(each) is Example else facts(each) for each in examples), *keywords
        verdict = memo.by_example.get((call, self._state(module, memo)))
        if verdict and not verdict.is_stale():
            return verdict
        if self._traces >= _MOST_TRACES:
            return _Verdict(Miss("its arguments or attributes keep changing"), [])
        self._traces += 1
        tape, paths = trace(self.function, module, examples, keywords, self._known)
        found: Plan | Miss
        try:
            if refusal := tape.refusal or self._known.blind_spot:
                raise Mismatch(refusal)
            found = self.pattern.match(tape)
            if tape.widths or tape.names() & SPLITS:
                others = [*map(resized, examples)]
                other, _ = trace(self.function, module, others, keywords, self._known)
                batches.check_against(tape, other)
        except Exception as error:
            signals.reraise_if_from_handler(error)
            reason = str(error) if isinstance(error, Mismatch) else "its steps are unusual"
            found = Miss(reason, self.pattern.is_near(tape), not tape.refusal)
        if not set(paths).issubset(memo.paths):
            memo = self._memos[classes] = _Memo(tuple(dict.fromkeys([*memo.paths, *paths])))
        verdict = _Verdict(found, [(read, facts(read())) for read in tape.settings])
        memo.by_example[call, self._state(module, memo)] = verdict
        return verdict


def _classes(module: nn.Module | None) -> Hashable:
    """What picks a memo. An attribute that one class stores may be a getter's result in another."""
    if module is None:
        return None
    return type(module), *map(type, compat.children_of(module).values())


def _are_ordinary(arguments: Sequence[Any]) -> bool:
    """Whether a tensor is on the GPU, and nothing is watching or transforming the call."""
    is_on_device = False
    for each in arguments:
        if type(each) is Tensor:
            is_on_device = is_on_device or is_served(each)
        elif isinstance(each, Tensor):
            return False
    return is_on_device and tensors.are_plain(()) and not compat.under_transform()


def is_served(tensor: Tensor) -> bool:
    return tensor.is_cuda


if not compat.HOOKS.missing:
    compat.hide_from_dynamo(Site.serve)

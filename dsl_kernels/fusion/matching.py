"""The site of a function in which a pattern replaces some of the actions."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from dsl_kernels.fusion import code, nesting, readers, sites, substitutes, vocabulary
from dsl_kernels.fusion.examples import CALLER, Example
from dsl_kernels.fusion.guards import STALE, Guarded, Guards
from dsl_kernels.fusion.patterns import Pattern, is_stateless
from dsl_kernels.fusion.resuming import resume
from dsl_kernels.fusion.rewriting import Rewrite, Writer
from dsl_kernels.fusion.sandbox import Sandbox
from dsl_kernels.fusion.sites import (
    TRIED_WHEN_FULL,
    Outcome,
    Site,
    Verdict,
    is_capturing,
    reason_of,
    tensors_in,
)
from dsl_kernels.fusion.tape import Mismatch, Needless, map_leaves
from dsl_kernels.fusion.tracing import Recorder
from dsl_kernels.runtime import compat

_WIDEST_GUESS = 1 << 15
_MOST_REFUSALS = 4


class _Attempt(NamedTuple):
    recorder: Recorder
    verdict: Verdict
    body: list[str]
    """If the trace matches, the lines that are to serve the call."""
    rewrite: Rewrite | None
    is_needless: bool


class PatternSite(Site):
    """`owner` is the function's class, if any. `hub` is the Hub kernel in its place, if any."""

    def __init__(
        self, pattern: Pattern, function: Any, owner: type | None, hub: Any | None = None
    ) -> None:
        super().__init__(pattern.op, function)
        self.pattern, self._hub, self._is_method = pattern, hub, owner is not None
        self._arguments = code.required_arguments(function) - (owner is not None)
        self._words = code.words(function, owner)
        self._guesses = defaultdict[Any, list[Guarded]](list)
        self._refusals = Counter[str]()
        self.callees: Mapping[Any, Callable[..., Any]] = {}
        """The patch of each fused function that this one may call."""

    def guess(self, module: nn.Module | None) -> Verdict:
        """`module` has the method, or calls the function."""
        best, sizes = Verdict(False, "it takes other arguments"), dict[int, None]()
        with torch.inference_mode(False), torch.enable_grad(), compat.DisableTorchFunction():
            for examples in self._examples(module, sizes):
                if (found := self._guess(module, examples)).is_match:
                    return found
                sizes |= dict.fromkeys(each for each in found.integers if 1 < each <= _WIDEST_GUESS)
                best = max(best, found, key=lambda x: (x.is_near, x.is_whole, not x.has_raised))
        return best

    def _examples(self, module: nn.Module | None, sizes: dict[int, None]) -> Iterator[Any]:
        """Guessed calls. The later ones try each integer that the first ones read as a width."""
        yield from self.pattern.examples(module, self._arguments, [])
        if sizes:
            yield from self.pattern.examples(module, self._arguments, list(sizes))

    def _guess(self, caller: nn.Module | None, examples: tuple[Any, ...]) -> Verdict:
        def made(leaf: Any) -> Any:
            return leaf.make() if type(leaf) is Example else caller if leaf is CALLER else leaf

        args, module = map_leaves(made, examples), caller if self._is_method else None
        for known in self._guesses[examples]:
            if (verdict := known(module, args, {})) is not STALE:
                return verdict
        recorder, verdict, *_ = self._attempt(module, args, {}, None)
        if not verdict.is_match:
            recorder.tape.words = _words_of(module, self._words)
            verdict = verdict._replace(
                is_near=self.pattern.is_near(recorder.tape), has_raised=recorder.tape.has_raised
            )
        guards = recorder.guards
        self._guesses[examples][TRIED_WHEN_FULL:] = []
        self._guesses[examples].insert(0, guards.compile([f"return {guards.constant(verdict)}"]))
        return verdict

    def _traced(self, module: Any, args: Any, kwargs: Any) -> Outcome | None:
        with compat.DisableTorchFunction():
            attempt = self._attempt(module, args, kwargs, sites.DEVICE_TYPE)
        recorder, verdict, body, rewrite, is_needless = attempt
        reason, guards = verdict.detail, recorder.guards
        if self.pattern.is_too_small:
            guards.exits.append(f"{guards.constant(self.pattern.is_too_small)}(args, kwargs)")
        if is_needless:
            return Outcome(guards, ["return DECLINED"], is_match=False)
        if rewrite and rewrite.unread:
            is_read = readers.are_read(rewrite.unread)
            guards.require(f"{guards.constant(readers.are_read)}({rewrite.unread})", is_read)
            if is_read:
                return self._declining(guards, "its caller or a hook may read all that it returns")
        if rewrite:
            if recorder.hub_calls and is_capturing():
                return None
            try:
                for call in recorder.hub_calls:
                    substitutes.check(call)
                return Outcome(guards, body, is_match=True)
            except Exception as error:
                reason = reason_of(error, "its steps are unusual")
        recorder.guard_devices()
        if self.pattern.is_part and recorder.tape.refusal:
            self._refusals[reason] += 1
            if self._refusals[reason] > _MOST_REFUSALS:
                guards = _of_kinds(args, kwargs)
        return self._declining(guards, reason)

    def _attempt(self, module: Any, args: Any, kwargs: Any, device_type: str | None) -> _Attempt:
        """The first way to shrink the call that settles it, or else the likeliest."""
        kinds = {**vocabulary.KINDS, **self.pattern.vocabulary}
        batches = self.pattern.batches(tensors_in(args, kwargs))
        tried = (
            self._judge(Recorder(x, kinds, device_type), module, args, kwargs) for x in batches
        )
        if (first := next(tried)).rewrite or first.is_needless:
            return first
        return next((each for each in tried if each.rewrite), first)

    def _judge(
        self, recorder: Recorder, module: nn.Module | None, args: Any, kwargs: Any
    ) -> _Attempt:
        pattern, tape, body = self.pattern, recorder.tape, list[str]()
        tape.function, recorder.patches = self.function, self.callees
        sandbox = Sandbox(recorder, pattern.enters)
        try:
            recorder.finish(sandbox.run(self.function, module, args, kwargs, self._hub))
        except Exception as error:
            tape.refusal = reason_of(error, f"tracing it raised {type(error).__name__}")
            tape.has_raised = not isinstance(error, Mismatch)
        integers = tuple(sandbox.integers)
        sandbox.close()
        try:
            if tape.refusal:
                raise Mismatch(tape.refusal)
            nesting.delegate(tape)
            rewrite = pattern.match(tape)
            writer = Writer(tape, rewrite, recorder.guards)
            body += writer.lines(functools.partial(resume, self.function))
            attempt = _Attempt(recorder, Verdict(True, rewrite.form), body, rewrite, False)
        except Exception as error:
            reason = reason_of(error, "its steps are unusual")
            verdict = Verdict(False, reason, is_whole=not tape.refusal, integers=integers)
            attempt = _Attempt(recorder, verdict, [], None, isinstance(error, Needless))
        recorder.guard_assumptions()
        return attempt


def _of_kinds(args: Any, kwargs: Any) -> Guards:
    """Guards for all the calls that have arguments of these classes, in this grad mode.

    Code that updates a cache is refused at each step, and never meets the same guards twice.
    """
    guards = Guards()
    guards.equal(f"{guards.constant(torch.is_grad_enabled)}()", torch.is_grad_enabled())
    kinds = [*map(type, (*args, *kwargs.values()))]
    guards.require(f"[*map(type, (*args, *kwargs.values()))] == {guards.constant(kinds)}")
    return guards


def _words_of(module: nn.Module | None, words: set[str]) -> set[str]:
    """`words`, those of the activations that they name, and the classes of the other children."""
    members = {**vars(module), **dict(module.named_children())} if module is not None else {}
    found = set(words)
    for member in filter(callable, map(members.get, words)):
        if isinstance(member, nn.Module) and not is_stateless(member):
            found.add(type(member).__name__)
        else:
            function: Any = type(member).forward if isinstance(member, nn.Module) else member
            found |= {*code.own_words(function), *code.words(function)}
            found.add(getattr(function, "__name__", ""))
    return found

"""A function that matched a pattern, and a generated function for each way in which it is called.

A function may branch on a dtype, a rank or an attribute, so what a trace found holds only for the
calls that pass its guards. Any other call is traced anew.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsl_kernels import Decline
from dsl_kernels.fusion import code, passes, substitutes, vocabulary
from dsl_kernels.fusion.batches import Batch
from dsl_kernels.fusion.examples import Example
from dsl_kernels.fusion.guards import DECLINED, STALE, Guarded, Guards
from dsl_kernels.fusion.patches import Patch
from dsl_kernels.fusion.patterns import Pattern, is_stateless
from dsl_kernels.fusion.resuming import resume
from dsl_kernels.fusion.rewriting import Writer
from dsl_kernels.fusion.sandbox import Sandbox
from dsl_kernels.fusion.tape import Mismatch, leaves_of, map_leaves
from dsl_kernels.fusion.tracing import Recorder
from dsl_kernels.runtime import compat, signals
from dsl_kernels.runtime.dispatch import switches, tensors
from dsl_kernels.runtime.records import modes

DEVICE_TYPE = "cuda"
_MOST_TRACES, _TRIED_WHEN_FULL = 128, 8
_WIDEST_GUESS = 1 << 15


class Verdict(NamedTuple):
    is_match: bool
    detail: str
    """The formula's variety, or why the function does not match."""
    is_near: bool = False
    is_whole: bool = False
    """Whether the trace ran to the end. If so, this miss's reason is preferred in the report."""
    integers: Sequence[int] = ()
    """The integer attributes that the trace read."""


class _Outcome:
    """What a trace of a real call has generated."""

    def __init__(self, guards: Guards, body: list[str], *, is_match: bool) -> None:
        self.is_match, self._guards, self._body = is_match, guards, body
        self.run = guards.compile(body, [f"if is_direct and ({_unusual(guards)}): return STALE"])
        if not compat.HOOKS.missing:
            compat.hide_from_dynamo(self.run)

    @functools.cached_property
    def repeat(self) -> Guarded:
        return self._guards.compile_unchecked(self._body)


class Site:
    """A function and its traces. All modules of one class share a site.

    `owner` is that class, or None for a plain function. `hub` is the Hub kernel that runs in the
    function's place, if one does.
    """

    def __init__(
        self, pattern: Pattern, function: Any, owner: type | None, hub: Any | None = None
    ) -> None:
        self.pattern, self.function, self._hub = pattern, function, hub
        self._arguments = code.required_arguments(function) - (owner is not None)
        self._words = code.words(function, owner)
        self._router = switches.router_of(pattern.op)
        self._outcomes: list[_Outcome] = []
        self._guesses = defaultdict[Any, list[Guarded]](list)

    def guess(self, module: nn.Module | None) -> Verdict:
        """Whether the function matches, before any call has been seen."""
        best, sizes = Verdict(False, "it takes other arguments"), dict[int, None]()
        with torch.inference_mode(False), torch.enable_grad(), compat.DisableTorchFunction():
            for examples in self._examples(module, sizes):
                if (found := self._guess(module, examples)).is_match:
                    return found
                sizes |= dict.fromkeys(each for each in found.integers if 1 < each <= _WIDEST_GUESS)
                best = max(best, found, key=lambda miss: (miss.is_near, miss.is_whole))
        return best

    def find(self, patch: Patch, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Serves a call that `patch.run` would not, and leaves the patch with a better one."""
        at = passes.position()
        choices = passes.choices(at, self) if at else set()
        if at and at.is_recomputing and len(choices) <= 1:
            first = next(iter(choices), None)
            result = first.repeat(module, args, kwargs) if first else DECLINED
            return DECLINED if result is STALE else result
        candidates = self._candidates(patch, module, args, kwargs)
        listener = modes.listener.get()
        for outcome in _unheard(candidates, listener) if listener else candidates:
            patch.run, patch.last = outcome.run, outcome
            if (result := outcome.run(module, args, kwargs, False)) is not STALE:
                choices.add(outcome if outcome.is_match else None)
                return result
        choices.add(None)
        return DECLINED

    def _candidates(self, patch: Patch, module: Any, args: Any, kwargs: Any) -> Iterator[_Outcome]:
        """The outcomes that may serve a call, likeliest first, and at last a new trace's."""
        if not is_ordinary_thread():
            return
        if patch.last:
            yield patch.last
        if not _are_ordinary(_tensors_in(args, kwargs)):
            return
        if len(self._outcomes) >= _MOST_TRACES:
            yield from self._outcomes[:_TRIED_WHEN_FULL]
            self._decline("its arguments or attributes keep changing")
            return
        yield from self._outcomes[::-1]
        if outcome := self._traced(module, args, kwargs):
            self._outcomes.append(outcome)
            yield outcome

    def _examples(self, module: nn.Module | None, sizes: dict[int, None]) -> Iterator[Any]:
        """Guessed calls. The later ones try each integer that the first ones read as a width."""
        yield from self.pattern.examples(module, self._arguments, [])
        if sizes:
            yield from self.pattern.examples(module, self._arguments, list(sizes))

    def _guess(self, module: nn.Module | None, examples: tuple[Any, ...]) -> Verdict:
        args = map_leaves(lambda each: each.make() if type(each) is Example else each, examples)
        for known in self._guesses[examples]:
            if (verdict := known(module, args, {})) is not STALE:
                return verdict
        recorder = self._recorder(args, {}, None)
        verdict, _ = self._judge(recorder, module, args, {})
        if not verdict.is_match:
            recorder.tape.words = _words_of(module, self._words)
            verdict = verdict._replace(is_near=self.pattern.is_near(recorder.tape))
        guards = recorder.guards
        self._guesses[examples][_TRIED_WHEN_FULL:] = []
        self._guesses[examples].insert(0, guards.compile([f"return {guards.constant(verdict)}"]))
        return verdict

    def _traced(self, module: Any, args: Any, kwargs: Any) -> _Outcome | None:
        """The outcome for this call and those like it, or None if that cannot be settled now."""
        with compat.DisableTorchFunction():
            recorder = self._recorder(args, kwargs, DEVICE_TYPE)
            verdict, body = self._judge(recorder, module, args, kwargs)
        reason = verdict.detail
        if verdict.is_match:
            if recorder.hub_calls and _is_capturing():
                return None
            try:
                for call in recorder.hub_calls:
                    substitutes.check(call)
                return _Outcome(recorder.guards, body, is_match=True)
            except Exception as error:
                reason = _reason(error, "its steps are unusual")
        recorder.guard_devices()
        body = [f"return {recorder.guards.constant(self._decline)}({reason!r})"]
        return _Outcome(recorder.guards, body, is_match=False)

    def _recorder(self, args: Any, kwargs: Any, device_type: str | None) -> Recorder:
        pattern = self.pattern
        batch = Batch(_tensors_in(args, kwargs), pattern.batch_rank)
        kinds = {**vocabulary.KINDS, **pattern.vocabulary}
        return Recorder(batch, kinds, device_type, unrolls=pattern.unrolls)

    def _judge(
        self, recorder: Recorder, module: nn.Module | None, args: Any, kwargs: Any
    ) -> tuple[Verdict, list[str]]:
        """Traces a call. If it matches, the lines that are to serve it come with the verdict."""
        pattern, tape, body = self.pattern, recorder.tape, list[str]()
        tape.function = self.function
        sandbox = Sandbox(recorder, pattern.enters)
        try:
            recorder.finish(sandbox.run(self.function, module, args, kwargs, self._hub))
        except Exception as error:
            tape.refusal = _reason(error, f"tracing it raised {type(error).__name__}")
        integers = tuple(sandbox.integers)
        sandbox.close()
        try:
            if tape.refusal:
                raise Mismatch(tape.refusal)
            rewrite = pattern.match(tape)
            writer = Writer(tape, rewrite, recorder.guards, is_unrolled=pattern.unrolls)
            body += writer.lines(functools.partial(resume, self.function))
            verdict = Verdict(True, rewrite.form)
        except Exception as error:
            reason = _reason(error, "its steps are unusual")
            verdict = Verdict(False, reason, is_whole=not tape.refusal, integers=integers)
        recorder.guard_assumptions()
        return verdict, body

    def _decline(self, reason: str) -> Any:
        if not self._router.off:
            why = Decline(f"a fused layer ran its own code, because {reason}")
            self._router.decline(why).tally.count += 1
        return DECLINED


def is_ordinary_thread() -> bool:
    """Whether nothing is watching or transforming the calls of this thread."""
    return tensors.are_plain(()) and not (compat.under_transform() or compat.is_watched())


def _unheard(outcomes: Iterator[_Outcome], listener: modes.Listener) -> Iterator[_Outcome]:
    """Finding an outcome, by a trace if need be, is no part of the call that is listened to."""
    while True:
        with listener.paused():
            outcome = next(outcomes, None)
        if outcome is None:
            return
        yield outcome


def is_served(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _is_capturing() -> bool:
    """A CUDA graph's capture cannot wait for a result."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _unusual(guards: Guards) -> str:
    """A quick source for whether a call needs `Site.find`, because of a mode or a checkpoint."""
    tests = [f"{guards.constant(each)}()" for each in compat.THREAD_WATCHERS]
    tests.append(f"{guards.constant(compat.forward_ad)}.{compat.FORWARD_LEVEL} >= 0")
    tests.append(passes.saving_source(guards))
    mode, is_watched = map(guards.constant, (compat.has_function_mode, compat.is_watched))
    return " or ".join([*tests, f"{mode}() and {is_watched}()"])


def _tensors_in(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    return [each for each in leaves_of((args, *kwargs.values())) if isinstance(each, Tensor)]


def _are_ordinary(given: list[Tensor]) -> bool:
    return any(map(is_served, given)) and tensors.are_plain(given)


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


def _reason(error: Exception, default: str) -> str:
    if isinstance(error, Mismatch):
        return str(error)
    signals.reraise_if_from_handler(error)
    return default


if not compat.HOOKS.missing:
    compat.hide_from_dynamo(Site.find)

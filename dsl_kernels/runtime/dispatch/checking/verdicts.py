"""Finds a kernel's verdict on a kind of card: in memory, in the cache, or by asking the checker.

Only what the kernel itself did is stored. A check that could not be made, as for lack of memory,
keeps the kernel off in this process alone.
"""

from __future__ import annotations

import functools
import importlib.metadata
import json
import math
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from dsl_kernels.cache.entry import VERDICT_NAME, Entry, Key
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.runtime import progress, registry, settings, signals
from dsl_kernels.runtime.compiling import sources
from dsl_kernels.runtime.dispatch.checking import PENDING
from dsl_kernels.runtime.dispatch.checking.process import Process
from dsl_kernels.runtime.log import warn_once
from dsl_kernels.runtime.reporting import stats
from dsl_kernels.runtime.resolving import aot, background, jit, keys
from dsl_kernels.runtime.settings import Environment, Switch

if TYPE_CHECKING:
    import torch

FORMAT_VERSION = 1

_CHECKER = "dsl_kernels.runtime.dispatch.checking.comparing:serve"
_DRIVER = Path("/proc/driver/nvidia/version")
# Any other signal comes from outside, such as a scheduler's.
_CRASHES = signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT
_POLL_SECONDS, _PATIENCE_SECONDS = 0.1, 120.0


class Subject(NamedTuple):
    spec: Spec
    card: Card
    environment: Environment
    """It says which bundle's kernel, if any, serves the spec."""


class Verdict(NamedTuple):
    outcome: Literal["passed", "failed", "unchecked"]
    why: str = ""

    def objection(self, spec: Spec) -> Decline | None:
        if self.outcome == "passed":
            return None
        what = "failed its check" if self.outcome == "failed" else "could not be checked"
        return Decline(f"{spec} {what} on this card: {self.why}")


class Request(NamedTuple):
    trials: str
    spec: Spec
    card: Card
    device: torch.device
    call: Any
    may_compile: bool


class Answer(NamedTuple):
    outcome: Literal["passed", "failed", "unchecked", "refused"]
    why: str = ""
    stays: bool = False
    """Whether the checker waits for another request."""


class Unchecked(Exception):
    """The check could not be made, which says nothing about the kernel."""


_known: dict[Subject, Verdict] = {}
_turn = threading.RLock()  # held for a check
_checker: tuple[object, Process] | None = None
"""The last checker, with what it was started for. It ends by itself once it is idle."""
_refusals: dict[torch.device, str] = {}
"""The devices that a checker could not use, and why. Each new try would cost seconds."""


def objection(
    subject: Subject, call: Any, device: torch.device, switch: Switch, on_ready: Callable[[], None]
) -> Decline | None:
    verdict = _known.get(subject) or _awaited(subject, call, device, switch, on_ready)
    if verdict is None:
        return PENDING
    why = verdict.objection(subject.spec)
    if why and verdict.outcome == "failed":
        warn_once(why, f"{why.reason}. Stock PyTorch will serve its calls.")
    elif why:  # One cause, such as a full GPU, stops many checks.
        remedy = "With the GPU free, `dsl-kernels doctor` checks it for later jobs."
        warn_once(verdict, f"{why.reason}. Stock PyTorch will serve its calls. {remedy}")
    return why


def look(subject: Subject) -> Verdict | None:
    """The verdict, if there is one. It checks and writes nothing."""
    if known := _known.get(subject):
        return known
    entry = jit.quiet_store().peek(_key(subject))
    return _read(entry) if entry else None


def obtain(subject: Subject, call: Any, device: torch.device, *, may_compile: bool) -> Verdict:
    """The verdict, from a check by this process or by the one that holds its lock."""

    def check() -> Entry:
        verdict = _ask(subject, call, device, may_compile)
        return Entry(_key(subject), json.dumps(verdict._asdict()).encode(), linked=False)

    with _turn:
        if known := _known.get(subject):
            return known
        try:
            if subject.environment.jit:
                verdict = _read(jit.quiet_store().get_or_build(_key(subject), check))
            else:  # Such a job writes nothing.
                verdict = look(subject) or _read(check())
        except Exception as error:
            verdict = Verdict("unchecked", (str(error) or repr(error)).splitlines()[0])
        return _remember(subject, verdict)


def _awaited(
    subject: Subject, call: Any, device: torch.device, switch: Switch, on_ready: Callable[[], None]
) -> Verdict | None:
    """The verdict, or None if the switch lets no call wait and the check has yet to end."""
    waits = switch.compile == "wait" or (switch.compile == "never" and switch.strict)
    if sys.is_finalizing() or (subject in background.pending and not waits):
        return None
    if stored := signals.sheltered(lambda: _stored(subject)):
        return _remember(subject, stored)
    work = functools.partial(obtain, subject, call, device, may_compile=switch.compile != "never")
    if not waits:
        background.submit(subject, work, then=on_ready)
        return None
    name = registry.forward_of(registry.ops[subject.spec.op]).public_name
    with progress.waiting(progress.Task(f"and checking {name}", subject)):
        return signals.sheltered(work)


def _stored(subject: Subject) -> Verdict | None:
    with suppress(Exception):  # `obtain` will meet the fault, and report it.
        store = jit.quiet_store()
        entry = (store.get if subject.environment.jit else store.peek)(_key(subject))
        return _read(entry) if entry else None
    return None


def _remember(subject: Subject, verdict: Verdict) -> Verdict:
    if _known.setdefault(subject, verdict) is verdict and verdict.outcome != "passed":
        stats.failures.count += 1
    return verdict


def _read(entry: Entry) -> Verdict:
    return Verdict(**json.loads(entry.payload))


def _key(subject: Subject) -> Key:
    """It covers the kernel that would serve, the code that launches and tries it, and stock."""
    spec, card, environment = subject
    op = registry.ops[spec.op]
    bundles = environment.bundles if environment.aot else ()
    bundled = (entry.key for path in bundles for entry in aot.entries(op, spec, path))
    kernel = next(bundled, None) or keys.key(op, spec)
    forward = registry.forward_of(op)
    launches = (each.bind or each.launch_record for each in (forward, op))
    bindings = (getattr(each, "func", each).__module__ for each in launches)
    builders = (each.builder for each in forward.with_backward())
    code = dict.fromkeys(filter(None, (forward.trials, *bindings, *builders)))
    facts = {
        "version": str(FORMAT_VERSION),
        "kernel": kernel.digest,
        "card": f"{card.arch} {card.gpu}",
        "code": " ".join(map(sources.digest, code)),
    }
    return Key(f"{VERDICT_NAME}[{kernel.name},{card.name}]", facts | _versions())


@functools.cache
def _versions() -> dict[str, str]:
    driver = _DRIVER.read_text().partition("\n")[0] if _DRIVER.exists() else "unknown"
    return {"driver": driver, "torch": importlib.metadata.version("torch")}


def _ask(subject: Subject, call: Any, device: torch.device, may_compile: bool) -> Verdict:
    """Raises `Unchecked`, so that such an answer is not stored."""
    global _checker
    if device in _refusals:
        raise Unchecked(_refusals[device])
    spec, card, environment = subject
    trials = str(registry.forward_of(registry.ops[spec.op]).trials)
    request = Request(trials, spec, card, device, call, may_compile)
    variables = os.environ | environment.for_trials() | {settings.NO_NATIVE_HOOK: "1"}
    setting, answer = (device, variables, list(sys.path)), None
    try:
        if not (_checker and _checker[0] == setting and _takes(_checker[1], request)):
            _dismiss()
            _checker = setting, Process(_CHECKER, variables, output=subprocess.DEVNULL)
            if not _takes(_checker[1], request):
                raise Unchecked(_refusals.setdefault(device, "the checker did not start"))
        answer = _answer_of(_checker[1])
    finally:
        if not (answer and answer.stays):
            _dismiss()
    if answer.outcome == "refused":
        raise Unchecked(_refusals.setdefault(device, answer.why))
    if answer.outcome == "unchecked":
        raise Unchecked(answer.why)
    return Verdict(answer.outcome, answer.why)


def _takes(process: Process, request: Request) -> bool:
    """Whether the checker starts on the request. One that was idle may have ended."""
    process.connection.send(request)
    with suppress(EOFError, TimeoutError):
        return _hear(process, _PATIENCE_SECONDS) is False
    return False


def _answer_of(process: Process) -> Answer:
    """A crash or a hang counts against the kernel only if that was running."""
    is_running, limit = False, settings.check_timeout()
    patience = _PATIENCE_SECONDS + settings.compile_timeout()
    try:
        while isinstance(message := _hear(process, limit if is_running else patience), bool):
            is_running = message
    except TimeoutError:
        if is_running:
            return Answer("failed", f"a call took over {limit:g} s ({settings.CHECK_TIMEOUT})")
        return Answer("refused", f"the checker was silent for {patience:g} s")
    except EOFError:
        number = -(process.status or 0)
        how = signal.strsignal(number) if number > 0 else f"status {-number}"
        if is_running and number in _CRASHES:
            return Answer("failed", f"a call crashed its process ({how})")
        return Answer("unchecked", f"the checker ended ({how})")
    return message


def _hear(process: Process, seconds: float) -> bool | Answer:
    """It counts polls and not the clock, so that a job that was suspended sees no hang."""
    for _ in range(math.ceil(seconds / _POLL_SECONDS)):
        if process.connection.poll(_POLL_SECONDS):
            message: bool | Answer = process.connection.recv()
            return message
        signals.stop_if_abandoned()
    raise TimeoutError


def _dismiss() -> None:
    global _checker
    if _checker:
        _checker[1].close()
    _checker = None


def _forget_after_fork() -> None:
    global _checker, _turn
    _checker, _turn = None, threading.RLock()


os.register_at_fork(after_in_child=_forget_after_fork)

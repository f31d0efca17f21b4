"""The checker: runs calls that need a kernel, and compares their results with stock's.

The calls and the comparisons are the op's `Trials`, which `tune` uses too.
"""

from __future__ import annotations

import dataclasses
import importlib
import itertools
import pickle
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing.connection import Connection
from random import Random
from typing import Any

import torch

from dsl_kernels.cases import Case
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.dtypes import ANY
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.runtime import registry
from dsl_kernels.runtime.dispatch import devices, switches, tensors
from dsl_kernels.runtime.dispatch.checking import trials_of
from dsl_kernels.runtime.dispatch.checking.verdicts import Answer, Request
from dsl_kernels.runtime.dispatch.router import KernelUnavailable
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.resolving import layers
from dsl_kernels.runtime.settings import CompileMode, Environment, Switch

IDLE_SECONDS = 10.0
CASES = 8
"""How many cases a kernel is tried on, if that many are small. One is enough to pass."""
SMALL_BYTES = 32 << 20

_MOST_MEMORY, _LEAST_MEMORY = 1 << 30, 128 << 20
_MOST_DRAWS, _MOST_CALLS = 20_000, 24
_POLL_SECONDS = 0.02

Routing = Callable[[], AbstractContextManager[object]]


class Fault(Exception):
    """Our kernel is not to be trusted on this card. Any other error only spoils one case."""


def cases_of(op: Op, call: Any, seed: int) -> Sequence[Case]:
    torch.manual_seed(seed)
    cases = trials_of(op).case(call, Random(seed))
    return [cases] if isinstance(cases, Case) else cases


def compare(op: Op, case: Case, routing: Routing) -> None:
    """Raises `Fault` unless the case gives the right result under `routing`, which must be strict.

    Any other error says nothing about the kernel. `routing` raises one as it ends, if no call was
    served.
    """
    with switches.block(Switch("disabled")):
        (case.stock or case.run)(*case.inputs())  # Its first call may plan for a long time.
        arguments = case.inputs()
    _synchronize(op)
    with routing():
        try:
            result = case.run(*arguments)
            _synchronize(op)
        except Exception as error:
            cause = error.__cause__ if isinstance(error, KernelUnavailable) else error
            if cause is None or _is_lack_of_memory(cause):
                raise
            raise Fault(f"a call raised {_line(cause)}") from None
    with switches.block(Switch("disabled")):
        if not case.check(result, *arguments):
            raise Fault("a result was wrong")


def cases_for(spec: Spec, card: Card, given: Any = None) -> list[tuple[Any, Case]]:
    """Calls that need the kernel, each with a case. The small come first, `given` before others.

    A forward is tried without its backward if it can be, so that it is not blamed for the other.
    """
    op, rng = registry.forward_of(registry.ops[spec.op]), Random(0)
    drawn = (_steered(trials_of(op).draw(rng), spec, rng) for _ in range(_MOST_DRAWS))
    counted = ((call, _specs(op, call, card)) for call in itertools.chain([given], drawn))
    calls = dict(itertools.islice((each for each in counted if spec in each[1]), _MOST_CALLS))
    cases = [(call, rng.choice(cases_of(op, call, seed))) for seed, call in enumerate(calls)]
    return sorted(cases, key=lambda pair: (_is_large(pair[1]), len(calls[pair[0]])))


def serve(connection: Connection) -> None:
    """Answers requests until it is idle, or the job may need its memory.

    Before an answer it sends whether our kernel is running, each time that changes.
    """
    while True:
        message = connection.recv_bytes()
        connection.send(False)
        try:
            request: Request = pickle.loads(message)
            answer = _refusal(request) or _check(request, connection.send)
        except Fault as fault:
            answer = Answer("failed", str(fault))
        except Exception as error:
            answer = Answer("unchecked", _line(error))
        stays = answer.outcome == "passed" and _has_room(request.device)
        connection.send(answer._replace(stays=stays))
        deadline = time.monotonic() + IDLE_SECONDS
        while not connection.poll(_POLL_SECONDS):
            if not (stays and time.monotonic() < deadline and _has_room(request.device)):
                return


def _refusal(request: Request) -> Answer | None:
    """Takes the device, and limits this process to a part of its free memory."""
    try:
        if devices.card(request.device) != request.card:
            return Answer("refused", f"a new process finds another card at {request.device}")
        if request.device.type == "cuda":
            torch.cuda.set_device(request.device)
            free, total = torch.cuda.mem_get_info()
            if free < 2 * _LEAST_MEMORY:
                return Answer("refused", "the GPU has too little free memory")
            torch.cuda.set_per_process_memory_fraction(min(free // 2, _MOST_MEMORY) / total)
    except RuntimeError as error:
        return Answer("refused", f"a second process cannot use the GPU: {_line(error)}")
    return None


def _check(request: Request, tell: Callable[[bool], None]) -> Answer:
    importlib.import_module(request.trials.partition(":")[0])  # It registers a user's op.
    spec, card = request.spec, request.card
    op = registry.forward_of(registry.ops[spec.op])

    @contextmanager
    def routing() -> Iterator[None]:
        switches.forget_routes()
        # Only this op is hooked, and nothing compiles, so what goes wrong is its kernels' doing.
        with switches.block(Switch("enabled", frozenset([op.name]), "never", strict=True)):
            tell(True)
            try:
                yield
            finally:
                tell(False)
        if not switches.router_of(registry.ops[spec.op]).has_run(spec):
            raise LookupError("the op's trials do not run it")

    passed, why = 0, "the op's trials have no call that needs it"
    for call, case in cases_for(spec, card, request.call):
        if passed >= (1 if _is_large(case) else CASES):
            break
        try:
            _load(_specs(op, call, card), request.may_compile)
            _require_finite(case)
            compare(op, case, routing)
            passed += 1
        except Fault as fault:
            raise Fault(f"{fault}, for {call}") from None
        except Exception as error:
            why = _line(error)
    torch.cuda.empty_cache()
    return Answer("passed") if passed else Answer("unchecked", why)


def _load(specs: Sequence[Spec], may_compile: bool) -> None:
    kernels = [(registry.ops[spec.op], spec) for spec in specs]
    mode: CompileMode = "wait" if may_compile else "never"
    found = layers.resolve_all(kernels, Environment.read(), mode, lambda: None)
    if isinstance(found, Decline):
        raise KernelUnavailable(found.reason)


def _require_finite(case: Case) -> None:
    """Stock's own sums can overflow float16, and its result is then nothing to go by."""
    with switches.block(Switch("disabled")):
        results = tensors.among([(case.stock or case.run)(*case.inputs())], {})
        if any(each.is_floating_point() and not each.isfinite().all() for each in results):
            raise OverflowError("stock's own result is not finite")


def _steered(call: Any, spec: Spec, rng: Random) -> Any:
    """The call, with the spec's values in the fields that are named like them, or else None.

    Draws leave out what makes no difference to speed, such as float16. The spec's dtypes are dealt
    at random, since a backward's are its forward's in another order.
    """
    fields, rung = vars(call), dict(spec.rung)
    changes = {k: v for k, v in rung.items() if k in fields and type(v) is type(fields[k])}
    dtypes = {f"{k}_dtype": v for k, v in rung.items() if f"{k}_dtype" in fields}
    if spec.dtype != ANY:
        dtypes["dtype"] = spec.dtype
    changes |= zip(dtypes, rng.sample([*dtypes.values()], len(dtypes)), strict=True)
    with suppress(ValueError):
        return dataclasses.replace(call, **changes)
    return None


def _specs(op: Op, call: Any, card: Card) -> list[Spec]:
    """The kernels that the call needs. It has none if it is declined, or is not the op's at all."""
    with suppress(ArithmeticError, AssertionError, LookupError, ValueError):
        if isinstance(call, op.call) and not isinstance(found := op.kernels(call, card), Decline):
            return [spec for _, spec in found]
    return []


def _is_large(case: Case) -> bool:
    return callable(case.bytes) or case.bytes > SMALL_BYTES


def _has_room(device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    free, total = torch.cuda.mem_get_info()
    return free > total // 3


def _is_lack_of_memory(error: BaseException) -> bool:
    """The driver and cuBLAS say so only in words."""
    words = re.search(r"out.of.memory|memory.?alloc|alloc.failed|allocate memory", str(error), re.I)
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or words is not None


def _synchronize(op: Op) -> None:
    if op.device == "cuda":
        torch.cuda.synchronize()


def _line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]

"""Tells whether anyone will read some items of the tuple that a function is about to return.

Attention by hand returns its weights, which its callers mostly pass up and then drop. This follows
an item through the bytecode of each frame on the stack. Any use that it does not know is a read.
"""

from __future__ import annotations

import dis
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from dsl_kernels.fusion import huggingface
from dsl_kernels.runtime import compat, stack

Paths = frozenset[tuple[int, ...]]
"""Where the items are in a value, each as the indices that lead to it."""

_OURS = {f"{__package__}.{name}" for name in ("readers", "matching", "sites", "patches")}
_CALLS_NATIVELY = {"starmap", "apply"}
"""By the second, a reentrant checkpoint runs a pass whose every result its next one reads."""
_IDLE = {"NOP", "EXTENDED_ARG", "POP_BLOCK", "CACHE", "NOT_TAKEN", "DELETE_FAST"}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# With these, a frame sees its variables unnamed, or gets its callee's result from native code.
_OPAQUE = {"locals", "vars", "eval", "exec", "map"}
_TAKE_NONE = {"LOAD_FAST", "LOAD_CONST", "LOAD_GLOBAL", "LOAD_DEREF", "PUSH_NULL", "KW_NAMES"}
_TAKE_ONE = {"POP_TOP", "STORE_FAST", "LOAD_ATTR", "LOAD_METHOD", "DUP_TOP", "POP_EXCEPT"}
_GIVE_ONE = "CALL", "PRECALL", "BINARY_", "BUILD_", "COMPARE_OP", "IS_OP", "TO_BOOL"
_MOST_KNOWN, _DEEPEST = 4096, 4

_known: dict[tuple[int, int, Paths], tuple[CodeType, Paths | None]] = {}


class _Holder(NamedTuple):
    """A value on a frame's stack, which is the item or holds it."""

    place: int
    """The instruction that runs next."""
    depth: int
    """How many values lie above this one."""
    path: tuple[int, ...]


class _Step(NamedTuple):
    offset: int
    name: str
    value: Any
    effect: int
    """By how much the stack grows."""


def are_read(places: tuple[int, ...]) -> bool:
    """Whether the caller of the fused function, a caller of that or a hook may read these items."""
    paths: Paths | None = _paths_of(places)
    for frame in stack.frames():
        if not paths:
            break
        code = frame.f_code
        if frame.f_globals.get("__name__") in _OURS or code.co_filename.startswith("<fused"):
            continue
        if (known := _known.get(key := (id(code), frame.f_lasti, paths))) is None:
            if len(_known) >= _MOST_KNOWN:
                _known.clear()
            known = _known[key] = code, _returned(code, frame.f_lasti, paths)
        if known[1] is not None or not _passes_on(frame):
            paths = known[1]
    return paths != frozenset()


@functools.cache
def _paths_of(places: tuple[int, ...]) -> Paths:
    return frozenset((place,) for place in places)


def _passes_on(frame: FrameType) -> bool:
    """Whether the frame only shows its callee's result to hooks that do not read it."""
    if (module := stack.hooked_module(frame)) is None:
        return huggingface.only_moves_results(frame)
    own = vars(module)
    after, _, *backward = (own[name] for name in compat.MODULE_HOOKS)
    shared_after, _, *shared_backward = compat.global_module_hooks
    if shared_after or any(backward) or any(shared_backward):
        return False
    return all(map(huggingface.is_idle_collector, after.values()))


def _returned(code: CodeType, offset: int, paths: Paths) -> Paths | None:
    """Where the items of the call at `offset` are in what the code returns, or None if read."""
    steps = [*_steps(code)]
    place = max(at for at, each in enumerate(steps) if each.offset <= offset)
    named = {each.value for each in steps if each.name == "LOAD_GLOBAL"}
    is_opaque = code.co_flags & _SUSPENDS or named & _OPAQUE or _CALLS_NATIVELY & {*code.co_names}
    if is_opaque or not steps[place].name.startswith("CALL"):
        return None
    waiting = [_Holder(place + 1, 0, path) for path in paths]
    seen, returned = set(waiting), set()
    while waiting:
        holder = waiting.pop()
        if steps[holder.place].name == "RETURN_VALUE" and holder.depth == 0:
            returned.add(holder.path)
        elif (later := _after(holder, steps)) is None:
            return None
        else:
            waiting += set(later) - seen
            seen.update(later)
    return frozenset(returned)


def _after(holder: _Holder, steps: list[_Step]) -> list[_Holder] | None:
    """Where the item may be once the next instruction has run, or None if that reads it."""
    place, depth, path = holder
    _, name, value, effect = step = steps[place]
    if depth == 0:
        if name == "POP_TOP":
            return []
        if name == "STORE_FAST":
            loads = (at for at, x in enumerate(steps) if (x.name, x.value) == ("LOAD_FAST", value))
            return [_Holder(at + 1, 0, path) for at in loads]
        if name in ("SWAP", "ROT_TWO"):
            return [_Holder(place + 1, (value or 2) - 1, path)]
        if name == "UNPACK_SEQUENCE" and path:
            return [_Holder(place + 1, path[0], path[1:])]
        if path and _is_index(step) and steps[place + 1].name == "BINARY_SUBSCR":
            return [_Holder(place + 2, 0, path[1:])] * (value == path[0])
    if name == "BUILD_TUPLE" and depth < value and len(path) < _DEEPEST:
        return [_Holder(place + 1, 0, (value - 1 - depth, *path))]
    if name == "JUMP_FORWARD" or (name.startswith("POP_JUMP") and depth > 0):
        target = min(at for at, each in enumerate(steps) if each.offset >= value)
        places = [target] if name == "JUMP_FORWARD" else [target, place + 1]
        return [_Holder(at, depth + effect, path) for at in places]
    return (
        [_Holder(place + 1, depth + effect, path)] if _leaves_alone(name, depth, effect) else None
    )


def _is_index(step: _Step) -> bool:
    return step.name == "LOAD_CONST" and type(step.value) is int and step.value >= 0


def _leaves_alone(name: str, depth: int, effect: int) -> bool:
    """Whether the instruction is sure to take only some of the `depth` values on top."""
    if name in _TAKE_NONE:
        return True
    if name in _TAKE_ONE:
        return depth > 0
    return name.startswith(_GIVE_ONE) and depth + effect > 0


def _steps(code: CodeType) -> Iterator[_Step]:
    """The instructions, in the plain forms that every release of Python has."""
    for each in dis.get_instructions(code):
        name = each.opname.replace("_BORROW", "").replace("LOAD_SMALL_INT", "LOAD_CONST")
        if verbs := re.findall("(LOAD|STORE)_FAST", name):
            for verb, value in zip(verbs, each.argval if verbs[1:] else [each.argval], strict=True):
                yield _Step(each.offset, f"{verb}_FAST", value, 1 if verb == "LOAD" else -1)
        elif name not in _IDLE:
            name = "BINARY_SUBSCR" if (name, each.argrepr) == ("BINARY_OP", "[]") else name
            yield _Step(each.offset, name, each.argval, dis.stack_effect(each.opcode, each.arg))

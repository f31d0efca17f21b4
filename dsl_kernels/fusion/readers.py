"""Tells whether anyone will read some items of the tuple that a function is about to return.

Attention by hand returns its weights, which its callers mostly pass up and then drop. This follows
an item through the bytecode of each frame on the stack. Any use that it does not know is a read.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from dsl_kernels.fusion import huggingface
from dsl_kernels.runtime import compat

Paths = frozenset[tuple[int, ...]]
"""Where the items are in a value, each as the indices that lead to it."""

_OURS = {f"{__package__}.{name}" for name in ("readers", "matching", "sites", "patches")}
_WITH_HOOKS = [x for x in compat.MODULE_CALLS["_call_impl"].__code__.co_consts if inspect.iscode(x)]
_IDLE = {"NOP", "EXTENDED_ARG", "POP_BLOCK", "CACHE", "NOT_TAKEN", "DELETE_FAST"}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# With these, a frame sees its variables unnamed, or gets its callee's result from native code.
_OPAQUE = {"locals", "vars", "eval", "exec", "map", "starmap", "reduce", "accumulate"}
_TAKE_NONE = {"LOAD_FAST", "LOAD_CONST", "LOAD_GLOBAL", "LOAD_DEREF", "PUSH_NULL", "KW_NAMES"}
_TAKE_ONE = {"POP_TOP", "STORE_FAST", "LOAD_ATTR", "LOAD_METHOD", "DUP_TOP"}
_GIVE_ONE = "CALL", "PRECALL", "BINARY_", "BUILD_"
_MOST_KNOWN, _DEEPEST = 4096, 4

_known: dict[tuple[int, int, Paths], tuple[CodeType, Paths | None]] = {}


class _Read(Exception):
    pass


class _Step(NamedTuple):
    offset: int
    name: str
    value: Any
    effect: int
    """By how much the stack grows."""


def are_read(places: tuple[int, ...]) -> bool:
    """Whether the caller of the fused function, a caller of that or a hook may read these items."""
    paths: Paths | None = _paths_of(places)
    frame: FrameType | None = sys._getframe()
    while paths and (frame := frame and frame.f_back):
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
    if not any(frame.f_code is each for each in _WITH_HOOKS):
        return huggingface.only_moves_results(frame)
    own = vars(frame.f_locals["self"])
    after, _, *backward = (own[name] for name in compat.MODULE_HOOKS)
    shared_after, _, *shared_backward = compat.global_module_hooks
    if shared_after or any(backward) or any(shared_backward):
        return False
    return all(map(huggingface.is_idle_collector, after.values()))


def _returned(code: CodeType, offset: int, paths: Paths) -> Paths | None:
    """Where the items of the call at `offset` are in what the code returns, or None if read."""
    steps = [*_steps(code)]
    place = max(at for at, each in enumerate(steps) if each.offset <= offset)
    is_opaque = code.co_flags & _SUSPENDS or not _OPAQUE.isdisjoint(code.co_names)
    if is_opaque or not steps[place].name.startswith("CALL"):
        return None
    try:
        return frozenset(x for path in paths for x in _follow(steps, place + 1, path, set()))
    except _Read:
        return None


def _follow(
    steps: list[_Step], start: int, path: tuple[int, ...], seen: set[Any]
) -> Iterator[tuple[int, ...]]:
    """Each place in the code's result that the item gets to, from the top of the stack."""
    depth = 0  # How many values lie above the one that holds the item.
    for last, (_, name, value, effect) in itertools.pairwise(steps[start - 1 :]):
        if depth == 0 and name in ("RETURN_VALUE", "POP_TOP", "STORE_FAST"):
            break
        if name in ("SWAP", "ROT_TWO") and depth == 0:
            depth = (value or 2) - 1
        elif name == "UNPACK_SEQUENCE" and depth == 0 and path:
            depth, path = path[0], path[1:]
        elif name == "BUILD_TUPLE" and depth < value and len(path) < _DEEPEST:
            depth, path = 0, (value - 1 - depth, *path)
        elif name == "BINARY_SUBSCR" and depth == 1 and path and _is_index(last):
            if last.value != path[0]:
                return
            depth, path = 0, path[1:]
        elif _leaves_alone(name, depth, effect):
            depth += effect
        else:
            raise _Read
    if name == "RETURN_VALUE":
        yield path
    elif name == "STORE_FAST" and (value, path) not in seen:
        seen.add((value, path))
        for place, each in enumerate(steps):
            if (each.name, each.value) == ("LOAD_FAST", value):
                yield from _follow(steps, place + 1, path, seen)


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

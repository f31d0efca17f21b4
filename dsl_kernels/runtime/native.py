"""Gets along with the overrides that newer releases of PyTorch make of their own ops.

Whenever one of its switches moves, `torch._native` destroys its override and builds another on
top of whatever kernel it finds. That would bury our hook and invalidate the kernel that we fall
back to. It offers no notification, so this module wraps two of its functions.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_NEEDED = ("_filter_state", "_graphs", "_destroy_aten_override", "_register_overrides_from_graph")

_registry: Any = sys.modules.get("torch._native.registry")
if not all(hasattr(_registry, name) for name in _NEEDED):
    _registry = None


def vetoes_cutedsl() -> bool:
    """Whether `torch.backends.python_native.cutedsl` is switched off."""
    return _registry is not None and "cutedsl" in _registry._filter_state._dsl_names


def overrides(overload: str, key: str) -> bool:
    return _registry is not None and (overload.removeprefix("aten::"), key) in _registry._graphs


@contextmanager
def lifted(overload: str, key: str) -> Iterator[None]:
    """Take PyTorch's override away for a moment, which uncovers the true stock kernel."""
    if not overrides(overload, key):
        yield
        return
    name = overload.removeprefix("aten::")
    _registry._destroy_aten_override(name, key)
    try:
        yield
    finally:
        _registry._register_overrides_from_graph(
            name, key, _registry._graphs[name, key], filter_state=_registry._filter_state
        )


def after_each_switch(callback: Callable[[], None]) -> None:
    if _registry is None:
        return
    update = _registry._filter_state.update

    @functools.wraps(update)
    def update_and_tell(*args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        callback()

    _registry._filter_state.update = update_and_tell


def around_each_rebuild(context: Callable[[str, str], AbstractContextManager[None]]) -> None:
    """Have PyTorch rebuild each override inside `context(overload, key)`."""
    if _registry is None:
        return
    rebuild = _registry._register_overrides_from_graph

    @functools.wraps(rebuild)
    def rebuild_inside(op_symbol: str, dispatch_key: str, *args: Any, **kwargs: Any) -> None:
        with context(f"aten::{op_symbol}", dispatch_key):
            rebuild(op_symbol, dispatch_key, *args, **kwargs)

    _registry._register_overrides_from_graph = rebuild_inside

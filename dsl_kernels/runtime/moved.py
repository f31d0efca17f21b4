"""Keeps modules importable by the names that they had in an earlier release."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_RUNTIME_PARTS = {
    "dispatch": ("devices", "direct", "hooks", "router", "switches", "tensors"),
    "resolving": ("aot", "background", "jit", "keys", "layers", "loader", "prewarm", "sources"),
    "compiling": ("compiler", "linker", "scratch", "toolchain", "worker"),
    "reporting": ("explain", "inspection", "recording", "stats", "workload_file"),
}
_POLICY_MODULES = {
    "copy_tiles": "copy_into.tiles",
    "expression_text": "expression.text",
    "topk_layout": "strided_rows",
    "topk_plan": "topk.plan",
    "workload_fields": "workload.fields",
}
NEW_NAMES = {
    f"dsl_kernels.runtime.{module}": f"dsl_kernels.runtime.{part}.{module}"
    for part, modules in _RUNTIME_PARTS.items()
    for module in modules
} | {
    f"dsl_kernels.policy.{old}": f"dsl_kernels.policy.{new}" for old, new in _POLICY_MODULES.items()
}


class Finder:
    """A `sys.meta_path` finder that resolves an old name to the same module as the new name."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in NEW_NAMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(NEW_NAMES[module.__name__])


def keep_old_names() -> None:
    sys.meta_path.append(Finder())

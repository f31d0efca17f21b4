"""Imports point one way."""

import ast
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "dsl_kernels"

# What each part may import, besides itself and the standard library.
ALLOWED = {
    "policy": [],
    "cache": ["diskcache", "filelock", "fsspec"],
    "runtime": ["dsl_kernels.policy", "dsl_kernels.cache", "torch", "tvm_ffi", "cutlass"],
    "installed.py": ["dsl_kernels.runtime"],
    "packaging.py": ["dsl_kernels.runtime", "dsl_kernels.installed", "torch"],
    "cutedsl.py": ["dsl_kernels.runtime", "dsl_kernels.installed"],
}
FORBIDDEN = {
    "ops": ["dsl_kernels.cache", "dsl_kernels.cli", "dsl_kernels.fusion"],
    "fusion": ["dsl_kernels.cache", "dsl_kernels.cli"],
    "bench": ["dsl_kernels.cache", "dsl_kernels.cli"],
}


def imports(part):
    """Each (file, dotted name) that a part imports, inside functions too."""
    path = PACKAGE / part
    files = [path] if path.is_file() else list(path.resolve().rglob("*.py"))
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from ((file.name, f"{node.module}.{alias.name}") for alias in node.names)


def within(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize("part", ALLOWED)
def test_the_lower_layers_import_only_what_is_below_them(part):
    allowed = [*sys.stdlib_module_names, f"dsl_kernels.{part}", *ALLOWED[part]]
    assert [found for found in imports(part) if not within(found[1], allowed)] == []


@pytest.mark.parametrize("part", FORBIDDEN)
def test_the_upper_layers_do_not_reach_around_the_runtime(part):
    assert [found for found in imports(part) if within(found[1], FORBIDDEN[part])] == []


@pytest.mark.parametrize(
    "part",
    [
        "device",
        "topk",
        "attention",
        "minmax",
        "copy_into",
        "softmax",
        "cross_entropy",
        "norm",
        "group_norm",
        "gated",
        "rotary",
        "sort",
        "selection",
        "cumsum",
        "scatter",
    ],
)
def test_an_op_shares_code_only_through_the_helpers(part):
    helpers = "device", "host", "aliasing", "outputs", "rowwise", "rowwise_cases", "strided_cases"
    allowed = [f"dsl_kernels.ops.{name}" for name in (part, *helpers)]
    used = [name for _, name in imports(f"ops/{part}") if within(name, ["dsl_kernels.ops"])]
    assert used and [name for name in used if not within(name, allowed)] == []


def test_only_the_worker_and_the_loader_import_the_compiler():
    files = {file for file, name in imports("runtime") if within(name, ["cutlass"])}
    assert files == {"worker.py", "loader.py"}

"""Imports point one way. The folders are found on disk, so a new one is checked too."""

import ast
import functools
import graphlib
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "dsl_kernels"

# From the bottom up. A part may import those of the layers below its own.
LAYERS = [
    ["policy", "cache"],
    ["cases"],
    ["runtime"],
    ["installed"],
    ["ops"],
    ["fusion"],
    ["cutedsl", "packaging"],
    ["bench"],
    ["cli"],
    ["__init__", "__main__"],
]
# What the lowest parts may import from outside the package and the standard library.
LIBRARIES = {
    "policy": set(),
    "cache": {"diskcache", "filelock", "fsspec"},
    "runtime": {"torch", "tvm_ffi", "cutlass", "rich"},
    "cases": {"torch"},
}
# An op shares code through `device` and the modules beside it, but for these.
BUILT_ON = {
    "experts": {"gated"},
    "linear_cross_entropy": {"cross_entropy"},
    "causal_conv1d": {"gated"},
    "flex_attention": {"attention"},
    "gated_rms_norm": {"gated", "norm"},
    "step_attention": {"attention", "norm", "rotary"},
    "thin_linear": {"gated", "norm"},
}


def parts_of(folder):
    """The modules and packages in a folder, given as its names below the package."""
    paths = PACKAGE.joinpath(*folder).iterdir()
    return {path.stem for path in paths if path.suffix == ".py" or (path / "__init__.py").exists()}


def packages_of(folder):
    return {name for name in parts_of(folder) if PACKAGE.joinpath(*folder, name).is_dir()}


def modules_of(folder):
    for name in sorted(parts_of(folder)):
        is_package = PACKAGE.joinpath(*folder, name).is_dir()
        yield from modules_of((*folder, name)) if is_package else [(*folder, name)]


@functools.cache
def imports_of(module):
    """Each dotted name that a module imports, inside functions too, by the name that it binds."""
    found = []
    for node in ast.walk(ast.parse(PACKAGE.joinpath(*module).with_suffix(".py").read_text())):
        if isinstance(node, ast.Import):
            found += [(alias.asname or alias.name, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            found += [
                (each.asname or each.name, f"{node.module}.{each.name}") for each in node.names
            ]
    return found


@functools.cache
def edges():
    """Each (module, what it imports of ours). A public name counts as the module that has it."""
    public = {f"dsl_kernels.{name}": home for name, home in imports_of(("__init__",))}
    return [
        (module, tuple(public.get(name, name).split(".")[1:]))
        for module in modules_of(())
        for _, name in imports_of(module)
        if name.startswith("dsl_kernels.") and name != "dsl_kernels.__version__"
    ]


def uses_within(*folder):
    """For each part of a folder, the other parts of that folder which it imports."""
    uses, depth = {name: set() for name in parts_of(folder)}, len(folder)
    for module, target in edges():
        if module[:depth] == target[:depth] == folder and target[depth:]:
            uses[module[depth]] |= {target[depth]} & uses.keys() - {module[depth]}
    return uses


def cycle_among(uses, names):
    try:
        graphlib.TopologicalSorter({name: uses[name] & names for name in names}).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


@pytest.mark.parametrize("part", sorted(parts_of(())))
def test_a_part_imports_only_the_layers_below_it(part):
    height = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    assert part in height, "give it a place in LAYERS"
    assert {used for used in uses_within()[part] if height[used] >= height[part]} == set()


def test_only_the_runtime_and_the_commands_reach_the_cache():
    users = {part for part, used in uses_within().items() if "cache" in used}
    assert users == {"runtime", "cli", "__init__"}


@pytest.mark.parametrize("part", LIBRARIES)
def test_the_lowest_parts_import_few_libraries(part):
    used = {name.split(".")[0] for module in modules_of((part,)) for _, name in imports_of(module)}
    assert used - sys.stdlib_module_names - {"dsl_kernels"} <= LIBRARIES[part]


@pytest.mark.parametrize("part", sorted(packages_of(())))
def test_the_packages_of_a_part_have_no_cycle(part):
    assert cycle_among(uses_within(part), packages_of((part,))) is None


def test_the_modules_that_all_of_the_runtime_uses_import_none_of_its_packages():
    packages, uses = packages_of(("runtime",)), uses_within("runtime")
    assert {name for name in uses.keys() - packages if uses[name] & packages} == set()


@pytest.mark.parametrize("part", sorted(parts_of(("ops",))))
def test_an_op_shares_code_only_through_the_helpers(part):
    ops = packages_of(("ops",)) - {"device"}
    assert uses_within("ops")[part] & ops == BUILT_ON.get(part, set())


def test_only_the_worker_and_the_loader_import_the_compiler():
    users = {
        module[-1]
        for module in modules_of(("runtime",))
        if any(name.split(".")[0] == "cutlass" for _, name in imports_of(module))
    }
    assert users == {"worker", "loader"}

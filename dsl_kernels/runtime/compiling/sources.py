"""Finds the source code that a kernel depends on, by parsing imports without running them."""

from __future__ import annotations

import ast
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

# The toolchain's versions are in the key separately, and the other packages and modules never
# affect machine code. Leaving torch out lets one bundle serve every PyTorch release.
_IGNORED_PACKAGES = {"cuda", "cutlass", "torch", "tvm_ffi"}
_IGNORED_MODULES = ("dsl_kernels.cutedsl", "dsl_kernels.installed", "dsl_kernels.runtime")
_DEFINITION = re.compile(rb"^(?:def |class |@)", re.MULTILINE)

# Some releases of Python 3.11 and 3.12 raise SystemError if two threads are inside `ast.parse`.
_parsing = threading.RLock()
os.register_at_fork(
    before=_parsing.acquire, after_in_parent=_parsing.release, after_in_child=_parsing.release
)


@functools.cache
def digest(builder: str) -> str:
    """`fresh_digest`, cached: after an edit, this process still runs the binding it imported."""
    return fresh_digest(builder)


def fresh_digest(builder: str) -> str:
    """A hash of the builder and all that it imports. No path goes in, so it holds across hosts."""
    summary = hashlib.sha256(builder.encode())
    for name, content in sorted(dependencies(builder).items()):
        summary.update(name.encode() + hashlib.sha256(content).digest())
    return summary.hexdigest()[:32]


def dependencies(builder: str) -> dict[str, bytes]:
    """By name, the source of each module, or the version of each installed library."""
    root = builder.partition(":")[0]
    if _source_file(root) is None:
        raise ModuleNotFoundError(f"cannot find the source of {root}", name=root)
    own_packages = {root.partition(".")[0], "dsl_kernels"}
    found: dict[str, bytes] = {}
    seen, pending = set(), [root]
    while pending:
        name = pending.pop()
        package = name.partition(".")[0]
        if name in seen or package in _IGNORED_PACKAGES or name.startswith(_IGNORED_MODULES):
            continue
        seen.add(name)
        if _is_standard(package):
            continue
        if package not in own_packages and (version := _installed_version(package)):
            found[package] = version.encode()
        elif path := _source_file(name):
            found[name] = path.read_bytes().replace(b"\r\n", b"\n")
            parent = name if path.name == "__init__.py" else name.rpartition(".")[0]
            pending += _imports(found[name], parent)
    return found


@functools.lru_cache(maxsize=256)
def _imports(source: bytes, package: str) -> tuple[str, ...]:
    """Every name that the source may import as a module, inside functions too."""
    names: list[str] = []
    with _parsing:
        module = _parse_to_last_import(source)
    for node in _statements(module.body):
        if isinstance(node, ast.Import):
            # `import a.b` also puts the names of `a` within reach.
            for parts in (alias.name.split(".") for alias in node.names):
                names += (".".join(parts[: end + 1]) for end in range(len(parts)))
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += (base, *(f"{base}.{alias.name}" for alias in node.names))
    return tuple(names)


def _parse_to_last_import(source: bytes) -> ast.Module:
    """Parse only up to the first definition after the last import.

    Parsing is most of what a key costs, and most files have their imports at the top.
    """
    if end := _DEFINITION.search(source, source.rfind(b"import") + 1):
        with suppress(SyntaxError):  # That line was in a string, or after a decorator.
            return ast.parse(source[: end.start()])
    return ast.parse(source)


def _statements(block: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield the statements that can run, at any depth.

    Skipping expressions makes this ten times quicker.
    """
    for node in block:
        yield node
        if isinstance(node, ast.If) and ast.unparse(node.test).split(".")[-1] == "TYPE_CHECKING":
            yield from _statements(node.orelse)
        else:
            for field in ("body", "orelse", "finalbody", "handlers", "cases"):
                yield from _statements(getattr(node, field, ()))


def _source_file(module: str) -> Path | None:
    """The module's source file. Unlike `find_spec`, this does not import its parent packages."""
    package, *rest = module.split(".")
    origin, folders = _locate(package)
    if not rest:
        return origin if origin and origin.suffix == ".py" else None
    stems = [folder.joinpath(*rest) for folder in folders]
    candidates = (path for s in stems for path in (s / "__init__.py", s.with_name(f"{s.name}.py")))
    return next(filter(Path.is_file, candidates), None)


def _locate(package: str) -> tuple[Path | None, list[Path]]:
    """A top-level module's file, and the folders that hold its submodules."""
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # imported with no spec, as __main__ is
        spec = None
    if spec is None:
        return None, []
    origin = Path(spec.origin) if spec.origin else None
    return origin, [Path(folder) for folder in spec.submodule_search_locations or ()]


def _is_standard(package: str) -> bool:
    """Whether the package is from the standard library.

    The name alone does not tell, since a user's `trace.py` shadows the standard module.
    """
    if package not in sys.stdlib_module_names:
        return False
    source = _source_file(package)
    return source is None or source.is_relative_to(Path(ast.__file__).parent)


@functools.cache
def _installed_version(package: str) -> str | None:
    """The package's installed version.

    None for a checkout or an editable install, whose version says nothing about its content.
    """
    origin, folders = _locate(package)
    paths = [origin] if origin else folders
    if not paths or not all({"site-packages", "dist-packages"} & set(p.parts) for p in paths):
        return None
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        distributions = importlib.metadata.packages_distributions().get(package, ())
        return " ".join(map(importlib.metadata.version, sorted(distributions))) or None

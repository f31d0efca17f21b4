"""`dsl-kernels aot`."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from dsl_kernels.cache import Bundle, BundleError
from dsl_kernels.cache.bundle import MANIFEST, require_replaceable, write_bundle
from dsl_kernels.cli import building, options, profile_files
from dsl_kernels.cli.output import BadInput, counted, print_json, print_table, size_text
from dsl_kernels.cli.selection import select
from dsl_kernels.runtime.compiling import linker

app = typer.Typer(help="Build and check bundles of precompiled kernels.", rich_markup_mode=None)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The bundle's folder.")]


@app.command()
def build(
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder to write.")],
    op: options.Ops = None,
    dtype: options.Dtypes = None,
    arch: options.Archs = None,
    workload: options.Workloads = None,
    profile: Annotated[
        list[Path] | None,
        typer.Option("--profile", metavar="FILE", help="Bundle this profile, besides the cache's."),
    ] = None,
    jobs: options.Jobs = None,
    modules: options.Imports = None,
    as_json: options.Json = False,
) -> int:
    """Compile kernels into a read-only bundle.

    Builds the common kernels, or with --workload those that a job needs. With --arch it needs no
    GPU. Options can be repeated. Jobs use the bundles listed in DSL_KERNELS_AOT_PATH.
    """
    out = Path(os.path.realpath(os.path.expanduser(out)))
    carried = profile_files.carried(profile or [], out)
    try:
        require_replaceable(out, carried)
    except BundleError as error:
        raise BadInput(str(error)) from None
    selection = select(
        modules=modules,
        op_names=op,
        dtype_names=dtype,
        arch_names=arch,
        workloads=workload,
        only_common=True,
    )
    if not selection.specs:
        raise BadInput("no call has a kernel to build; `dsl-kernels explain --workload` says why")
    if linker.find() is None:
        raise BundleError("a bundle needs a linker, and none of cc, gcc, clang and ld is on PATH")
    result = building.build(selection, jobs, quiet=as_json)
    if result.failures:
        result.report(as_json, bundle=None)
        raise BundleError(f"{out} was not written, since not every kernel compiled")
    entries = [outcome.entry for outcome in result.outcomes if outcome.entry]
    bundle = write_bundle(out, entries, result.hook.entry, carried)
    result.report(as_json, bundle=bundle.folder)
    if not as_json:
        print(f"Wrote {_summary(bundle)}. To use it:\n  export DSL_KERNELS_AOT_PATH={out}")
    return 0


@app.command()
def verify(folder: Folder, as_json: options.Json = False) -> int:
    """Check every file of a bundle against its checksum."""
    try:
        bundle = _open(folder)
        count = len(bundle.kernels)
        problems = bundle.verify() | profile_files.damaged(bundle.folder)
    except BundleError as error:
        count, problems = 0, {MANIFEST: str(error)}
    if as_json:
        damaged = [{"file": file, "cause": cause} for file, cause in problems.items()]
        print_json({"ok": not problems, "checked": count, "damaged": damaged})
    else:
        print("\n".join(problems.values()) or f"{counted(count, 'kernel')} checked, none damaged")
    return 1 if problems else 0


@app.command("list")
def list_kernels(folder: Folder, as_json: options.Json = False) -> None:
    """Show which kernels a bundle holds."""
    bundle = _open(folder)
    kernels = bundle.kernels.values()
    if as_json:
        listed = [
            {"kernel": each.key.name, "file": each.file, "size": each.size, "facts": each.key.facts}
            for each in kernels
        ]
        hook = bundle.hook and {"name": bundle.hook.key.name, "file": bundle.hook.file}
        print_json(
            {
                "bundle": bundle.folder,
                "kernels": listed,
                "hook": hook,
                "profiles": [path.name for path in profile_files.within(bundle.folder)],
            }
        )
        return
    print_table([("KERNEL", "SIZE"), *((each.key.name, size_text(each.size)) for each in kernels)])
    groups = Counter(
        tuple(each.key.facts.get(fact, "") for fact in ("op", "arch", "dtype")) for each in kernels
    )
    print()
    print_table([("OP", "ARCH", "DTYPE", "KERNELS"), *((*g, n) for g, n in sorted(groups.items()))])
    print(f"\n{_summary(bundle)}")


def _open(folder: Path) -> Bundle:
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder")
    return Bundle.open(folder)


def _summary(bundle: Bundle) -> str:
    size = sum(each.size for each in [*bundle.kernels.values(), bundle.hook] if each)
    hook = " and the native hook" if bundle.hook else ""
    kernels = f"{counted(len(bundle.kernels), 'kernel')}{hook} ({size_text(size)})"
    if carried := profile_files.within(bundle.folder):
        kernels += f" with {counted(len(carried), 'profile')}"
    return f"{kernels} in {bundle.folder}"

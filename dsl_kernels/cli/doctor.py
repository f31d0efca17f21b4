"""`dsl-kernels doctor`: everything that a kernel needs, tried in turn."""

from __future__ import annotations

import dataclasses
import os
import platform
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

from dsl_kernels import __version__
from dsl_kernels.cache import Bundle, BundleError, Entry, Key, maintenance
from dsl_kernels.cache.folder import network_file_system
from dsl_kernels.cache.store import Store
from dsl_kernels.cli import hook, options, profile_files, remote, verdicts
from dsl_kernels.cli.output import counted, counted_entries, print_json, print_table, size_text
from dsl_kernels.policy import arch
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime import registry
from dsl_kernels.runtime.compiling import linker, toolchain
from dsl_kernels.runtime.compiling.compiler import CompileError, Compiler
from dsl_kernels.runtime.dispatch import profiles
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.resolving import keys, loader
from dsl_kernels.runtime.settings import Environment


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "error"]
    detail: str


def doctor(modules: options.Imports = None, as_json: options.Json = False) -> int:
    """Check that this machine can build and run kernels.

    Compiles one kernel, and checks the GPUs, the caches and the bundles. On a kind of card
    that we have never run, it compares each built kernel with stock. Exits with 1 on an error.
    """
    checks = list(_checks(options.load_ops(modules), Environment.read()))
    healthy = all(check.status != "error" for check in checks)
    if as_json:
        print_json({"ok": healthy, "checks": [dataclasses.asdict(check) for check in checks]})
    else:
        print_table((check.status, check.name, check.detail) for check in checks)
    return 0 if healthy else 1


def _checks(ops: Mapping[str, Op], environment: Environment) -> Iterator[Check]:
    yield Check("dsl-kernels", "ok", f"{__version__}, Python {platform.python_version()}")
    try:
        import torch
    except (ImportError, OSError) as error:
        yield Check("torch", "error", str(error))
        return
    from dsl_kernels.runtime.dispatch.devices import card, local_targets

    yield Check("torch", "ok", f"{torch.__version__}, CUDA {torch.version.cuda or 'not built in'}")
    yield from _compatibility(has_cuda=bool(torch.version.cuda))
    if not torch.cuda.is_available():
        yield Check("gpu", "warning", "none is visible; kernels can be built here but not run")
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        found = card(torch.device("cuda", index))
        name = f"cuda:{index} {torch.cuda.get_device_name(index)}"
        if isinstance(found, Decline):
            yield Check("gpu", "warning", f"{name}: {found.reason}")
        else:
            yield from _card(name, found, ops, environment)
    for finding in profile_files.diagnose(ops.values(), environment):
        yield Check("profile", *finding)
    yield Check("ops", "ok" if ops else "error", ", ".join(ops) or "none could be loaded")
    for layer, is_on in ("JIT", environment.jit), ("AOT", environment.aot):
        if not is_on:
            variables = f"DSL_KERNELS_DISABLE_{layer} or TORCH_DISABLE_NATIVE_{layer}"
            yield Check(layer.lower(), "warning", f"turned off by {variables}")
    if environment.jit:
        yield from _cache()
        yield from (Check("remote", *finding) for finding in remote.diagnose())
    yield Check("hook", *hook.diagnose(environment))
    try:
        tools = toolchain.toolchain()
    except toolchain.Missing as error:
        yield Check("compiler", "error", str(error))
        return
    yield Check("compiler", "ok", f"CuTe DSL {tools.compiler} ({tools.cuda}), tvm-ffi {tools.ffi}")
    archs = local_targets()
    if environment.jit:
        yield from _trial_compile(ops, (archs or arch.ROUTED)[0])
    for path in environment.bundles if environment.aot else ():
        yield _bundle(path, ops, archs)
    for report in verdicts.of_built_kernels(environment):
        yield Check("verdicts", "ok", str(report))
        yield from (Check("verdicts", "warning", why) for why in report.objections)


def _card(
    name: str, card: Card, ops: Mapping[str, Op], environment: Environment
) -> Iterator[Check]:
    found = profiles.sources(card, environment)
    routed = arch.routed(card.arch, environment.extra_archs)
    if isinstance(routed, Decline) and not any(source.is_own for source in found):
        yield Check("gpu", "warning", f"{name}: {routed.reason}")
        return
    yield Check("gpu", "ok", f"{name} runs {card.arch} kernels")
    if not found:
        yield Check("profile", "warning", "none applies, so calls that lose to stock are routed")
        return
    yield Check("profile", "ok", ", then ".join(str(source.path) for source in found))
    for op in ops.values():
        forward = registry.forward_of(op)
        is_listed = forward.features and forward.public_name == op.name
        if is_listed and (why := profiles.objection(op.name, None, found)):
            yield Check("profile", "warning", why.reason)


def _compatibility(has_cuda: bool) -> Iterator[Check]:
    from dsl_kernels.runtime import compat
    from dsl_kernels.runtime.dispatch import torch_overrides

    if not compat.OLDEST_TESTED <= compat.RELEASE <= compat.NEWEST_TESTED:
        tested = "{}.{} to {}.{}".format(*compat.OLDEST_TESTED, *compat.NEWEST_TESTED)
        yield Check("release", "warning", f"dsl-kernels was tested with PyTorch {tested}")
    for feature in compat.features:
        if obstacle := feature.obstacle():
            yield Check("routing", "error", obstacle.reason)
    needed = {name for feature in compat.features for name in feature.missing}
    optional = [name for name, is_there in compat.found.items() if not (is_there or name in needed)]
    if optional and has_cuda:
        detail = f"this PyTorch has no {', '.join(optional)}, so slower equivalents stand in"
        yield Check("routing", "warning", detail)
    if overloads := torch_overrides.cute_overloads():
        names = ", ".join(dict.fromkeys(re.split(r"::|\.", each)[1] for each in overloads))
        yield Check("native", "ok", f"PyTorch has CuTe kernels of its own for {names}")


def _cache() -> Iterator[Check]:
    warnings: list[str] = []
    store = Store.from_environment(warnings.append)
    yield from (Check("cache", "warning", warning) for warning in warnings)
    try:
        entries, problems = maintenance.audit(store)
        existing = next(filter(os.path.exists, (store.folder, *store.folder.parents)))
        with tempfile.TemporaryFile(dir=existing, buffering=0) as probe:
            probe.write(bytes(4096))
    except OSError as error:
        yield Check("cache", "error", f"{error}; DSL_KERNELS_CACHE_DIR chooses another folder")
        return
    shared = network_file_system(store.folder)
    where = (
        f"{store.root} (on {shared}, so each host keeps its own index)" if shared else store.root
    )
    limit = size_text(store.size_limit)
    held = counted_entries(entry.kind for entry in entries)
    yield Check("cache", "ok", f"{held} in {where}, limit {limit}")
    if problems:
        damaged = counted(len(problems), "damaged file")
        yield Check("cache", "warning", f"{damaged}; `dsl-kernels cache prune` mends that")


def _trial_compile(ops: Mapping[str, Op], target: str) -> Iterator[Check]:
    trial = next(((op, spec) for op in ops.values() for spec in op.specs(target)), None)
    if trial is None:
        return
    (op, spec), start = trial, time.perf_counter()
    try:
        with closing(Compiler()) as compiler:
            code = compiler.compile(op.builder, spec)
        entry = linker.link(Entry(keys.key(op, spec), code, linked=False))
        loader.load(entry)
    except (CompileError, ImportError, OSError) as error:
        yield Check("compile", "error", f"{spec}: {str(error).splitlines()[-1]}")
        return
    yield Check("compile", "ok", f"{spec} built and loaded in {time.perf_counter() - start:.1f} s")
    if entry.linked:
        yield Check("linker", "ok", str(linker.find()))
    else:
        yield Check("linker", "warning", "none works, so a job's first call takes a second longer")


def _bundle(path: str, ops: Mapping[str, Op], archs: list[str]) -> Check:
    try:
        bundle = Bundle.open(path)
        for key in (kernel.key for kernel in bundle.kernels.values()):
            op = ops.get(key.facts.get("op", ""))
            bundle.get(Key(key.name, {**key.facts, **keys.provenance(op)}) if op else key)
    except BundleError as error:
        return Check("bundle", "error", str(error))
    built = {kernel.key.facts.get("arch", "") for kernel in bundle.kernels.values()}
    usable = {arch.HOST, *(each for target in archs for each in arch.compatible(target))}
    summary = f"{path}: {counted(len(bundle.kernels), 'kernel')} for {', '.join(sorted(built))}"
    if archs and built.isdisjoint(usable):
        return Check("bundle", "warning", f"{summary}, which no GPU here runs")
    return Check("bundle", "ok", summary)

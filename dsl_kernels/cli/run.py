"""`dsl-kernels run`."""

from __future__ import annotations

import atexit
import importlib.util
import json
import os
import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, cast, get_args

import typer

from dsl_kernels.cli import options
from dsl_kernels.cli.job import Job
from dsl_kernels.cli.output import BadInput, counted
from dsl_kernels.fusion.report import Report
from dsl_kernels.runtime.reporting.stats import Stats
from dsl_kernels.runtime.settings import CompileMode

PARSING = {"allow_extra_args": True, "allow_interspersed_args": False}
_REASONS_SHOWN = 5


def run(
    context: typer.Context,
    script: Annotated[str, typer.Argument(metavar="SCRIPT", hidden=True)],
    is_module: Annotated[
        bool, typer.Option("-m", help="SCRIPT is a module, as in python -m.")
    ] = False,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Add the job's calls to a workload file.")
    ] = None,
    ops: Annotated[
        list[str] | None,
        typer.Option(
            "--ops", "--op", metavar="OPS", help="Route only these ops, as in topk,attention."
        ),
    ] = None,
    mode: Annotated[
        str,
        typer.Option(
            "--compile",
            metavar="MODE",
            help="When a kernel is not built: wait (the default), background or never.",
            show_default=False,
        ),
    ] = "wait",
    fuses: Annotated[
        bool, typer.Option("--fuse", help="Also fuse the layers that models spell out by hand.")
    ] = False,
    modules: options.Imports = None,
    as_json: options.Json = False,
) -> Job:
    """Run an unchanged script with routing on.

    Whatever follows SCRIPT is passed to it. When it ends, standard error says what served its
    calls. The exit status is the script's.

    \b
      dsl-kernels run --record job.json train.py --epochs 1
      torchrun --no-python dsl-kernels run --record job.json train.py
    """
    if mode not in get_args(CompileMode):
        raise BadInput(
            f"unknown mode {mode!r}; the valid ones are {', '.join(get_args(CompileMode))}"
        )
    job = Job([script, *context.args], is_module)
    job.set_path()
    package = script.partition(".")[0]  # Looking deeper would run the package's own code.
    if is_module and not (package and importlib.util.find_spec(package)):
        raise BadInput(f"there is no module named {script}")
    if not is_module and not os.path.exists(script):
        raise BadInput(f"there is no script named {script}")
    chosen = options.load_ops(modules, options.words(ops))
    from dsl_kernels import cutedsl

    ending = ExitStack()
    if record:
        ending.enter_context(cutedsl.record(record))
    fusion = None
    if fuses:
        from dsl_kernels.fusion.automatic import fuse_every_model

        fusion = fuse_every_model()
    ending.callback(lambda: _report(cutedsl.stats(), fusion and fusion(), as_json))
    # Report at exit, after the job's threads and its own exit handlers have finished.
    atexit.register(ending.close)
    cutedsl.enable(ops=chosen if ops else None, compile=cast(CompileMode, mode))
    return job


def _report(stats: Stats, fusion: Report | None, as_json: bool) -> None:
    if as_json:
        lines = [json.dumps({**stats, **(asdict(fusion) if fusion else {})})]
    else:
        said = *(fusion.lines() if fusion else ()), *_lines(stats)
        lines = [f"dsl-kernels: {line}" for line in said]
    # One write, so that the reports of several ranks do not mingle.
    sys.stderr.write("\n".join(lines) + "\n")


def _lines(stats: Stats) -> list[str]:
    if not stats["calls"]:
        return ["this process called no op that has kernels"]
    lines = []
    for op, routes in stats["calls"].items():
        lines.append(f"{op}: {', '.join(f'{count:,} {route}' for route, count in routes.items())}")
        for reason, count in Counter(stats["reasons"].get(op)).most_common(_REASONS_SHOWN):
            lines.append(f"  {count:,} stock: {reason}")
    compiles = f"{counted(stats['compiles'], 'compile')} in {stats['compile_seconds']:.1f} s"
    loaded = f"{stats['hits']['disk']} from the cache, {stats['hits']['aot']} from bundles"
    lines.append(f"{compiles}, {loaded}, {stats['failures']} failed")
    if any((remote := {"hits": stats["hits"]["remote"], **stats["remote"]}).values()):
        lines.append(f"remote cache: {', '.join(f'{name} {n:,}' for name, n in remote.items())}")
    return lines

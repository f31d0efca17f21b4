"""`dsl-kernels run`."""

from __future__ import annotations

import atexit
import json
import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, cast, get_args

import typer

from dsl_kernels.cli import options, summary
from dsl_kernels.cli.job import Job
from dsl_kernels.cli.output import BadInput
from dsl_kernels.fusion.report import Report
from dsl_kernels.runtime.reporting.stats import Stats, moot_reasons
from dsl_kernels.runtime.settings import CompileMode

PARSING = {"allow_extra_args": True, "allow_interspersed_args": False}


def run(
    context: typer.Context,
    script: options.Script,
    is_module: options.IsModule = False,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Add the job's calls to a workload file.")
    ] = None,
    ops: options.RoutedOps = None,
    mode: Annotated[
        str,
        typer.Option(
            "--compile",
            metavar="MODE",
            help="When a kernel is not built: wait (the default), background or never.",
            show_default=False,
        ),
    ] = "wait",
    fuses: options.Fuses = False,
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
    job.check()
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
        said = *(fusion.lines() if fusion else ()), *summary.lines(stats, moot_reasons())
        lines = [f"dsl-kernels: {line}" for line in said]
    # One write, so that the reports of several ranks do not mingle.
    sys.stderr.write("\n".join(lines) + "\n")

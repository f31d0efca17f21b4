"""`dsl-kernels run`."""

from __future__ import annotations

import atexit
import importlib.util
import json
import os
import runpy
import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from dsl_kernels.cli import options
from dsl_kernels.cli.output import BadInput, counted
from dsl_kernels.runtime.stats import Stats

PARSING = {"allow_extra_args": True, "allow_interspersed_args": False}
_REASONS_SHOWN = 5


@dataclass(frozen=True)
class Job:
    argv: list[str]
    is_module: bool

    def run(self) -> int:
        sys.argv = list(self.argv)
        if self.is_module:
            runpy.run_module(self.argv[0], run_name="__main__", alter_sys=True)
        else:
            # By its full path, so that `__file__` survives a change of folder, as under Python.
            runpy.run_path(os.path.abspath(self.argv[0]), run_name="__main__")
        return 0


def run(
    context: typer.Context,
    script: Annotated[str, typer.Argument(metavar="SCRIPT", hidden=True)],
    is_module: Annotated[
        bool, typer.Option("-m", help="SCRIPT is a module, as in python -m.")
    ] = False,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Add the job's calls to a workload file.")
    ] = None,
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
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(script)))
    package = script.partition(".")[0]  # Looking deeper would run the package's own code.
    if is_module and not (package and importlib.util.find_spec(package)):
        raise BadInput(f"there is no module named {script}")
    if not is_module and not os.path.exists(script):
        raise BadInput(f"there is no script named {script}")
    options.load_ops(modules)
    from dsl_kernels import cutedsl

    ending = ExitStack()
    if record:
        ending.enter_context(cutedsl.record(record))
    ending.callback(lambda: _report(cutedsl.stats(), as_json))
    # A job is not over until its threads and its own exit handlers are.
    atexit.register(ending.close)
    cutedsl.enable()
    return Job([script, *context.args], is_module)


def _report(stats: Stats, as_json: bool) -> None:
    # One write, so that the reports of several ranks do not mingle.
    lines = [json.dumps(stats)] if as_json else [f"dsl-kernels: {line}" for line in _lines(stats)]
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
    return [*lines, f"{compiles}, {loaded}, {stats['failures']} failed"]

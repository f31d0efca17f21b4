"""The command's options, and its two runs."""

from __future__ import annotations

import os
import sys
from dataclasses import asdict, replace
from typing import Annotated, cast, get_args

import typer

from dsl_kernels.cli import options
from dsl_kernels.cli.compare import advice, findings, sides, text
from dsl_kernels.cli.compare.messages import Kind, Outcome, Plan
from dsl_kernels.cli.job import Job
from dsl_kernels.cli.output import BadInput, complain, print_json

FORMAT_VERSION = 1


def compare(
    context: typer.Context,
    script: options.Script,
    is_module: options.IsModule = False,
    fuses: options.Fuses = False,
    steps: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Time this many steps. Default: 20, or more if they are short."
        ),
    ] = None,
    kind: Annotated[
        str | None,
        typer.Option(
            "--step",
            metavar="KIND",
            help="What marks a step: optimizer, backward, generate or module. Default: the first "
            "of these that the script has.",
        ),
    ] = None,
    ops: options.RoutedOps = None,
    modules: options.Imports = None,
    as_json: options.Json = False,
) -> None:
    """Time an unchanged script as stock and with us.

    The script runs twice, and each run is stopped once enough steps have been timed. It writes its
    files both times, and a stopped run may leave files behind, since it gets no chance to clean up.
    Whatever follows SCRIPT is passed to it.

    \b
      dsl-kernels compare train.py --batch-size 8
      dsl-kernels compare --fuse --json -m my_package.generate
    """
    if steps is not None and steps < 1:
        raise BadInput("--steps must be 1 or more")
    if kind not in (None, *get_args(Kind)):
        raise BadInput(f"unknown step {kind!r}; the valid ones are {', '.join(get_args(Kind))}")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise BadInput("compare times one process, so run it with no launcher or with one rank")
    job = Job([script, *context.args], is_module)
    job.set_path()
    job.check()
    if ops or modules:
        options.load_ops(modules, options.words(ops))
    plan = Plan(
        job=job,
        fuses=fuses,
        ops=options.words(ops),
        modules=modules,
        kind=cast(Kind | None, kind),
        steps=steps,
    )
    stock = _run(plan)
    ours = _run(replace(plan, is_stock=False, course=findings.course_of(stock)))
    if ours.source != stock.source:
        complain(f"{script} took other steps the second time, as if it had resumed or skipped work")
        raise typer.Exit(1)
    _report(stock, ours, as_json)


def _run(plan: Plan) -> Outcome:
    name, side = plan.job.argv[0], "as stock" if plan.is_stock else "with us"
    print(
        f"dsl-kernels: Running {name} {side}, until it has taken enough steps or ends.",
        file=sys.stderr,
        flush=True,
    )
    try:
        return sides.run(plan)
    except sides.Failure as failure:
        before = ", though it had run as stock. The files of that run may be in its way"
        complain(f"{side}, {name} {failure}{'' if plan.is_stock else before}")
        raise typer.Exit(1) from None


def _report(stock: Outcome, ours: Outcome, as_json: bool) -> None:
    found = findings.compare(stock, ours)
    tries = advice.advise(found, ours)
    if as_json:
        rest = {
            "advice": tries,
            "stats": ours.stats,
            **(asdict(ours.fusion) if ours.fusion else {}),
        }
        print_json({"version": FORMAT_VERSION, **asdict(found), **rest})
    else:
        print(file=sys.stderr)
        text.show(found, ours, tries.values())

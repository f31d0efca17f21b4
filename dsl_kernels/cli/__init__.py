"""The `dsl-kernels` command.

Exit status: 0 success, 1 a fault was found or the work failed, 2 bad input, 130 interrupted.
Commands import torch only when they need it, so that help and cache upkeep are instant.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import typer

from dsl_kernels import __version__
from dsl_kernels.cache import BundleError
from dsl_kernels.cli import aot, bench, cache, doctor, explain, package, prewarm, run, tune
from dsl_kernels.cli.compare import command as comparison
from dsl_kernels.cli.job import Job
from dsl_kernels.cli.output import BadInput, complain
from dsl_kernels.policy.workload import WorkloadError
from dsl_kernels.runtime.compiling.toolchain import Missing

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(prewarm.prewarm)
app.command(context_settings=explain.PARSING)(explain.explain)
app.command(context_settings=run.PARSING)(run.run)
app.command(context_settings=run.PARSING)(comparison.compare)
app.command()(package.package)
app.command()(bench.bench)
app.command()(tune.tune)
app.command()(doctor.doctor)
app.add_typer(cache.app, name="cache")
app.add_typer(aot.app, name="aot")

# Typer does not export this class, and its module depends on the version.
_UsageError: type[typer.BadParameter] = typer.BadParameter.__mro__[1]


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Build, inspect and deploy the kernels that speed up your PyTorch code."""
    if version:
        print(f"dsl-kernels {__version__}")
        raise typer.Exit()
    if context.invoked_subcommand is None:
        print(context.get_help())


def main(arguments: Sequence[str] | None = None) -> int:
    command = typer.main.get_command(app)
    try:
        result = command.main(arguments, prog_name="dsl-kernels", standalone_mode=False)
    except _UsageError as error:
        complain(_usage_message(error))
        return 2
    except (BadInput, WorkloadError) as error:
        complain(str(error))
        return 2
    except (BundleError, Missing, OSError) as error:
        complain(str(error))
        return 1
    if isinstance(result, Job):
        # Run outside the `try`, so that a script's own errors are not reported as ours.
        return result.run()
    return result or 0


def _usage_message(error: typer.BadParameter) -> str:
    message = error.format_message()
    if error.ctx is None:
        return message
    if commands := getattr(error.ctx.command, "commands", None):
        return f"{message} The commands are {', '.join(commands)}."
    return f"{message} (see {error.ctx.command_path} --help)"

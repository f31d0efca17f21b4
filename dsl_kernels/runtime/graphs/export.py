"""Routes the calls in an exported program."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime.dispatch import hooks
from dsl_kernels.runtime.graphs import sites, stand_ins
from dsl_kernels.runtime.op import Op

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def routed(program: ExportedProgram, ops: Iterable[Op]) -> ExportedProgram:
    # This copies the graph and shares the weights. It also makes autocast's casts explicit.
    program = program.run_decompositions({})
    calls = list(sites.calls_in(program.graph_module))
    names = set(map(sites.name_of, calls))
    table: dict[Any, Any] = {}
    for op in ops:
        if not (op.compiled and op.overrides) or hooks.obstacle(op):
            continue
        for node in (each for each in calls if sites.is_call_of(op, each)):
            stand_in = stand_ins.of(op)
            if isinstance(arguments := stand_in.arguments_of(node), Decline):
                continue
            site = sites.site_of(op, node, arguments, may_autocast=False)
            if not isinstance(site, Decline) and isinstance(stand_in.kernels(site, names), list):
                stand_in.replace(node, arguments)
                table[stand_in.overload] = stand_in.trace
    sites.regenerate(program.graph_module)
    return program.run_decompositions(table) if table else program

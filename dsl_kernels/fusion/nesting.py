"""Keeps a fused function's kernel where a fused method calls that function.

The method's tape has the function's own actions, which would run one by one. Those give way to one
call of the function's patch.
"""

from __future__ import annotations

import operator

from dsl_kernels.fusion.tape import Action, Call, Kind, Tape, actions_in


def delegate(tape: Tape) -> None:
    inner = set[Action]()
    for call in [*filter(_is_whole, tape.calls)]:
        results = actions_in(call.result)
        action = results[0] if type(call.result) is Action else Action(Kind.OTHER, "call")
        if action is not call.result:
            tape.actions.insert(min(map(tape.actions.index, results)), action)
            for place, each in enumerate(results):
                each.become("piece", operator.getitem, (action, place), {}, Kind.OTHER)
        action.become("call", call.patch, call.args, call.kwargs, Kind.OTHER)
        inner |= call.actions.difference(results)
    outer = (each for each in tape.actions if each not in inner)
    tape.actions[:] = tape.between((), [*outer, *actions_in(tape.result)], by="inputs")


def _is_whole(call: Call) -> bool:
    """Whether it returns only tensors of its own, and does nothing that must be seen."""
    items = call.result if type(call.result) in (tuple, list) else [call.result]
    is_own = all(type(x) is Action and x.function and x in call.actions for x in items)
    is_plain = not any(x.has_effect or x.is_enclosed or x.kind is Kind.MATMUL for x in call.actions)
    return is_own and is_plain and 0 < len(items) == len(set(items))

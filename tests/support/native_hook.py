"""Looks into the native hook, and takes it out of this process again, which no job ever does."""

import dataclasses
import sys
from contextlib import contextmanager

import torch

from dsl_kernels.runtime import registry
from dsl_kernels.runtime.dispatch import hooks, own_ops, switches
from dsl_kernels.runtime.native import supply
from dsl_kernels.runtime.records.traced_calls import TracedTensor
from dsl_kernels.runtime.records.tracing import Trace


def is_on_top(overload="aten::hardshrink", key="CPU"):
    return "native/table.py" in repr(torch.library.get_kernel(overload, key))


def table(overload="aten::hardshrink", key="CPU"):
    return hooks._hooks[overload, key]._table


@contextmanager
def python_calls():
    """A list that gains an item each time that this thread enters a Python hook."""
    entered = []

    def watch(frame, event, _):
        code = frame.f_code
        if (
            event == "call"
            and code.co_name in ("hook", "kernel")
            and "dispatch" in code.co_filename
        ):
            entered.append(code.co_filename)

    sys.setprofile(watch)
    try:
        yield entered
    finally:
        sys.setprofile(None)


def traced(tensors):
    """A trace of these tensors' sizes and strides, and their stand-ins."""
    trace = Trace([n for each in tensors for n in (*each.shape, *each.stride())])
    inputs = iter(trace.inputs)
    return trace, [TracedTensor(x, [next(inputs) for _ in range(2 * x.ndim)]) for x in tensors]


@contextmanager
def on_the_cpu(op, **fields):
    """A copy of a CUDA op that hooks CPU calls, for the length of a block."""
    op = dataclasses.replace(op, name=f"cpu_{op.name}", device="cpu", **fields)
    router = switches.router_of(op)
    try:
        yield op
    finally:
        for place, hook in list(hooks._hooks.items()):
            if hook._router is router:
                hooks._hooks.pop(place)._detach()
        del registry.ops[op.name], switches._routers[op.name]


def remove():
    for hook in hooks._hooks.values():
        if hook._table is not None:
            hook._table.detach()
            hook._table, hook._open_questions = None, 0
            hook._handle = torch.library.get_kernel(hook._overload, hook._key)
    for own in own_ops.made:
        if own.mirror is not None:
            own.mirror.detach()
        own.mirror = own.attempt = own._asked_for = None
    for router in switches._routers.values():
        router.mirrors.clear()
    hooks._waiting_for_native[:] = *hooks._hooks.values(), *own_ops.made
    supply.library = None
    supply._tried.clear()

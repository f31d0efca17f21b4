"""Looks into the native hook, and takes it out of this process again, which no job ever does."""

import sys
from contextlib import contextmanager

import torch

from dsl_kernels.runtime import hooks
from dsl_kernels.runtime.native import supply


def is_on_top(overload="aten::hardshrink", key="CPU"):
    return "native/table.py" in repr(torch.library.get_kernel(overload, key))


def table(overload="aten::hardshrink", key="CPU"):
    return hooks._hooks[overload, key]._table


@contextmanager
def python_calls():
    """A list that gains an item each time that this thread enters a Python hook."""
    entered = []

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_name == "hook":
            entered.append(frame.f_code.co_filename)

    sys.setprofile(watch)
    try:
        yield entered
    finally:
        sys.setprofile(None)


def remove():
    for hook in hooks._hooks.values():
        if hook._table is not None:
            hook._detach_native()
            hook._router.mirrors.clear()
            hook._table, hook._open_questions = None, 0
            hook._handle = torch.library.get_kernel(hook._overload, hook._key)
    hooks._waiting_for_native[:] = hooks._hooks.values()
    supply.library = None
    supply._tried.clear()

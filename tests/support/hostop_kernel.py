"""The kernel of `hostop`, and the ways in which a test can make its compile go wrong.

HOSTOP_LOG    a file that gains a line, "<worker pid> <spec>", as each compile starts
HOSTOP_GATE   a path that each compile waits for
HOSTOP_FAULT  raise, crash, exit or hang
"""

import ctypes
import os
import time


def build(spec):
    _misbehave(spec)
    from hostop_code import shrink_for  # after the faults, which then cost no import of the DSL

    return shrink_for(spec.dtype, dict(spec.rung)["width"])


def _misbehave(spec):
    if log := os.environ.get("HOSTOP_LOG"):
        with open(log, "a") as file:
            file.write(f"{os.getpid()} {spec}\n")
    while (gate := os.environ.get("HOSTOP_GATE")) and not os.path.exists(gate):
        time.sleep(0.01)
    match os.environ.get("HOSTOP_FAULT"):
        case "raise":
            raise ValueError("the tile does not fit")
        case "crash":
            print("about to read address zero")
            ctypes.string_at(0)
        case "exit":
            print("leaving early")
            os._exit(0)
        case "hang":
            print("stuck in a pass")
            ctypes.PyDLL(None).sleep(3600)  # holding the GIL, as native code may

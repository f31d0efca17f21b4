"""Makes the host a card that was never run, and gives `hostop` and `hostpair` trials.

It changes them for good, so it is for a process of its own, such as the checker.

HOSTOP_RUNS    a file that gains a line, "<pid> <spec>", at each launch
HOSTOP_LAUNCH  what goes wrong in a launch, as "<fault> <part of the spec's name>"
HOSTOP_CASE    what goes wrong as a case's inputs are made
HOSTOP_IDLE    the seconds for which the checker waits for more
"""

import ctypes
import os
import signal

import hostop
import hostpair
import torch

from dsl_kernels.cases import Case, Trials, log_uniform
from dsl_kernels.cases.passes import both_passes
from dsl_kernels.policy import arch
from dsl_kernels.runtime.dispatch.checking import comparing


def misbehave(fault):
    match fault:
        case "illegal":
            os.kill(os.getpid(), signal.SIGILL)
        case "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        case "hang":
            ctypes.PyDLL(None).sleep(3600)  # holding the GIL, as native code may
        case "raise":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        case "memory":
            raise RuntimeError("CUDA error: out of memory")


def faulty(bind):
    def bind_faulty(kernel, spec, call, device):
        def launch(source, *rest):
            if log := os.environ.get("HOSTOP_RUNS"):
                with open(log, "a") as file:
                    file.write(f"{os.getpid()} {spec}\n")
            fault, _, name = os.environ.get("HOSTOP_LAUNCH", "").partition(" ")
            fault = fault if name in str(spec) else None
            misbehave(fault)
            other = torch.full([call.n], 3.0, dtype=torch.float64)
            kernel({"crash": 0, "wrong": other.data_ptr()}.get(fault, source), *rest)

        return bind(launch, spec, call, device)

    return bind_faulty


def trials(function, draw):
    def case(call, rng):
        def inputs():
            misbehave(os.environ.get("HOSTOP_CASE"))
            x = 4 * torch.randn(call.n, dtype=getattr(torch, call.dtype))
            return (x.requires_grad_(getattr(call, "needs_gradient", False)),)

        run = both_passes(function)
        return Case(
            name="trial",
            dtype=call.dtype,
            shape=str(call.n),
            inputs=inputs,
            run=run,
            check=lambda results, x: all(map(torch.equal, results, run(x))),
            bytes=8 * call.n,
        )

    return Trials(draw=draw, case=case)


SHRINK = trials(torch.hardshrink, lambda rng: hostop.ShrinkCall(log_uniform(rng, 1, 64)))
CLIP = trials(
    torch.nn.functional.relu6,
    lambda rng: hostpair.ClipCall(rng.randint(8, 64), needs_gradient=rng.random() < 0.5),
)

comparing.IDLE_SECONDS = float(os.environ.get("HOSTOP_IDLE", 120))
arch.PROVEN = (arch.HOPPER,)
vars(hostop.OP)["trials"], vars(hostpair.FORWARD)["trials"] = (
    f"{__name__}:SHRINK",
    f"{__name__}:CLIP",
)
for op in hostop.OP, hostpair.FORWARD, hostpair.BACKWARD:
    vars(op)["bind"] = faulty(op.bind)

"""The host op under another name, with what `tune` needs. Its stock function is slow when large.

Its calls are timed by a clock that only they advance, so a busy machine changes no measurement.
HOSTOP_FAULT makes it go wrong for odd sizes.
"""

import dataclasses
import os

import hostop
import torch

import dsl_kernels
from dsl_kernels.bench import Case, Trials, timing

EDGE = 100


class Clock:
    seconds = 0.0

    def perf_counter(self):
        return self.seconds

    def spend(self, is_slow):
        self.seconds += 2e-3 if is_slow else 2e-5


clock = Clock()


def bind(kernel, spec, call, device):
    launch, fault = hostop.bind(kernel, spec, call, device), os.environ.get("HOSTOP_FAULT")

    def slowed(x):
        if fault and call.n % 2:
            return {"wrong": lambda: x, "raises": lambda: 1 / 0, "crashes": os.abort}[fault]()
        clock.spend(is_slow=call.n <= EDGE)
        return launch(x)

    return slowed


def stock(x):
    clock.spend(is_slow=x.numel() > EDGE)
    return x * (x.abs() > 0.5)


OP = dsl_kernels.register(
    dataclasses.replace(
        hostop.OP,
        name="tuned",
        decide=lambda call, arch: dsl_kernels.Spec.of("tuned", call.dtype, arch, width=256),
        grid=None,
        bind=bind,
        stock=stock,
        overrides=(),
        features=lambda call: {"n": call.n},
        trials="hostop_trials:TRIALS",
    )
)
tuned = dsl_kernels.direct(OP)


def case(call, rng):
    timing.time = clock  # Only the workers of `tune` make cases.
    return Case(
        name="tuned",
        dtype=call.dtype,
        shape=str(call.n),
        inputs=lambda: (torch.linspace(-2, 2, call.n),),
        run=tuned,
        check=lambda result, x: torch.equal(result, torch.hardshrink(x)),
        bytes=0,
    )


TRIALS = Trials(draw=lambda rng: hostop.ShrinkCall(rng.randint(8, 200)), case=case, calls=30)

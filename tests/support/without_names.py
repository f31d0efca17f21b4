"""Runs a small job once for each of PyTorch's names on the command line, with that name gone.

Each job is a fork, so torch is imported once. PyTorch uses many of these names itself, so they
are put back once dsl-kernels has looked for them.
"""

import functools
import gc
import importlib
import json
import logging
import os
import sys
import traceback
from contextlib import contextmanager
from unittest import mock

import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention


class Absent:
    def __get__(self, instance, kind):
        raise AttributeError


@contextmanager
def removed(path):
    *parents, name = path.replace(":", ".").split(".")
    owner = functools.reduce(getattr, parents[1:], torch)
    if owner is torch._C._VariableFunctions:  # It cannot be changed, so all of it goes.
        owner, name = torch._C, "_VariableFunctions"
    if name in vars(owner):
        value = vars(owner)[name]
        delattr(owner, name)
        yield
        setattr(owner, name, value)
    else:  # It is inherited, perhaps from a class that cannot be changed.
        kind = owner if isinstance(owner, type) else type(owner)
        with mock.patch.object(kind, name, Absent()):
            yield


def job(path):
    warnings = []
    logging.getLogger("dsl_kernels").addFilter(lambda record: warnings.append(record.getMessage()))
    with removed(path):
        from dsl_kernels.runtime import compat
        from dsl_kernels.runtime.dispatch import tensors  # noqa: F401
    import hostop

    import dsl_kernels
    from dsl_kernels import cutedsl
    from dsl_kernels.cli import doctor

    def runs_kernel(function):
        cutedsl.stats(reset=True)
        x = torch._lazy_clone(torch.linspace(-2, 2, 9))[1:]
        assert torch.equal(function(x), x * (x.abs() > 0.5))
        ran = cutedsl.stats()["calls"].get("shrink", {}).get("jit") == 1
        assert ran == (cutedsl.explain(function, x).route == "jit")
        return ran

    with cutedsl.enabled():
        hooked, direct = map(runs_kernel, [torch.hardshrink, dsl_kernels.direct(hostop.OP)])
        call_every_function(dsl_kernels)
        # Only where it matters, since stock's function takes a second to compile.
        if any(each.missing for each in dsl_kernels.registered_ops()["flex_attention"].needs):
            x = torch.randn(1, 2, 8, 16)
            assert torch.equal(dsl_kernels.flex_attention(x, x, x), flex_attention(x, x, x))
        with cutedsl.disabled():
            assert not runs_kernel(torch.hardshrink)
    refusals = []
    try:
        cutedsl.enable(strict=True)
    except cutedsl.KernelUnavailable as error:
        refusals.append(str(error))
    features = {name: each for name, each in vars(compat).items() if type(each) is compat.Feature}
    return {
        "hooked": hooked,
        "direct": direct,
        "lost": [name for name, feature in features.items() if feature.missing],
        "warnings": warnings,
        "refusals": refusals,
        "doctor": " ".join(check.detail for check in doctor._compatibility(has_cuda=True)),
    }


def call_every_function(ours):
    x = torch.randn(1, 2, 8, 16)
    attended = scaled_dot_product_attention(x, x, x)
    assert torch.equal(ours.topk(x, 3).values, torch.topk(x, 3).values)
    assert torch.equal(ours.attention(x, x, x, out=torch.empty_like(x)), attended)
    assert torch.equal(ours.copy_into(torch.empty_like(x), x), x)
    assert torch.equal(ours.minimum_backward(x, x, x + 1)[0], x)
    try:
        ours.copy_into(x[..., 1:], x[..., :-1])
    except ValueError:
        return
    raise AssertionError("an overlap went unnoticed")


if __name__ == "__main__":
    for module in "diskcache", "filelock", "rich.progress", "torch._dynamo", "tvm_ffi", "typer":
        importlib.import_module(module)  # here, and not in every fork
    gc.disable()  # A collection would have each fork copy most of its parent's memory.
    for path in sys.argv[1:]:
        if os.fork() == 0:
            try:
                outcome = {"error": None, **job(path)}
            except BaseException:
                outcome = {"error": traceback.format_exc()}
            print(json.dumps(outcome), flush=True)
            os._exit(0)
        os.wait()

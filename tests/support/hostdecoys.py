"""Ops that have a package serve top-k and attention on the CPU, and leave every real call to stock.

Each accepts one size, and cannot launch. So tests with no GPU can see that stock gets every kind of
argument: a dynamic integer, bools, a float, and an optional tensor or float.
"""

from dataclasses import dataclass

import hostscan
import packages
import torch
from torch._inductor import config

import dsl_kernels
from dsl_kernels import Buffer, Decline, LaunchRecord, Op, Packaged, Spec

ACCEPTED = 37


@dataclass(frozen=True)
class Call:
    rows: int
    dtype: str = "float32"


def decoy(name, overload, stock, result_count):
    def decide(call, arch):
        return Spec.of(name, call.dtype, arch) if call.rows == ACCEPTED else Decline("is a decoy")

    def launch_record(*args, **kwargs):
        results = [Buffer([1], [1], torch.float32) for _ in range(result_count)]
        return LaunchRecord(arguments=(), results=results)

    op = Op(
        name=name,
        call=Call,
        decide=decide,
        builder=hostscan.OP.builder,
        describe=lambda x, *args, **kwargs: Call(x.shape[-2]),
        bind=lambda *_: stock,
        transparent=True,
        launch_record=launch_record,
        packaged=Packaged(),
        stock=stock,
        overrides=(f"aten::{overload}",),
        dispatch_keys=("CPU",),
        device="cpu",
    )
    return dsl_kernels.register(op)


attention = torch.nn.functional.scaled_dot_product_attention
decoy("decoy_topk", "topk", torch.topk, 2)
decoy("decoy_attention", "scaled_dot_product_attention", attention, 1)
config.load_config(packages.QUICKLY)  # The command line has no option for these.

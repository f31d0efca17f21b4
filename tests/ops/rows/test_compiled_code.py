"""Inductor fuses these ops with their neighbours, so compiled code is left to it."""

import pytest
import torch
from row_cases import EVERY_OP, OPS, randn, served, with_gradients

from dsl_kernels import cutedsl

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("fresh_compiler")]


def every_op(x, weight):
    return sum(function(x, weight).sin().sum() for function in EVERY_OP.values())


def assert_as_in_stock(function):
    inputs = randn(6, 16, 24), randn(24, mean=1)
    ours = with_gradients(function, inputs)
    with cutedsl.disabled():
        stock = with_gradients(every_op, inputs)
    for one, other in zip(ours, stock, strict=True):
        assert (one - other).norm() <= 1e-3 * other.norm()


def test_no_kernel_of_ours_runs_in_inductors_code():
    with cutedsl.enabled(ops=OPS, strict=True):
        assert_as_in_stock(torch.compile(every_op, fullgraph=True))
    assert not any(each["jit"] for each in cutedsl.stats()["calls"].values())


def test_a_graph_that_runs_eagerly_is_routed():
    with served(*EVERY_OP):
        assert_as_in_stock(torch.compile(every_op, backend="eager", fullgraph=True, dynamic=True))


def test_an_exported_program_has_only_stocks_ops():
    class Model(torch.nn.Module):
        forward = staticmethod(every_op)

    with cutedsl.enabled(ops=OPS, strict=True):
        program = torch.export.export(Model(), (randn(6, 16, 24), randn(24)))
        assert "dsl_kernels" not in program.graph_module.code
        assert_as_in_stock(program.module())

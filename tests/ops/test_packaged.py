"""Packages of top-k and attention, run by processes that never import this library."""

import re
import runpy

import package_cases
import packages
import pytest
import torch
from torch._inductor import config

import dsl_kernels
from dsl_kernels import cutedsl

pytestmark = pytest.mark.gpu

# A call may launch several kernels, and exactly one of these.
MAIN_KERNEL = re.compile(r"dsl_kernels_(Attention_(long|short|window)|TopK_(team|select))")


def served(result):
    return sum(bool(MAIN_KERNEL.match(name)) for name in result["ran"])


def in_float32(args):
    return [each.float() if each.is_floating_point() else each for each in args]


def symbols_of(program, args):
    """The value of each of the program's dynamic sizes in a run with these arguments."""
    examples = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    return {
        symbol.node.expr: size
        for example, given in zip(examples[-len(args) :], args, strict=True)
        for symbol, size in zip(example.shape, given.shape, strict=True)
        if isinstance(symbol, torch.SymInt)
    }


def has_strides_of(example, tensor, symbols):
    strides = [n if isinstance(n, int) else n.node.expr.subs(symbols) for n in example.stride()]
    return all(tensor.stride(dim) == n for dim, n in enumerate(strides) if tensor.shape[dim] > 1)


@pytest.mark.parametrize("name", package_cases.CASES)
def test_a_package_gives_stocks_answers_in_the_recorded_layout(name, tmp_path, profile):
    torch.manual_seed(0)
    case, path = package_cases.CASES[name](), tmp_path / "model.pt2"
    runs = [{"args": args} for args in case.runs()]
    runs.append(runs[-1] | {"graph": True})
    with packages.python_loader(tmp_path) as run:
        program = case.exported()
        if case.stock_where:
            profile(**case.stock_where)
        dsl_kernels.package(program, path, inductor_configs=packages.QUICKLY)
        results, _ = run(path, runs)

    recorded = [each.meta["val"] for each in program.graph.output_node().args[0]]
    for each, result in zip(runs, results, strict=True):
        with cutedsl.disabled(), torch.no_grad():
            expected = case.float()(*in_float32(each["args"]))
        assert served(result) == case.served(*each["args"]), result["ran"]
        for got, wanted, example in zip(result["outputs"], expected, recorded, strict=True):
            assert got.dtype == example.dtype
            assert has_strides_of(example, got, symbols_of(program, each["args"]))
            tolerance = 2e-2 if got.dtype == torch.bfloat16 else 0
            torch.testing.assert_close(got.to(wanted), wanted, atol=tolerance, rtol=tolerance)


def test_the_example_runs_from_cpp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    with packages.cpp_example(tmp_path) as serve, packages.python_loader(tmp_path) as run:
        with config.patch(packages.QUICKLY):
            model = runpy.run_path(f"{packages.EXAMPLE}/export.py", run_name="__main__")["model"]
        args = [each.cuda() for each in torch.load("inputs.pt")]
        done, outputs = serve(tmp_path / "model.pt2", args)
        (result,), _ = run(tmp_path / "model.pt2", [{"args": args}])

    assert done.returncode == 0, done.stderr
    assert served(result) == 2, result["ran"]
    torch.testing.assert_close(outputs[0], result["outputs"][0].cpu(), atol=0, rtol=0)
    torch.testing.assert_close(outputs[0], model(*args)[0].cpu(), atol=0, rtol=0.03)

"""What goes into a package, and what is refused. Nothing here waits for AOTInductor."""

import dataclasses
import os
from pathlib import Path

import hostscan
import pytest
import torch
from torch.export import Dim

import dsl_kernels
from dsl_kernels import Decline, Spec
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.compiling.compiler import CompileError
from dsl_kernels.runtime.graphs.sites import UNKNOWN_SIZE
from dsl_kernels.runtime.packages import brackets, calls


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function=lambda x: x.cummax(1).values, dtype=torch.float32, **sizes):
    shapes = {("rows", "length").index(name): size for name, size in sizes.items()}
    example = torch.ones(6, 40, dtype=dtype)
    return torch.export.export(Function(function), (example,), dynamic_shapes=(shapes,))


def tree_of(program, choose):
    """`choose(rows, length)` names a kernel by a number, or declines."""

    def decide(call, arch):
        kind = choose(*call.shape)
        return kind if isinstance(kind, Decline) else Spec.of("scan", call.dtype, arch, kind=kind)

    (served,), _ = calls.route(program, [dataclasses.replace(hostscan.OP, decide=decide)])
    return served.tree


def kinds(tree):
    return {dict(spec.rung)["kind"] for spec in tree.specs}


def by_magnitude(rows, length):
    return length.bit_length()


def test_static_sizes_take_one_kernel():
    assert kinds(tree_of(exported(), by_magnitude)) == {6}


@pytest.mark.parametrize(
    ("length", "lengths"),
    [
        (Dim("length", max=100), range(1, 101)),
        (Dim("length", min=17, max=64), range(17, 65)),
        (8 * Dim("eighth", max=32), range(8, 257, 8)),
        (Dim("length"), [1 << bits for bits in range(28)]),
    ],
)
def test_dynamic_sizes_take_the_kernels_of_their_range(length, lengths):
    tree = tree_of(exported(length=length), by_magnitude)
    assert kinds(tree) == {each.bit_length() for each in lengths}


def test_a_few_sizes_are_all_tried():
    program = exported(rows=Dim("rows", max=300), length=Dim("length", max=700))
    assert kinds(tree_of(program, lambda rows, length: rows * 1000 + length == 211_613)) == {0, 1}


def test_sizes_that_the_program_computes_are_followed():
    program = exported(lambda x: x.repeat(1, 5)[:, ::3].cummax(1).values, length=Dim.AUTO)
    tree = tree_of(program, lambda rows, length: (length - 1) % 5 if length < 100 else 9)
    assert kinds(tree) == {(-(-5 * n // 3) - 1) % 5 for n in range(1, 50)} | {9}


def test_sizes_that_go_through_floats_are_followed():
    def stretched(x):
        return torch.ones(2, torch.sym_int(x.shape[1] * 1.5)).cummax(1).values

    program = exported(stretched, length=Dim("length", max=100))
    assert kinds(tree_of(program, by_magnitude)) == set(range(1, 9))


def test_a_policy_that_needs_exact_sizes_gets_a_bounded_chain():
    tree = tree_of(exported(length=Dim("length", max=1000)), lambda rows, length: int(length))
    assert len(tree.brackets) == brackets.MOST_TRIES
    assert 40 in kinds(tree)


def test_sizes_at_which_a_policy_raises_are_stocks():
    tree = tree_of(exported(length=Dim("length", max=50)), lambda _, length: 0 // (length > 9))
    assert kinds(tree) == {0}
    assert ["ZeroDivisionError" in reason for reason in tree.reasons] == [True]


def test_a_size_that_depends_on_the_data_is_left_to_inductor():
    program = exported(lambda x: torch.cat([x, x[x[:, 0] > 0]]).cummax(1).values)
    assert calls.route(program, [hostscan.OP]) == ([], [(hostscan.OP, UNKNOWN_SIZE)])


def test_a_result_that_stock_pads_is_left_to_inductor():
    """As stock's attention does, where a head's size is no multiple of 8."""
    program = exported()
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.cummax.default)
    node.meta["val"] = [each.new_empty(6, 48)[:, :40] for each in node.meta["val"]]
    assert calls.route(program, [hostscan.OP]) == ([], [(hostscan.OP, calls.PADDED_RESULT)])


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that AOTInductor would have been given, each with its options."""
    given = []

    def compile_package(program, path, options):
        given.append((str(program.graph), options))
        Path(path).write_text("new")

    monkeypatch.setattr(compat, "compile_package", compile_package)
    return given


def test_the_callers_program_settings_and_environment_are_kept(compiled, tmp_path):
    program, path = exported(), tmp_path / "model.pt2"
    before = str(program.graph), dict(os.environ)
    theirs = {"aot_inductor.metadata": {"owner": "search"}, "aot_inductor.custom_op_libs": ["m"]}
    assert dsl_kernels.package(program, path, inductor_configs=theirs) == str(path)
    ((graph, options),) = compiled
    assert "dsl_kernels_serve" in graph and "aten.cummax" not in graph
    assert options["aot_inductor.metadata"].keys() == {"owner", "dsl_kernels"}
    assert options["aot_inductor.custom_op_libs"][:-1] == theirs["aot_inductor.custom_op_libs"]
    assert (str(program.graph), dict(os.environ)) == before


@pytest.mark.parametrize(
    ("dtype", "ops", "why"),
    [(torch.float64, None, "elements of float32"), (torch.float32, "topk", "has no call")],
)
def test_a_package_with_no_kernel_of_ours_says_why(compiled, tmp_path, warned, dtype, ops, why):
    dsl_kernels.package(exported(dtype=dtype), tmp_path / "model.pt2", ops=ops)
    ((graph, options),) = compiled
    assert "aten.cummax" in graph
    assert list(options) == ["aot_inductor.metadata"]
    assert [why in message for message in warned()] == [True]


def test_a_failed_build_leaves_the_old_package(tmp_path, monkeypatch):
    (tmp_path / "model.pt2").write_text("old")
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(CompileError, match="false failed"):
        dsl_kernels.package(exported(), tmp_path / "model.pt2")
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("model.pt2", "old")]


def test_bad_arguments_are_named(tmp_path):
    program, path = exported(), tmp_path / "model.pt2"
    with pytest.raises(TypeError, match="not a Linear"):
        dsl_kernels.package(torch.nn.Linear(1, 1), path)
    with pytest.raises(ValueError, match=r"ends in \.pt2"):
        dsl_kernels.package(program, tmp_path / "model.so")
    with pytest.raises(ValueError, match="there is no folder"):
        dsl_kernels.package(program, tmp_path / "absent" / "model.pt2")
    with pytest.raises(ValueError, match=r"can hold attention, .*topk, and not 'sort'"):
        dsl_kernels.package(program, path, ops=["sort"])
    program.example_inputs = None
    with pytest.raises(ValueError, match="no example inputs"):
        dsl_kernels.package(program, path)
    assert list(tmp_path.iterdir()) == []


def test_a_custom_op_that_needs_python_is_refused(tmp_path):
    copy_into = dsl_kernels.copy_into  # This defines the op.
    program = exported(lambda x: copy_into(torch.empty_like(x), x))
    with pytest.raises(ValueError, match="dsl_kernels::copy_into, which cannot run without Python"):
        dsl_kernels.package(program, tmp_path / "model.pt2")

"""Row-wise ops as ops of the service: native launches, CUDA graphs, `explain` and huge inputs."""

import json

import pytest
import torch
import torch.nn.functional as F
from native_hook import python_calls
from row_cases import EVERY_OP, OPS, randn, served, with_gradients

import dsl_kernels
from dsl_kernels import cutedsl

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("op", EVERY_OP)
def test_the_native_hook_launches_new_sizes_as_python_does(native, op):
    function, inputs = EVERY_OP[op], [(randn(size, 16, 24), randn(24)) for size in range(100, 160)]
    with cutedsl.enabled(strict=True):
        with python_calls() as entered:
            results = [function(*each) for each in inputs]
        assert cutedsl.stats()["calls"][op]["jit"] == len(inputs)
    assert len(entered) < len(inputs) / 2
    for each, result in list(zip(inputs, results, strict=True))[::10]:
        with served(op):  # It starts with nothing remembered, so Python launches.
            assert torch.equal(result, function(*each))


@pytest.mark.parametrize("op", ["layer_norm", "group_norm", "softmax"])
def test_the_native_hook_launches_a_backward_that_leaves_out_gradients(native, op):
    weight, inputs = randn(24), [[randn(size, 16, 24)] for size in range(100, 130)]

    def step(each):
        with torch.autograd.set_multithreading_enabled(False):
            return with_gradients(lambda x: EVERY_OP[op](x, weight), each)

    with served(op, f"{op}_backward"), python_calls() as entered:
        *_, last = map(step, inputs)
    assert len(entered) < len(inputs)
    torch.testing.assert_close(last, step(inputs[-1]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("op", EVERY_OP)
def test_a_step_can_be_captured(op, kernel_names):
    inputs, graph = (randn(6, 16, 24), randn(24)), torch.cuda.CUDAGraph()

    def step():
        leaves = [each.detach().requires_grad_() for each in inputs]
        return torch.autograd.grad(EVERY_OP[op](*leaves).sin().sum(), leaves)

    with served(op):
        step()
        with torch.cuda.graph(graph):
            captured = step()
        inputs[0].normal_()
        assert any(f"dsl_kernels_{op}_backward" in name for name in kernel_names(graph.replay))
        assert all(map(torch.equal, captured, step()))


def test_explain_takes_the_arguments_of_the_public_functions():
    x, target = randn(6, 16, dtype=torch.bfloat16), torch.zeros(6, dtype=torch.int64, device="cuda")
    with cutedsl.enabled(ops=OPS):
        for op, function, args, kwargs in (
            ("cross_entropy", F.cross_entropy, (x, target), {"reduction": "sum"}),
            ("cross_entropy", dsl_kernels.cross_entropy, (x, target), {"dtype": torch.float32}),
            ("softmax", F.softmax, (x,), {"dim": -1}),
            ("softmax", x.softmax, (1,), {"dtype": torch.float16}),
            ("log_softmax_to_float32", torch.log_softmax, (x, 1, torch.float32), {}),
            ("logsumexp", torch.logsumexp, (x, 1), {}),
            ("layer_norm", F.layer_norm, (x, [16]), {"eps": 1e-6}),
            ("rms_norm", dsl_kernels.rms_norm, (x, [16]), {"weight_offset": 1.0}),
            ("group_norm", F.group_norm, (x, 4), {}),
        ):
            assert cutedsl.explain(function, *args, **kwargs).kernel.startswith(f"{op}[")
        assert "last dimension" in cutedsl.explain(torch.softmax, x, 0).reason


def test_a_recording_has_both_directions(tmp_path):
    with cutedsl.record(tmp_path / "calls.json"):
        for op in "layer_norm", "rms_norm":
            with_gradients(EVERY_OP[op], (randn(6, 16, 24), randn(24)))
    calls = json.loads((tmp_path / "calls.json").read_text())["calls"]
    assert {call["op"] for call in calls} == {"layer_norm", "layer_norm_backward", "rms_norm"}


@pytest.mark.parametrize("op", ["softmax", "cross_entropy", "rms_norm"])
def test_more_than_2_to_the_32_elements(op):
    n = 4096
    x = torch.zeros((1 << 20) + 8, n, dtype=torch.bfloat16, device="cuda")
    x[-8:] = randn(8, n)

    def function(x):
        if op == "cross_entropy":
            return F.cross_entropy(x, x.new_ones(len(x), dtype=torch.int64), reduction="none")
        return x.softmax(-1) if op == "softmax" else F.rms_norm(x, [n])

    def last_rows(x):
        out = function(x.requires_grad_())
        upstream = out.detach() if out.ndim == 1 else x.detach()
        return [
            each[-8:].float() for each in (out.detach(), *torch.autograd.grad(out, x, upstream))
        ]

    expected = last_rows(x[-8:].float())
    with served(op, f"{op}_backward"):
        ours = last_rows(x)
    del x
    torch.cuda.empty_cache()
    for one, other in zip(ours, expected, strict=True):
        torch.testing.assert_close(one, other, rtol=2e-2, atol=1e-3 * ours[0].abs().max().item())

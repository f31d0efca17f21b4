"""A decoding step's attention and its caches, against float64 and against stock's chain of ops."""

import pytest
import step_cases
import torch
from step_cases import CASES, make, outcome
from witness import served

from dsl_kernels.ops.step_attention import formula
from dsl_kernels.ops.step_attention.binding import step_attention
from dsl_kernels.policy.step_attention import StepCall, plans
from dsl_kernels.policy.step_attention.arguments import Plan

OP = "step_attention"
PLANS = [Plan(1, 0, 1, 1), Plan(1, 1, 2, 2), Plan(1, 3, 8, 1), Plan(5, 0, 4, 2), Plan(2, 2, 4, 1)]


def test_the_fallback_is_the_step_written_out():
    call, slot = StepCall(3, 6, 2, 8, 32, "float64"), 20
    step = make(call, slot, step_cases.one_empty, device="cpu")._replace(weight_offset=0.5)
    step.mask[2, ..., :7] = False
    keys, values = step.keys.clone(), step.values.clone()

    def prepared(x, weight):
        x = x * (x.square().mean(-1, keepdim=True) + step.eps).rsqrt() * (weight + 0.5)
        return x * step.cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * step.sin

    keys[:, :, slot], values[:, :, slot] = prepared(step.k, step.k_weight)[:, :, 0], step.v[:, :, 0]
    seen_keys, seen_values = (x[:, :, : slot + 1].repeat_interleave(3, 1) for x in (keys, values))
    scores = prepared(step.q, step.q_weight) @ seen_keys.mT * step.scale
    weights = scores.masked_fill(~step.mask[..., : slot + 1], -torch.inf).softmax(-1).nan_to_num()

    result = step_attention(*step)
    torch.testing.assert_close(result, weights @ seen_values)
    torch.testing.assert_close((step.keys, step.values), (keys, values))
    assert result.is_contiguous() and not result[1].any()


def test_the_fallback_reads_no_value_on_the_host():
    step = make(*CASES["padded batch"], device="meta")
    assert formula.step_attention(*step).shape == step.q.shape


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_the_error_is_no_greater_than_stocks(name):
    with served(OP):
        found = outcome(make(*CASES[name]))
    assert found.is_right, found


@pytest.mark.gpu
@pytest.mark.parametrize("plan", PLANS, ids=str)
@pytest.mark.parametrize("name", ["first token", "group of 71", "size 96"])
def test_any_plan_gives_the_result(name, plan, monkeypatch):
    monkeypatch.setattr(plans, "plan", lambda *_: plan)
    with served(OP):
        found = outcome(make(*CASES[name]))
    assert found.is_right, found


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["one sequence", "padded batch", "long"])
def test_a_replayed_graph_follows_the_slot(name):
    step, graph = make(*CASES[name]), torch.cuda.CUDAGraph()
    with served(OP):
        step_attention(*step)
        with torch.cuda.graph(graph):
            result = step_attention(*step)

    def replay(*_):
        graph.replay()
        return result

    for slot in 400, 415, 416, step.keys.shape[2] - 1:
        step.slot.fill_(slot)
        for x in step[:3]:
            x.normal_()
        assert outcome(step, replay).is_right
        assert torch.equal(result.clone(), replay())


@pytest.mark.gpu
def test_each_step_of_a_chain_waits_for_the_one_before():
    steps = [make(*CASES["one sequence"]) for _ in range(6)]

    def chain(between):
        q = steps[0].q
        for step in steps:
            q = step_attention(q, *step[1:])
            between()
        return q

    with served(OP):
        expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = chain(lambda: None)
    graph.replay()
    assert torch.equal(result, expected)


@pytest.mark.gpu
def test_a_short_cache_takes_one_launch(kernel_names):
    step = make(*CASES["one sequence"])
    with served(OP):
        (name,) = kernel_names(lambda: step_attention(*step))
    assert "dsl_kernels_StepAttention" in name

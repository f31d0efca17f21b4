"""The kernels, against the token-by-token recurrence in float64."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from delta_cases import CASES, CHUNKED, STEP, STEPS, USUAL, errors, leaves, make, packed, passes
from torch.utils.checkpoint import checkpoint
from witness import served

from dsl_kernels.ops.delta_rule import formula, step
from dsl_kernels.ops.delta_rule.benchmarks import our_step, ours
from dsl_kernels.policy.delta_rule import BACKWARD, FORWARD, DeltaCall

pytestmark = pytest.mark.gpu


def assert_accurate(found, given, roundings=1.5):
    """In a short call, g's gradient is mostly a few dot products of states, which may be near 0."""
    allowed = dict.fromkeys(found, roundings) | {"g": max(roundings, 4)}
    eps = torch.finfo(given.v.dtype).eps
    assert not {name: x for name, x in errors(found, given).items() if not x <= allowed[name] * eps}


def tokens(given, start, end, state):
    parts = {name: x[:, start:end] for name, x in leaves(given)[:5]}
    return given._replace(**parts, initial_state=state)


@pytest.mark.parametrize("name", STEPS)
def test_a_step_rounds_only_its_output(name):
    given = make(*CASES[name])
    with served(FORWARD):
        found = errors(passes(ours, given), given)
    assert found["out"] < torch.finfo(given.v.dtype).eps / 2 and found.get("state", 0) < 1e-5


@pytest.mark.parametrize("name", sorted(STEPS.keys() - {"step-stateless"}))
def test_a_step_in_place_gives_the_same_bits(name):
    given = make(*CASES[name])
    expected = ours(*given)
    with served(step.OP.name):
        out = our_step(*step.arguments(given))
    assert torch.equal(out, expected[0]) and torch.equal(given.initial_state, expected[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_step_takes_logits(dtype):
    given = make(STEP)
    a, b = (10 * torch.randn_like(given.g, dtype=torch.bfloat16) for _ in "ab")
    a[0, 0], rates = 100, torch.randn(2, STEP.heads, dtype=dtype, device="cuda")
    given = given._replace(g=a, beta=b)
    twin = given._replace(initial_state=given.initial_state.clone())
    with served(step.OP.name):
        found = our_step(*step.arguments(given, *rates))
    torch.testing.assert_close(found, formula.step(*step.arguments(twin, *rates)))
    torch.testing.assert_close(given.initial_state, twin.initial_state)


@pytest.mark.parametrize("name", [*CHUNKED, "step"])
def test_results_and_gradients_are_accurate_and_repeat(name):
    given = make(*CASES[name], gradients=True)
    with served(BACKWARD):
        found, again = passes(ours, given), passes(ours, given)
    assert all(torch.equal(x, again[name]) for name, x in found.items())
    assert_accurate(found, given, roundings=16 if name == "reflecting-keys" else 1.5)


def test_a_prompt_and_then_steps_agree_with_one_pass():
    given = make(replace(USUAL, length=100))
    outs, state = [], given.initial_state
    with served(FORWARD):
        for start, end in (0, 97), (97, 98), (98, 99), (99, 100):
            out, state = ours(*tokens(given, start, end, state))
            outs.append(out)
    assert_accurate({"out": torch.cat(outs, 1), "state": state}, given)


def test_a_packed_sequence_sees_nothing_of_its_neighbours():
    clean, dirty = (make(*packed(0, 30, 100, 300), gradients=True) for _ in range(2))
    for _, x in leaves(dirty)[:5]:
        x.detach()[:, :30] = x.detach()[:, 100:] = torch.nan
    with served(BACKWARD):
        expected, found = passes(ours, clean), passes(ours, dirty)
    for name, x in found.items():
        own = 1 if "state" in name else (0, slice(30, 100))
        assert torch.equal(x[own], expected[name][own])
        assert "state" in name or not x[:, 300:].any()


def test_only_the_final_state_needs_a_gradient():
    given = make(USUAL, gradients=True)
    with served(BACKWARD):
        (found,) = torch.autograd.grad(ours(*given)[1].sum(), given.k)
    (expected,) = torch.autograd.grad(formula.gated_delta_rule(*given)[1].sum(), given.k)
    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("name", ["grouped", "odd-strips", "packed-with-padding"])
def test_the_inputs_may_change_before_the_backward(name):
    def then_spoiled(*args):
        results = ours(*args)
        for _, x in leaves(formula.Arguments(*args)):
            x.data.fill_(torch.nan)
        return results

    given = make(*CASES[name], gradients=True)
    with served(BACKWARD):
        expected, found = passes(ours, given), passes(then_spoiled, given)
    assert all(torch.equal(x, expected[name]) for name, x in found.items())


def test_a_second_derivative_flows_through_the_copies():
    given = make(replace(USUAL, length=70), gradients=True)

    def second(function):
        out, _ = function(*given)
        (first,) = torch.autograd.grad(out.sum(), given.v, create_graph=True)
        return torch.autograd.grad(first.square().sum(), given.k)[0].float()

    found, expected = second(ours), second(formula.gated_delta_rule)
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_a_checkpoint_gives_the_same_gradients():
    given = make(USUAL, gradients=True)
    with served(BACKWARD):
        expected = passes(ours, given)
        found = passes(lambda *args: checkpoint(ours, *args, use_reentrant=False), given)
    assert all(torch.equal(x, expected[name]) for name, x in found.items())


@pytest.mark.parametrize("call", [STEP, USUAL])
def test_a_call_can_be_captured(call):
    given, graph = make(call), torch.cuda.CUDAGraph()
    with served(FORWARD):
        ours(*given)
        with torch.cuda.graph(graph):
            found = ours(*given)
        given.v.neg_()
        graph.replay()
        assert all(map(torch.equal, found, ours(*given)))


def test_tokens_past_2_to_the_31_elements_are_right():
    """The state is forgotten where the last tokens begin, so they can be checked by themselves."""
    if torch.cuda.mem_get_info()[0] < 50 << 30:
        pytest.skip("needs 50 GiB of free memory")
    tail = make(DeltaCall(1, 200, 2, 64, 64, 256), gradients=True)
    tail = tail._replace(initial_state=None, output_final_state=False)
    tail.g.detach()[:, 0], before = -torch.inf, 2**31 // (64 * 256)

    def last_tokens(*args):
        given = formula.Arguments(*args)
        long = {k: F.pad(x, (0, 0) * (x.ndim - 2) + (before, 0)) for k, x in leaves(given)}
        return ours(*given._replace(**long))[0][:, before:].clone(), None

    with served(BACKWARD):
        found = passes(last_tokens, tail)
    assert_accurate(found, tail)
    torch.cuda.empty_cache()

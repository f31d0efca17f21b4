"""The kernels, against the formula in float64."""

from dataclasses import replace

import pytest
import torch
from expert_cases import CASES, USUAL, errors, make
from torch.utils.checkpoint import checkpoint
from witness import served

from dsl_kernels import experts
from dsl_kernels.ops.experts import formula
from dsl_kernels.ops.experts.benchmarks import both_passes
from dsl_kernels.policy.experts import BACKWARD, FORWARD, ExpertsCall

pytestmark = pytest.mark.gpu


def dirty_free_memory():
    held = [
        torch.full((size,), -1, dtype=torch.int8, device="cuda")
        for size in [1 << 19] * 32 + [1 << 27]
    ]
    del held


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_as_accurate_as_stocks_and_repeat(name):
    call, given = CASES[name][0], make(*CASES[name])
    with served(BACKWARD if call.gradients else FORWARD):
        found = both_passes(experts, given)
        for _ in range(4):  # The native hook takes over meanwhile.
            dirty_free_memory()
            assert all(map(torch.equal, found, both_passes(experts, given)))
    ours, stock = errors(found, given), errors(both_passes(formula.experts, given), given)
    margin = 2 if call.tokens == 1 else 1.1  # A few numbers may round luckily.
    assert all(x <= margin * y for x, y in zip(ours, stock, strict=True)), (ours, stock)


def test_an_expert_with_no_tokens_gets_no_gradient():
    given = make(*CASES["one-expert"])
    dirty_free_memory()
    with served(BACKWARD):
        *_, up, down = both_passes(experts, given)
    assert [bool(x.any() or y.any()) for x, y in zip(up, down, strict=True)] == [
        n == 3 for n in range(6)
    ]


def test_with_no_expert_of_ours_all_is_zero():
    given = make(USUAL)
    dirty_free_memory()
    with served(BACKWARD):
        assert not any(x.any() for x in both_passes(experts, given._replace(ids=given.ids + 6)))


def test_a_nan_stays_with_its_token():
    given = make(replace(USUAL, gradients=""))
    given.x[0] = torch.nan
    with served(FORWARD):
        assert experts(*given).isnan().any(1).nonzero().tolist() == [[0]]


def test_a_checkpoint_gives_the_same_gradients():
    given = make(USUAL)
    with served(BACKWARD):
        found = both_passes(lambda *args: checkpoint(experts, *args, use_reentrant=False), given)
        assert all(map(torch.equal, found, both_passes(experts, given)))


@pytest.mark.parametrize("name", ["many-tiles", "other-ranks", "gpt-oss"])
def test_the_backward_reads_what_either_forward_has_kept(name):
    """In a compiled graph the forward may fall back, and the backward still find its kernel."""
    given = make(*CASES[name])
    letters, grad = CASES[name][0].gradients, given.x.detach()
    backward = torch.ops.dsl_kernels.experts_backward
    with served(BACKWARD), torch.no_grad():
        for forward in formula.results, torch.ops.dsl_kernels.experts:
            out, *kept = forward(*given, True)
            found = [out, *backward(grad, *kept, letters, *given)]
            with torch.enable_grad():
                assert max(errors(found, given)) < 0.02


def test_a_compiled_call_gives_the_same_bits(fresh_compiler):
    given = make(*CASES["gpt-oss"])
    with served(BACKWARD):
        found = both_passes(torch.compile(experts, fullgraph=True), given)
    assert all(map(torch.equal, found, both_passes(experts, given)))


def test_a_captured_call_follows_new_choices():
    given, graph = make(replace(USUAL, gradients="")), torch.cuda.CUDAGraph()
    with served(FORWARD):
        experts(*given)
        with torch.cuda.graph(graph):
            found = experts(*given)
        given.ids.clamp_(max=1)
        graph.replay()
        assert torch.equal(found, experts(*given))


def test_weights_past_2_to_the_31_elements_are_right():
    last = make(ExpertsCall(100, 2048, 1024, 1, 1, gradients="xwud"))

    def among_many(x, ids, weights, up, down, *rest):
        up, down = (torch.nn.functional.pad(each, (0, 0, 0, 0, 599, 0)) for each in (up, down))
        return experts(x, ids + 599, weights, up, down, *rest)

    with served(BACKWARD):
        assert all(map(torch.equal, both_passes(among_many, last), both_passes(experts, last)))
    torch.cuda.empty_cache()

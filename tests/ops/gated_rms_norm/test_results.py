"""The gated norm's kernels, against its definition in float64."""

import gated_norm_cases as cases
import pytest
import torch
from conv_cases import roundings
from gated_norm_cases import FORMS, LAYOUTS, SHAPES, Form, arguments, both_passes
from witness import served

from dsl_kernels import cutedsl
from dsl_kernels.ops.gated_rms_norm.binding import gated_rms_norm

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("repeatable")]

OP, BACKWARD = "gated_rms_norm", "gated_rms_norm_backward"
BOTH_ORDERS = [Form(), Form(gate_first=True)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_both_passes_round_once(form, layout, each_card):
    for number, (shape, groups) in enumerate(SHAPES):
        grad = arguments(form, list(LAYOUTS)[number % len(LAYOUTS)], shape)[0].detach()
        with served(OP), served(BACKWARD):
            assert max(cases.errors(form, groups, grad, *arguments(form, layout, shape))) <= 1, (
                shape
            )


@pytest.mark.parametrize("form", BOTH_ORDERS)
@pytest.mark.parametrize("learned", ["x", "g", "w", "xg", "xw", "gw", "xgw"])
def test_with_frozen_inputs_the_backward_keeps_no_more_than_the_fallback(form, learned):
    def kept():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            gated_rms_norm(*given, groups=2, gate_first=form.gate_first)
        memory = {each.untyped_storage().data_ptr() for each in saved}
        return {i for i, each in enumerate(given) if each.untyped_storage().data_ptr() in memory}

    given = arguments(form, "a slice of a projection", (2, 67, 264))
    given = [x.requires_grad_(letter in learned) for letter, x in zip("xgw", given, strict=True)]
    with served(OP), served(BACKWARD):
        assert max(cases.errors(form, 2, torch.randn_like(given[0]), *given)) <= 1
        ours = kept()
    with cutedsl.disabled():
        assert ours <= kept()


def test_results_repeat_exactly():
    given = arguments(Form(), "dense", (4, 2000, 1024))
    grad = torch.randn_like(given[0])
    with served(OP), served(BACKWARD):
        first, second = (both_passes(gated_rms_norm, Form(), 8, grad, *given) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of free memory")
    x, gate, weight = arguments(Form(), "dense", (1, 2**18 + 64, 8192))
    with served(OP), served(BACKWARD):
        ours = both_passes(gated_rms_norm, Form(), 8, x.detach(), x, gate, weight)
    last = x[:, -8:].double(), gate[:, -8:].double(), weight.double()
    exact = both_passes(cases.definition, Form(), 8, last[0].detach(), *last)
    assert max(map(roundings, (each[:, -8:] for each in ours[:3]), exact)) <= 1


def test_a_second_derivative_is_right():
    def second(function):
        out = function(*given, groups=2, gate_first=True)
        first = torch.autograd.grad(out.sum(), given, create_graph=True)
        return torch.autograd.grad(sum(each.float().square().sum() for each in first), given)

    given = arguments(FORMS["float32 with a narrow gate"], "dense", (1, 5, 64))
    with served(OP):
        ours = second(gated_rms_norm)
    given = [each.double() for each in given]
    for result, exact in zip(ours, second(cases.definition), strict=True):
        assert (result - exact).norm() <= 0.02 * exact.norm()

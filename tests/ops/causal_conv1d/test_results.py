"""The convolution's kernels, against its definition in float64."""

import conv_cases as cases
import pytest
import torch
from conv_cases import FORMS, LAYOUTS, SHAPES, Form, arguments, both_passes
from witness import served

from dsl_kernels import cutedsl
from dsl_kernels.ops.causal_conv1d.function import causal_conv1d, causal_conv1d_update

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("repeatable")]

OP, BACKWARD, UPDATE = "causal_conv1d", "causal_conv1d_backward", "causal_conv1d_update"
BOTH_LAYOUTS = ["channels last", "length last"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_both_passes_round_once(form, layout, each_card):
    for number, shape in enumerate(SHAPES):
        given = arguments(form, layout, shape, has_bias=number % 2)
        grad = arguments(form, list(LAYOUTS)[number % len(LAYOUTS)], shape)[0].detach()
        with served(OP), served(BACKWARD):
            assert max(cases.errors(form.activation, grad, *given)) <= 1, shape


@pytest.mark.parametrize("layout", BOTH_LAYOUTS)
@pytest.mark.parametrize("learned", ["x", "w", "b", "xb"])
def test_any_input_may_be_frozen(layout, learned):
    *tensors, _ = arguments(Form(), layout, (2, 136, 67))
    tensors = [
        x.requires_grad_(letter in learned) for letter, x in zip("xwb", tensors, strict=True)
    ]
    with served(OP), served(BACKWARD):
        assert max(cases.errors("silu", torch.randn_like(tensors[0]), *tensors, None)) <= 1


@pytest.mark.parametrize("layout", BOTH_LAYOUTS)
def test_a_nan_stays_in_its_own_sequence(layout):
    x, weight, bias, _ = arguments(Form(), layout, (1, 64, 100))
    seq_idx, grad = torch.arange(100, device="cuda")[None] // 10, torch.randn_like(x)
    x.detach()[..., 40:50] = grad[..., 40:50] = torch.nan
    with served(OP), served(BACKWARD):
        out, dx, *_ = both_passes(causal_conv1d, "silu", grad, x, weight, bias, seq_idx)
    assert torch.equal(out.isnan(), x.isnan())
    assert torch.equal(dx.isnan(), x.isnan())


@pytest.mark.parametrize("layout", BOTH_LAYOUTS)
def test_results_repeat_exactly(layout):
    given = arguments(Form(), layout, (3, 1024, 1500))
    grad = torch.randn_like(given[0])
    with served(OP), served(BACKWARD):
        first, second = (both_passes(causal_conv1d, "silu", grad, *given) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("layout", BOTH_LAYOUTS)
def test_offsets_past_32_bits(layout):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free memory")
    x, weight, bias, _ = arguments(Form(), layout, (1, 8192, 2**18 + 64))
    with served(OP), served(BACKWARD):
        results = both_passes(causal_conv1d, "silu", x.detach(), x, weight, bias, None)
    last = x[:, -8:].double(), weight[-8:].double(), bias[-8:].double()
    exact = both_passes(cases.definition, "silu", last[0].detach(), *last, None)
    ours = [each[:, -8:] if each.ndim == 3 else each[-8:] for each in results]
    assert max(map(cases.roundings, ours, exact)) <= 1


def test_the_backward_keeps_nothing_more_than_the_fallback_does():
    def kept():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            causal_conv1d(*given[:3], "silu", seq_idx=given[3])
        memory = {each.untyped_storage().data_ptr() for each in saved}
        return [each.untyped_storage().data_ptr() in memory for each in given]

    given = arguments(FORMS["packed"], "channels last", (2, 64, 50))
    with served(OP):
        ours = kept()
    with cutedsl.disabled():
        assert ours == kept() == [True, True, False, False]


def test_a_second_derivative_is_right():
    def second(function):
        out = function(x, weight, bias, "silu", seq_idx=seq_idx)
        first = torch.autograd.grad(out.sum(), (x, weight, bias), create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), (x, weight, bias))

    x, weight, bias, seq_idx = arguments(FORMS["float32, packed"], "channels last", (2, 8, 21))
    with served(OP):
        ours = second(causal_conv1d)
    torch.testing.assert_close(ours, second(cases.definition), rtol=1e-4, atol=1e-3)


@torch.no_grad()
@pytest.mark.parametrize("spare", [0, 1])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_steps_give_the_bits_of_one_pass(form, spare):
    x, weight, bias, _ = arguments(form, "an unaligned slice", (3, 203, 7))
    kept = form.width - 1 + spare
    with served(OP):
        whole = causal_conv1d(x, weight, bias, form.activation)
    for state in x.new_zeros(3, 203, kept), x.new_zeros(3, kept, 203).mT:
        with served(UPDATE):
            steps = [
                causal_conv1d_update(token, state, weight, bias, form.activation)
                for token in x.unbind(2)
            ]
        assert torch.equal(torch.stack(steps, 2), whole)
        assert torch.equal(state, x[..., -kept:])


@torch.no_grad()
def test_a_step_replays_from_a_cuda_graph():
    x, weight, _, _ = arguments(Form(), "channels last", (2, 256, 9))
    token, state = torch.zeros_like(x[..., 0]), x.new_zeros(2, 256, 4)
    graph, whole = torch.cuda.CUDAGraph(), causal_conv1d(x, weight, None, "silu")
    causal_conv1d_update(token, state, weight, None, "silu")
    with served(UPDATE), torch.cuda.graph(graph):
        out = causal_conv1d_update(token, state, weight, None, "silu")
    for given, expected in zip(x.unbind(2), whole.unbind(2), strict=True):
        token.copy_(given)
        graph.replay()
        assert torch.equal(out, expected)

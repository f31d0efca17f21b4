"""What `copy_into` refuses and how it gets on with PyTorch, which is the same on every route."""

from contextlib import nullcontext

import pytest
import torch
from witness import served

from dsl_kernels import copy_into, cutedsl

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def kernel_must_run(device):
    return served("copy_into") if device == "cuda" else nullcontext()


REFUSED = {
    "shape": (lambda x: (x, x.clone()[0]), "dst has shape .*expand_as"),
    "dtype": (lambda x: (x, x.double()), "dst has dtype"),
    "device": (lambda x: (x, x.to("cpu" if x.is_cuda else "meta")), "dst is on device"),
    "cpu scalar": (lambda x: (x[0, 0], x[0, 1].to("cpu" if x.is_cuda else "meta")), "on device"),
    "itself": (lambda x: (x, x), "dst and src overlap"),
    "its transpose": (lambda x: (x, x.t()), "dst and src overlap"),
    "shifted rows": (lambda x: (x[1:], x[:-1]), "dst and src overlap"),
    "one shared column": (lambda x: (x[:, :4], x[:, 3:7]), "dst and src overlap"),
    "its own row": (lambda x: (x, x[7].expand(8, 8)), "dst and src overlap"),
    "expanded dst": (lambda x: (x[0].expand(8, 8), x.clone()), "elements of dst overlap"),
    "sliding dst": (lambda x: (x[0].unfold(0, 3, 2), x.clone()[:3, :3]), "elements of dst overlap"),
}


@pytest.mark.parametrize("switch", [nullcontext, cutedsl.disabled])
@pytest.mark.parametrize("case", REFUSED)
def test_a_refused_copy_leaves_dst_untouched(case, switch, device):
    x = torch.randn(8, 8, device=device)
    before, (make, words) = x.clone(), REFUSED[case]
    with switch(), pytest.raises(ValueError, match=words):
        copy_into(*make(x))
    assert torch.equal(x, before) and x._version == 0
    assert cutedsl.stats()["failures"] == 0


def test_arguments_must_be_tensors(device):
    with pytest.raises(TypeError, match="src must be a tensor, not list"):
        copy_into(torch.zeros(1, device=device), [1.0])


def test_overlap_is_checked_again_on_a_remembered_route(device):
    x = torch.arange(64.0, device=device)
    with kernel_must_run(device):
        copy_into(x[:16], x[16:32])
        with pytest.raises(ValueError, match="overlap"):
            copy_into(x[:16], x[12:28])
        copy_into(x[:16], x[32:48])
    assert x[:16].tolist() == list(range(32, 48))


@pytest.mark.parametrize(
    "halves", [lambda x: (x[:, :4], x[:, 4:]), lambda x: (x[::2], x[1::2]), lambda x: x.t()[:2]]
)
def test_interleaved_parts_of_one_tensor_do_not_overlap(halves, device):
    dst, src = halves(torch.randn(8, 8, device=device))
    expected = src.clone()
    with kernel_must_run(device):
        copy_into(dst, src)
    assert torch.equal(dst, expected) and torch.equal(src, expected)


def test_copy_on_write_tensors(device):
    x = torch.randn(64, 64, device=device)
    before, dst, src = x.clone(), torch._lazy_clone(x), torch._lazy_clone(x)
    with kernel_must_run(device):
        copy_into(dst, src.t())
    assert torch._C._is_cow_tensor(src)
    assert torch.equal(dst, before.t()) and torch.equal(x, before)


def test_autograd_notices_the_write(device):
    weight, saved = torch.ones(8, device=device, requires_grad=True), torch.ones(8, device=device)
    loss = (weight * saved).sum()
    with kernel_must_run(device):
        copy_into(saved, torch.zeros_like(saved))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_flow_as_through_stock(device):
    src, grad = (
        torch.randn(3, 5, device=device, requires_grad=True),
        torch.randn(5, 3, device=device),
    )
    copy_into(torch.empty_like(grad), src.t()).backward(grad)
    assert torch.equal(src.grad, grad.t())
    with pytest.raises(RuntimeError, match="leaf Variable"):
        copy_into(src, grad.t())
    with torch.no_grad(), kernel_must_run(device):
        assert torch.equal(copy_into(src, grad.t()), grad.t())


def test_inference_mode(device):
    with torch.inference_mode(), kernel_must_run(device):
        src = torch.randn(3, 5, device=device).t()
        assert torch.equal(copy_into(src.new_empty(5, 3), src), src)


def test_lazy_conjugates_and_empty_tensors(device):
    src = torch.randn(4, 6, dtype=torch.complex64, device=device)
    assert torch.equal(copy_into(torch.empty_like(src), src.conj()), src.conj())
    assert torch.equal(copy_into(torch.empty_like(src).conj(), src), src)
    assert copy_into(src[:0], src[:0]).shape == (0, 6)


def test_the_custom_op_passes_opcheck(device):
    arguments = torch.zeros(6, 8, device=device), torch.randn(8, 6, device=device).t()
    results = torch.library.opcheck(torch.ops.dsl_kernels.copy_into.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_it_compiles_into_one_graph(device):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def transposed_twice_over(dst, src):
        return copy_into(dst, src.t()) * 2

    dst, src = torch.zeros(6, 8, device=device), torch.randn(8, 6, device=device)
    with kernel_must_run(device):
        result = transposed_twice_over(dst, src)
    assert torch.equal(dst, src.t()) and torch.equal(result, 2 * src.t())


def test_transforms(device):
    src = torch.randn(4, 6, 8, device=device)

    def transposed(x):
        return copy_into(x.new_empty(x.shape[::-1]), x.t())

    assert torch.equal(torch.vmap(transposed)(src), src.mT)
    assert torch.equal(torch.func.functionalize(transposed)(src[0]), src[0].t())
    assert torch.equal(torch.func.grad(lambda x: transposed(x).sum())(src[0]), src.new_ones(6, 8))

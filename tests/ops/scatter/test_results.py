"""`index_add` and an embedding's backward on the GPU, against float64 on the CPU."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from ordering_cases import FLOATS, INTEGERS, assert_same_bits, declined, deterministic, make, served

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("repeatable")]

INDICES = {
    "uniform": lambda count, bound: torch.randint(bound, [count], device="cuda"),
    "skewed": lambda count, bound: (bound ** torch.rand(count, device="cuda") - 1).long(),
    "all-the-last": lambda count, bound: torch.full([count], bound - 1, device="cuda"),
    "runs-of-a-piece": lambda count, bound: torch.arange(count, device="cuda") // 32 % bound,
}


def assert_rounded_once(result, exact, magnitude):
    allowed = torch.finfo(result.dtype).eps * exact.abs() + 1e-6 * magnitude + 1e-7
    assert ((result.cpu() - exact).abs() <= allowed).all()


def check(x, dim, index, source, alpha=1):
    def on_cpu(x, source, alpha):
        return x.cpu().double().index_add(dim, index.cpu().long(), source.cpu().double() * alpha)

    exact, magnitude = on_cpu(x, source, alpha), on_cpu(x.abs(), source.abs(), abs(alpha))
    with served("index_add"):
        result = x.index_add(dim, index, source, alpha=alpha)
    assert_rounded_once(result, exact, magnitude)
    with served("index_add_in_place"):
        assert x.index_add_(dim, index, source, alpha=alpha) is x
    assert_same_bits(x, result)


@pytest.mark.parametrize("kind", INDICES)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_kind_of_index(kind, dtype):
    for count, bound in (1, 3), (50, 1000), (1000, 20), (9001, 256), (9001, 70_000):
        check(make((bound, 8), dtype), 0, INDICES[kind](count, bound), make((count, 8), dtype))


@pytest.mark.parametrize("kind", INDICES)
@pytest.mark.parametrize(
    ("count", "bound", "width"), [(200_003, 4, 8), (9001, 3, 1024), (5000, 2**21 + 5, 8)]
)
def test_very_long_segments_and_very_few(kind, count, bound, width):
    check(make((bound, width)), 0, INDICES[kind](count, bound), make((count, width)))


@pytest.mark.parametrize("width", [1, 3, 8, 100, 2048, 2051])
@pytest.mark.parametrize("index_dtype", INTEGERS, ids=str)
def test_any_width_with_alpha(width, index_dtype):
    index = INDICES["skewed"](300, 40).to(index_dtype)
    check(make((40, width), torch.bfloat16), 0, index, make((300, width), torch.bfloat16), -0.75)


def test_any_dimension_and_strides():
    index = INDICES["skewed"](400, 9)[::2]
    check(make(9), 0, index, make(200))
    check(make((3, 9)), -1, index, make((3, 200)))
    check(make((2, 3, 9, 4, 2)), 2, index, make((2, 3, 200, 4, 2)), alpha=2)
    check(make((9, 24))[:, 8:16], 0, index, make((200, 9))[:, 1:])
    check(make((9, 3, 8)).transpose(0, 1), 1, index, make((1, 1, 8)).expand(3, 200, 8))


def test_slices_that_nothing_is_added_to_keep_their_bits():
    x, index = make((6, 16), kind="signed-zeros"), torch.tensor([0], device="cuda")
    x[4] = -torch.nan
    with served("index_add"):
        result = x.index_add(0, index, torch.full_like(x[:1], torch.inf))
    assert_same_bits(result[1:], x[1:])
    assert result[0].isposinf().all()


def test_small_terms_are_not_lost_in_bfloat16():
    ones = torch.ones(4096, 8, dtype=torch.bfloat16, device="cuda")
    with served("index_add"):
        result = ones[:1].index_add(0, INDICES["all-the-last"](4096, 1), ones, alpha=0.25)
    assert (result == 1024).all()


def test_every_run_gives_the_same_bits(each_hook):
    x, index, source = make((50, 16)), INDICES["skewed"](9000, 50), make((9000, 16))
    with served("index_add", calls=5):
        first, *others = [x.index_add(0, index, source) for _ in range(5)]
    for other in others:
        assert_same_bits(other, first)


def test_deterministic_mode_takes_negative_indices_as_stock_does():
    x, index, source = make((5, 8)), torch.tensor([-1, 2, -5], device="cuda"), make((3, 8))
    with deterministic(), served("index_add"):
        ours = x.index_add(0, index, source)
    assert_same_bits(ours, x.index_add(0, index % 5, source))


def test_out_takes_any_strides():
    x, index, source = make((9, 8)), torch.randperm(9, device="cuda")[:5], make((5, 8))
    for out in x.new_empty(0), x.new_empty(8, 9).T:
        with served("index_add"):
            assert torch.index_add(x, 0, index, source, out=out) is out
        assert_same_bits(out, x.index_add(0, index, source))


def test_gradients_are_stocks():
    x, source = make((9, 8)).requires_grad_(), make((30, 8)).requires_grad_()
    index, upstream = INDICES["uniform"](30, 9), make((9, 8))

    def gradients():
        return torch.autograd.grad(x.index_add(0, index, source, alpha=2), (x, source), upstream)

    with served("index_add"):
        ours = gradients()
    torch.testing.assert_close(ours, gradients(), rtol=0, atol=0)


def test_mistakes_raise_as_in_stock():
    x, index = make((6, 8)), torch.tensor([0, 1], device="cuda")
    with declined("index_add"), pytest.raises(RuntimeError, match="Number of indices"):
        x.index_add(0, index, x[:3])
    with served("index_add_in_place", calls=0), pytest.raises(RuntimeError, match="single memory"):
        x.index_add_(0, index, x[:2])
    source, index = make((6, 8)), torch.arange(6, device="cuda")
    with served("index_add", calls=0), pytest.raises(RuntimeError, match="single memory"):
        torch.index_add(x, 0, index, source, out=source)


@pytest.mark.parametrize("bad", [-1, 5, 2**32])
def test_an_index_out_of_range_fails_a_device_side_assertion(bad):
    job = f"""
import torch
from dsl_kernels import cutedsl
x = torch.zeros(5, 8, device="cuda")
with cutedsl.enabled(ops=["index_add"], strict=True):
    x.index_add(0, torch.tensor([1, {bad}], device="cuda"), x[:2]).cpu()
"""
    done = subprocess.run([sys.executable, "-c", job], capture_output=True, text=True, timeout=300)
    assert done.returncode and "device-side assert" in done.stderr
    assert "dsl_kernels scatter" in done.stdout + done.stderr


@pytest.mark.parametrize("options", [{}, {"padding_idx": 0}, {"scale_grad_by_freq": True}], ids=str)
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_an_embeddings_gradient(options, dtype):
    def gradient(weight, tokens, upstream):
        weight = weight.detach().requires_grad_()
        return torch.autograd.grad(F.embedding(tokens, weight, **options), weight, upstream)[0]

    weight = make((700, 24), dtype)
    for tokens, upstream in (
        (INDICES["skewed"](10_000, 700).view(4, 2500), make((4, 2500, 24), dtype)),
        (
            INDICES["skewed"](66, 700).view(2, 33)[:, 1:].int(),
            make((24, 2, 32), dtype).movedim(0, 2),
        ),
    ):
        with served("embedding_backward"):
            ours = gradient(weight, tokens, upstream)
        exact, magnitude = (
            gradient(weight.cpu().double(), tokens.cpu(), each.cpu().double())
            for each in (upstream, upstream.abs())
        )
        assert_rounded_once(ours, exact, magnitude)

"""The torch ops that stand in for a kernel, against autograd. They need no GPU."""

import pytest
import torch
from torch_launches import launch

from dsl_kernels import Computed, Gradient, Gradients, LaunchRecord, direct
from dsl_kernels.ops.attention import backward, dropout, formula
from dsl_kernels.ops.attention.accuracy import attend, gradients, masking
from dsl_kernels.ops.attention.arguments import BackwardArguments
from dsl_kernels.ops.attention.formula import Formula

SEED = torch.tensor(0x1234_5678_9ABC_DEF0)


@pytest.mark.parametrize("dropout_p", [0, 0.25])
@pytest.mark.parametrize("mask_shape", ["causal", "bool", (2, 6, 21, 30), (21, 30), (2, 1, 1, 30)])
def test_both_passes_agree_with_autograd(mask_shape, dropout_p, monkeypatch):
    monkeypatch.setattr(formula, "_SCORES_AT_ONCE", 2000)
    torch.manual_seed(0)
    q, grad_out = torch.randn(2, 2, 6, 21, 8, dtype=torch.float64)
    k, v = torch.randn(2, 2, 2, 30, 8, dtype=torch.float64)
    causal, learned = mask_shape == "causal", isinstance(mask_shape, tuple)
    if learned:
        mask = torch.randn(mask_shape, dtype=torch.float64)
    elif causal:
        mask = torch.ones(21, 30, dtype=torch.bool).tril()
    else:
        mask = (torch.rand(21, 30) < 0.5) & (torch.arange(21)[:, None] != 3)
    kept = dropout.kept(SEED, dropout_p, (2, 6, 21, 30), slice(None))

    def plain(q, k, v, mask=mask):
        return attend(q, k, v, masking(mask), 0.3, lambda p: p * kept / (1 - dropout_p))

    seed = SEED if dropout_p else None
    ours = Formula(q, k, v, None if causal else mask, seed, dropout_p, causal, 0.3)
    out, statistics = ours.forward()
    torch.testing.assert_close(out, plain(q, k, v))
    lse = masking(mask)(q @ k.repeat_interleave(3, 1).mT * 0.3).logsumexp(-1)
    torch.testing.assert_close(statistics.sum(-1), lse.float())
    expected = gradients(plain, [q, k, v, mask][: 3 + learned], grad_out)
    torch.testing.assert_close(ours.backward(grad_out, learned)[: 3 + learned], list(expected))


@pytest.mark.parametrize("probability", [0.01, 0.1, 0.5, 0.9])
def test_dropout_is_fair_and_uncorrelated(probability):
    scores = (2, 4, 256, 512)
    kept = dropout.kept(SEED, probability, scores, slice(None)).double()
    noise = (kept - (1 - probability)) / (probability * (1 - probability)) ** 0.5
    others = [dropout.kept(SEED ^ bit, probability, scores, slice(None)) for bit in (1, 1 << 32)]
    shifted = [kept.roll(step, dim) for dim in range(4) for step in (1, 8, 9)]
    shifted = [each for each in shifted if not torch.equal(each, kept)]
    five_sigma = 5 / kept.numel() ** 0.5
    assert noise.mean().abs() < five_sigma
    for other in (*others, *shifted):
        correlation = torch.corrcoef(torch.stack([kept.flatten(), other.flatten().double()]))[0, 1]
        assert correlation.abs() < 1.5 * five_sigma


def test_the_node_takes_batched_gradients_and_has_a_second_derivative_only_if_told():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 5, 4, dtype=torch.float64, requires_grad=True)
    mask = torch.randn(5, 5, dtype=torch.float64, requires_grad=True)

    def forward(which, *inputs):
        return Formula(*inputs, 0.2, False, None).forward()[which]

    def record(spec, call, device, q, k, v, mask, seed, is_last):
        out, statistics = (Computed(forward, which, q, k, v, mask, seed) for which in (0, 1))
        given = q, k, v, out, Gradient(out), statistics, mask, seed, 0.2, False, None, "qkvm"
        later = BackwardArguments(*given, is_last=is_last)
        return LaunchRecord(results=[out], gradients=Gradients(of=(q, k, v, mask), arguments=later))

    def attention(q, k, v, mask, twice=True):
        return launch("attention", record, direct(backward.OP), q, k, v, mask, SEED, not twice)

    checks = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(attention, (q, k, v, mask), **checks)
    assert torch.autograd.gradgradcheck(attention, (q, k, v, mask), fast_mode=True)
    (dq,) = torch.autograd.grad(attention(q, k, v, mask, False).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="is not implemented"):
        dq.sum().backward()

"""A trace sees a batch of a few rows, and nothing that is true only of those may reach a call."""

import math

import pytest
import torch
import torch.nn.functional as F
from fusion_cases import WIDTH, Mlp, assert_like_original, tokens, variant
from torch import nn

import dsl_kernels

mlp = Mlp.forward


def by_range(self, x):
    return torch.cat([mlp(self, x[:, at : at + 16]) for at in range(0, x.shape[1], 16)], 1)


def by_range_and_view(self, x):
    starts = range(0, x.shape[1], 16)
    out = mlp(self, x).view(x.shape)
    return torch.cat([out[:, at : at + 16] for at in starts], 1)


@pytest.mark.parametrize(
    "forward",
    [
        by_range,
        by_range_and_view,
        lambda self, x: torch.cat([mlp(self, each) for each in x.split(16, 1)], 1),
        lambda self, x: torch.cat([2 * each for each in mlp(self, x).chunk(8, 1)], 1),
        lambda self, x: torch.stack([2 * row for row in mlp(self, x).transpose(0, 1)]),
        lambda self, x: mlp(self, x) * (1.0 / x.shape[1]),
        lambda self, x: mlp(self, x) * max(1.0, math.log(x.shape[1], 16)),
        lambda self, x: mlp(self, x) / x.flatten().shape[0],
        lambda self, x: mlp(self, x) if x[:, :16].shape[1] == x.shape[1] else 2 * mlp(self, x),
    ],
)
def test_code_that_depends_on_the_batch_is_left_alone(forward, device, launches):
    model = variant(Mlp, forward).to(device)
    assert not dsl_kernels.fuse(model).fused
    assert_like_original(model, tokens(device, shape=(2, 40, WIDTH)), 0)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: mlp(self, x) / x.shape[:-1].numel(),
        lambda self, x: mlp(self, x) / x[:, ::8].shape[1],
        lambda self, x: x.size(1) * mlp(self, x) - x.size(0),
        lambda self, x: mlp(self, x.reshape(-1, x.size(-1))).view(*x.shape[:-1], -1),
    ],
)
def test_arithmetic_on_a_size_uses_the_real_one(forward, device, launches):
    model = variant(Mlp, forward).to(device)
    dsl_kernels.fuse(model)
    assert_like_original(model, tokens(device, shape=(2, 40, WIDTH)))
    assert launches() == {"gated": 1}


def mean_by_hand(logits, labels):
    losses = F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="none")
    return losses.sum() / losses.shape[0]


class Scorer(nn.Module):
    @property
    def loss(self):
        return getattr(self, "chosen", mean_by_hand)

    @loss.setter
    def loss(self, function):
        self.chosen = function

    def forward(self, logits, labels):
        return self.loss(logits, labels)


def test_a_loss_is_divided_by_the_real_count(device, launches):
    model, logits = Scorer(), tokens(device, torch.bfloat16, (2, 40, WIDTH))
    labels = torch.randint(WIDTH, (2, 40), device=device)
    dsl_kernels.fuse(model)
    torch.testing.assert_close(model(logits, labels), mean_by_hand(logits, labels))

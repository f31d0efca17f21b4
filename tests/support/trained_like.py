"""Random inputs with the features of a trained model's, which random weights never give.

The figures are those of SmolLM2-135M-Instruct's later layers, on a prompt of 926 tokens.
"""

import torch


def hidden_states(tokens, width):
    """A few channels are 30 times the others, and the first token has one value of 26,000."""
    x = 3 * torch.randn(tokens, width)
    x[:, torch.randperm(width)[:6]] *= 30
    x[0, width // 3] = 26_000
    return x


def norm_weight(width):
    return torch.empty(width).uniform_(-3, 0).exp()


def gate_and_up(tokens, width):
    """Each has a deviation of 1, but for a few values near 50, whose products are thousands."""
    both = torch.randn(2, tokens, width)
    both[:, 0, :4] = torch.tensor([[50.0, 49, -31, -21], [60, -52, 40, 9]])
    return both.unbind()


def queries_keys_values(heads, length, size):
    """The keys share an offset. The first draws much of each query, and has a tiny value."""
    q, k, v = torch.randn(3, 1, heads, length, size)
    offset = torch.randn(heads, 1, size)
    q, k = 1.5 * (q - 0.5 * offset), 1.5 * (k + offset)
    k[:, :, :1], v[:, :, 0] = -0.25 * offset * (64 / size) ** 0.5, 0.1 * v[:, :, 0]
    return q, k, v


def logits(tokens, classes):
    """Each row has an offset of its own, far from 0, and a few likely classes."""
    x = 3 * torch.randn(tokens, classes) + 10 + 5 * torch.randn(tokens, 1)
    x[:, :3] += 8 + 6 * torch.rand(tokens, 3)
    return x

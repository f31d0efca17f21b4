"""FlexAttention's gradients against float64: from our kernels, and from the formula on the CPU."""

import contextlib

import pytest
import torch
from attention_cases import LONG, SHORT
from torch.autograd.graph import save_on_cpu
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask
from torch.nn.attention.flex_attention import flex_attention as pytorchs
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop
from torch_launches import launch
from witness import served

import dsl_kernels
from dsl_kernels import Computed, Gradient, Gradients, LaunchRecord, cutedsl
from dsl_kernels.ops.flex_attention import backward, formula
from dsl_kernels.ops.flex_attention.backward import Scores
from dsl_kernels.ops.flex_attention.trace import trace_mask_mod, trace_score_mod

gpu = pytest.mark.gpu
BATCH, HEADS, KV_LEN = 2, 4, 300

# By name: a function of the learned tensors and then of a score_mod's arguments, and their shapes.
MODS = {
    "none": (None, []),
    "alibi": (lambda s, b, h, q, kv: s - (h + 1) * (q - kv).abs() / 64, []),
    "soft-cap": (lambda s, b, h, q, kv: 2 * torch.tanh(s / 2), []),
    "table": (lambda t, s, b, h, q, kv: s + t[q - kv + KV_LEN], [(LONG + KV_LEN,)]),
    "buckets": (lambda t, s, b, h, q, kv: s + t[(kv - q).clamp(-9, 9) + 9, h], [(19, HEADS)]),
    "slope-and-temperature": (
        lambda m, t, s, b, h, q, kv: (s * (t + 2)).tanh() + m[h] * (kv - q) / 64,
        [(HEADS,), ()],
    ),
    "rows-and-columns": (
        lambda r, c, s, b, h, q, kv: s * r[b, q] + c[h, kv],
        [(BATCH, LONG), (HEADS, KV_LEN)],
    ),
    "bias": (lambda t, s, b, h, q, kv: s + t[h, q, kv], [(HEADS, LONG, KV_LEN)]),
    "dot": (
        lambda x, y, s, b, h, q, kv: s + (x[q] * y[kv]).sum(-1) / 4,
        [(LONG, 24), (KV_LEN, 24)],
    ),
    "waves": (
        lambda t, s, b, h, q, kv: (
            s + sum(t[h, i] * torch.sin((q - kv) / (i + 2)) for i in range(5))
        ),
        [(HEADS, 5)],
    ),
    "sines": (lambda s, b, h, q, kv: sum(torch.sin(s / (i + 1)) for i in range(3)), []),
}


def window(b, h, q, kv):
    """Some rows see nothing, and some keys are never seen."""
    return (kv <= q + 20 * h) & (q - kv < 100) & (kv >= 40 * b)


class Problem:
    def __init__(
        self, name, device="cuda", *, q_len=LONG, size=64, block_size=None, kv_batch=BATCH
    ):
        torch.manual_seed(0)
        self.function, shapes = MODS[name]
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        sizes = [(BATCH, HEADS, q_len, size), *[(kv_batch, HEADS // 2, KV_LEN, size)] * 2]
        self.inputs = [torch.randn(each, dtype=dtype, device=device) for each in sizes]
        self.inputs += [torch.randn(each, device=device) / 2 for each in shapes]
        self.upstream = torch.randn_like(self.inputs[0]), torch.randn(sizes[0][:3], device=device)
        self.mask = block_size and create_block_mask(
            window, BATCH, HEADS, q_len, KV_LEN, device, block_size
        )

    def score_mod(self, learned):
        return self.function and (lambda s, b, h, q, kv: self.function(*learned, s, b, h, q, kv))

    def ours(self, q, k, v, *learned, function=None):
        out, aux = (function or dsl_kernels.flex_attention)(
            q, k, v, self.score_mod(learned), self.mask, None, True, return_aux=AuxRequest(lse=True)
        )
        return out, aux.lse

    def by_formula(self, q, k, v, *learned):
        """The autograd node with no kernel in either pass."""
        score = self.function and trace_score_mod(self.score_mod(learned), q.device)
        learned = score.learned() if score else {}

        def forward(which, q, k, v, scores):
            return formula.Formula(q, k, v, *scores).forward()[which]

        def record(spec, call, device, q, k, v, scores, tables):
            out, statistics = (Computed(forward, which, q, k, v, scores) for which in (0, 1))
            lse = Computed(torch.sum, statistics, -1)
            inputs = q, k, v, out, Gradient(out)
            later = inputs, statistics, Gradient(lse), scores, "qkv", tuple(learned)
            gradients = Gradients(of=(q, k, v, *tables), arguments=later)
            return LaunchRecord(results=[out, lse], gradients=gradients)

        scores = Scores.of(score, self.mask and trace_mask_mod(window, q.device), self.mask, None)
        return launch("flex_attention", record, backward.run, q, k, v, scores, [*learned.values()])

    def plain(self, q, k, v, *learned):
        """In the inputs' own dtype."""
        k, v = (each.repeat_interleave(2, 1) for each in (k, v))
        scores = q @ k.mT * q.shape[3] ** -0.5
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        ranges = (torch.arange(n, device=q.device) for n in scores.shape)
        at = [each.view(-1, *[1] * (3 - dim)) for dim, each in enumerate(ranges)]
        if self.function:
            scores = self.score_mod(learned)(scores, *at)
        shown = window(*at) if self.mask else torch.ones_like(scores, dtype=torch.bool)
        seen = shown.any(-1, keepdim=True)
        scores = scores.masked_fill(~shown & seen, -torch.inf)
        out = (scores.softmax(-1) * seen).to(v.dtype) @ v
        return out, scores.logsumexp(-1).masked_fill(~seen[..., 0], -torch.inf)

    def gradients(self, function, dtype=None, wanted=None, outputs=(0, 1), between=None):
        leaves = [each.to(dtype or each.dtype).detach() for each in self.inputs]
        wanted = [leaves[i].requires_grad_() for i in wanted or range(len(leaves))]
        results = function(*leaves)
        upstream = [self.upstream[i].to(results[i].dtype) for i in outputs]
        with between or contextlib.nullcontext():
            chosen = [results[i] for i in outputs]
            return torch.autograd.grad(chosen, wanted, upstream, materialize_grads=True)

    def check(self, found, **options):
        """Near the error of PyTorch's own arithmetic in the same dtype."""
        exact = self.gradients(self.plain, torch.float64, **options)
        plain = self.gradients(self.plain, **options)
        for i, (ours, theirs, right) in enumerate(zip(found, plain, exact, strict=True)):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            # The error of a few long sums is too noisy for a ratio alone to bound it.
            slack = 1e-4 if ours.is_cpu else 0.05 if ours.numel() < 100 else 0.004
            allowed = 3 * (theirs - right).abs().max() + slack * right.abs().max()
            assert (ours - right).abs().max() <= allowed, i

    def check_kernels(self, function=None, **options):
        with served("flex_attention_backward"):
            found = self.gradients(function or self.ours, **options)
        assert not cutedsl.stats()["calls"]["flex_attention"].get("stock")
        self.check(found, **options)
        return found


@pytest.mark.parametrize("name", MODS)
def test_the_formula(name, monkeypatch):
    monkeypatch.setattr(formula, "_SCORES_AT_ONCE", BATCH * HEADS * KV_LEN * 100)
    problem = Problem(name, "cpu", q_len=130, size=8, block_size=32 if len(name) % 2 else None)
    torch.testing.assert_close(problem.by_formula(*problem.inputs), problem.plain(*problem.inputs))
    problem.check(problem.gradients(problem.by_formula))


def test_the_node_survives_saved_tensor_hooks_and_has_a_second_derivative():
    problem = Problem("slope-and-temperature", "cpu", q_len=9, size=8, block_size=7)

    def offloaded(*inputs):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.double, lambda x: x):
            return problem.by_formula(*inputs)

    problem.check(problem.gradients(offloaded, outputs=[1]), outputs=[1])

    problem.check(problem.gradients(problem.by_formula, between=save_on_cpu()))

    def penalty(function):
        def slopes(q, *rest):
            (dq,) = torch.autograd.grad(function(q, *rest)[0].square().sum(), q, create_graph=True)
            return (dq,)

        return problem.gradients(slopes, outputs=[0])

    torch.testing.assert_close(
        penalty(problem.by_formula), penalty(problem.plain), atol=1e-3, rtol=1e-3
    )


def test_a_captured_tensor_that_changes_before_the_backward_is_an_error():
    problem = Problem("table", "cpu", q_len=9, size=8)
    table = problem.inputs.pop()
    out, _ = problem.by_formula(*(each.requires_grad_() for each in problem.inputs), table)
    table.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@gpu
@pytest.mark.parametrize("name", MODS)
def test_score_mods(name):
    Problem(name, block_size=128 if len(name) % 2 else None).check_kernels()


@gpu
@pytest.mark.parametrize("size", [80, 128, 256])
def test_a_learned_table_at_each_tiling(size):
    Problem("table", size=size, block_size=128).check_kernels()


@gpu
@pytest.mark.parametrize("block_size", [16, (48, 192), 256, (7, 100)], ids=str)
@pytest.mark.parametrize("q_len", [SHORT, LONG])
def test_block_sizes(block_size, q_len):
    Problem("none", q_len=q_len, block_size=block_size).check_kernels()


@gpu
def test_only_some_gradients_or_through_only_one_output():
    problem = Problem("table", block_size=128)
    problem.check_kernels(wanted=[3])
    problem.check_kernels(wanted=[2], outputs=[0])
    problem.check_kernels(outputs=[1])


@gpu
def test_pytorchs_function_with_shared_keys():
    problem = Problem("none", block_size=128, kv_batch=1)
    problem.check_kernels(lambda *inputs: problem.ours(*inputs, function=pytorchs))


@gpu
@pytest.mark.parametrize("name", ["buckets", "slope-and-temperature"])
def test_deterministic_mode(name):
    problem = Problem(name, block_size=128 if len(name) % 2 else None)
    exact = problem.gradients(problem.ours)
    torch.use_deterministic_algorithms(True)
    try:
        with served("flex_attention_backward"):
            first, *others = (problem.gradients(problem.ours) for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(all(map(torch.equal, first, other)) for other in others)
    problem.check(first)
    for ours, unordered in zip(first[3:], exact[3:], strict=True):
        assert (ours - unordered).abs().max() <= 1e-3 * unordered.abs().max()


@gpu
def test_the_formula_follows_our_forward_once_routing_is_off():
    problem = Problem("table", block_size=128)
    found = problem.gradients(problem.ours, between=cutedsl.disabled())
    assert not cutedsl.stats()["calls"].get("flex_attention_backward", {}).get("jit")
    problem.check(found)


@gpu
def test_a_checkpoint_is_recomputed_by_our_kernel_after_the_block_has_closed():
    problem = Problem("table", block_size=128)

    def checkpointed(*inputs):
        with served("flex_attention"), set_checkpoint_early_stop(False):
            return checkpoint(
                lambda *leaves: problem.ours(*leaves, function=pytorchs),
                *inputs,
                use_reentrant=False,
            )

    problem.check(problem.gradients(checkpointed))
    assert cutedsl.stats()["calls"]["flex_attention"]["jit"] == 2

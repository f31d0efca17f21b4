"""Attention's autograd node beside the rest of a training job's machinery."""

import contextlib
import copy
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from attention_cases import (
    LONG,
    assert_gradients_accurate,
    deterministic,
    dropping,
    operands,
    patchy,
    trained,
)
from torch.autograd import forward_ad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint
from witness import served

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.ops.attention.accuracy import attend, gradients, masking

pytestmark = pytest.mark.gpu


class Call:
    def __init__(self):
        self.leaves = [each.requires_grad_() for each in operands(LONG, 700)]
        self.mask, self.grad_out = patchy(LONG, 700), torch.randn_like(self.leaves[0])
        self._original = self.mask.clone()

    def forward(self, *leaves, dropout_p=0.0):
        return sdpa(*(leaves or self.leaves), self.mask, dropout_p)

    def backward(self, out, **options):
        return torch.autograd.grad(out, self.leaves, self.grad_out, **options)

    def check(self, found, drop=lambda p: p):
        def formula(q, k, v):
            return attend(q, k, v, masking(self._original), None, drop)

        found = [each.detach() for each in found]
        assert_gradients_accurate(found, formula, self.leaves, self.grad_out)


@pytest.fixture
def call(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.manual_seed(0)
    return Call()


@pytest.mark.parametrize("function", [sdpa, dsl_kernels.attention], ids=["torch", "direct"])
def test_a_step_is_four_kernels_of_ours(call, function, kernel_names):
    found = []
    with trained():
        names = kernel_names(lambda: found.extend(call.backward(function(*call.leaves, call.mask))))
        assert cutedsl.explain(sdpa, *call.leaves, call.mask).backward.route == "jit"
    assert len(names) == 4 and all("dsl_kernels_Attention" in name for name in names)
    call.check(found)


def test_no_synchronisation_and_linear_memory():
    leaves = [each.requires_grad_() for each in operands(8192, 8192, batch=1, heads=8)]
    mask, grad_out = patchy(8192, 8192), torch.randn_like(leaves[0])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with trained():
            torch.autograd.grad(sdpa(*leaves, mask, 0.1), leaves, grad_out)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    # The output and three gradients, dQ in float32, and the mask as bits in each pass.
    assert torch.cuda.max_memory_allocated() - before < 6.5 * grad_out.nbytes + mask.nbytes / 4


def test_out_receives_the_result_and_its_gradient(call):
    out = torch.empty_like(call.grad_out)
    with trained():
        assert dsl_kernels.attention(*call.leaves, call.mask, out=out) is out
        call.check(call.backward(out))


def test_a_recorded_step_bundles_both_kernels_and_then_compiles_nothing(
    call, tmp_path, monkeypatch, restart
):
    workload, bundle = tmp_path / "job.json", tmp_path / "bundle"
    with cutedsl.record(workload):
        call.forward()
    build = ["aot", "build", "--workload", workload, "--arch", "sm_90", "--out", bundle]
    subprocess.run([sys.executable, "-m", "dsl_kernels", *build], check=True)
    monkeypatch.setenv("DSL_KERNELS_AOT_PATH", str(bundle))
    monkeypatch.setenv("DSL_KERNELS_DISABLE_JIT", "1")
    restart()
    with cutedsl.enabled(strict=True):
        found = call.backward(call.forward())
    restart()
    assert [each["aot"] for each in cutedsl.stats()["calls"].values()] == [1, 1]
    call.check(found)


def test_autocast(call):
    leaves = [each.detach().float().requires_grad_() for each in call.leaves]
    with trained(), torch.autocast("cuda", torch.bfloat16):
        found = torch.autograd.grad(call.forward(*leaves), leaves, call.grad_out)
    assert all(each.dtype == torch.float32 for each in found)
    call.check([each.bfloat16() for each in found])


def test_retain_graph(call):
    with trained():
        out = call.forward()
        call.check(call.backward(out, retain_graph=True))
        call.check(call.backward(out))
        with pytest.raises(RuntimeError, match="second time"):
            call.backward(out)


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_checkpointing(call, backward_inside, reentrant, dropout_p):
    drop = dropping(dropout_p, *call.leaves[:2], seed=3)
    cutedsl.stats(reset=True)
    with contextlib.ExitStack() as routing:
        routing.enter_context(cutedsl.enabled(strict=True))
        out = checkpoint(
            lambda *leaves: call.forward(*leaves, dropout_p=dropout_p),
            *call.leaves,
            use_reentrant=reentrant,
        )
        torch.rand(5, device="cuda")
        if not backward_inside:
            routing.close()
        out.backward(call.grad_out)
    calls = cutedsl.stats()["calls"]
    if backward_inside or dropout_p or not reentrant:  # Otherwise stock may as well recompute it.
        assert calls["attention_backward"] == {"aot": 0, "jit": 1, "stock": 0}
    call.check([each.grad for each in call.leaves], drop)


@pytest.mark.parametrize(
    "hooks",
    [
        lambda: save_on_cpu(pin_memory=True),
        lambda: saved_tensors_hooks(lambda x: x.float(), lambda x: x),
        lambda: saved_tensors_hooks(lambda x: x.contiguous(), lambda x: x),
    ],
    ids=["offloaded", "widened", "contiguous"],
)
def test_saved_tensor_hooks(call, hooks):
    call.mask = call.mask.expand(2, 4, -1, -1)
    with trained():
        with hooks():
            out = call.forward()
        call.check(call.backward(out))


@pytest.mark.parametrize(
    "hooks",
    [contextlib.nullcontext, lambda: saved_tensors_hooks(lambda x: x, lambda x: x)],
    ids=["plain", "hooked"],
)
def test_a_mask_may_change_before_the_backward(call, hooks):
    with served("attention"), hooks():
        out = call.forward()
    call.mask.logical_not_()
    gradients = call.backward(out)
    call.mask.logical_not_()
    call.check(gradients)


def test_a_mask_that_was_made_in_inference_mode(call):
    with torch.inference_mode():
        call.mask = call.mask.clone()
    with trained():
        call.check(call.backward(call.forward()))


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_a_backward_under_disabled_gives_the_same_gradients(call, dropout_p, kernel_names):
    drop, found = dropping(dropout_p, *call.leaves[:2], seed=3), []
    with served("attention"):
        out = call.forward(dropout_p=dropout_p)
    with cutedsl.disabled():
        names = kernel_names(lambda: found.extend(call.backward(out)))
    assert not any("dsl_kernels" in name for name in names)
    call.check(found, drop)


def test_batched_gradients(call):
    with served("attention"):
        out, both = call.forward(), torch.stack([call.grad_out, -call.grad_out])
        found = torch.autograd.grad(out, call.leaves, both, is_grads_batched=True)
    call.check([-each[1] for each in found])


def outcome(function):
    try:
        return function()
    except (RuntimeError, NotImplementedError) as error:
        return type(error)


@pytest.mark.parametrize("transposed", [False, True], ids=["fused-in-stock", "math-in-stock"])
def test_double_backward_and_forward_mode_work_where_stocks_do(call, transposed):
    if transposed:
        call.leaves = [each.detach().mT.contiguous().mT.requires_grad_() for each in call.leaves]

    def twice():
        first = call.backward(call.forward(), create_graph=True)
        call.check(first)
        return torch.autograd.grad(first[0].float().square().sum(), call.leaves[1])[0]

    def forward_mode():
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(call.leaves[0], call.grad_out)
            return forward_ad.unpack_dual(call.forward(dual, *call.leaves[1:])).tangent

    call.mask[:, 0] = call._original[:, 0] = True
    for function in (twice, forward_mode):
        with cutedsl.disabled():
            expected = outcome(function)
        with cutedsl.enabled():
            found = outcome(function)
        assert isinstance(expected, torch.Tensor) == transposed
        if transposed:
            torch.testing.assert_close(found, expected, atol=0.02, rtol=0.05)
        else:
            assert found is expected
    assert cutedsl.stats()["calls"]["attention"]["jit"] == 1


def test_dropout_follows_the_seed(call):
    def draw(seed):
        torch.manual_seed(seed)
        return call.forward(dropout_p=0.5), call.forward(dropout_p=0.5)

    with served("attention"):
        first, again, other = draw(1), draw(1), draw(2)
    assert all(map(torch.equal, first, again))
    assert not torch.equal(*first) and not torch.equal(first[0], other[0])


def test_dropout_draws_anew_on_each_graph_replay():
    """With the identity for V and for dO, the output is P after dropout, and dV its transpose."""
    q, k, _ = operands(128, 128, 128)
    eye = torch.eye(128, dtype=q.dtype, device="cuda").expand_as(q).contiguous()
    mask, graph = torch.ones(128, 128, dtype=torch.bool, device="cuda"), torch.cuda.CUDAGraph()

    def step():
        v = eye.clone().requires_grad_()
        out = sdpa(q, k, v, mask, 0.25)
        return out.detach(), torch.autograd.grad(out, v, eye)[0]

    with trained():
        step()
        with torch.cuda.graph(graph):
            out, dv = step()
    dropped = []
    for _ in range(2):
        graph.replay()
        dropped.append(out == 0)
        assert torch.equal(out == 0, dv.mT == 0)
        assert dropped[-1].float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert (dropped[0] & dropped[1]).float().mean().item() == pytest.approx(0.25**2, abs=0.01)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_the_direct_function_trains_under_compile(call, backend):
    compiled = torch.compile(dsl_kernels.attention, fullgraph=True, backend=backend, dynamic=False)
    with trained():
        call.check(gradients(lambda *qkv: compiled(*qkv, call.mask), call.leaves, call.grad_out))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = torch.nn.Linear(128, 3 * 128, device="cuda", dtype=torch.bfloat16)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        return sdpa(q, k, v, mask).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_data_parallel_wrappers(call, kind, tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    plain, x, mask = (
        Layer(),
        torch.randn(4, LONG, 128, device="cuda").bfloat16(),
        patchy(LONG, LONG),
    )
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrap = fully_shard if kind == "fsdp" else torch.nn.parallel.DistributedDataParallel
        wrapped = wrap(copy.deepcopy(plain))
        with deterministic(), trained():
            for model in (plain, wrapped):
                model(x, mask).float().square().sum().backward()
        found = next(wrapped.parameters()).grad
        assert torch.equal(found.full_tensor() if kind == "fsdp" else found, plain.qkv.weight.grad)
    finally:
        dist.destroy_process_group()

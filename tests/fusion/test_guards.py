"""Whatever changes after a layer is fused, the layer computes what its code now says."""

import contextlib
import contextvars
import copy
import enum
import functools
import math
import os
import sys
import threading
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import fusion_cases
import pytest
import torch
import torch.nn.functional as F
from fusion_cases import WIDTH, Block, Mlp, Norm, assert_like_original, rms, tokens, variant
from torch import nn
from torch.utils.checkpoint import checkpoint

import dsl_kernels

HERE = sys.modules[__name__]
VARIABLE, LOCAL, EVENT = (
    contextvars.ContextVar("on", default=False),
    threading.local(),
    threading.Event(),
)
TABLE, FLAGS, NAMES = {"on": False}, [False], set()
Pair = namedtuple("Pair", "on off")
PAIR = Pair(False, True)


class Mode(enum.Enum):
    OFF, ON = 0, 1


@dataclass(slots=True)
class Slotted:
    on: bool = False


class Lazy:
    values = {"on": False}  # noqa: RUF012

    def __getattr__(self, name):
        return self.values[name]


MODE, SLOTTED, LAZY, FIRST, SECOND = Mode.OFF, Slotted(), Lazy(), Lazy(), Lazy()


def by_default(on=False):
    return on


def by_keyword(*, on=False):
    return on


@functools.cache
def cached():
    return False


def by_import():
    from fusion_cases import HEADS

    return HEADS == 3


def by_closure():
    on = False
    return lambda: on


ENCLOSED, PARTIAL = by_closure(), functools.partial(by_default, on=False)


@contextlib.contextmanager
def undone(do, undo):
    token = do()
    yield
    undo(token)


def patched(method, *args, **kwargs):
    """A change that `monkeypatch` makes to an object, or to the "model", its "class" and so on."""

    @contextlib.contextmanager
    def change(model, x):
        owner = {"model": model, "class": type(model), "x": x, "weight": model.weight}.get(
            str(args[0]), args[0]
        )
        with pytest.MonkeyPatch.context() as monkeypatch:
            getattr(monkeypatch, method)(owner, *args[1:], **kwargs)
            yield

    return change


def assigned(*args):
    return patched("setattr", *args, raising=False)


def flag(owner, name):
    value = getattr(owner, name)
    turn = functools.partial(setattr, owner, name)
    return lambda self, x: getattr(owner, name) != value, lambda *_: undone(
        lambda: turn(not value), lambda _: turn(value)
    )


BRANCHES = {
    "getenv": (lambda self, x: os.getenv("FUSE_ON"), patched("setenv", "FUSE_ON", "1")),
    "in environ": (lambda self, x: "FUSE_ON" in os.environ, patched("setenv", "FUSE_ON", "1")),
    "thread-local": (lambda self, x: getattr(LOCAL, "on", 0), assigned(LOCAL, "on", 1)),
    "event": (
        lambda self, x: EVENT.is_set(),
        lambda *_: undone(EVENT.set, lambda _: EVENT.clear()),
    ),
    "cache": (lambda self, x: cached(), assigned(HERE, "cached", lambda: True)),
    "tf32": flag(torch.backends.cuda.matmul, "allow_tf32"),
    "cudnn": flag(torch.backends.cudnn, "benchmark"),
    "precision": (
        lambda self, x: torch.are_deterministic_algorithms_enabled(),
        assigned(torch, "are_deterministic_algorithms_enabled", lambda: True),
    ),
}
GUARDED = {
    "environ": (lambda self, x: os.environ.get("FUSE_ON"), patched("setenv", "FUSE_ON", "1")),
    "context": (
        lambda self, x: VARIABLE.get(),
        lambda *_: undone(lambda: VARIABLE.set(True), VARIABLE.reset),
    ),
    "inference": (
        lambda self, x: torch.is_inference_mode_enabled(),
        lambda *_: torch.inference_mode(),
    ),
    "no_grad": (lambda self, x: not torch.is_grad_enabled(), lambda *_: torch.no_grad()),
    "input's": (lambda self, x: hasattr(x, "on"), assigned("x", "on", 1)),
    "weight's": (lambda self, x: getattr(self.weight, "on", 0), assigned("weight", "on", 1)),
    "requires_grad": (lambda self, x: x.requires_grad, assigned("x", "requires_grad", True)),
    "training": (lambda self, x: not self.training, assigned("model", "training", False)),
    "absent": (lambda self, x: hasattr(self, "on"), assigned("model", "on", 1)),
    "a new child": (lambda self, x: hasattr(self, "on"), assigned("model", "on", nn.ReLU())),
    "class": (lambda self, x: hasattr(self, "on"), assigned("class", "on", 1)),
    "base class": (lambda self, x: hasattr(self, "on"), assigned(Norm, "on", 1)),
    "__class__": (lambda self, x: hasattr(self.__class__, "on"), assigned(Norm, "on", 1)),
    "__dict__": (lambda self, x: "on" in self.__dict__, assigned("model", "on", 1)),
    "property": (lambda self, x: self.eps > 1, assigned("class", "eps", property(lambda _: 2))),
    "dict": (lambda self, x: TABLE["on"], patched("setitem", TABLE, "on", True)),
    "key": (lambda self, x: TABLE.get("new"), patched("setitem", TABLE, "new", True)),
    "values": (lambda self, x: any(TABLE.values()), patched("setitem", TABLE, "new", True)),
    "list": (
        lambda self, x: any(FLAGS),
        lambda *_: undone(lambda: FLAGS.append(True), lambda _: FLAGS.pop()),
    ),
    "set": (
        lambda self, x: "on" in NAMES,
        lambda *_: undone(lambda: NAMES.add("on"), lambda _: NAMES.clear()),
    ),
    "tuple": (lambda self, x: PAIR.on, assigned(HERE, "PAIR", Pair(True, True))),
    "enum": (lambda self, x: MODE == Mode.ON, assigned(HERE, "MODE", Mode.ON)),
    "slot": (lambda self, x: SLOTTED.on, assigned(SLOTTED, "on", True)),
    "__getattr__": (lambda self, x: LAZY.on, patched("setitem", Lazy.values, "on", True)),
    "identity": (lambda self, x: FIRST is SECOND, assigned(HERE, "SECOND", FIRST)),
    "default": (lambda self, x: by_default(), assigned(by_default, "__defaults__", (True,))),
    "keyword": (
        lambda self, x: by_keyword(),
        patched("setitem", by_keyword.__kwdefaults__, "on", True),
    ),
    "code": (
        lambda self, x: by_default(),
        assigned(by_default, "__code__", (lambda on: 1).__code__),
    ),
    "cell": (lambda self, x: ENCLOSED(), assigned(ENCLOSED.__closure__[0], "cell_contents", True)),
    "partial": (lambda self, x: PARTIAL(), patched("setitem", PARTIAL.keywords, "on", True)),
    "import": (lambda self, x: by_import(), assigned(fusion_cases, "HEADS", 3)),
    "built-in": (lambda self, x: abs(0), assigned(HERE, "abs", lambda _: 1)),
    "math": (lambda self, x: math.erfc(99), assigned(math, "erfc", lambda _: 1)),
}


@pytest.mark.parametrize("name", [*BRANCHES, *GUARDED])
def test_a_branch_is_followed_or_left_alone(name, device, launches):
    is_on, change = (BRANCHES | GUARDED)[name]
    model = variant(Norm, lambda self, x: 2 * rms(x) if is_on(self, x) else rms(x)).to(device)
    x, report = tokens(device).detach(), dsl_kernels.fuse(model)
    assert len(report.fused if name in GUARDED else report.near_misses) == 1, report
    torch.testing.assert_close(model(x), rms(x))
    with change(model, x):
        torch.testing.assert_close(model(x), 2 * rms(x))
    torch.testing.assert_close(model(x), rms(x))
    assert launches() == ({"norm": 2} if name in GUARDED else {})


def test_an_mlp_that_cannot_be_guarded_is_reported():
    model = variant(Mlp, lambda self, x: x if os.getenv("FUSE_ON") else Mlp.forward(self, x))
    assert dsl_kernels.fuse(model).near_misses[0].detail == "it uses os.getenv"


def test_a_rotation_that_cannot_be_guarded_is_reported():
    def forward(self, x, cos, sin):
        return x if EVENT.is_set() else fusion_cases.turn(x, cos, sin)

    assert (
        dsl_kernels.fuse(variant(nn.Module, forward)).near_misses[0].detail
        == "it uses EVENT.is_set"
    )


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


REPLACEMENTS = {
    "activation's forward": (nn.SiLU, "forward", lambda self, x: x.relu()),
    "activation's code": (nn.SiLU.forward, "__code__", (lambda self, x: x.tanh()).__code__),
    "activation's call": (nn.SiLU, "__call__", lambda self, x: x.relu()),
    "F.silu": (F, "silu", lambda x, inplace=False: F.gelu(x)),
    "F.silu by another": (F, "silu", F.relu),
    "F.silu, wrapped": (F, "silu", doubled(F.silu)),
    "F.silu's code": (F.silu, "__code__", (lambda x, inplace: x.tanh()).__code__),
    "its native half": (torch._C._nn, "silu", torch.tanh),
    "torch.rsqrt": (torch, "rsqrt", torch.sqrt),
    "torch.cat": (torch, "cat", doubled(torch.cat)),
    "Tensor.mean": (torch.Tensor, "mean", torch.Tensor.sum),
    "Tensor.pow": (torch.Tensor, "pow", doubled(torch.Tensor.pow)),
    "Tensor.__add__": (torch.Tensor, "__add__", torch.Tensor.__sub__),
    "norm's code": (Norm.forward, "__code__", (lambda self, x: x * self.weight).__code__),
    "mlp's forward": (Mlp, "forward", lambda self, x: x),
    "rotation's code": (fusion_cases.turn, "__code__", (lambda x, cos, sin: x).__code__),
    "its caller's code": (fusion_cases.Mixer.forward, "__code__", (lambda self, x: x).__code__),
    "a global": (fusion_cases, "torch", SimpleNamespace(**vars(torch) | {"rsqrt": torch.sqrt})),
}


@pytest.mark.parametrize("is_fused_first", [False, True])
@pytest.mark.parametrize("name", REPLACEMENTS)
def test_replaced_code_is_what_runs(name, is_fused_first, device, launches):
    model, x = Block().to(device), tokens(device)
    if is_fused_first:
        dsl_kernels.fuse(model)
    before = model(x)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(*REPLACEMENTS[name])
        if not is_fused_first:
            dsl_kernels.fuse(model)
        assert not torch.allclose(model(x), before, atol=1e-3)
        assert_like_original(model, x)
    assert_like_original(model, x)


def test_a_function_mode_sees_every_op(device, launches):
    class Counter(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.append(function.__name__)
            return function(*args, **(kwargs or {}))

    model, x, names = Norm().to(device), tokens(device), []
    dsl_kernels.fuse(model)
    model(x)
    with Counter():
        model(x)
    with torch.device(device):
        model(x)
    assert names.count("rsqrt") == 1 and launches() == {"norm": 2}


def test_a_hook_on_every_module_runs(device, launches):
    model, x, seen = Mlp().to(device), tokens(device), []
    dsl_kernels.fuse(model)
    model(x)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(x)
    model(x)
    assert seen.count(model.act) == 1 and launches() == {"gated": 2}


@pytest.mark.parametrize("is_in_first_pass", [False, True])
@pytest.mark.parametrize("kind", ["hook", "function mode"])
def test_a_watcher_may_see_one_pass_of_a_checkpoint(kind, is_in_first_pass, device, launches):
    model, x = Block().to(device), tokens(device)
    expected = torch.autograd.grad(model(x).square().sum(), x)
    dsl_kernels.fuse(model)

    def watching(is_on):
        if is_on and kind == "hook":
            return model.mlp.act.register_forward_hook(lambda *_: None)
        return torch.overrides.BaseTorchFunctionMode() if is_on else contextlib.nullcontext()

    def block(x):
        with watching(passes_run.pop()):
            return model(x).square()

    passes_run = [not is_in_first_pass, is_in_first_pass]
    found = torch.autograd.grad(checkpoint(block, x, use_reentrant=False).sum(), x)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert launches().get("gated", 0) == (0 if is_in_first_pass else 2)


def after_a_try(self, x):
    try:
        x = x.view(3, -1, WIDTH).view(x.shape)
    except RuntimeError:
        return x
    return rms(x)


def drops_a_dropout(self, x):
    F.dropout(x, 0.5)
    return rms(x)


def drops_a_slice(self, x):
    x[:, 2]
    return rms(x)


@pytest.mark.parametrize(
    "forward",
    [
        after_a_try,
        drops_a_dropout,
        drops_a_slice,
        lambda self, x: rms(x.roll(3, 1)),
        lambda self, x: rms(x.roll(3 * 5 * 2 * 4, -2)),
        lambda self, x: rms(x).roll(shifts=(3, 5), dims=(0, 1)),
        lambda self, x: rms(x.roll(15 * 8 * WIDTH)),
        lambda self, x: rms(x.roll(x.shape[1] // 8, -1)),
        lambda self, x: rms(x.roll(x.shape[1] // 8 * 3, 0)),
        lambda self, x: rms(x[:, -7:]),
        lambda self, x: rms(x.transpose(1, -1)[..., :99].transpose(1, -1)),
        lambda self, x: rms(torch.cat(x.split(99, 1)[::-1], 1)),
        lambda self, x: rms(x.reshape(-1, 5, WIDTH)).view(x.shape),
        lambda self, x: rms(x, (x.shape[1] // 99) * x.shape[1]),
        lambda self, x: rms(x + x.shape[1] // 99),
        lambda self, x: rms(x[:, None].expand(-1, x.shape[1], -1, -1).sum(1) / 5),
    ],
)
def test_a_step_that_only_a_small_batch_hides_is_left_alone(forward, device, launches):
    model, x = variant(Norm, forward).to(device), tokens(device, shape=(2, 140, WIDTH))
    report = dsl_kernels.fuse(model)
    assert report.near_misses and not report.fused, report
    assert torch.equal(model(x), forward(model, x)) and launches() == {}


def test_a_roll_is_fused_only_where_it_does_nothing(device, launches):
    model = variant(Norm, lambda self, x: rms(x.roll(3, 0) if x.ndim == 2 else x)).to(device)
    dsl_kernels.fuse(model)
    for rows in 1, 3, 4:
        assert_like_original(model, tokens(device, shape=(rows, WIDTH)))
    assert launches() == {"norm": 1}


def drops_a_child(self, x):
    self.act(x)
    self.noise(x)
    return Mlp.forward(self, x)


def test_random_numbers_are_drawn_as_they_were(device, launches):
    model, x = variant(Mlp, drops_a_child).to(device), tokens(device)
    model.noise = nn.Dropout().eval()
    assert dsl_kernels.fuse(model).fused
    model(x)
    drawn = []
    for each in model.train(), copy.deepcopy(model):
        torch.manual_seed(0)
        each(x)
        drawn.append(torch.rand(4, device=device))
    assert torch.equal(*drawn) and launches() == {"gated": 1}


def test_a_number_that_the_kernel_needs_is_guarded(device, launches):
    model = variant(Norm, lambda self, x, eps=1e-6, by=1: by * rms(x, eps)).to(device)
    x = tokens(device)
    dsl_kernels.fuse(model)
    for eps, by in (0.5, 1), (0.25, 1), (0.25, 2), (0.25, 1):
        torch.testing.assert_close(model(x, eps, by=by), by * rms(x, eps))
    assert launches() == {"norm": 3}


class Encoder(nn.Module):
    period = 4096

    def forward(self, x):
        angles = (x / self.period)[..., None] * x[..., None, :]
        return torch.cat([angles.sin(), -angles.cos()], -1)


def test_a_trace_makes_no_large_tensor():
    with torch.profiler.profile(profile_memory=True) as profile:
        assert not dsl_kernels.fuse(Encoder()).fused
    assert max(event.cpu_memory_usage for event in profile.events()) < 1 << 23


def test_a_new_length_needs_no_trace(device, launches, monkeypatch):
    model = Block().to(device)
    dsl_kernels.fuse(model)
    model(tokens(device, shape=(3, 9, WIDTH)))
    monkeypatch.delattr("dsl_kernels.fusion.matching.Sandbox")
    for length in range(2, 12):
        assert_like_original(model, tokens(device, shape=(3, length, WIDTH)))
    assert launches() == {name: 11 * count for name, count in Block.LAUNCHES.items()}

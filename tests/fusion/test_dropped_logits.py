"""`fuse(model, keep_logits=False)`."""

import copy
import dataclasses
import pickle

import eager_graphs
import pytest
import tiny_models
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from witness import served

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.ops.linear_cross_entropy import chunks

WIDTH, CLASSES, CHUNK = 16, 50, 8


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "LEAST_ROWS", CHUNK)
    monkeypatch.setattr(chunks, "LEAST_LOGITS", 0)


def loss_of(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, CLASSES), labels.reshape(-1), **options)


class Model(nn.Module):
    def __init__(self, finish=loss_of):
        super().__init__()
        self.embed, self.finish = nn.Embedding(CLASSES, WIDTH), finish
        self.mix, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens, targets=None):
        logits = self.head(self.mix(self.embed(tokens)))
        return logits, None if targets is None else self.finish(logits, targets)


def twins(device, *args, kind=Model):
    stock = kind(*args).to(device)
    fused = copy.deepcopy(stock)
    dsl_kernels.fuse(fused, keep_logits=False)
    return fused, stock


def batch(device):
    tokens = torch.arange(3, 45, device=device).view(3, 14)
    return tokens, (tokens * 7 % CLASSES).where(tokens % 4 > 0, -100)


def step(model, device):
    logits, loss = model(*batch(device))
    pull = torch.linspace(1, 2, loss.numel()).view(loss.shape).to(loss)
    return logits, [loss, *torch.autograd.grad(loss, [*model.parameters()], pull)]


def reasons():
    return " ".join(cutedsl.stats()["reasons"].get("cross_entropy", ()))


def biased(logits, labels):
    bias = torch.linspace(0, 3, CLASSES, device=logits.device)[None]
    logits = logits + bias
    bias.zero_()
    return loss_of(logits, labels)


NEEDING_NONE = {
    "plain": loss_of,
    "shifted": lambda x, y: loss_of(x[..., :-1, :].contiguous().float(), y[:, 1:]),
    "sized": lambda x, y: F.cross_entropy(x.view(-1, x.size(-1)), y.to(x.device).view(-1)),
    "last token": lambda x, y: F.cross_entropy(x[:, -1], y[:, -1], reduction="sum"),
    "capped": lambda x, y: loss_of(torch.tanh(x.to(torch.float32) / 0.7) * 0.7, y),
    "squashed": lambda x, y: loss_of(3 * torch.sigmoid(x) - 1, y, label_smoothing=0.1),
    "each row": lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten(), reduction="none"),
    "another ignored": lambda x, y: loss_of(x, y.clamp_min(0), ignore_index=0),
    "two losses": lambda x, y: loss_of(x, y) + loss_of(x[:, :-2] * 2, y[:, 2:]),
    "masked": lambda x, y: nn.CrossEntropyLoss()(x[y > 9], y[y > 9]),
    "biased": biased,
}


@pytest.mark.parametrize("name", NEEDING_NONE)
def test_the_loss_is_stocks_and_no_logits_are_kept(name, device):
    fused, stock = twins(device, NEEDING_NONE[name])
    sizes = []

    def note(saved):
        sizes.append(saved.shape)
        return saved

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        logits, found = step(fused, device)
    torch.testing.assert_close(found, step(stock, device)[1])
    assert not torch.is_tensor(logits) and "logits were kept" not in reasons()
    assert not [size for size in sizes if size[-1:] == (CLASSES,) and size.numel() > CLASSES]


def changed_in_place(logits, labels):
    view, doubled = logits[:, 1:], logits * 2
    logits /= 3
    return loss_of(view, labels[:, 1:]) + loss_of(doubled, labels)


def peeking(logits, labels):
    with torch.no_grad():
        scaled = logits * 2
    return loss_of(logits + scaled, labels)


NEEDING_ALL = {
    "logsumexp": lambda x, y: loss_of(x, y) + x.logsumexp(-1).square().mean(),
    "div_": changed_in_place,
    "mul": peeking,
    "transpose": lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
    "getitem": lambda x, y: F.cross_entropy(x[0, :, :7], y[0] % 7),
    "view": lambda x, y: F.cross_entropy(x.view(3, -1), y[:, 0]),
    "add": lambda x, y: loss_of(x + y[..., None] % 3, y),
    "cross_entropy": lambda x, y: loss_of(x, y, weight=torch.arange(CLASSES).to(y.device) + 1.0),
    "stack": lambda x, y: loss_of(torch.stack([x, x * 2]).mean(0), y),
}


@pytest.mark.parametrize("name", NEEDING_ALL)
def test_code_that_needs_the_logits_gets_them(name, device):
    fused, stock = twins(device, NEEDING_ALL[name])
    found = step(fused, device)
    torch.testing.assert_close(found, step(stock, device))
    assert type(found[0]) is torch.Tensor and f"needs them for {name}" in reasons()


@pytest.mark.parametrize("name", ["plain", "shifted", "logsumexp"])
@pytest.mark.parametrize("is_autocast", [False, True])
def test_sixteen_bits_give_stocks_dtypes(is_autocast, name, device):
    results = []
    for model in twins(device, (NEEDING_NONE | NEEDING_ALL)[name]):
        with torch.autocast(device, torch.bfloat16, enabled=is_autocast):
            results.append(step(model if is_autocast else model.bfloat16(), device)[1])
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype == theirs.dtype and (ours - theirs).norm() < 0.02 * theirs.norm()


TOUCHES = [
    lambda x: x.argmax(-1),
    lambda x: x[:, -1],
    lambda x: x / 2,
    lambda x: F.softmax(x, -1),
    lambda x: torch.cat([x, x]),
]


@dataclasses.dataclass
class Box:
    logits: torch.Tensor


class Boxing(Model):
    def forward(self, tokens, labels):
        logits, loss = super().forward(tokens, labels)
        return Box(logits), loss


@pytest.mark.parametrize("touch", TOUCHES)
def test_touching_dropped_logits_says_why_there_are_none(touch):
    plain, boxed = (step(twins("cpu", kind=each)[0], "cpu")[0] for each in (Model, Boxing))
    for logits in plain, boxed.logits:
        with pytest.raises((AttributeError, RuntimeError), match="keep_logits=False"):
            touch(logits)


def test_an_autograd_function_on_the_logits_is_an_error_and_not_a_lost_gradient():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 2)

    fused, _ = twins("cpu", lambda x, y: loss_of(Doubled.apply(x), y))
    with pytest.raises(RuntimeError, match="cannot be fused with keep_logits=False"):
        step(fused, "cpu")


def test_only_a_training_call_with_labels_loses_its_logits():
    (fused, stock), (tokens, labels) = twins("cpu"), batch("cpu")
    expected = stock(tokens)[0]
    assert not torch.is_tensor(fused(tokens, targets=labels)[0])
    assert fused(tokens)[0].equal(expected)
    for scope in torch.no_grad, cutedsl.disabled:
        with scope():
            assert fused(tokens, labels)[0].equal(expected)
    for twin in copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)), fused.eval():
        assert twin(tokens, labels)[0].equal(expected)


@pytest.mark.parametrize("undo", [dsl_kernels.fuse, dsl_kernels.unfuse])
def test_fusing_again_or_unfusing_brings_the_logits_back(undo):
    fused, stock = twins("cpu")
    undo(fused)
    torch.testing.assert_close(step(fused, "cpu"), step(stock, "cpu"))


def test_a_hook_on_the_projection_gets_real_logits():
    fused, stock = twins("cpu")
    for model in fused, stock:
        model.head.register_forward_hook(lambda module, args, out: out.flip(-1))
    torch.testing.assert_close(step(fused, "cpu"), step(stock, "cpu"))
    assert "hooks, wraps or has replaced" in reasons()


def test_a_call_that_raises_leaves_the_projection_as_it_was():
    fused, _ = twins("cpu")
    tokens, labels = batch("cpu")
    with pytest.raises(ValueError, match="batch_size"):
        fused(tokens, labels[:1])
    assert "forward" not in vars(fused.head)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_may_hold_the_projection_or_the_whole_model(is_reentrant, device):
    class Inside(Model):
        def forward(self, tokens, labels):
            x = self.mix(self.embed(tokens))
            return loss_of(checkpoint(self.head, x, use_reentrant=is_reentrant), labels)

    inside, whole = twins(device, kind=Inside), twins(device)
    for model in inside:
        model(*batch(device)).backward()
    for model in whole:
        checkpoint(model, *batch(device), use_reentrant=False)[1].backward()
    for pair in inside, whole:
        torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in pair))


def test_a_checkpoint_round_the_loss_alone_gets_real_logits():
    fused, stock = twins("cpu", lambda x, y: checkpoint(loss_of, x, y, use_reentrant=False))
    torch.testing.assert_close(step(fused, "cpu"), step(stock, "cpu"))


@pytest.mark.parametrize("part", ["model", "head", "loss"])
def test_any_part_may_be_compiled(part, fresh_compiler):
    fused, stock = twins("cpu", NEEDING_NONE["capped"])
    if part == "loss":
        fused.finish = torch.compile(fused.finish, backend="aot_eager")
    else:
        getattr(fused, part, fused).compile(backend="aot_eager")
    for _ in range(2):
        torch.testing.assert_close(step(fused, "cpu")[1], step(stock, "cpu")[1])


def test_the_report_says_whether_logits_are_dropped():
    assert "no logits are kept" in repr(dsl_kernels.fuse(Model(), keep_logits=False))
    assert "takes labels" in repr(dsl_kernels.fuse(nn.Linear(3, 4), keep_logits=False))


MODELS = (
    "Qwen3ForCausalLM",
    "Gemma2ForCausalLM",
    "GraniteForCausalLM",
    "BartForConditionalGeneration",
)


def transformers_twins(name, device="cpu"):
    fused, stock = (tiny_models.build(name, device).train() for _ in range(2))
    dsl_kernels.fuse(fused, keep_logits=False)
    return fused, stock


def gradients(model, device="cpu", **options):
    torch.manual_seed(0)
    tokens, labels = batch(device)
    outputs = model(input_ids=tokens, labels=labels, **options)
    outputs.loss.backward()
    return outputs.logits, [outputs.loss, *(each.grad for each in model.parameters())]


@pytest.mark.parametrize("name", MODELS)
def test_a_transformers_model_trains_as_it_did(name, device, launches):
    options = {"num_items_in_batch": torch.tensor(90)} if "Causal" in name else {}
    (logits, found), (_, expected) = (
        gradients(each, device, **options) for each in transformers_twins(name, device)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert not torch.is_tensor(logits)


def test_it_still_generates_from_a_graph(monkeypatch):
    eager_graphs.install(monkeypatch.setattr)
    fused, stock = transformers_twins(MODELS[0])
    gradients(fused)
    tiny_models.assert_same(*(tiny_models.generate(each.eval(), 30) for each in (fused, stock)))
    assert cutedsl.stats()["calls"]["generate"]["jit"] > 10


@pytest.mark.parametrize("wrapper", ["ddp", "fully_shard"])
def test_a_distributed_model_trains_as_it_did(wrapper, tmp_path):
    from torch.distributed import device_mesh, fsdp

    fused, stock = transformers_twins(MODELS[0])
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        if wrapper == "ddp":
            fused = nn.parallel.DistributedDataParallel(fused, find_unused_parameters=True)
        else:
            mesh = device_mesh.DeviceMesh.from_group(torch.distributed.group.WORLD, "cpu")
            fsdp.fully_shard(fused, mesh=mesh, reshard_after_forward=True)
        logits, found = gradients(fused)
        found = [getattr(each, "full_tensor", each.clone)() for each in found]
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(found, gradients(stock)[1], rtol=1e-3, atol=1e-4)
    assert not torch.is_tensor(logits)


def test_trainer_follows_stocks_losses_with_lora_and_accumulation(tmp_path):
    import peft
    import transformers

    rows = [{"input_ids": x, "labels": y} for x, y in zip(*batch("cpu"), strict=True)] * 4
    options = {"max_steps": 3, "logging_steps": 1, "learning_rate": 0.02, "save_strategy": "no"}
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    losses, kinds = [], []
    for model in transformers_twins(MODELS[0]):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
        model.register_forward_hook(lambda _, args, out: kinds.append(torch.is_tensor(out.logits)))
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, bf16=True, **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        losses.append([each["loss"] for each in trainer.state.log_history[:3]])
    assert losses[0] == pytest.approx(losses[1], rel=0.01) and kinds == [False] * 6 + [True] * 6


@pytest.mark.gpu
def test_our_kernels_take_the_loss_in_a_fraction_of_the_logits_memory(monkeypatch):
    monkeypatch.setattr(chunks, "LEAST_ROWS", 1024)
    model = Model(lambda x, y: F.cross_entropy(x.float(), y))
    model.head = nn.Linear(WIDTH, 32768)
    dsl_kernels.fuse(model.to("cuda", torch.bfloat16), keep_logits=False)
    tokens = torch.randint(CLASSES, (32768,), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with served("cross_entropy_backward"):
        model(tokens, tokens)[1].backward()
    assert torch.cuda.max_memory_allocated() - before < 2 * 32768**2 / 4

"""Which of a script's calls are its steps, and that watching them changes nothing."""

import copy
import gc
import pickle
import weakref
from collections import Counter

import eager_graphs
import peft
import pytest
import tiny_models
import torch
from fusion_cases import Block, tokens
from peft.utils.hotswap import prepare_model_for_compiled_hotswap
from torch import nn
from torch.utils.checkpoint import checkpoint

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.cli.compare import memory, samples, timing
from dsl_kernels.cli.compare.messages import WARM_UP, Course, Source
from dsl_kernels.fusion.patterns import gated
from dsl_kernels.runtime.reporting import stats

X, MANY, ENOUGH = torch.ones(2, 4), range(200), WARM_UP + 4


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))

    def forward(self, x):
        return super().forward(x) * 2


def found(timer):
    series = timer.chosen()
    return None if series is None else (*series.source[:2], len(series), timer.was_stopped)


def test_accumulation_and_a_first_evaluation_do_not_pass_for_steps(watch):
    passes = []

    def script():
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(20):
            model(X)
        for number in MANY:
            nn.MSELoss()(model(X), X).backward()
            passes.append(number)
            if number % 10 == 9:
                optimizer.step()

    timer = watch(script)
    assert (found(timer), len(passes)) == (("optimizer", "SGD", ENOUGH, True), 10 * ENOUGH)
    assert len(timer.losses) == 10 and timer.has_slow_optimizer


def test_two_optimizers_and_a_subclass_s_step_make_one_step(watch):
    class Logged(torch.optim.SGD):
        def step(self):
            super().step()

    rounds = []

    def script():
        model = Net()
        both = [kind(model.parameters(), 0.01, fused=True) for kind in (Logged, torch.optim.SGD)]
        for _ in MANY:
            rounds.append(model(X).sum().backward())
            for each in both:
                each.step()

    timer = watch(script)
    assert (found(timer), len(rounds)) == (("optimizer", "Logged", ENOUGH, True), ENOUGH)
    assert not timer.has_slow_optimizer


def test_optimizers_that_are_made_anew_go_on_with_the_steps(watch):
    rounds = []

    def script():
        for _ in MANY:
            twins = [torch.optim.SGD(Net().parameters(), 0.01) for _ in range(2)]
            for _ in range(2):
                rounds.append(None)
                for each in twins:
                    each.step()

    assert (found(watch(script)), len(rounds)) == (("optimizer", "SGD", ENOUGH, True), ENOUGH)


def test_with_no_optimizer_a_backward_pass_is_a_step_and_a_checkpoint_s_own_is_not(watch):
    weight, rounds = X.clone().requires_grad_(), []

    def script():
        for number in MANY:
            rounds.append(number)
            checkpoint(torch.sin, weight, use_reentrant=True).sum().backward()

    assert (found(watch(script)), len(rounds)) == (("backward", "backward", ENOUGH, True), ENOUGH)


def test_an_optimizer_that_never_steps_is_waited_for_only_so_long(watch, monkeypatch):
    def script():
        model = Net()
        torch.optim.SGD(model.parameters(), 0.01)
        for number in MANY:
            model(X)
            if number == 50:
                monkeypatch.setattr(timing, "PATIENCE", 0)
        raise AssertionError("it was never stopped")

    assert found(watch(script)) == ("module", "Net", ENOUGH, True)


def test_the_model_is_timed_and_not_a_transform_or_an_encoder_that_runs_once(watch):
    def script():
        encoder, model, scale = nn.Linear(4, 4), Net(), nn.BatchNorm1d(4, affine=False).eval()
        encoder(X)
        for _ in MANY:
            model(torch.stack([nn.Tanh()(scale(row)) for row in X.repeat(8, 1, 1)]))

    assert found(watch(script)) == ("module", "Net", ENOUGH, True)


def test_a_kind_that_is_named_is_not_outranked(watch):
    def script():
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in MANY:
            model(X).sum().backward()
            optimizer.step()

    assert found(watch(script, kind="module")) == ("module", "Net", ENOUGH, True)


@pytest.mark.parametrize(("calls", "expected"), [(1, None), (3, ("module", "Net", 3, False))])
def test_a_script_that_ends_early_has_the_steps_that_it_took(watch, calls, expected):
    model = Net()
    assert found(watch(lambda: [model(X) for _ in range(calls)])) == expected


def test_a_call_that_raises_is_no_step(watch):
    def script():
        model = Net()
        for _ in MANY:
            with pytest.raises(RuntimeError):
                model(X.T)
            model(X)

    assert found(watch(script)) == ("module", "Net", ENOUGH, True)


def test_our_side_follows_stock_s_course_and_marks_the_steps_with_a_compile(watch):
    def script():
        model = Net()
        for number in MANY:
            stats.compile_seconds += [1.0] * (number == 5)
            model(X)

    course = Course(Source("module", "Net"), steps=12, profiled=2, stops=True)
    timer = watch(script, is_stock=False, course=course)
    assert [each.compiled for each in timer.chosen().steps()] == [n == 5 for n in range(12)]
    assert [each.name for each in timer.profiler.host].count("aten::relu") == 2


def test_a_watched_model_is_copied_saved_and_freed_as_any_other(watch):
    def script():
        model = Net()
        for _ in range(2):
            model(X)
        assert b"dsl_kernels" not in pickle.dumps(model)
        assert copy.deepcopy(model)(X).equal(model(X))
        reference = weakref.ref(model)
        gc.disable()
        del model
        is_freed = reference() is None
        gc.enable()
        assert is_freed

    assert not watch(script).was_stopped


@pytest.mark.parametrize("how", ["module", "method", "function"])
def test_compiled_code_has_the_graphs_that_it_would_have_had(watch, fresh_compiler, how):
    graphs, model = [], Net()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def script():
        options, call = {"backend": backend, "fullgraph": True}, model
        if how == "method":
            model.compile(**options)
        else:
            call = torch.compile(model if how == "module" else lambda x: model(x), **options)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in MANY:
            call(X).sum().backward()
            optimizer.step()

    timer = watch(script)
    assert (found(timer), len(graphs)) == (("optimizer", "SGD", ENOUGH, True), 1)
    assert not any(each.compiled for each in timer.chosen().steps()[1:])


def test_a_compiled_optimizer_s_steps_are_seen(watch, fresh_compiler):
    def script():
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        @torch.compile(backend="eager")
        def step():
            model(X).sum().backward()
            optimizer.step()

        for _ in MANY:
            step()

    timer = watch(script)
    assert found(timer) == ("optimizer", "SGD", ENOUGH, True)
    assert not any(each.compiled for each in timer.chosen().steps()[WARM_UP:])


def test_fused_layers_run_their_kernels_while_they_are_watched(watch, monkeypatch):
    eager_graphs.install(monkeypatch.setattr)
    launches = []
    monkeypatch.setattr(
        gated,
        "kernel",
        lambda *args: launches.append(args) or gated.PATTERN.op.stock(*args),
    )

    def script():
        model = Block()
        dsl_kernels.fuse(model)
        for _ in MANY:
            model(tokens("cpu"))

    assert (found(watch(script)), len(launches)) == (("module", "Block", ENOUGH, True), ENOUGH)


def test_generate_replays_the_steps_that_it_would_have_replayed(watch, monkeypatch):
    eager_graphs.install(monkeypatch.setattr)

    def script():
        model = tiny_models.build("Qwen3ForCausalLM", "cpu", torch.float32)
        dsl_kernels.fuse(model)
        model(**tiny_models.prompt(model))
        for _ in range(2):
            tiny_models.generate(model, 8, min_new_tokens=8)

    script()
    unwatched = cutedsl.stats(reset=True)["calls"]["generate"]
    timer = watch(script)
    assert cutedsl.stats()["calls"]["generate"] == unwatched and unwatched["jit"] > 8
    assert found(timer) == ("generate", "Qwen3ForCausalLM", 2, False)
    assert [each.tokens for each in timer.chosen().steps()] == [8, 8]
    assert [len(each.values) for each in samples.read(timer.outputs())] == [16, 16]


def test_a_model_s_calls_are_seen_after_it_has_generated(watch):
    def script():
        model = tiny_models.build("Qwen3ForCausalLM", "cpu", torch.float32)
        tiny_models.generate(model, 1)
        for _ in MANY:
            model(**tiny_models.prompt(model))

    assert found(watch(script, kind="module")) == ("module", "Qwen3ForCausalLM", ENOUGH, True)


@pytest.mark.parametrize("reset", ["reset_peak_memory_stats", "reset_max_memory_allocated"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_peak_outlasts_a_reset_and_is_of_the_gpu_in_use(watch, monkeypatch, reset):
    peaks = [0, 900]
    monkeypatch.setattr(memory, "_peaks", Counter())
    for owner in torch.cuda, torch.cuda.memory:
        monkeypatch.setattr(owner, "reset_peak_memory_stats", lambda **_: peaks.insert(1, 5))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", peaks.__getitem__)
    watch(lambda: getattr(torch.cuda, reset)())
    assert (peaks[1], memory.fullest_gpu(), memory.peak_bytes()) == (5, 1, 900)


def test_peft_does_not_take_a_watched_model_for_a_compiled_one(watch):
    def script():
        model = peft.get_peft_model(Net(), peft.LoraConfig(target_modules=["0"]))
        prepare_model_for_compiled_hotswap(model, target_rank=16)
        for _ in MANY:
            model(X)

    assert found(watch(script)) == ("module", "PeftModel", ENOUGH, True)


def test_a_sample_is_a_small_copy_of_the_plain_tensors():
    large = torch.arange(2.0**16).view(256, 256).T
    odd = torch.empty(0), torch.ones(2, device="meta"), torch.eye(2).to_sparse(), "text"
    taken = samples.take({"odd": odd, "logits": [large]})
    large.zero_()
    [sample] = samples.read(taken)
    assert len(set(sample.values)) == len(sample.values) <= 1024
    assert len({value // 256 for value in sample.values}) == 256

"""A fused model's kernels are known at its first wait, so that they can compile together."""

import gc
import weakref

import jobs
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import dsl_kernels
from dsl_kernels import Spec
from dsl_kernels.fusion import foresight, sites
from dsl_kernels.fusion.experts.site import OP, TITLE
from dsl_kernels.fusion.foresight import calls
from dsl_kernels.fusion.foresight.outlook import Outlook
from dsl_kernels.fusion.report import Layer
from dsl_kernels.policy.cards import Card
from dsl_kernels.runtime.resolving import ahead

pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def cases():
    variables = {"DSL_KERNELS_DISABLE_NATIVE_HOOK": 1, "DSL_KERNELS_PROFILE": "none"}
    job = jobs.start("-m", "foreseen_kernels", **variables)
    return {each["case"]: each for each in jobs.finish(job).reports}


@pytest.mark.parametrize(
    ("name", "least", "waves"),
    [
        ("no switch", 8, ["general_rms_norm"]),
        ("step", 11, ["general_rms_norm"]),
        ("by hand", 11, ["general_rms_norm"]),
        ("autocast", 13, ["general_rms_norm"]),
        ("no gradients", 4, ["general_rms_norm"]),
        ("hybrid", 17, ["general_rms_norm"]),
        ("mixture", 12, ["general_rms_norm"]),
        ("generate", 11, ["general_rms_norm", "thin_linear"]),
        ("switch", 11, []),
        ("unfused", 3, ["attention", "embedding_backward"]),
        ("automatic", 11, ["general_rms_norm"]),
    ],
)
def test_few_kernels_come_as_a_surprise_and_none_is_wasted(cases, name, least, waves):
    found = cases[name]
    assert (found["waves"], found["wasted"]) == (waves, []) and found["needed"] >= least


def test_the_usual_experts_are_foreseen_from_their_activation():
    module = torch.nn.Linear(8, 8, dtype=torch.bfloat16)
    known = Outlook.of(module, module.weight.device, batch=2, length=9)
    for spec in (each for each in OP.specs("sm_90a") if each.dtype == "bfloat16"):
        layer = Layer("", "Experts", TITLE, True, dict(spec.rung)["activation"])
        (found,) = calls.of_module(module, [layer], known)
        forward, backward = OP.kernels(found.call, Card("sm_90a"))
        assert (forward[1], backward[0]) == (spec, OP.backward.op)


def test_a_look_at_a_pass_runs_none_of_its_code_and_keeps_none_of_its_tensors(monkeypatch):
    ran, found = [], []

    class Normalised(nn.Module):
        """Like a spectral norm, which changes its state each time."""

        def forward(self, weight):
            ran.append("weight")
            return weight

    class Model(nn.Module):
        in_features = is_causal = top_k = property(lambda self: ran.append("property"))

        def forward(self, tokens):
            ran.clear()
            ahead.foreseen(Spec("topk", "float32", (), "sm_90a"))

    monkeypatch.setattr(sites, "is_served", lambda tensor: True)
    monkeypatch.setattr(foresight, "_kernels_of", lambda calls, _: found.extend(calls) or [1 / 0])
    model, tokens = Model(), torch.ones(2, 9, dtype=torch.int64)
    model.table = parametrize.register_parametrization(nn.Embedding(9, 8), "weight", Normalised())
    dsl_kernels.fuse(model)
    gc.disable()
    model(tokens)
    tokens = weakref.ref(tokens)
    is_freed = tokens() is None
    gc.enable()
    assert (ran, [each.op for each in found], is_freed) == ([], ["embedding_backward"], True)


@pytest.mark.gpu
def test_a_cold_job_gives_what_a_warm_one_does(cold):
    code = """
        import tiny_models
        from dsl_kernels.runtime.resolving import ahead, jit

        taken, take = [], ahead.take
        ahead.take = lambda spec: taken.append(ahead.has(spec)) or take(spec)
        model = tiny_models.build("Qwen3ForCausalLM", "cuda", torch.bfloat16, head_dim=64)
        dsl_kernels.fuse(model)
        cutedsl.enable(strict=True)
        given = tiny_models.prompt(model, 8, 160)
        loss = model(**given, labels=given["input_ids"]).loss
        loss.backward()
        text = tiny_models.generate(model, 8).sequences.tolist()
        report(results=[loss.item(), text], loaded=len(jit._loaded), foreseen=sum(taken))
    """
    first, second = (jobs.run(code).report for _ in range(2))
    assert first["results"] == second["results"] and first["calls"] == second["calls"]
    assert first["calls"]["generate"]["jit"] and first["foreseen"] >= 10
    assert (first["compiles"], second["compiles"]) == (first["loaded"], 0)

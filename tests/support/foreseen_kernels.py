"""Runs tiny models on the CPU with an H100's policy, and prints which kernels were foreseen.

It changes the ops for good, so it is a process of its own. No kernel is compiled.
"""

import json
from contextlib import contextmanager

import eager_graphs
import stub_kernels
import tiny_models
import torch

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.fusion import automatic, sites
from dsl_kernels.fusion.decoding import graphs, trial
from dsl_kernels.runtime.dispatch import switches
from dsl_kernels.runtime.records import launcher
from dsl_kernels.runtime.resolving import ahead, layers

needed, foreseen, waves = set(), set(), []


def resolve_all(kernels, *_):
    """A wave is a wait for a kernel that was not foreseen."""
    if missing := [spec for _, spec in kernels if spec not in needed]:
        waves.extend([spec.op for spec in missing if spec not in foreseen][:1])
        foreseen.update(spec for _, spec in ahead.foreseen(missing[0]))
        needed.update(missing)
    return layers.Found("jit", lambda *args: None)


@contextmanager
def case(name):
    for each in needed, foreseen, waves:
        each.clear()
    switches.forget_routes()
    yield
    wasted = sorted(spec.op for spec in foreseen - needed)
    print(json.dumps({"case": name, "needed": len(needed), "waves": waves, "wasted": wasted}))


def build(name="Qwen3ForCausalLM", dtype=torch.bfloat16, fuse=dsl_kernels.fuse, **changes):
    model = tiny_models.build(name, dtype=dtype, **changes)
    with cutedsl.disabled():  # Here the hooks would get the ops with which `fuse` probes.
        fuse(model)
    return model


def train(model, length=160, cast=False):
    given = tiny_models.prompt(model, 8, length)
    with torch.autocast("cpu", torch.bfloat16, enabled=cast):
        loss = model.train()(**given, labels=given["input_ids"], use_cache=False).loss
    loss.backward()


def main():
    stub_kernels.install()
    layers.resolve_all = resolve_all
    launcher._ALLOCATORS["cpu"] = lambda *x: torch.empty_strided(*x[:2], dtype=x[2]).fill_(1)
    sites.DEVICE_TYPE = graphs.DEVICE_TYPE = "cpu"
    sites.is_served = lambda tensor: True
    graphs.Graph, trial._agree = eager_graphs.EagerGraph, lambda *results: True
    torch.set_num_threads(1)

    with case("no switch"):
        train(build())
    cutedsl.enable(ops=["attention", "embedding_backward", "topk"])
    with case("step"):
        train(build())
    with case("by hand"):
        train(build(fuse=lambda x: (x.set_attn_implementation("eager"), dsl_kernels.fuse(x))), 1024)
    with case("autocast"):
        train(build(dtype=torch.float32), cast=True)
    with case("no gradients"), torch.no_grad():
        model = build("Gemma3ForCausalLM")
        model(**tiny_models.prompt(model, 8, 160))
    with case("hybrid"):
        train(build("Qwen3NextForCausalLM", head_dim=64, mlp_only_layers=[0, 1, 2, 3]))
    with case("mixture"):
        train(build("Qwen3MoeForCausalLM"))
    with case("generate"), cutedsl.enabled(ops=["attention", "topk", "softmax"]):
        model = build(head_dim=64)
        tiny_models.generate(model, 6, batch=8, length=160, do_sample=True, top_k=8)
    with case("switch"):
        for each in list(dsl_kernels.fusion.foresight._models):
            dsl_kernels.unfuse(each)
        model = build()
        foreseen.update(spec for _, spec in ahead.foreseen(None))
        train(model)
    with case("unfused"):
        dsl_kernels.unfuse(model)
        train(model)
    with case("automatic"):
        automatic.fuse_every_model()
        train(build(fuse=lambda model: None))


if __name__ == "__main__":
    main()

"""The whole-job benchmark runs, its checks catch wrong results, and our kernels serve it."""

import importlib
import json
from pathlib import Path

import jobs
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.overrides import TorchFunctionMode

from dsl_kernels import cutedsl

pytest.importorskip("transformers", reason="needs transformers, which is in the dev extra")
pytest.importorskip("timm", reason="needs timm, which is in the dev extra")

MODELS = Path(__file__).parents[2] / "examples" / "models"
# The ops that each job's check must be able to find fault with.
OPS = {
    "packed_qwen3": ["attention"],
    "padded_qwen3": [],  # Causal attention never looks at padding that is on the right.
    "windowed_gemma3": ["attention"],
    "masked_bert": ["attention"],
    "qwen35_prompt": [],
    "qwen35_fine_tuning": [],
    "granite_prompt": [],
    "granite_fine_tuning": [],
    "qwen3_moe_fine_tuning": [],
    "qwen35_moe_fine_tuning": [],
    "gpt_oss_prompt": [],
    "gpt_oss_fine_tuning": [],
    "compiled_fine_tuning": [],
    "compiled_prefill": [],
    "compiled_encoder": [],
    "padded_bert": ["attention"],
    "biased_t5": ["attention"],
    "windowed_mistral": ["attention"],
    "biased_beit": ["attention"],
    "changing_lengths": [],
    "top_k_sampling": ["attention", "topk"],
    "top_p_sampling": [],
    "search": ["topk"],
    **{name: [] for name in ("greedy_qwen3", "whisper", "t5", "vit", "ppo")},
}


@pytest.fixture
def example(monkeypatch):
    """`example("catalogue")` is that module of the benchmark."""
    monkeypatch.syspath_prepend(MODELS)
    return importlib.import_module


def build(example, name, side="stock"):
    torch.manual_seed(0)
    with example("job").DEVICE:
        return example("catalogue").JOBS[name].build(side)


class Fault(TorchFunctionMode):
    """Makes one op subtly wrong in bfloat16: attention drops its mask, or top-k misses the best."""

    def __init__(self, op):
        super().__init__()
        self.op = op

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.op == "attention" and function is sdpa and args[0].dtype == torch.bfloat16:
            kwargs = kwargs | {"attn_mask": None}
        if self.op == "topk" and function in (torch.topk, torch.Tensor.topk):
            return tuple(each[..., 1:] for each in function(args[0], args[1] + 1, **kwargs))
        return function(*args, **kwargs)


def test_every_job_is_tested_here(example):
    assert list(example("catalogue").JOBS) == list(OPS)


def test_the_command_runs_each_side_in_a_process(tmp_path):
    arguments = "search", "--processes", 2, "--json", tmp_path / "out"
    process = jobs.start(MODELS, *arguments, CUDA_VISIBLE_DEVICES="")
    output, errors = process.communicate(timeout=jobs.TIMEOUT)
    assert process.returncode == 0 and "WRONG" not in output, errors
    (row,) = json.loads((tmp_path / "out").read_text())["results"]
    assert row["op"] == "sampling" and row["stock_ms"] > 0 and row["enabled_ms"] > 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the models are not toys")
@pytest.mark.parametrize("name", OPS)
def test_a_toy_runs_and_its_check_notices_a_wrong_op(example, name, fresh_compiler):
    last_side = [each for each in example("catalogue").JOBS[name].sides if "hand" not in each][-1]
    measure = example("measure")
    measure.start(name, last_side)
    measure.warm_up()
    assert measure.take_turn() and measure.report(profile=True).get("error", 0) < 0.1
    job = build(example, name)
    for op in OPS[name]:
        right = job.error()
        with Fault(op), pytest.raises(AssertionError):
            assert job.error() <= 2 * right


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in OPS if OPS[name] and "gemma" not in name])
def test_our_kernels_serve_every_call(example, name):
    job = build(example, name)
    stock = job.error()
    with cutedsl.enabled(ops=OPS[name], strict=True):
        job.run()
        stats = cutedsl.stats()
        assert job.error() <= 2 * stock
    for op in OPS[name]:
        assert stats["calls"][op]["jit"] and not stats["calls"][op]["stock"], stats["reasons"]


def test_the_loss_curves_agree(example, capsys):
    assert not example("loss_curves").main()
    assert ("attention" in capsys.readouterr().out) == torch.cuda.is_available()

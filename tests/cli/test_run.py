"""`dsl-kernels run`, and the path from a recorded job to one that compiles nothing."""

import json
import os
import subprocess
import sys

import pytest

from dsl_kernels.policy import workload as workload_format

JOB = """
import sys, torch

for n in 5, 8, 100:
    x = torch.linspace(-2, 2, n)
    assert torch.equal(torch.hardshrink(x, 1.0), x * (x.abs() > 1))
torch.hardshrink(torch.ones(4, dtype=torch.bfloat16))
print("cutlass" in sys.modules)
"""
RUN = "run --import hostop --json"


@pytest.fixture(scope="module")
def recorded(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "job.py").write_text(JOB)
    line = "run --import hostop --record job.json job.py"
    return folder, command(line, cwd=folder, DSL_KERNELS_CACHE_DIR=folder / "cache")


def test_a_job_is_routed_recorded_and_reported(recorded):
    folder, result = recorded
    assert (result.status, result.out) == (0, "False\n")
    lines = result.err.splitlines()
    assert lines[-5:-1] == [
        "dsl-kernels: Our kernels served:",
        "dsl-kernels:   shrink: 3 of 4 calls",
        "dsl-kernels: Stock PyTorch kept:",
        "dsl-kernels:   shrink: 1 call, because dtype must be one of float32, float64.",
    ]
    assert lines[-1].startswith("dsl-kernels: The job compiled 2 kernels in ")
    assert json.loads((folder / "job.json").read_text())["calls"] == [
        {"op": "shrink", "n": 5, "dtype": "float32"},
        {"op": "shrink", "n": 8, "dtype": "float32"},
        {"op": "shrink", "n": 100, "dtype": "float32"},
        {"op": "shrink", "n": 4, "dtype": "bfloat16"},
    ]


def test_after_prewarm_the_job_compiles_nothing(recorded, cli, command, cold):
    folder, _ = recorded
    report = cli("prewarm --import hostop -j 1 --json --workload", folder / "job.json").json
    assert (report["compiled"], report["failed"]) == (2, 0)
    stats = command(RUN, folder / "job.py").stats
    assert (stats["compiles"], stats["hits"]["disk"], stats["calls"]["shrink"]["jit"]) == (0, 2, 3)


def test_with_a_bundle_the_job_compiles_and_writes_nothing(recorded, cli, command, tmp_path):
    folder, _ = recorded
    cli("aot build --import hostop -j 1 --workload", folder / "job.json", "--out", tmp_path / "b")
    moved, home = (tmp_path / "b").rename(tmp_path / "moved"), tmp_path / "home"
    home.mkdir()
    places = {"HOME": home, "XDG_CACHE_HOME": "", "DSL_KERNELS_CACHE_DIR": ""}
    result = command(RUN, folder / "job.py", DSL_KERNELS_AOT_PATH=moved, **places)
    assert result.stats["calls"]["shrink"] == {"aot": 3, "jit": 0, "stock": 1}
    assert (result.stats["compiles"], result.out, os.listdir(home)) == (0, "False\n", [])


TOOL = """
import atexit, pickle, sys, threading

class Checkpoint:
    pass

def save():
    print(type(pickle.loads(pickle.dumps(Checkpoint()))), sys.argv, flush=True)

def save_late():
    threading.main_thread().join()
    save()

print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__), sys.path)
print(sorted(globals()), type(__builtins__))
atexit.register(save)
threading.Thread(target=save_late).start()
"""
REPORT = "dsl-kernels: Nothing was routed, since the job made no call that we could speed up.\n"


@pytest.mark.parametrize(
    ("target", "ending"),
    [
        ("./tools/tool.py", ""),
        ("tools/tool.py", "raise KeyboardInterrupt"),
        ("tools/tool.py", "this is no Python"),
        ("-m tools.tool", "1 / 0"),
        ("tools", "sys.exit(7)"),
    ],
)
def test_a_script_behaves_as_under_python(command, tmp_path, target, ending):
    (tmp_path / "tools").mkdir()
    for name in "tool.py", "__main__.py":
        (tmp_path / "tools" / name).write_text(TOOL + ending)
    line = f"{target} --json --record x -m --help -- -1"
    python = subprocess.run(
        [sys.executable, *line.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert python.stdout.count("__main__.Checkpoint") == (0 if "no Python" in ending else 2)
    result = command("run", line, cwd=tmp_path)
    assert (result.status, result.out) == (python.returncode, python.stdout)
    assert result.err == python.stderr + REPORT


def test_ops_and_compile_are_those_of_enable(recorded, command, tmp_path):
    job = recorded[0] / "job.py"
    assert command(RUN, "--ops topk,attention", job).stats["calls"] == {}
    stats = command(RUN, "--ops shrink --compile never", job, DSL_KERNELS_CACHE_DIR=tmp_path).stats
    assert (stats["calls"]["shrink"]["stock"], stats["compiles"]) == (4, 0)


@pytest.mark.parametrize("option", ["--ops topk,fft", "--compile later"])
def test_a_bad_option_is_refused_before_the_job_starts(cli, option):
    result = cli("run", option, __file__)
    assert result.status == 2 and "the valid ones are" in result.err


def test_a_job_that_fails_keeps_its_error_and_the_calls_of_its_threads(command, tmp_path):
    (tmp_path / "job.py").write_text("""if True:
        import os, threading, torch
        def late():
            threading.main_thread().join()
            torch.hardshrink(torch.ones(3, dtype=torch.half))
        threading.Thread(target=late).start()
        os.chdir("/")
        open("no such file")
    """)
    result = command("run --import hostop --record job.json job.py", cwd=tmp_path)
    assert result.status == 1 and "FileNotFoundError: [Errno 2]" in result.err
    records = workload_format.read_records(tmp_path / "job.json")
    assert records == [{"op": "shrink", "n": 3, "dtype": "float16"}]


def test_a_file_that_is_no_workload_is_refused_before_the_job_starts(cli, tmp_path):
    script = tmp_path / "job.py"
    script.write_text("print('started')")
    result = cli("run --record", script, script)
    assert (result.status, result.out) == (2, "") and "not valid JSON" in result.err
    assert script.read_text() == "print('started')"


@pytest.mark.gpu
def test_a_gpu_job_s_workload_names_the_kernel_that_it_ran(cli, command, tmp_path):
    (tmp_path / "job.py").write_text("""if True:
        import torch
        x = torch.randn(2048, 4096, device="cuda")
        assert torch.equal(torch.topk(x, 64).values.cpu(), torch.topk(x.cpu(), 64).values)
    """)
    stats = command("run --json --record job.json job.py", cwd=tmp_path).stats
    assert stats["calls"]["topk"] == {"aot": 0, "jit": 1, "stock": 0}
    report = cli("prewarm --json --workload", tmp_path / "job.json").json
    assert (report["compiled"], report["cached"], report["failed"]) == (0, 1, 0)


FUSED_JOB = """
import copy, functools, pickle, torch
from fusion_cases import Block, Mlp, tokens

model, root, x = Block(), Mlp(), tokens("cpu")
expected = copy.deepcopy(model)(x)
root.forward = functools.partial(root.forward.__func__, root)
for _ in range(2):
    assert torch.equal(model(x), expected) and root(x).shape == x.shape
assert b"dsl_kernels" not in pickle.dumps(model) + pickle.dumps(Block())
"""


def test_fuse_reaches_the_models_that_a_job_builds(command, tmp_path):
    (tmp_path / "job.py").write_text(FUSED_JOB)
    result = command("run --fuse job.py", cwd=tmp_path)
    assert result.status == 0, result.err
    assert result.err.splitlines()[:5] == [
        "dsl-kernels: fused 2 x Norm: RMS norm (weight)",
        "dsl-kernels: fused 1 x Mixer: attention (plain)",
        "dsl-kernels: fused 1 x turn: rotary embedding (halves)",
        "dsl-kernels: fused 1 x Mlp: gated activation (silu)",
        "dsl-kernels: left 1 x Mlp: like gated activation, but other code has replaced its forward",
    ]


FUSED_TRAINING = """
import copy, torch
from torch.utils.checkpoint import checkpoint
from fusion_cases import Block, tokens

model, x = Block().cuda(), tokens("cuda")
models = copy.deepcopy(model), model
losses = [checkpoint(each, x, use_reentrant=False).square().sum() for each in models]
torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in losses), rtol=1e-3, atol=1e-3)
"""


@pytest.mark.gpu
def test_fuse_serves_a_first_call_that_is_checkpointed(command, tmp_path):
    (tmp_path / "job.py").write_text(FUSED_TRAINING)
    result = command("run --fuse --ops topk --json job.py", cwd=tmp_path)
    assert result.status == 0, result.err
    report = json.loads(result.err.splitlines()[-1])
    served = [report["calls"][op]["jit"] for op in ("general_rms_norm", "gated_activation")]
    assert (served, len(report["fused"])) == ([4, 2], 4)

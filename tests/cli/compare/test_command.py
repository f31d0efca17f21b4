"""`dsl-kernels compare`, on real scripts in real processes."""

import json
import os
import signal
import subprocess
import sys

import jobs
import pytest


@pytest.fixture
def compare(command, tmp_path):
    def run(code, line="job.py"):
        (tmp_path / "job.py").write_text(code)
        return command("compare", line, cwd=tmp_path, OMP_NUM_THREADS=1)

    return run


ENDLESS = """
import atexit, os, random, sys, numpy, torch
from torch import nn
import dsl_kernels
from dsl_kernels import cutedsl
from fusion_cases import Mlp

class Data(torch.utils.data.Dataset):
    scale = nn.Linear(64, 64).requires_grad_(False)
    def __len__(self):
        return 1000
    def __getitem__(self, number):
        with open("workers", "a") as file:
            print(os.getpid(), file=file)
        return self.scale(torch.randn(64))

cutedsl.enable()
model = nn.Sequential(Mlp(), nn.Hardshrink(0.01))
with cutedsl.enabled(strict=True):
    report = dsl_kernels.fuse(model)
is_hooked = "dsl_kernels" in torch._C._dispatch_dump("aten::topk")
print(sys.argv[1:], len(report.fused), is_hooked)
atexit.register(print, "cleaned up")
optimizer = torch.optim.AdamW(model.parameters())
scale = random.random() + numpy.random.rand() + hash("text") % 7
while True:
    try:
        for number, x in enumerate(torch.utils.data.DataLoader(Data(), 16, True, num_workers=1)):
            (model(x) * scale).square().mean().backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()
    except BaseException as error:
        print("caught", repr(error))
"""


def test_an_endless_unseeded_script_that_catches_everything_and_turns_us_on(compare, tmp_path):
    result = compare(ENDLESS, "--import hostop --json --steps 5 job.py --steps 9 --json")
    assert result.status == 0, result.err
    report = result.json
    assert [line for line in result.err.splitlines() if line.startswith(("[", "c"))] == [
        "['--steps', '9', '--json'] 0 False",
        "['--steps', '9', '--json'] 1 True",
    ]
    assert (report["version"], report["gpu"], report["gpu_time"]) == (1, None, None)
    assert [report["steps"][key] for key in ("kind", "name", "timed")] == ["optimizer", "AdamW", 5]
    assert report["agreement"] == {"of": "losses", "verdict": "identical", "difference": 0}
    assert report["stats"]["calls"]["shrink"] == {"aot": 0, "jit": 16, "stock": 0}
    for side in report["stock"], report["ours"]:
        assert 0 < side["spread"][0] <= side["seconds"] <= side["spread"][1]
        assert side["peak_bytes"] > 2**20
    assert report["speed_up"] == report["stock"]["seconds"] / report["ours"]["seconds"]
    workers = set((tmp_path / "workers").read_text().split())
    assert len(workers) == 2 and not any(map(jobs.is_running, workers))


SHORT = """
import os, sys, torch
from fusion_cases import Block, tokens

torch.manual_seed(os.getpid())
model = Block()
for _ in range(4):
    model(tokens("cpu"))
print("read", sys.stdin.read())
sys.exit()
"""


def test_a_short_module_runs_to_its_end_on_both_sides_with_the_same_input(tmp_path):
    (tmp_path / "job.py").write_text(SHORT)
    (tmp_path / "input").write_text("a prompt")
    with open(tmp_path / "input") as stdin:
        line = sys.executable, "-m", "dsl_kernels", "compare", "--fuse", "-m", "job"
        result = subprocess.run(line, cwd=tmp_path, stdin=stdin, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("read a prompt")) == (0, 2), result.stderr
    lines = result.stdout.splitlines()
    assert lines[0].startswith("Nothing was routed, since the script used no GPU.")
    assert {
        "A step lasts from one call of Block to the next.",
        "Each time is the median of the same 2 steps.",
        "The outputs cannot be compared, since the two runs began with other inputs or weights.",
        "fused 2 x Norm: RMS norm (weight)",
    } <= set(lines)


def test_a_script_with_no_steps_is_timed_whole(compare):
    report = compare("import time; time.sleep(0.1)", "--json job.py").json
    assert (report["steps"]["kind"], report["verdict"]) == ("script", "unknown")
    assert min(report["stock"]["seconds"], report["ours"]["seconds"]) >= 0.1
    assert (report["speed_up"], report["agreement"]) == (None, None)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("1 / 0", "as stock, job.py exited with status 1"),
        ("import os; os._exit(0)", "as stock, job.py ended without running Python's exit handlers"),
        (
            "import os; os.kill(os.getpid(), 9) if os.path.exists('ran') else open('ran', 'w')",
            "with us, job.py was killed by signal 9 (Killed), though it had run as stock. "
            "The files of that run may be in its way",
        ),
    ],
)
def test_a_script_that_fails_gets_no_report(compare, code, message):
    result = compare(code)
    assert (result.status, result.out) == (1, "")
    assert result.err.splitlines()[-1] == f"dsl-kernels: error: {message}"
    assert ("ZeroDivisionError" in result.err) == (code == "1 / 0") and "side.py" not in result.err


DEAF = """
import os, signal, time
for each in signal.SIGINT, signal.SIGTERM:
    signal.signal(each, signal.SIG_IGN)
print(os.getpid(), flush=True)
time.sleep(1000)
"""


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_the_script_ends_with_the_command(tmp_path, sent, status):
    (tmp_path / "job.py").write_text(DEAF)
    with jobs.start("-m", "dsl_kernels", "compare", tmp_path / "job.py") as process:
        try:
            pid = next(line for line in process.stderr if line.strip().isdigit()).strip()
            os.kill(process.pid, sent)
            assert process.wait(jobs.TIMEOUT) == status
        finally:
            process.kill()
        jobs.wait_until(lambda: not jobs.is_running(pid))
        assert (process.stdout.read(), process.stderr.read().strip()) == ("", "")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.py", "there is no script named missing.py"),
        ("-m missing", "there is no module named missing"),
        ("--steps 0 .", "--steps must be 1 or more"),
        ("--step epoch .", "the valid ones are optimizer, backward, generate, module"),
        ("--ops fft .", "unknown op 'fft'"),
    ],
)
def test_bad_input_starts_nothing(cli, line, message):
    result = cli("compare", line)
    assert (result.status, result.err.count("\n")) == (2, 1) and message in result.err


def test_several_ranks_are_refused(cli, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert "one rank" in cli("compare", __file__).err


def test_the_help_warns_of_two_runs_and_of_files(cli):
    said = " ".join(cli("compare --help").out.split())
    assert "runs twice" in said and "a stopped run may leave files behind" in said


ON_THE_GPU = """
import torch, transformers

config = transformers.Qwen3Config(
    num_hidden_layers=2, hidden_size=256, intermediate_size=512, vocab_size=4096
)
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cuda()
text = torch.randint(1000, (2, 256), device="cuda")
"""
TRAINING = """
optimizer = torch.optim.AdamW(model.parameters())
while True:
    model(text, labels=text).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
GENERATION = """
while True:
    model.eval().generate(text, max_new_tokens=32, min_new_tokens=32, do_sample=False)
"""


@pytest.mark.gpu
def test_a_training_job_s_gpu_time_is_accounted_for(compare):
    result = compare(ON_THE_GPU + TRAINING, "--json --steps 10 job.py")
    assert result.status == 0, result.err
    report = json.loads(result.out)
    time, left = report["gpu_time"], {each["op"]: each for each in report["gpu_time"]["left"]}
    assert report["gpu"] and report["steps"]["timed"] == 10
    assert report["agreement"]["verdict"] in ("identical", "close")
    assert report["stats"]["calls"]["attention"]["jit"] > 0
    assert 0 < time["our_share"] < 1 and 0 < time["optimizer_share"] < 1
    assert time["our_share"] + sum(each["share"] for each in left.values()) <= 1.001
    assert "cuBLAS" in left["aten::mm"]["why"]
    assert 0 < report["gpu_busy"] <= 1 and 2**20 < report["ours"]["peak_bytes"] < 2**32
    assert "fuse" in report["advice"]


@pytest.mark.gpu
def test_a_replayed_step_s_kernels_count_as_ours(compare):
    result = compare(ON_THE_GPU + GENERATION, "--json --fuse --steps 3 job.py")
    assert result.status == 0, result.err
    report = json.loads(result.out)
    assert (report["steps"]["kind"], report["agreement"]["of"]) == ("generate", "tokens")
    assert report["stats"]["calls"]["generate"]["jit"] > 150
    assert report["gpu_time"]["our_share"] > 0.2

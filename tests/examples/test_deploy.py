"""The deployment example ends with every call served by its bundle, and no compile."""

import os
import subprocess
import sys
from pathlib import Path

import jobs
import pytest

DEPLOY = Path(__file__).parents[2] / "examples" / "deploy"


def deploy(*arguments, **environment):
    """The lines of the last run's report."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    process = subprocess.run(
        ["bash", DEPLOY / "deploy.sh", *arguments],
        env=os.environ | {"PATH": path} | environment,
        capture_output=True,
        text=True,
        timeout=jobs.TIMEOUT,
    )
    assert process.returncode == 0, process.stderr
    lines = [line.removeprefix("dsl-kernels: ").strip() for line in process.stderr.splitlines()]
    assert lines[-1] == "The job compiled nothing.", lines
    return lines


def test_the_steps_work_with_no_gpu(tmp_path):
    """A plug-in's host-only op stands in for the GPU's."""
    plugin = tmp_path / "plugin-1.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[dsl_kernels.ops]\nshrink = hostop\n")
    job = tmp_path / "shrink.py"
    job.write_text((DEPLOY / "job.py").read_text() + "torch.hardshrink(torch.ones(8))\n")
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    lines = deploy(tmp_path / "out", job, PYTHONPATH=path, CUDA_VISIBLE_DEVICES="")
    assert "shrink: 1 call, from a bundle" in lines


@pytest.mark.gpu
def test_the_bundle_serves_the_job(tmp_path):
    lines = deploy(tmp_path)
    assert {"attention: 1 call, from a bundle", "topk: 1 call, from a bundle"} <= set(lines)


@pytest.mark.gpu
def test_the_bundle_serves_both_passes_of_a_training_job(tmp_path):
    lines = deploy(tmp_path, DEPLOY / "train.py", DSL_KERNELS_DISABLE_NATIVE_HOOK="")
    ops = "attention", "attention_backward", "cross_entropy", "cross_entropy_backward"
    assert {f"{op}: 3 calls, from a bundle" for op in ops} <= set(lines), "\n".join(lines)


def test_the_training_job_learns():
    process = jobs.start(DEPLOY / "train.py", CUDA_VISIBLE_DEVICES="")
    output, errors = process.communicate(timeout=jobs.TIMEOUT)
    first, *_, last = (float(line.split()[1]) for line in output.splitlines())
    assert last < first, errors

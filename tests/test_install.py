"""The package works as users get it: installed, and away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import dsl_kernels

pytestmark = pytest.mark.python_hook
ROOT = Path(__file__).parent.parent
CALL = {"op": "topk", "shape": [8192, 256], "k": 16, "dtype": "float32"}


def run(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def pip(*arguments):
    """With the tools and dependencies that are already here, so that it needs no network."""
    run(sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-index", "--no-build-isolation")


@pytest.fixture
def repository(tmp_path):
    """A repository of the working tree's files, so that a build leaves nothing in ours."""
    if not (shutil.which("git") and (ROOT / ".git").exists() and find_spec("pip")):
        pytest.skip("needs git, a git checkout and pip")
    copy = tmp_path / "repository"
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(None, listed.split("\0")):
        if os.path.lexists(ROOT / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    author = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for arguments in ["init"], ["add", "."], [*author, "commit", "-m", "test"]:
        run("git", *arguments, cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_an_installed_copy_compiles_a_kernel_outside_the_checkout(repository, tmp_path, source):
    site = tmp_path / "site"
    if source == "wheel":
        pip("wheel", repository, "--wheel-dir", tmp_path)
        pip("install", "--target", site, *tmp_path.glob("*.whl"))
    else:
        pip("install", "--target", site, f"git+{repository.as_uri()}")
    shutil.rmtree(repository)

    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "dsl_kernels"}
    for folder, _, names in os.walk(ROOT / "dsl_kernels", followlinks=True):
        for name in filter(lambda name: name.endswith((".py", ".typed", ".cpp", ".h")), names):
            assert (site / Path(folder, name).relative_to(ROOT)).is_file()

    variables = {"PYTHONPATH": str(site), "DSL_KERNELS_CACHE_DIR": str(tmp_path / "cache")}
    away = {"cwd": tmp_path, "env": os.environ | variables}
    where = run(sys.executable, "-c", "import dsl_kernels.cache as m; print(m.__file__)", **away)
    assert Path(where).is_relative_to(site)
    assert (site / f"dsl_kernels-{dsl_kernels.__version__}.dist-info").is_dir()
    (tmp_path / "job.json").write_text(json.dumps({"version": 1, "calls": [CALL]}))
    line = ["prewarm", "--arch", "sm_90", "--workload", "job.json", "--json"]
    assert json.loads(run(site / "bin/dsl-kernels", *line, **away))["compiled"] == 1


def test_quickstart_with_no_gpu_says_what_it_compiled_and_why_it_stops():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = run(sys.executable, ROOT / "scripts/quickstart.py", env=environment)
    assert " 0 failed in " in output and "topk[bfloat16," in output
    assert output.endswith("No supported GPU is visible here, so none was run.\n")


@pytest.mark.gpu
def test_quickstart_runs_our_kernels_and_checks_them():
    output = run(sys.executable, ROOT / "scripts/quickstart.py")
    assert output.count("x), same values\n") == 3, output

"""AOT, JIT and stock on the GPU, each witnessed by both the profiler and `stats()`.

To test a bundle that came from another machine, build it there and name it in PREBUILT_BUNDLE:

    dsl-kernels aot build --arch sm_90 --workload tests/cli/layers/covered.json --out DIR
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

LAYERS = Path(__file__).parent / "layers"


@pytest.fixture(scope="module")
def bundle(command, tmp_path_factory):
    if prebuilt := os.environ.get("PREBUILT_BUNDLE"):
        return os.path.abspath(prebuilt)
    from dsl_kernels.runtime.dispatch.devices import local_targets

    folder = tmp_path_factory.mktemp("layers") / "bundle"
    line = f"aot build --arch {local_targets()[0]} --workload"
    result = command(line, LAYERS / "covered.json", "--out", folder, CUDA_VISIBLE_DEVICES="")
    assert result.status == 0, result.err
    return str(folder)


@pytest.mark.parametrize(
    ("switches", "covered", "uncovered"),
    [
        ([], "aot", "jit"),
        (["DSL_KERNELS_DISABLE_JIT"], "aot", "stock"),
        (["DSL_KERNELS_DISABLE_AOT"], "jit", "jit"),
        (["DSL_KERNELS_DISABLE_JIT", "DSL_KERNELS_DISABLE_AOT"], "stock", "stock"),
        (["TORCH_DISABLE_NATIVE_JIT", "TORCH_DISABLE_NATIVE_AOT"], "stock", "stock"),
    ],
    ids=["both on", "JIT off", "AOT off", "both off", "both off by PyTorch's names"],
)
def test_each_call_is_served_by_the_first_layer_that_can(
    bundle, tmp_path, switches, covered, uncovered
):
    variables = dict.fromkeys(switches, "1") | {"DSL_KERNELS_AOT_PATH": bundle}
    if uncovered == "stock":
        variables["DSL_KERNELS_CACHE_DIR"] = str(tmp_path / "cache")
    job = subprocess.run(
        [sys.executable, LAYERS / "job.py"],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert job.returncode == 0 and "dsl-kernels:" not in job.stderr, job.stderr
    assert json.loads(job.stdout.splitlines()[-1]) == {
        "imported the compiler": False,
        "covered": covered,
        "out": covered,
        "deterministic": covered,
        "uncovered": uncovered,
        "disabled": ["stock", "stock"],
        "enabled again": [covered, uncovered],
    }
    assert not (tmp_path / "cache").exists()

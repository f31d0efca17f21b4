"""The two kinds of process that run a package: PyTorch's Python loader, and the C++ example."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import jobs
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "package"
QUICKLY = {
    "cpp.vec_isa_ok": False,
    "compile_threads": 1,
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.precompile_headers": False,
}
"""Settings that halve AOTInductor's compile."""


@contextmanager
def started(*command, **options):
    """Both start early, to get ready while the package is being compiled."""
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def python_loader(folder):
    """`run(package, runs)` gives the results of `package_runner.py`, and the package's metadata."""
    script = Path(__file__).with_name("package_runner.py")
    with started(sys.executable, script, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def run(package, runs):
            files = package, folder / "runs.pt", folder / "results.pt"
            torch.save(runs, files[1])
            print(json.dumps(list(map(str, files))), file=process.stdin, flush=True)
            metadata = json.loads(process.stdout.readline())
            return torch.load(files[2]), metadata

        yield run


@contextmanager
def cpp_example(folder):
    """`serve(package, args, **environment)` gives the finished process, and any outputs."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    command = "bash", EXAMPLE / "build.sh", folder / "serve"
    with started(*command, env=os.environ | {"PATH": path}) as build:

        def serve(package, args, **environment):
            assert build.wait(jobs.TIMEOUT) == 0
            inputs, outputs = folder / "inputs.pt", folder / "outputs.pt"
            torch.save([each.cpu() for each in args], inputs)
            outputs.unlink(missing_ok=True)
            done = subprocess.run(
                [folder / "serve", package, inputs, outputs],
                env={"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")} | environment,
                capture_output=True,
                text=True,
                timeout=jobs.TIMEOUT,
            )
            return done, torch.load(outputs) if outputs.exists() else None

        yield serve

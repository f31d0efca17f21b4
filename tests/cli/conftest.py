import json
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest

from dsl_kernels.cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def stats(self):
        """What `run --json` reports."""
        assert self.status == 0, self.err
        return json.loads(self.err.splitlines()[-1])


def split(arguments):
    """Strings are split at spaces, and paths are not."""
    return [
        w for each in arguments for w in (each.split() if isinstance(each, str) else [str(each)])
    ]


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run the command in this process, which saves importing torch again."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        capsys.readouterr()
        status = main(split(arguments))
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def command():
    """Run the command as a user would. Keywords are environment variables."""

    def run(*arguments, cwd=None, **variables):
        process = subprocess.run(
            [sys.executable, "-m", "dsl_kernels", *split(arguments)],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=300,
        )
        return Result(process.returncode, process.stdout, process.stderr)

    return run


@pytest.fixture
def workload(tmp_path):
    """Write a workload file of the given entries."""

    def write(*calls):
        path = tmp_path / "workload.json"
        path.write_text(json.dumps({"version": 1, "calls": calls}))
        return path

    return write


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)

"""Python scripts as real processes, for what only a new process can show."""

import json
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

PREAMBLE = """\
import json, os, sys, time
import torch
import dsl_kernels, hostop
from dsl_kernels import cutedsl

def report(**facts):
    compiler = "cutlass" in sys.modules
    print(json.dumps({**cutedsl.stats(), "imported_compiler": compiler, **facts}), flush=True)

def shrink(n=8):
    x = torch.linspace(-2, 2, n)
    assert torch.equal(torch.hardshrink(x), x * (x.abs() > 0.5))
"""
TIMEOUT = 180


@dataclass
class Result:
    reports: list
    stderr: str

    @property
    def report(self):
        (only,) = self.reports
        return only


def script(code, preamble=PREAMBLE):
    return preamble + textwrap.dedent(code)


def start(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """What the process reported. It must succeed."""
    try:
        stdout, stderr = process.communicate(timeout=TIMEOUT)
    finally:
        process.kill()
    assert process.returncode == 0, stderr
    return Result([json.loads(line) for line in stdout.splitlines() if line[:1] == "{"], stderr)


def run(code, **environment):
    return finish(start("-c", script(code), **environment))


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def is_running(pid):
    """A zombie does not count, since a container may have no init to collect it."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False

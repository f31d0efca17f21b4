"""Runs one side in a process of its own, and leaves none of that side's processes behind."""

from __future__ import annotations

import os
import pickle
import signal
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dsl_kernels.cli.compare.messages import Outcome, Plan

_MAIN = "from dsl_kernels.cli.compare.side import main; main()"
_STDIN, _STDERR = 0, 2
_GRACE_SECONDS = 2.0


class Failure(Exception):
    """The script gave no outcome. The message continues a sentence that starts with its name."""


def run(plan: Plan) -> Outcome:
    with tempfile.TemporaryFile(buffering=0) as file, _rewound_input() as stdin:
        file.write(pickle.dumps(plan))
        file.seek(0)
        process = subprocess.Popen(
            [sys.executable, "-c", _MAIN, str(file.fileno()), str(os.getpid())],
            env={"PYTHONHASHSEED": "0", **os.environ},
            stdin=stdin,
            stdout=_STDERR,  # Standard output is for the report.
            pass_fds=[file.fileno()],
            start_new_session=True,
        )
        try:
            status = process.wait()
        finally:
            process.kill()
            process.wait()
            _end_group(process.pid)
        if status < 0:
            raise Failure(f"was killed by signal {-status} ({signal.strsignal(-status)})")
        if status:
            raise Failure(f"exited with status {status}")
        file.seek(0)
        if not isinstance(outcome := pickle.loads(file.read()), Outcome):
            raise Failure("ended without running Python's exit handlers")
        return outcome


@contextmanager
def _rewound_input() -> Iterator[int]:
    """Both sides must read the same input, which only a file can give them."""
    if not stat.S_ISREG(os.fstat(_STDIN).st_mode):
        yield subprocess.DEVNULL
        return
    position = os.lseek(_STDIN, 0, os.SEEK_CUR)
    yield _STDIN
    os.lseek(_STDIN, position, os.SEEK_SET)


def _end_group(group: int) -> None:
    """Ends what the script started, such as the workers of its data loaders.

    The first signal lets multiprocessing's tracker live to remove their shared memory.
    """
    deadline = time.monotonic() + _GRACE_SECONDS
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGTERM)
        while time.monotonic() < deadline:
            time.sleep(0.05)
            os.killpg(group, 0)
        os.killpg(group, signal.SIGKILL)

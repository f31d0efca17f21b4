"""A script that runs a C++ compiler, and writes the file that it makes to standard output.

    watch.py PARENT SECONDS COMPILER [ARGUMENT ...]

A compiler starts processes of its own and writes temporary files. None of those may outlast the
job, even a job that is killed, so this separate process survives the job to clean them up.
"""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def main(parent: str, seconds: str, *command: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("It was stopped."))
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != int(parent):
        sys.exit("The job has ended.")
    with tempfile.TemporaryDirectory(prefix="dsl-kernels-") as folder:
        result = Path(folder, "hook.so")
        compiler = subprocess.Popen(
            [*command, "-o", result],
            stdout=sys.stderr,
            env=os.environ | {"TMPDIR": folder},
            start_new_session=True,
        )
        try:
            if compiler.wait(float(seconds)):
                sys.exit(1)
        except subprocess.TimeoutExpired:
            sys.exit(f"It took over {float(seconds):g} s.")
        finally:
            # The parent-death signal is sent again as each of the job's threads ends.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            with suppress(ProcessLookupError):
                os.killpg(compiler.pid, signal.SIGKILL)
            compiler.wait()
        sys.stdout.buffer.write(result.read_bytes())


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A script that runs a C++ compiler, and writes the file that it makes to standard output.

    watch.py PARENT SECONDS COMPILER [ARGUMENT ...]

A compiler starts processes of its own and writes temporary files. None of those may outlast the
job, even a job that is killed, so this separate process survives the job to clean them up.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

_POLL_SECONDS = 0.02


def main(parent: int, seconds: float, command: list[str]) -> None:
    # A handler that raised could do so as the compiler starts, or in the midst of the clean-up.
    stops: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory(prefix="dsl-kernels-") as folder:
        result = Path(folder, "hook.so")
        compiler = subprocess.Popen(
            [*command, "-o", result],
            stdout=sys.stderr,
            env=os.environ | {"TMPDIR": folder},
            start_new_session=True,
        )
        try:
            while compiler.poll() is None:
                if stops or os.getppid() != parent:
                    sys.exit("It was stopped.")
                if time.monotonic() > deadline:
                    sys.exit(f"It took over {seconds:g} s.")
                time.sleep(_POLL_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(compiler.pid, signal.SIGKILL)
            compiler.wait()
        if compiler.returncode:
            sys.exit(1)
        sys.stdout.buffer.write(result.read_bytes())


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])

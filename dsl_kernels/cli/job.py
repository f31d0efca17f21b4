"""Runs a script or a module as `python` would.

`runpy.run_path` and `run_module` take the script's `__main__` away when its last line ends. Its
threads and exit handlers could then no longer pickle its classes.
"""

from __future__ import annotations

import builtins
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, TracebackType

import dsl_kernels
from dsl_kernels.cli.output import BadInput


@dataclass(frozen=True)
class Job:
    argv: list[str]
    is_module: bool

    def set_path(self) -> None:
        """Put the job's folder first in `sys.path`, in the place of this command's."""
        is_safe = getattr(sys.flags, "safe_path", sys.flags.isolated)
        # Compile workers must still find this package, even if it is not installed.
        if not is_safe and Path(sys.path[0]).absolute() != Path(dsl_kernels.__file__).parent.parent:
            del sys.path[0]
        if not self.is_module and self._is_archive():
            sys.path.insert(0, self._file)
        elif not is_safe:
            script_folder = os.path.dirname(os.path.realpath(self._file))
            sys.path.insert(0, os.getcwd() if self.is_module else script_folder)

    def check(self) -> None:
        """Raises if there is nothing to run. A module is looked for where `set_path` has said."""
        name = self.argv[0]
        package = name.partition(".")[0]  # Looking deeper would run the package's own code.
        if self.is_module and not (package and importlib.util.find_spec(package)):
            raise BadInput(f"there is no module named {name}")
        if not self.is_module and not os.path.exists(name):
            raise BadInput(f"there is no script named {name}")

    def run(self) -> int:
        main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.modules["__main__"] = main
        run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
        try:
            sys.argv = ["-m", *self.argv[1:]] if self.is_module else list(self.argv)
            if self.is_module:
                run_module(self.argv[0])
            elif self._is_archive():
                run_module("__main__", alter_argv=False)
            else:
                self._run_file(main)
        except SystemExit:
            raise
        except BaseException:
            _leave_our_frames_out()
            raise
        return 0

    @property
    def _file(self) -> str:
        return os.path.join(os.getcwd(), self.argv[0])

    def _is_archive(self) -> bool:
        """Whether the script is a folder or a zip file, which is run through its `__main__.py`."""
        return pkgutil.get_importer(self._file) is not None

    def _run_file(self, main: ModuleType) -> None:
        file, machinery = self._file, importlib.machinery
        is_compiled = file.endswith(".pyc")
        kind = machinery.SourcelessFileLoader if is_compiled else machinery.SourceFileLoader
        loader = kind("__main__", file)
        vars(main).update(__file__=file, __cached__=None, __loader__=loader)
        if is_compiled:
            exec(loader.get_code("__main__") or "", vars(main))
        else:
            exec(compile(loader.get_data(file), file, "exec", dont_inherit=True), vars(main))


def _leave_our_frames_out() -> None:
    """Have the traceback that Python is about to print start at the job."""
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        sys.excepthook = report
        while frames and frames.tb_frame.f_code is not Job.run.__code__:
            frames = frames.tb_next
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        report(kind, error.with_traceback(frames), frames)

    sys.excepthook = hook

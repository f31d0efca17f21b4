"""Adding calls to a workload file that other ranks may be adding to as well."""

from __future__ import annotations

import logging
import os
import stat
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dsl_kernels.cache.files import write_whole
from dsl_kernels.cache.locks import locked
from dsl_kernels.policy import workload
from dsl_kernels.policy.workload import Record, WorkloadError
from dsl_kernels.policy.workload.fields import FieldError

_log = logging.getLogger("dsl_kernels")
_LOCK_TIMEOUT = 60.0


def check(path: str | os.PathLike[str]) -> None:
    """Raise now, and not when a long job ends, if calls could not be added to `path`."""
    path = Path(os.path.realpath(path))
    _existing_records(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise WorkloadError(f"{path} cannot be written: {error.strerror}") from None


def add_calls(path: str | os.PathLike[str], calls: Iterable[tuple[str, Any]]) -> None:
    """Merge calls into the file. Faults are logged, since the job itself has done nothing wrong."""
    path = Path(os.path.realpath(path))
    records = _to_records(calls)
    try:
        with locked(path.with_name(f".{path.name}.lock"), _LOCK_TIMEOUT):
            _write(path, [*_existing_records(path), *records])
    except (OSError, WorkloadError) as error:
        spare = path.with_name(f"{path.stem}.{os.urandom(4).hex()}{path.suffix}")
        try:
            _write(spare, records)
        except OSError:
            _log.warning("The recorded calls could not be saved in %s: %s", path, error)
        else:
            _log.warning("The recorded calls are in %s instead: %s", spare, error)


def _to_records(calls: Iterable[tuple[str, Any]]) -> list[Record]:
    records, problems = [], {}
    for op, call in calls:
        try:
            records.append(workload.to_record(op, call))
        except FieldError as error:
            problems[op] = error
    for op, problem in problems.items():
        _log.warning("Some calls of %s could not be recorded: %s", op, problem)
    return records


def _existing_records(path: Path) -> list[Record]:
    if not path.exists():
        return []
    if not path.is_file():
        raise WorkloadError(f"{path} is not a regular file")
    # An empty file is what mktemp and touch leave.
    return workload.read_records(path) if path.stat().st_size else []


def _write(path: Path, records: list[Record]) -> None:
    data, left_out = workload.render(records)
    write_whole(path, data, mode=stat.S_IMODE(path.stat().st_mode) if path.exists() else 0o666)
    if left_out:
        _log.warning("%s is at its size limit, so %d calls were left out.", path, left_out)

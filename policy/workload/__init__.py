"""The workload file: the calls that a job makes, as JSON that people can read and edit.

It describes calls and not kernels, so it stays right when a policy changes its rungs.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from dsl_kernels.policy.workload.fields import FieldError, from_json, to_json

FORMAT_VERSION = 1
MAX_BYTES = 16 * 2**20
MAX_ENTRIES = 100_000

# One call as the file has it: the op's name under "op", and the call's fields beside it.
Record = dict[str, Any]


class WorkloadError(ValueError):
    """A workload file cannot be used. The message names the file, the entry and the cause."""


def read_calls(path: str | os.PathLike[str], kinds: Mapping[str, type]) -> list[tuple[str, Any]]:
    """Each entry's op and call, in order. `kinds` gives each op's call class."""
    calls: list[tuple[str, Any]] = []
    for number, record in enumerate(read_records(path), start=1):
        fields = dict(record)
        op = fields.pop("op").strip()
        if op not in kinds:
            raise WorkloadError(
                f"{path}, entry {number}: unknown op {op!r}; the ops are {', '.join(sorted(kinds))}"
                " (--import MODULE adds your own)"
            )
        try:
            calls.append((op, from_json(kinds[op], fields)))
        except (FieldError, RecursionError) as error:
            raise WorkloadError(f"{path}, entry {number} ({op}): {error}") from None
    return calls


def read_records(path: str | os.PathLike[str]) -> list[Record]:
    """The entries, checked as far as is possible without knowing their ops."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise WorkloadError(f"{path} cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise WorkloadError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        # Given bytes, json detects a byte-order mark, and the UTF-16 that PowerShell writes.
        return _records(json.loads(data, object_pairs_hook=_Object), path)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise WorkloadError(f"{path}, {where}: not valid JSON: {_cause(error)}") from None
    except WorkloadError:
        raise
    except (ValueError, RecursionError) as error:
        raise WorkloadError(f"{path} is not valid JSON: {error}") from None


def to_record(op: str, call: Any) -> Record:
    """Raises FieldError for a call that would not read back as itself."""
    fields = to_json(call)
    try:
        same = from_json(type(call), json.loads(json.dumps(fields))) == call
    except (TypeError, NameError) as error:  # a value or an annotation that is not plain data
        raise FieldError(str(error)) from error
    if not same or "op" in fields:
        raise FieldError(f"{call} does not read back as the same call")
    return {"op": op, **fields}


def render(records: Iterable[Record]) -> tuple[bytes, int]:
    """The file's bytes, one distinct call per line, and how many calls its size limits cut."""
    distinct = {json.dumps(record, sort_keys=True): record for record in records}
    head = f'{{\n  "version": {FORMAT_VERSION},\n  "calls": [\n'
    tail = "\n  ]\n}\n"
    lines: list[str] = []
    room = MAX_BYTES - len(head) - len(tail)
    for record in distinct.values():
        line = f"    {json.dumps(record)}"
        room -= len(line) + len(",\n")
        if room < 0 or len(lines) == MAX_ENTRIES:
            break
        lines.append(line)
    return (head + ",\n".join(lines) + tail).encode(), len(distinct) - len(lines)


class _Object(dict[str, Any]):
    """A JSON object that notices a repeated name, where json would silently keep the last."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__()
        self.repeated = None
        for name, value in pairs:
            if name in self:
                self.repeated = name
            self[name] = value


def _cause(error: json.JSONDecodeError) -> str:
    """Names the usual slips, for which json says only what it expected."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not before and not after:
        return "the file is empty"
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if before.endswith(",") and after.startswith(("]", "}")):
        return f"a comma must not come before {after[0]}"
    found = repr(after[:20].splitlines()[0]) if after else "the end of the file"
    return f"{error.msg}, found {found}"


def _records(document: Any, path: str | os.PathLike[str]) -> list[Record]:
    if not isinstance(document, _Object) or "version" not in document:
        raise WorkloadError(
            f'{path} is not a workload file, which reads {{"version": 1, "calls": [...]}}'
        )
    version = document["version"]
    if type(version) not in (int, float):
        raise WorkloadError(f'{path}: "version" must be a number, not {json.dumps(version)}')
    if version != FORMAT_VERSION:
        raise WorkloadError(f"{path} has version {version}; this release reads {FORMAT_VERSION}")
    if document.repeated:
        raise WorkloadError(f"{path}: the field {document.repeated!r} appears twice")
    if unknown := sorted(document.keys() - {"version", "calls"}):
        raise WorkloadError(f"{path}: unknown field {unknown[0]!r}; the fields are version, calls")
    records = document.get("calls")
    if not isinstance(records, list):
        raise WorkloadError(f'{path}: "calls" must be a list of calls')
    if len(records) > MAX_ENTRIES:
        raise WorkloadError(f"{path} has more than the limit of {MAX_ENTRIES:,} entries")
    for number, record in enumerate(records, start=1):
        if not isinstance(record, _Object) or not isinstance(record.get("op"), str):
            raise WorkloadError(f'{path}, entry {number}: must be an object that names its "op"')
        if record.repeated:
            raise WorkloadError(f"{path}, entry {number}: {record.repeated!r} appears twice")
    return records
